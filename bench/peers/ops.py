#!/usr/bin/env python3
"""Times in PyTorch the cases in a file that `flashgrad-bench ops --json` wrote; prints one JSON line for each."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

ANGLES = torch.arange(256)[:, None, None] * 10000 ** (-torch.arange(0, 64, 2) / 64)
COSINES, SINES = ANGLES.cos(), ANGLES.sin()


def rotary(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * COSINES - second * SINES, first * SINES + second * COSINES], -1)


NAMES = vars(torch) | vars(F) | {"true": True, "rotary": rotary}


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
