#!/usr/bin/env python3
"""Times PyTorch's attention on the shapes of `flashgrad-bench attention`: bfloat16 on a GPU, float32 on the CPU.

Prints one JSON object a line. GPU times are medians of CUDA-graph replays, so no Python overhead counts.
FLOPs: forward 4*B*H*T*T*D times the unmasked share; backward 2.5 times that.
"""

import argparse
import importlib.util
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import captured, median_ms
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Dims = tuple[int, int, int, int]  # batch, heads, length, head size

# Each with whether it is causal, and its dropout.
GPU_SHAPES: list[tuple[Dims, bool, float]] = [
    ((64, 6, 256, 64), True, 0.2),
    ((64, 6, 256, 64), True, 0.0),
    ((16, 12, 1024, 64), True, 0.0),
    ((4, 32, 4096, 64), True, 0.0),
    ((4, 16, 4096, 128), True, 0.0),
    ((4, 16, 4096, 128), False, 0.0),
    ((1, 16, 16384, 128), True, 0.0),
]
CPU_SHAPES: list[tuple[Dims, bool, float]] = [((2, 8, 1024, 64), True, 0.0)]
GPU_BACKENDS = {"flash2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
CPU_BACKENDS = {"pytorch": SDPBackend.FLASH_ATTENTION}
ROUNDS = 15


def gpu_median_ms(work: Callable[[], object], inner: int = 5, replays: int = 4) -> float:
    return median_ms(captured(work, inner), "cuda", replays, ROUNDS) / inner


def measure(labels: dict[str, Any], attend: Callable[..., Any], dims: Dims, share: float, device: str) -> None:
    gpu = device == "cuda"
    q, k, v, dout = (torch.randn(dims, device=device, dtype=torch.bfloat16 if gpu else torch.float32) for _ in range(4))
    inputs = [x.requires_grad_() for x in (q, k, v)]

    def both_ways() -> None:
        torch.autograd.grad(attend(*inputs), inputs, dout)

    began = time.perf_counter()
    both_ways()
    if gpu:
        torch.cuda.synchronize()
    first_call = time.perf_counter() - began
    timed = gpu_median_ms if gpu else partial(median_ms, device="cpu", calls=1, rounds=ROUNDS)
    forward = timed(lambda: attend(*inputs))
    backward = timed(both_ways) - forward
    gflop = 4e-9 * q.numel() * dims[2] * share
    decimals = None if gpu else 3
    figures = {
        "fwd_ms": round(forward, 4),
        "bwd_ms": round(backward, 4),
        "fwd_tflops": round(gflop / forward, decimals),
        "bwd_tflops": round(2.5 * gflop / backward, decimals),
        "first_call_s": round(first_call, 3),
    }
    print(json.dumps({**labels, "shape": dims, **figures, "torch": torch.__version__}), flush=True)


def flash3(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """FlashAttention-3, which has no dropout, and takes time before heads."""
    from flash_attn_interface import flash_attn_func

    result = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal)
    output: Tensor = result[0] if isinstance(result, tuple) else result  # early releases add the log-sum-exp
    return output.transpose(1, 2)


def plain(device: str) -> None:
    shapes, backends = (GPU_SHAPES, GPU_BACKENDS) if device == "cuda" else (CPU_SHAPES, CPU_BACKENDS)
    for dims, causal, dropout in shapes:
        attend = partial(F.scaled_dot_product_attention, is_causal=causal, dropout_p=dropout)
        for name, backend in backends.items():
            with sdpa_kernel(backend):
                labels = {"peer": name, "causal": causal, "dropout": dropout}
                measure(labels, attend, dims, 0.5 if causal else 1.0, device)
        if device == "cuda" and not dropout and importlib.util.find_spec("flash_attn_interface"):
            labels = {"peer": "flash3", "causal": causal, "dropout": dropout}
            measure(labels, partial(flash3, causal=causal), dims, 0.5 if causal else 1.0, device)


def variants() -> None:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    dims = (4, 16, 4096, 128)
    heads, length = dims[1], dims[2]
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    index = torch.arange(length, device="cuda")
    document = index // 700

    def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return i >= j

    cases: dict[str, tuple[Callable[..., Tensor] | None, Callable[..., Tensor]]] = {
        "causal": (None, causal),
        "alibi": (lambda s, b, h, i, j: s + slopes[h] * (j - i), causal),
        "softcap": (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), causal),
        "window1024": (None, lambda b, h, i, j: (i >= j) & (i - j < 1024)),
        "documents700": (None, lambda b, h, i, j: (i >= j) & (document[i] == document[j])),
    }
    for name, (score, mask) in cases.items():
        blocks = create_block_mask(mask, None, None, length, length)
        share = mask(0, 0, index[:, None], index[None, :]).float().mean().item()
        for peer, options in {"flex-triton": None, "flex-flash": {"BACKEND": "FLASH"}}.items():
            torch.compiler.reset()
            flex = torch.compile(flex_attention, dynamic=False)
            attend = partial(flex, score_mod=score, block_mask=blocks, kernel_options=options)
            try:
                measure({"peer": peer, "variant": name}, attend, dims, share, "cuda")
            except Exception as error:
                if options is None:
                    raise
                # It needs FlashAttention-4, and does not take every GPU or variant.
                print(f"{peer} cannot run {name}: {str(error).splitlines()[0]}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["plain", "variants"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.suite == "plain":
        plain(args.device)
    elif args.device == "cuda":
        variants()
    else:
        parser.error("variants needs a GPU: FlexAttention has no backward pass on the CPU")


if __name__ == "__main__":
    main()
