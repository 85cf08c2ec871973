#!/usr/bin/env python3
"""Times in PyTorch the cases in a file that `flashgrad-bench ops --json` wrote; prints one JSON line for each."""

import json
import runpy
import sys
from pathlib import Path

import torch
from timing import median_ms
from torch import Tensor

function_of = runpy.run_path(str(Path(__file__).resolve().parents[2] / "tests/ops/table/in_pytorch.py"))["function_of"]


def make_input(description: str) -> Tensor:
    """As `random_input` in tests/ops/table/cases.cpp."""
    kind, _, sizes = description.partition("[")
    shape = json.loads("[" + sizes)
    if kind == "mask":
        return torch.rand(shape) < 0.5
    if kind.startswith("below"):
        return torch.randint(int(kind[5:]), shape)
    x = torch.rand(shape) + 0.5 if kind == "positive" else torch.rand(shape) if kind == "unit" else torch.randn(shape)
    return (x.mT.contiguous().mT if kind == "transposed" else x).requires_grad_(kind != "fixed")


def milliseconds(expression: str, description: str) -> float:
    inputs = [make_input(word) for word in description.split()]
    leaves = [x for x in inputs if x.requires_grad]
    forward = function_of(expression.replace("wide(", "("))  # in float32, `wide` would only cost PyTorch a call
    first = forward(*inputs)
    incoming = torch.randn(first.shape, dtype=first.dtype) if first.requires_grad else None

    def work() -> None:
        output = forward(*inputs)
        if incoming is not None:
            torch.autograd.grad(output, leaves, incoming)

    calls = min(max(int(2 / median_ms(work, "cpu", 1, 1)), 1), 100)
    return median_ms(work, "cpu", calls, 7)


def main() -> None:
    for line in Path(sys.argv[1]).read_text().splitlines():
        case = json.loads(line)
        print(json.dumps({"ms": milliseconds(case["pytorch"], case["inputs"]), "torch": torch.__version__}))


if __name__ == "__main__":
    main()
