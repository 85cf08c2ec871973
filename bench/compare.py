#!/usr/bin/env python3
"""Runs a benchmark of flashgrad-bench beside PyTorch's, and prints how many times as fast flashgrad is.

Run it with a Python that has PyTorch, on a machine that is doing nothing else.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from operator import itemgetter
from pathlib import Path

from sides import Row, median_runs, prepared_together, print_table, rows_of

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
ZOO = ["llama", "speedrun", "experts", "gru", "vit", "resnet", "mamba", "kan"]
PORTED = ["unet", "tagger", "gat"]


def compare_step(args: argparse.Namespace) -> None:
    gpu = args.device == "cuda"
    mode = args.mode or ("graph" if gpu else "eager")
    if gpu and args.float32:
        sys.exit("--float32 is for the CPU")
    dtype = "float32" if args.float32 else "auto"
    changes = [f"--{flag}={value}" for flag in ("batch", "dropout") if (value := getattr(args, flag)) is not None]
    table = [["preset", "flashgrad, ms", f"PyTorch {mode}, ms", "speed-up", "flashgrad, MiB", "PyTorch, MiB"]]
    for preset in args.cases or (["baby", "gpt2"] if gpu else ["tiny"]):
        flags = ["--device", args.device, *changes]
        peer = partial(rows_of, sys.executable, HERE / "peers/gpt.py", preset, mode, *flags)
        peers = [peer] if gpu or args.float32 else [peer, partial(peer, "--bfloat16")]
        mine = partial(rows_of, args.bench, "step", preset, *flags, f"--dtype={dtype}", "--json")
        (ours,), *others = median_runs(args.repeats, itemgetter("step_ms"), mine, *peers)
        theirs = min((rows[0] for rows in others), key=itemgetter("step_ms"))
        their_dtype = "bfloat16" if gpu or theirs["bfloat16"] else "float32"
        times = [f"{ours['step_ms']:.2f} in {ours['dtype']}", f"{theirs['step_ms']:.2f} in {their_dtype}"]
        speed_up = f"{theirs['step_ms'] / ours['step_ms']:.2f}"
        table.append([preset, *times, speed_up, str(ours["peak_mib"]), str(theirs.get("peak_mib", ""))])
    print(f"{ours['device']}, PyTorch {theirs['torch']}\n")
    print_table(table)


def total_ms(row: Row) -> float:
    return float(row["fwd_ms"] + row["bwd_ms"])


def attention_case(row: Row) -> str:
    if "variant" in row:
        return str(row["variant"])
    dropout = f", dropout {row['dropout']}" if row["dropout"] else ""
    return " x ".join(map(str, row["shape"])) + (", causal" if row["causal"] else ", full") + dropout


def print_attention_ratios(ours: list[Row], theirs: list[Row], peer: str) -> None:
    """Forward plus backward, of the cases that both sides ran. Each takes the fastest peer whose name begins so."""
    slowest_first = sorted(theirs, key=total_ms, reverse=True)
    peers = {attention_case(row): row for row in slowest_first if row["peer"].startswith(peer)}
    pairs = [(row, peers[attention_case(row)]) for row in ours if attention_case(row) in peers]
    if not pairs:
        return
    ratios = [total_ms(b) / total_ms(a) for a, b in pairs]
    table = [["case", f"flashgrad {ours[0]['kernel']}, ms", "peer, ms", "speed-up", "peer"]]
    for pair, ratio in zip(pairs, ratios, strict=True):
        times = [f"{row['fwd_ms']:.3f} + {row['bwd_ms']:.3f}" for row in pair]
        table.append([attention_case(pair[0]), *times, f"{ratio:.2f}", pair[1]["peer"]])
    print(f"\n{ours[0]['device']}, PyTorch {theirs[0]['torch']}\n")
    print_table([*table, ["geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", ""]])


def compare_attention(args: argparse.Namespace) -> None:
    def ours(*words: str) -> list[Row]:
        return rows_of(args.bench, "attention", *words, "--device", args.device, "--json")

    def theirs(suite: str) -> list[Row]:
        return rows_of(sys.executable, HERE / "peers/attention.py", suite, "--device", args.device)

    gpu = args.device == "cuda"
    for suite in args.cases or ["plain", "variants", "memory"]:
        if suite == "plain":
            mine, peers = median_runs(args.repeats, total_ms, partial(ours, suite), partial(theirs, suite))
            print_attention_ratios(mine, peers, "cudnn" if gpu else "pytorch")
            if gpu:
                print_attention_ratios(mine, peers, "flash3")
                print_attention_ratios(ours(suite, "--kernel", "tensor-core"), peers, "flash2")
        elif suite == "variants" and gpu:
            with tempfile.TemporaryDirectory() as cache:  # empty, so that the first run compiles
                os.environ["FLASHGRAD_CACHE_DIR"] = cache
                new, cached = ours(suite, "--rounds", "1"), ours(suite)
                del os.environ["FLASHGRAD_CACHE_DIR"]
            peers = theirs(suite)
            print_attention_ratios(cached, peers, "flex")
            triton = [row for row in peers if row["peer"] == "flex-triton"]
            if triton != peers:
                print_attention_ratios(cached, triton, "flex")
            print()
            table = [["first call", "flashgrad, s", "from its cache, s", "flex, s"]]
            for rows in zip(new, cached, triton, strict=True):
                table.append([rows[0]["variant"], *(f"{row['first_call_s']:.2f}" for row in rows)])
            print_table(table)
        elif suite == "variants":
            ((base, *changed),) = median_runs(args.repeats, total_ms, partial(ours, "plain", suite))
            table = [["variant", "flashgrad, ms", "times plain causal"]]
            for row in changed:
                table.append([row["variant"], f"{total_ms(row):.1f}", f"{total_ms(row) / total_ms(base):.2f}"])
            print()
            print_table(table)
        else:
            short, long = ours(suite)
            peaks = ", ".join(f"{row['peak_mib']} MiB at length {row['shape'][2]}" for row in (short, long))
            print(f"\nPeak memory: {peaks}: {long['peak_mib'] / short['peak_mib']:.2f} times")


def compare_ops(args: argparse.Namespace) -> None:
    ours = partial(rows_of, args.bench, "ops", *args.cases, "--device", "cpu", "--json")
    with tempfile.NamedTemporaryFile("w") as cases:
        print(*map(json.dumps, ours()), sep="\n", file=cases, flush=True)
        theirs = partial(rows_of, sys.executable, HERE / "peers/ops.py", cases.name)
        mine, peers = median_runs(args.repeats, itemgetter("ms"), ours, theirs)
    ranked = sorted(((b["ms"] / a["ms"], a, b) for a, b in zip(mine, peers, strict=True)), key=itemgetter(0))
    table = [["op", "inputs", "flashgrad, ms", "PyTorch, ms", "speed-up"]]
    table += [[a["op"], a["inputs"], f"{a['ms']:.3f}", f"{b['ms']:.3f}", f"{ratio:.2f}"] for ratio, a, b in ranked]
    mean = statistics.geometric_mean(ratio for ratio, _, _ in ranked)
    print(f"PyTorch {peers[0]['torch']}\n")
    print_table([*table, [f"geometric mean of {len(ranked)}", "", "", "", f"{mean:.2f}"]])


def compare_zoo(args: argparse.Namespace) -> None:
    models = args.cases or ZOO
    if unknown := set(models) - set(ZOO + PORTED):
        sys.exit(f"the models are {', '.join(ZOO + PORTED)}, not {min(unknown)}")
    flags = ["--device", args.device]
    mode = ["--mode", args.mode] if args.mode else []
    peer = [sys.executable, HERE / "peers/zoo.py", "--on-request", *flags, *mode]
    pairs: list[tuple[Row, Row]] = []
    for start in range(0, len(models), args.jobs):
        group = models[start : start + args.jobs]
        ours = partial(rows_of, args.bench, "zoo", *group, *flags, "--json")
        with prepared_together([[*peer, model] for model in group]) as theirs:
            mine, peers = median_runs(args.repeats, itemgetter("step_ms"), ours, theirs)
        pairs += [(a, b) for a in mine for b in peers if a["model"] == b["model"]]
    table = [["model", "flashgrad, ms", "without fusion, ms", "speed-up", "PyTorch, ms", "speed-up"]]
    table[0] += ["flashgrad, MiB", "PyTorch, MiB", "flashgrad's first steps, s", "PyTorch's, s", "its mode"]
    for a, b in pairs:
        if a["parameters"] != b["parameters"] or a["loss"] is None:
            sys.exit(f"the two sides of {a['model']} differ: {a} and {b}")
        times = [
            a["step_ms"],
            a["unfused_ms"],
            a["unfused_ms"] / a["step_ms"],
            b["step_ms"],
            b["step_ms"] / a["step_ms"],
        ]
        others = [str(row.get(key, "")) for key in ("peak_mib", "first_steps_s") for row in (a, b)]
        table.append([a["model"], *(f"{value:.2f}" for value in times), *others, b["mode"]])
    if pairs:
        by_fusion = statistics.geometric_mean(a["unfused_ms"] / a["step_ms"] for a, _ in pairs)
        over_peer = statistics.geometric_mean(b["step_ms"] / a["step_ms"] for a, b in pairs)
        print(f"{a['device']}, {a['dtype']}, PyTorch {b['torch']}\n")
        means = [f"geometric mean of {len(pairs)}", "", "", f"{by_fusion:.2f}", "", f"{over_peer:.2f}"]
        print_table([*table, [*means, *[""] * 5]])
    if len(pairs) < len(models):
        sys.exit(f"PyTorch's side failed for {len(models) - len(pairs)} of the models")


def compare_sample(args: argparse.Namespace) -> None:
    if args.device == "cuda":
        script, flags = "greedy.py", ["--device", "cuda", *([] if args.mode == "eager" else ["--compile"])]
    else:
        script, flags = "generate.py", ["--types", "BF16", "--threads", str(CORES)]
    for folder in args.cases or sys.exit("sample needs a Hugging Face model's folder"):
        ours = partial(rows_of, args.bench, "sample", folder, "--device", args.device, "--json")
        theirs = partial(rows_of, sys.executable, HERE / "peers" / script, folder, *flags)
        (a,), (b,) = median_runs(args.repeats, itemgetter("tokens_per_s"), ours, theirs)
        table = [["tokens a second", f"flashgrad in {a['dtype']}", b["peer"], "speed-up"]]
        for label, key in (("prompt", "prompt_tokens_per_s"), ("new", "tokens_per_s")):
            table.append([label, str(a[key]), str(b[key]), f"{a[key] / b[key]:.2f}"])
        print(f"{folder} on {a['device']}\n")
        print_table(table)
        reading = f"{a['weights_mb']} MB of weights a token at {a['weights_gb_per_s']} GB/s"
        print(f"\nflashgrad reads {reading}; that is {a['share']} of the memory's {a['memory_gb_per_s']} GB/s\n")


def compare_bpe(args: argparse.Namespace) -> None:
    ours = partial(rows_of, args.bench, "bpe", *args.cases, "--json")
    theirs = partial(rows_of, sys.executable, HERE / "peers/bpe.py", *args.cases)
    table = [["text", "flashgrad, s", "tokenizers, s", "speed-up", "our tokens", "theirs"]]
    for a, b in zip(*median_runs(args.repeats, itemgetter("train_s"), ours, theirs), strict=True):
        times = [f"{value:.2f}" for value in (a["train_s"], b["train_s"], b["train_s"] / a["train_s"])]
        table.append([a["file"], *times, str(a["tokens"]), str(b["tokens"])])
    print_table(table)


def compare_lora(args: argparse.Namespace) -> None:
    batch = args.batch or (16 if args.device == "cuda" else 1)
    flags = ["--device", args.device, "--batch", batch]
    for folder in args.cases or sys.exit("lora needs a Hugging Face model's folder"):
        ours = partial(rows_of, args.bench, "lora", folder, *flags, "--json")
        theirs = partial(rows_of, sys.executable, HERE / "peers/lora.py", folder, *flags)
        (a,), peers = median_runs(args.repeats, itemgetter("step_ms"), ours, theirs)
        table = [["flashgrad, ms", "PEFT, ms", "speed-up", "flashgrad, MiB", "PEFT, MiB"]]
        for b in peers:
            times = [f"{row['step_ms']:.1f} in {row['dtype']}" for row in (a, b)]
            peaks = [str(row.get("peak_mib", "")) for row in (a, b)]
            table.append([*times, f"{b['step_ms'] / a['step_ms']:.2f}", *peaks])
        print(f"{folder} on {a['device']}, {batch} x 512 tokens, {peers[0]['peer']}\n")
        print_table(table)


def compare_recurrent(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as values:
        ours = partial(
            rows_of, args.bench, "recurrent", *args.cases, "--device", args.device, "--save", values, "--json"
        )

        def theirs() -> list[Row]:
            files = sorted(Path(values).iterdir(), key=lambda file: int(file.stem))
            return rows_of(sys.executable, HERE / "peers/recurrent.py", *files, "--device", args.device)

        mine, peers = median_runs(args.repeats, itemgetter("ms"), ours, theirs)
    table = [["shape", "flashgrad, ms", f"{peers[0]['peer']}, ms", "speed-up", "flashgrad, MiB", "peer, MiB"]]
    table[0].append("relative differences")
    for a, b in zip(mine, peers, strict=True):
        figures = [f"{a['ms']:.3f}", f"{b['ms']:.3f}", f"{b['ms'] / a['ms']:.2f}"]
        peaks = [str(row.get("peak_mib", "")) for row in (a, b)]
        differences = ", ".join(f"{name} {value:.0e}" for name, value in b["differences"].items())
        table.append([" x ".join(map(str, a["shape"])), *figures, *peaks, differences])
    print_table(table)


COMPARISONS = {
    "step": compare_step,
    "attention": compare_attention,
    "ops": compare_ops,
    "zoo": compare_zoo,
    "recurrent": compare_recurrent,
    "sample": compare_sample,
    "bpe": compare_bpe,
    "lora": compare_lora,
}


def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=COMPARISONS)
    parser.add_argument("cases", nargs="*", help="as for flashgrad-bench")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default, the GPU if PyTorch sees one")
    parser.add_argument("--bench", type=Path, default=HERE.parent / "build/bin/flashgrad-bench")
    parser.add_argument("--mode", choices=["eager", "compile", "graph"], help="step, zoo, sample: PyTorch's mode")
    parser.add_argument("--jobs", type=int, default=max(CORES // 2, 1), help="zoo: models to compile side by side")
    parser.add_argument("--batch", type=int, help="step, lora: in place of the usual one")
    parser.add_argument("--dropout", type=float, help="step: in place of the preset's")
    parser.add_argument("--float32", action="store_true", help="step: both sides in float32, not in their best dtype")
    parser.add_argument(
        "--repeats",
        type=int,
        default=3,
        help="runs of each side, of which the median counts; GPU variants, the forced kernel and memory get one",
    )
    args = parser.parse_args()
    if not args.bench.is_file():
        parser.error(f"{args.bench} does not exist; build it with ./run build")
    if args.repeats < 1 or args.jobs < 1:
        parser.error("--repeats and --jobs must be at least 1")
    args.device = args.device or default_device()
    # Otherwise PyTorch hands large tensors back to the system, and pays for their pages again each time.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 25), MALLOC_TRIM_THRESHOLD_=str(1 << 32))
    COMPARISONS[args.benchmark](args)


if __name__ == "__main__":
    main()
