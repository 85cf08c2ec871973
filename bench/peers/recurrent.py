#!/usr/bin/env python3
"""Times the gated delta rule, forward plus backward, on files that `flashgrad-bench recurrent --save FOLDER` wrote.

A GPU takes flash-linear-attention, as replays of a CUDA graph. The CPU takes transformers' chunked form.
"""

import argparse
import json
from collections.abc import Callable

import torch
from safetensors.torch import load_file
from timing import captured, default_device, median_ms, peak_memory
from torch import Tensor

GRADIENTS = ["dq", "dk", "dv", "dlog_decay", "dbeta"]


def peer(device: str) -> tuple[str, Callable[..., tuple[Tensor, ...]]]:
    """Both take q, k, v, the log of the decay and beta, with time before heads, and scale q by 1 / sqrt(size)."""
    if device == "cuda":
        import fla
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return f"flash-linear-attention {fla.__version__}", chunk_gated_delta_rule
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    return "transformers", torch_chunk_gated_delta_rule


def time_file(file: str, device: str) -> None:
    name, rule = peer(device)
    stored = load_file(file)  # It stays on the host, so that flashgrad's results do not count in the peak.

    def fetch(key: str) -> Tensor:
        return stored[key].to(device).transpose(1, 2).contiguous()

    inputs, incoming = [fetch(f"input.{i}").requires_grad_() for i in range(5)], fetch("incoming")

    def both_ways() -> list[Tensor]:
        output = rule(*inputs)[0]
        return [output.detach(), *torch.autograd.grad(output, inputs, incoming)]

    def differences() -> dict[str, float]:
        keys = {"output": "output", **{label: f"gradient.{i}" for i, label in enumerate(GRADIENTS)}}
        return {
            label: float((result.float() - fetch(key)).norm() / result.float().norm())
            for (label, key), result in zip(keys.items(), both_ways(), strict=True)
        }

    row = {"peer": name, "shape": list(stored["output"].shape), "differences": differences()}  # This also tunes.
    if device == "cuda":
        ms = median_ms(captured(both_ways), device, 3, 7)
    else:
        ms = median_ms(both_ways, device, 1, 5)
    print(json.dumps({**row, "ms": round(ms, 3), **peak_memory(device)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    args = parser.parse_args()
    for file in args.files:
        time_file(file, args.device)


if __name__ == "__main__":
    main()
