#!/usr/bin/env python3
"""Times in PyTorch the cases in a file that `flashgrad-bench ops --json` wrote; prints one JSON line for each."""

import json
import statistics
import sys
import time
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

ANGLES = torch.arange(256)[:, None, None] * 10000 ** (-torch.arange(0, 64, 2) / 64)
COSINES, SINES = ANGLES.cos(), ANGLES.sin()


def rotary(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * COSINES - second * SINES, first * SINES + second * COSINES], -1)


def cached_attention(qkv: Tensor, heads: int, stored: Tensor, position: int) -> Tensor:
    q, k, v = qkv.transpose(1, 2).split([heads, stored.size(2), stored.size(2)], 1)
    stored[0, :, :, position : position + 1], stored[1, :, :, position : position + 1] = k, v
    keys, values = stored[:, :, :, : position + 1]
    return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True).transpose(1, 2)


@cache
def layer_of(kind: str, size: int, hidden: int, directions: int) -> nn.Module:
    return getattr(nn, kind)(size, hidden, batch_first=True, bidirectional=directions == 2)


@cache
def cells_of(kind: str, size: int, hidden: int, directions: int) -> nn.ModuleList:
    return nn.ModuleList(getattr(nn, kind + "Cell")(size, hidden) for _ in range(directions))


def layer_pass(kind: str, directions: int, x: Tensor, incoming: Tensor, last_steps: Tensor | None) -> Tensor:
    """Forward and backward through a fused recurrent layer, on packed sequences if they have lengths."""
    layer = layer_of(kind, x.size(2), incoming.size(2) // directions, directions)
    if last_steps is None:
        output = layer(x)[0]
    else:
        packed = pack_padded_sequence(x, last_steps + 1, batch_first=True, enforce_sorted=False)
        output = pad_packed_sequence(layer(packed)[0], batch_first=True, total_length=x.size(1))[0]
    return torch.autograd.grad(output, [x, *layer.parameters()], incoming)[0]


def cells_pass(kind: str, directions: int, x: Tensor, incoming: Tensor, last_steps: Tensor | None) -> Tensor:
    """The same as a loop over cells, in which a row keeps its state past its end."""
    hidden = incoming.size(2) // directions
    cells = cells_of(kind, x.size(2), hidden, directions)
    counts = None if last_steps is None else torch.arange(x.size(1))[:, None, None] <= last_steps[:, None]
    steps, halves = x.unbind(1), []
    for direction, cell in enumerate(cells):
        state = [x.new_zeros(len(x), hidden)] * (2 if kind == "LSTM" else 1)
        outputs = list(steps)
        for t in reversed(range(len(steps))) if direction else range(len(steps)):
            after = cell(steps[t], state) if kind == "LSTM" else [cell(steps[t], state[0])]
            state = (
                after if counts is None else [new.where(counts[t], old) for new, old in zip(after, state, strict=True)]
            )
            outputs[t] = state[0]
        halves.append(torch.stack(outputs, 1))
    output = torch.cat(halves, 2) if directions == 2 else halves[0]
    output = output if counts is None else output * counts.transpose(0, 1)
    return torch.autograd.grad(output, [x, *cells.parameters()], incoming)[0]


NAMES = vars(torch) | vars(F) | {"true": True, "rotary": rotary}
NAMES |= {"layer_pass": layer_pass, "cells_pass": cells_pass, "cached_attention": cached_attention}


def make_input(description: str) -> Tensor:
    kind, _, sizes = description.partition("[")
    shape = json.loads("[" + sizes)
    if kind == "mask":
        return torch.rand(shape) < 0.5
    if kind.startswith("below"):
        return torch.randint(int(kind[5:]), shape)
    x = torch.rand(shape) + 0.5 if kind == "positive" else torch.rand(shape) if kind == "unit" else torch.randn(shape)
    return (x.mT.contiguous().mT if kind == "turned" else x).requires_grad_(kind != "fixed")


def milliseconds(expression: str, description: str) -> float:
    inputs = [make_input(word) for word in description.split()]
    leaves = [x for x in inputs if x.requires_grad]
    forward = eval("lambda a, b=None, c=None, d=None: " + expression, NAMES)
    first = forward(*inputs)
    incoming = torch.randn(first.shape, dtype=first.dtype) if first.requires_grad else None

    def time_calls(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            output = forward(*inputs)
            if incoming is not None:
                torch.autograd.grad(output, leaves, incoming)
        return 1e3 * (time.perf_counter() - start) / calls

    time_calls(1)
    calls = min(max(int(2 / time_calls(1)), 1), 100)
    return statistics.median([time_calls(calls) for _ in range(8)][1:])


def main() -> None:
    for line in Path(sys.argv[1]).read_text().splitlines():
        case = json.loads(line)
        print(json.dumps({"ms": milliseconds(case["pytorch"], case["inputs"]), "torch": torch.__version__}))


if __name__ == "__main__":
    main()
