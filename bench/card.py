#!/usr/bin/env python3
"""Runs the GPU tests, memcheck and the comparisons, the most telling first, and writes one report.

The same command goes on where it stopped. The peers run if this Python has a PyTorch that sees the GPU.
"""

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FORMAT = 1
KEPT_CHARACTERS = 20_000
FIRST_TESTS = ("kernels", "attention")
MEMCHECK = ["compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"]
MEMCHECK_FILTER = "--gtest_filter=*cuda*:-*gpu_only*:*MemoryStaysFlat*:*TakesMemoryLinear*"


@dataclass
class Benchmark:
    words: str  # of flashgrad-bench and compare.py; MODEL stands for --model
    small: str  # what makes it small enough to emulate
    needs: str | None = "torch"  # the modules that compare.py needs for it; None if it has no comparison


BENCHMARKS = [
    Benchmark("step", "tiny-fast --batch 1 --steps 1"),
    Benchmark("attention plain", "--shape 1x1x64x64 --rounds 1"),
    Benchmark("attention variants", "--shape 1x1x64x64 --rounds 1"),
    Benchmark("settings", "attention=gated items=lines --preset tiny-fast --batch 1 --steps 1", needs=""),
    Benchmark("sample", "tiny-fast --memory-mb 1", needs=None),
    Benchmark("sample MODEL", "--prompt 2 --tokens 1 --memory-mb 1", needs="torch transformers"),
    Benchmark("lora MODEL", "--batch 1 --context 8 --steps 1", needs="torch transformers peft"),
    Benchmark("attention plain --kernel turing", "--shape 1x1x64x64 --rounds 1", needs=None),
    Benchmark("attention memory", "--shape 1x1x8x64"),
    Benchmark("zoo", "vit --small --steps 1 --rounds 1"),
    Benchmark("recurrent", "small --rounds 1", needs="torch safetensors fla einops"),
]
SMALL_RUN = "--preset tiny-fast --seeds 1 --loss 9 --steps 2 --batch 1 --eval-windows 1"


@dataclass
class Check:
    name: str
    command: list[Any]
    environment: dict[str, str] = field(default_factory=dict)
    left_out: str = ""  # why it cannot run here


def output_of(*command: str | Path) -> str:
    """Empty if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def describe_machine(emulated: bool) -> dict[str, str]:
    if emulated:
        gpu, driver = "EMULATED, at small sizes: no time below says anything of a GPU", "none"
    else:
        listed = output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
        if not listed:
            sys.exit("card: nvidia-smi finds no GPU; --emulated tries the checks without one")
        gpu, driver = listed.splitlines()[0].rsplit(", ", 1)
    commit = output_of("git", "describe", "--always", "--dirty", "--abbrev=12") or "unknown"
    return {"card": gpu, "driver": driver, "commit": commit}


def tests(args: argparse.Namespace) -> list[Check]:
    label = "emulated" if args.emulated else "gpu"
    ctest = ["ctest", "--test-dir", args.build]
    chosen = ["-L", label, "-E", "^card$"]  # that one tests this script
    listed = json.loads(output_of(*ctest, *chosen, "--show-only=json-v1") or '{"tests": []}')["tests"]
    if not listed:
        sys.exit(f"card: {args.build} has no tests of the label {label}; ./run card builds them")
    return [Check(t["name"], [*ctest, "--output-on-failure", "-R", f"^{re.escape(t['name'])}$"]) for t in listed]


def memchecks(args: argparse.Namespace) -> list[Check]:
    missing = "" if shutil.which(MEMCHECK[0]) else f"{MEMCHECK[0]} is not on the PATH"
    return [
        Check(
            f"memcheck {name}",
            [*MEMCHECK, args.build / f"tests/test-{name}", MEMCHECK_FILTER],
            {"FLASHGRAD_CUDA_CACHING": "0"},
            "the emulator guards memory itself" if args.emulated else missing,
        )
        for name in ("kernels", "ops", "attention", "variants")
    ]


def usable_modules() -> set[str]:
    """Those that the peers need and this Python has. PyTorch counts only if it sees the GPU."""
    wanted = {module for each in BENCHMARKS for module in (each.needs or "").split()}
    found = {module for module in wanted if importlib.util.find_spec(module)}
    sees_gpu = "torch" in found and output_of(sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())")
    return found if sees_gpu else set()


def benchmarks(args: argparse.Namespace) -> list[Check]:
    bench = args.build / "bin/flashgrad-bench"
    modules = set() if args.emulated else usable_modules()
    checks = []
    for each in BENCHMARKS:
        words = [args.model if word == "MODEL" else word for word in each.words.split()]
        words += [*(each.small.split() if args.emulated else []), "--device", "cuda"]
        no_model = "no --model was given" if None in words else ""
        if not args.emulated and each.needs is not None and modules.issuperset(each.needs.split()):
            name = f"{each.words}, beside {'its peer' if each.needs else 'the plain step'}"
            command = [sys.executable, ROOT / "bench/compare.py", *words, "--bench", bench, "--repeats", "1"]
        else:
            name, command = f"{each.words}, alone", [bench, *words]
        checks.append(Check(name, command, left_out=no_model))
    return checks


def time_to_loss(args: argparse.Namespace) -> Check:
    script = [sys.executable, ROOT / "bench/time_to_loss.py", args.text, "--gpt", args.build / "bin/flashgrad-gpt"]
    command = [*script, "--device", "cuda", *(SMALL_RUN.split() if args.emulated else [])]
    return Check("fast, time to a loss", command, left_out="" if args.text else "no --text was given")


def plan(args: argparse.Namespace) -> list[Check]:
    """Figures mean little if the main kernels are wrong. Peers that compile are slow, and memcheck is the slowest."""
    all_tests = tests(args)
    first = [test for test in all_tests if test.name.rsplit("-", 1)[0] in FIRST_TESTS]
    others = [test for test in all_tests if test not in first]
    timed = benchmarks(args)
    checks = [*first, *timed[:2], *others, time_to_loss(args), *timed[2:], *memchecks(args)]
    return [check for check in checks if re.search(args.only, check.name)]


def run(check: Check, seconds: float) -> dict[str, Any]:
    if check.left_out:
        return {"result": f"left out: {check.left_out}"}
    words = [str(word) for word in check.command]
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | check.environment
        process = subprocess.Popen(words, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            result = "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            result = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        output = log.read()[-KEPT_CHARACTERS:]
    if result == "passed" and "***Skipped" in output:  # ctest counts that as success
        result = "FAILED"
    return {"result": result, "seconds": round(time.monotonic() - began), "output": output}


def report(state: dict[str, Any]) -> str:
    lines = ["# flashgrad on a GPU", "", *(f"- {key}: {value}" for key, value in state["machine"].items())]
    lines += ["", "| check | result | s |", "| --- | --- | --- |"]
    lines += [f"| {name} | {done['result']} | {done.get('seconds', '')} |" for name, done in state["checks"].items()]
    for name, done in state["checks"].items():
        if done.get("output"):
            printable = "".join(c if c.isprintable() or c == "\n" else " " for c in done["output"])
            lines += ["", f"## {name}", "", *(f"    {line}" for line in printable.splitlines())]
    return "\n".join(lines) + "\n"


def save(state: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (("state.json", json.dumps(state)), ("report.md", report(state))):
        (folder / "partial").write_text(text, encoding="utf-8")
        (folder / "partial").replace(folder / name)


def load(folder: Path, machine: dict[str, str]) -> dict[str, Any]:
    fresh = {"format": FORMAT, "machine": machine, "checks": {}}
    if not (folder / "state.json").exists():
        return fresh
    try:
        state: dict[str, Any] = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        if state["format"] == FORMAT and state["machine"] == machine:
            return state
    except (ValueError, KeyError, TypeError):
        sys.exit(f"card: {folder / 'state.json'} is damaged; choose another --out")
    sys.exit(f"card: {folder} holds the results of another GPU, driver or commit; choose another --out")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run card", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="for the checks, after the build (30)")
    parser.add_argument("--out", type=Path, default=Path("runs/card"), help="the report's folder (runs/card)")
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for the checks' names")
    parser.add_argument("--text", type=Path, help="also trains the preset `fast` on this, with three seeds")
    parser.add_argument("--model", type=Path, help="also times generation and LoRA on this Hugging Face folder")
    parser.add_argument("--emulated", action="store_true", help="on the emulator, at small sizes")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a build with the tests")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running check ends too
    if args.emulated:
        folder = args.build.resolve() / "emulated"
        os.environ.update(LD_LIBRARY_PATH=str(folder), FLASHGRAD_CACHE_DIR=str(folder / "cache"))
    state = load(args.out, describe_machine(args.emulated))
    results = state["checks"]

    checks = plan(args)
    if not checks:
        sys.exit(f"card: no check's name matches {args.only.pattern}")
    for check in checks:
        results.setdefault(check.name, {"result": "not run"})
    waiting = [check for check in checks if results[check.name]["result"] not in ("passed", "FAILED")]
    save(state, args.out)
    # One that ran out of time goes last, so that a hang cannot hold up the others again.
    for check in sorted(waiting, key=lambda each: results[each.name]["result"] == "out of time"):
        if (seconds := deadline - time.monotonic()) <= 0:
            break
        results[check.name] = run(check, seconds)
        print(f"{check.name}: {results[check.name]['result']}", flush=True)
        save(state, args.out)

    outcomes = [results[check.name]["result"] for check in checks]
    failed, unfinished = outcomes.count("FAILED"), outcomes.count("not run") + outcomes.count("out of time")
    print(f"{outcomes.count('passed')} passed, {failed} failed, {unfinished} to go: {args.out / 'report.md'}")
    sys.exit(1 if failed else 3 if unfinished else 0)


if __name__ == "__main__":
    main()
