#!/usr/bin/env python3
"""Runs the GPU tests, memcheck and the comparisons, the most telling first, and writes one report.

The same command goes on where it stopped. The peers run if this Python has a PyTorch that sees the GPU.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from card_checks import ROOT, Check, Command, output_of, plan

FORMAT = 1
KEPT_CHARACTERS = 20_000
SKIPPED = 77  # the status of a test program that ran no test
MIB_PER_SHARD = 8192  # for the largest tests, whose offsets pass 31 bits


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


def usual_jobs() -> int:
    """A shard for each core, as far as the smallest GPU's memory goes."""
    listed = output_of("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    by_memory = [max(int(mib) // MIB_PER_SHARD, 1) if mib.isdigit() else 1 for mib in listed.splitlines()]
    return min([len(os.sched_getaffinity(0)), *by_memory])


def kill(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_together(
    command: Command, environments: list[dict[str, str]], deadline: float, folder: str | None = None
) -> tuple[str, str]:
    """Runs the command once in each environment, side by side. Returns the result, and what they printed."""
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in environments]
        processes = []
        for environment, log in zip(environments, logs, strict=True):
            process = subprocess.Popen(
                command, cwd=folder, stdout=log, stderr=log, env=os.environ | environment, start_new_session=True
            )
            stack.callback(kill, process)
            processes.append(process)
        try:
            statuses = {process.wait(deadline - time.monotonic()) for process in processes}
            # A shard may have nothing to run. If none has, the GPU cannot be used, which is no success.
            result = "passed" if statuses - {SKIPPED} == {0} else "FAILED"
        except subprocess.TimeoutExpired:
            result = "out of time"
        # The report keeps only the end of the output, so that is where failures go.
        output = ""
        for _, log in sorted(zip(processes, logs, strict=True), key=lambda each: each[0].poll() not in (0, SKIPPED)):
            log.seek(0)
            output += log.read()
    return result, output


def run(check: Check, jobs: int, deadline: float) -> dict[str, Any]:
    if check.left_out:
        return {"result": f"left out: {check.left_out}"}
    began = time.monotonic()
    shards = [{"GTEST_TOTAL_SHARDS": str(jobs), "GTEST_SHARD_INDEX": str(index)} for index in range(jobs)]
    environments = [check.environment | shard for shard in shards] if check.is_sharded else [check.environment]
    result, output = run_together(check.preparation, [{}], deadline) if check.preparation else ("passed", "")
    if result == "passed":
        result, output = run_together(check.command, environments, deadline, check.folder)
    return {"result": result, "seconds": round(time.monotonic() - began), "output": output[-KEPT_CHARACTERS:]}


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
    parser.add_argument("--model", type=Path, help="a Hugging Face chat model, for generation and LoRA (a random one)")
    parser.add_argument("--jobs", type=int, default=usual_jobs(), help="shards of each test program (%(default)s)")
    parser.add_argument("--emulated", action="store_true", help="on the emulator, at small sizes")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a build with the tests")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    args.build = args.build.resolve()
    deadline = time.monotonic() + 60 * args.minutes
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running check ends too
    if args.emulated:
        folder = args.build / "emulated"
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
        if time.monotonic() >= deadline:
            break
        results[check.name] = run(check, args.jobs, deadline)
        print(f"{check.name}: {results[check.name]['result']}", flush=True)
        save(state, args.out)

    outcomes = [results[check.name]["result"] for check in checks]
    failed, unfinished = outcomes.count("FAILED"), outcomes.count("not run") + outcomes.count("out of time")
    print(f"{outcomes.count('passed')} passed, {failed} failed, {unfinished} to go: {args.out / 'report.md'}")
    sys.exit(1 if failed else 3 if unfinished else 0)


if __name__ == "__main__":
    main()
