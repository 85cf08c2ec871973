#!/usr/bin/env python3
"""Plots loss against time for runs of flashgrad-gpt: smoothed training loss as a line, validation losses as dots."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

SMOOTHING = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, whose names label the curves")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    parser.add_argument("--peer-seconds", type=float, help="marks how long PyTorch takes for the same work")
    args = parser.parse_args()

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.4), layout="constrained")
    for run in args.runs:
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        groups = [steps[first : first + SMOOTHING] for first in range(0, len(steps), SMOOTHING)]
        times = [statistics.mean(step["elapsed_s"] for step in group) for group in groups]
        losses = [statistics.mean(step["train_loss"] for step in group) for group in groups]
        (line,) = axes.plot(times, losses, label=run.name)
        evaluated = [step for step in steps if "val_loss" in step]
        axes.scatter([s["elapsed_s"] for s in evaluated], [s["val_loss"] for s in evaluated], color=line.get_color())
    if args.peer_seconds:
        axes.axvline(args.peer_seconds, color="gray", linestyle="--", label="PyTorch, 2,000 steps of tiny")
    axes.set(xscale="log", xlabel="seconds", ylabel="loss, nats a character")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.out, metadata={"Date": None} if args.out.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
