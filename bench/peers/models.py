#!/usr/bin/env python3
"""Times in PyTorch, on the CPU, a training step of the models in bench/models.cpp; prints one JSON line for each."""

import json
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


class Gru(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.characters, self.head = nn.Embedding(128, width), nn.Linear(width, 128)
        self.from_input, self.from_state = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, ids: Tensor) -> Tensor:
        states: list[Tensor] = []
        for step in self.characters(ids).unbind(1):
            state = states[-1] if states else torch.zeros_like(step)
            x, h = self.from_input(step).chunk(3, -1), self.from_state(state).chunk(3, -1)
            states.append(torch.lerp((x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh(), state, (x[1] + h[1]).sigmoid()))
        logits: Tensor = self.head(torch.stack(states, 1))
        return logits


def time_model(name: str, model: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        rounds.append(1e3 * (time.perf_counter() - start) / 5)
    print(json.dumps({"model": name, "step_ms": statistics.median(rounds[1:]), "torch": torch.__version__}))


def main() -> None:
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
    resnet = nn.Sequential(
        convolution(1, 16, 3, 1), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )
    time_model("resnet", resnet, torch.randn(64, 1, 28, 28), torch.randint(10, (64,)))
    time_model("gru", Gru(), torch.randint(128, (1, 60)), torch.randint(128, (1, 60)))


if __name__ == "__main__":
    main()
