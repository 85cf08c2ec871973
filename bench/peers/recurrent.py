#!/usr/bin/env python3
"""Times the gated delta rule, forward plus backward, on what `flashgrad-bench recurrent --save FOLDER` wrote.

On a GPU it takes flash-linear-attention if that is installed, and otherwise transformers' chunked form.
"""

import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file


def peer(device: str) -> tuple[str, Callable[..., tuple[torch.Tensor, ...]]]:
    if device == "cuda" and importlib.util.find_spec("fla"):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return "flash-linear-attention", chunk_gated_delta_rule
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    return "transformers", torch_chunk_gated_delta_rule


def time_file(file: Path, device: str) -> None:
    name, rule = peer(device)
    stored = {key: x.transpose(1, 2).contiguous() for key, x in load_file(file, device).items()}  # time before heads
    inputs = [stored[f"input.{i}"].requires_grad_() for i in range(5)]
    times = []
    for _ in range(6):
        began = time.perf_counter()
        output = rule(*inputs)[0]
        gradients = torch.autograd.grad(output, inputs, stored["incoming"])
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - began))
    pairs = [(output.detach(), stored["output"]), *((x, stored[f"gradient.{i}"]) for i, x in enumerate(gradients))]
    difference = max(float((a - b).float().norm() / a.float().norm()) for a, b in pairs)
    print(json.dumps({"peer": name, "ms": statistics.median(times[1:]), "difference": difference}), flush=True)


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).iterdir(), key=lambda each: int(each.stem)):
        time_file(path, sys.argv[2])
