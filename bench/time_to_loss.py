#!/usr/bin/env python3
"""Trains a preset on several seeds, and prints how soon each reaches a validation loss. Other flags go to `train`.

The exit status is 1 if a seed never reaches it.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from sides import print_table, rows_of

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path)
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--loss", type=float, default=1.4697, help="by default, nanoGPT's on Tiny Shakespeare")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--gpt", type=Path, default=ROOT / "build/bin/flashgrad-gpt")
    args, others = parser.parse_known_args()
    train = [args.gpt, "train", "--preset", args.preset, "--data", args.text, *others]
    table = [["seed", f"from the device being ready to {args.loss}, s", "best loss", "from launch to exit, s"]]
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as run:
            began = time.monotonic()
            rows_of(*train, "--seed", seed, "--out", run)
            whole_s = time.monotonic() - began
            steps = map(json.loads, Path(run, "metrics.jsonl").read_text(encoding="utf-8").split("\n")[:-1])
        evaluations = [step for step in steps if "val_loss" in step]
        reached = next((f"{step['elapsed_s']:.2f}" for step in evaluations if step["val_loss"] <= args.loss), "never")
        table.append([str(seed), reached, f"{min(step['val_loss'] for step in evaluations):.4f}", f"{whole_s:.2f}"])
    print_table(table)
    sys.exit(1 if any("never" in row for row in table) else 0)


if __name__ == "__main__":
    main()
