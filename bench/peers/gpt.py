#!/usr/bin/env python3
"""Times one GPT training step (forward, backward, clip, AdamW) in PyTorch; prints one JSON line.

Modes: eager; compile (torch.compile); graph (torch.compile, the whole step in one CUDA graph).
On a GPU it runs under bf16 autocast with cuDNN attention preferred; on a CPU in float32, unless --bfloat16.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import captured, median_ms, wait
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# layers, heads, width, context, batch, vocabulary, dropout; no biases, tied embeddings, tanh GELU
PRESETS = {
    "tiny": (4, 4, 128, 64, 12, 65, 0.0),
    "baby": (6, 6, 384, 256, 64, 65, 0.2),
    "gpt2": (12, 12, 768, 1024, 32, 50304, 0.0),
}


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (p.unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout)
        x = x + F.dropout(self.mix(heads.transpose(1, 2).flatten(2)), self.dropout)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh")), self.dropout)


class Model(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, context: int, vocabulary: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.blocks(F.dropout(F.embedding(ids, self.tokens) + self.positions, self.dropout))
        return F.cross_entropy(F.linear(self.norm(x), self.tokens).flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=PRESETS)
    parser.add_argument("mode", choices=["eager", "compile", "graph"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=10, help="steps in each of five timed rounds")
    parser.add_argument("--bfloat16", action="store_true", help="mixed precision on a CPU too, as always on a GPU")
    parser.add_argument("--batch", type=int, help="in place of the preset's")
    parser.add_argument("--dropout", type=float, help="in place of the preset's")
    args = parser.parse_args()
    layers, heads, width, context, batch, vocabulary, dropout = PRESETS[args.preset]
    batch, dropout = args.batch or batch, dropout if args.dropout is None else args.dropout
    gpu = args.device == "cuda"
    mixed = gpu or args.bfloat16

    began = time.perf_counter()
    model = Model(layers, heads, width, context, vocabulary, dropout).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, capturable=args.mode == "graph")
    loss_of: Callable[[Tensor, Tensor], Tensor] = model if args.mode == "eager" else torch.compile(model)
    ids, targets = torch.randint(vocabulary, (2, batch, context), device=args.device)
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def plain_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(args.device, torch.bfloat16, enabled=mixed), sdpa_kernel(order, set_priority=gpu):
            loss = loss_of(ids, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    step = captured(plain_step) if args.mode == "graph" else plain_step
    step()
    wait(args.device)
    first_step = time.perf_counter() - began

    ms = median_ms(step, args.device, args.steps, 5)
    figures: dict[str, float] = {"step_ms": round(ms, 3), "tokens_per_s": round(1e3 * batch * context / ms)}
    figures["first_step_s"] = round(first_step, 1)
    if gpu:
        figures["peak_mib"] = torch.cuda.max_memory_allocated() >> 20
    print(json.dumps({**vars(args), "torch": torch.__version__, **figures}))


if __name__ == "__main__":
    main()
