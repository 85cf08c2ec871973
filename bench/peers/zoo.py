#!/usr/bin/env python3
"""Times in PyTorch a training step of the models of `flashgrad-bench zoo`; prints one JSON line for each.

Modes: eager; compile (torch.compile); graph (torch.compile, the whole step in one CUDA graph).
The models are large on a GPU, under bfloat16 autocast, and small on the CPU, in float32.
"""

import argparse
import json
import sys
import time

import torch
import torch.nn.functional as F
from ported_models import Gat, Tagger, UNet
from timing import captured, default_device, median_ms, peak_memory, wait
from torch import Tensor, nn
from zoo_models import ExpertsBlock, GruBlock, Kan, Language, LlamaBlock, MambaBlock, SpeedrunBlock, Vit, resnet

MODELS = ["llama", "speedrun", "experts", "gru", "vit", "resnet", "mamba", "kan"]
PORTED = ["unet", "tagger", "gat"]
Task = tuple[nn.Module, Tensor, Tensor]  # a model, its inputs and its targets


def on_text(block: type, layers: int, width: int, batch: int, length: int, vocabulary: int, cap: float = 0) -> Task:
    inputs, targets = torch.randint(vocabulary, (2, batch, length))
    return Language(block, layers, width, length, vocabulary, cap), inputs, targets


def on_images(model: nn.Module, batch: int) -> Task:
    images = torch.randn(batch, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), images, torch.randint(10, (batch,))


class WithFixedInput(nn.Module):
    def __init__(self, model: nn.Module, second: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("second", second)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, self.second)


def denoising(width: int, batch: int, side: int) -> Task:
    images, noise = (torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last) for _ in range(2))
    model = WithFixedInput(UNet(width), torch.randint(1000, (batch,)))
    return model.to(memory_format=torch.channels_last), images, noise


def tagging(width: int, batch: int, length: int) -> Task:
    is_word = torch.arange(length) < torch.linspace(length / 4, length, batch)[:, None]
    ids, tags = torch.randint(1, 5000, (batch, length)), torch.randint(17, (batch, length))
    return Tagger(5000, width, 17), ids * is_word, torch.where(is_word, tags, -100)


def on_graph(nodes: int) -> Task:
    model = WithFixedInput(Gat(128, 8, 8, 7), torch.randint(nodes, (2, 5 * nodes)))
    return model, torch.randn(nodes, 128), torch.randint(7, (nodes,))


def make_task(name: str, is_large: bool) -> Task:
    def size(large: int, small: int) -> int:
        return large if is_large else small

    layers, width, batch, length, vocabulary = size(6, 2), size(512, 128), size(32, 8), size(512, 128), size(8192, 256)
    return {
        "llama": lambda: on_text(LlamaBlock, layers, width, batch, length, vocabulary),
        "speedrun": lambda: on_text(SpeedrunBlock, layers, width, batch, length, vocabulary, 30),
        "experts": lambda: on_text(ExpertsBlock, layers, width, batch, length, vocabulary),
        "gru": lambda: on_text(GruBlock, 1, width, 4 * batch, 32, 256),
        "vit": lambda: on_images(Vit(layers, size(384, 128)), size(256, 16)),
        "resnet": lambda: on_images(resnet(size(64, 16)), size(256, 16)),
        "mamba": lambda: on_text(MambaBlock, layers, width, 8, length, vocabulary),
        "kan": lambda: (
            Kan(layers, size(384, 128)),
            torch.randn(size(256, 16), 3, 32, 32),
            torch.randint(10, (size(256, 16),)),
        ),
        "unet": lambda: denoising(size(64, 32), size(128, 16), size(32, 16)),
        "tagger": lambda: tagging(size(256, 64), size(128, 32), 40),
        "gat": lambda: on_graph(size(200000, 3000)),
    }[name]()


def time_model(name: str, args: argparse.Namespace) -> None:
    gpu = args.device == "cuda"
    # The tagger reads its sentences' lengths on the host, which a CUDA graph cannot record.
    mode = args.mode or ("graph" if gpu and name != "tagger" else "compile")
    model, inputs, targets = (part.to(args.device) for part in make_task(name, gpu))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, capturable=mode == "graph")

    def plain_loss() -> Tensor:
        if targets.is_floating_point():
            return F.mse_loss(model(inputs), targets)
        return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    torch.compiler.reset()
    loss_of = plain_loss if mode == "eager" else torch.compile(plain_loss)

    def plain_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(args.device, torch.bfloat16, enabled=gpu):
            loss = loss_of()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    began = time.perf_counter()
    step = captured(plain_step) if mode == "graph" else plain_step
    step()
    wait(args.device)
    if gpu and mode != "graph":
        torch.cuda.reset_peak_memory_stats()
    row = {"model": name, "mode": mode, "torch": torch.__version__}
    row["parameters"] = sum(parameter.numel() for parameter in model.parameters())
    row["first_steps_s"] = round(time.perf_counter() - began, 1)

    def print_time() -> None:
        step_ms = round(median_ms(step, args.device, 5, 5), 3)
        print(json.dumps({**row, "step_ms": step_ms, **peak_memory(args.device)}), flush=True)

    if args.on_request:
        print(json.dumps(row), flush=True)
        for _ in sys.stdin:
            print_time()
    else:
        print_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default {', '.join(MODELS)}; or {', '.join(PORTED)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--mode", choices=["eager", "compile", "graph"], help="by default graph on a GPU, else compile")
    parser.add_argument("--on-request", action="store_true", help="say when ready, then time for each line of input")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS + PORTED):
        parser.error(f"the models are {', '.join(MODELS + PORTED)}, not {min(unknown)}")
    if args.mode == "graph" and args.device == "cpu":
        parser.error("--mode graph needs a GPU")
    torch.backends.cudnn.benchmark = True
    for name in args.models or MODELS:
        time_model(name, args)


if __name__ == "__main__":
    main()
