"""What `./run card` checks, and in which order. card.py runs the checks and writes the report."""

import argparse
import importlib.util
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
Command = list[str | Path]

FIRST_TESTS = ("kernels", "attention")
# These take only a sample of their fused kernels, unless FLASHGRAD_TEST_THOROUGHLY is set.
SAMPLING_TESTS = ("fusion", "ops")
# Some tests run out of memory on purpose, which is an API error.
MEMCHECK = ["compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"]
MEMCHECK_FILTER = "--gtest_filter=*cuda*:-*gpu_only*:*MemoryStaysFlat*:*TakesMemoryLinear*"


@dataclass
class Check:
    name: str
    command: Command
    environment: dict[str, str] = field(default_factory=dict)
    left_out: str = ""  # why it cannot run here
    is_sharded: bool = False  # a GoogleTest program, of which several processes each take a share of the tests
    preparation: Command = field(default_factory=list)  # runs first, and must succeed
    folder: str | None = None  # where it runs, if not in the current one


@dataclass
class Benchmark:
    words: str  # of flashgrad-bench and compare.py; MODEL stands for a Hugging Face folder
    small: str  # what makes it small enough to emulate
    peer_needs: str = ""  # the modules that compare.py needs for it; empty if it has no peer


BENCHMARKS = [
    Benchmark("step", "tiny-fast --batch 1 --steps 1", "torch"),
    Benchmark("attention plain", "--shape 1x1x64x64 --rounds 1", "torch"),
    Benchmark("zoo", "vit --small --steps 1 --rounds 1", "torch"),
    Benchmark("attention variants", "--shape 1x1x64x64 --rounds 1", "torch"),
    Benchmark("recurrent", "small --rounds 1", "torch safetensors fla einops"),
    Benchmark("sample MODEL", "--prompt 2 --tokens 1 --memory-mb 1", "torch transformers"),
    Benchmark("lora MODEL", "--batch 1 --context 8 --steps 1", "torch transformers peft"),
    Benchmark("lora MODEL --items chat", "--batch 1 --steps 1"),
    Benchmark("settings", "attention=gated items=lines items=pairs --preset tiny-fast --batch 1 --steps 1"),
    Benchmark("parts", "tiny-fast --batch 1 --rounds 1"),
    Benchmark("zoo unet tagger gat", "--small --steps 1 --rounds 1", "torch"),
    Benchmark("sample", "tiny-fast --memory-mb 1"),
    Benchmark("rows", "--memory-mb 1 --rounds 1"),
    Benchmark("attention plain --kernel turing", "--shape 1x1x64x64 --rounds 1"),
    Benchmark("attention memory", "--shape 1x1x8x64"),
]
SMALL_RUN = "--preset tiny-fast --seeds 1 --loss 9 --steps 2 --batch 1 --eval-windows 1"


def output_of(*command: str | Path) -> str:
    """Empty if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def tests(args: argparse.Namespace) -> list[Check]:
    """The commands that ctest would run, without the test of this script."""
    label = "emulated" if args.emulated else "gpu"
    ctest: Command = ["ctest", "--test-dir", args.build]
    listed = output_of(*ctest, "-L", label, "-E", "^card$", "--show-only=json-v1")
    checks = []
    for test in json.loads(listed or '{"tests": []}')["tests"]:
        if "command" not in test:  # Its program is missing, which ctest will explain.
            checks.append(Check(test["name"], [*ctest, "-R", f"^{re.escape(test['name'])}$"]))
            continue
        properties = {each["name"]: each["value"] for each in test["properties"]}
        environment = dict(setting.split("=", 1) for setting in properties.get("ENVIRONMENT", []))
        limit: Command = ["timeout", str(properties["TIMEOUT"])] if "TIMEOUT" in properties else []
        folder = properties["WORKING_DIRECTORY"]
        is_sharded = Path(test["command"][0]).name.startswith("test-")
        command = [*limit, *test["command"], *(["--gtest_brief=1"] if is_sharded else [])]
        checks.append(Check(test["name"], command, environment, is_sharded=is_sharded, folder=folder))
    if not checks:
        sys.exit(f"card: {args.build} has no tests of the label {label}; ./run card builds them")
    return checks


def suite_of(test: Check) -> str:
    """The name without its label, as "gpt-model" for "gpt-model-gpu"."""
    return re.sub("-(gpu|emulated)$", "", test.name)


def thoroughly(test: Check) -> Check:
    environment = test.environment | {"FLASHGRAD_TEST_THOROUGHLY": "1"}
    return replace(test, name=f"{test.name}, thoroughly", environment=environment)


def memcheck(test: Check, args: argparse.Namespace) -> Check:
    """The caching allocator is off, so that memcheck sees where each tensor ends.

    It is not sharded, because compute-sanitizer fails on a shard with no test, which never starts CUDA.
    """
    missing = "" if shutil.which(MEMCHECK[0]) else f"{MEMCHECK[0]} is not on the PATH"
    return Check(
        f"memcheck {suite_of(test)}",
        [*MEMCHECK, test.command[0], "--gtest_brief=1", MEMCHECK_FILTER],
        {"FLASHGRAD_CUDA_CACHING": "0"},
        "the emulator guards memory itself" if args.emulated else missing,
        folder=test.folder,
    )


def lacks(modules: str) -> str:
    """Why this Python cannot import them all; empty if it can."""
    missing = [module for module in modules.split() if not importlib.util.find_spec(module)]
    return f"Python lacks {', '.join(missing)}" if missing else ""


def timing(name: str, each: Benchmark, program: Command, flags: Command, args: argparse.Namespace) -> Check:
    """Without --model, MODEL is a large Llama with random weights, which needs no download."""
    model = args.model or args.build / "random-llama"
    words: Command = [model if word == "MODEL" else word for word in each.words.split()]
    check = Check(f"{each.words}, {name}", [*program, *words, *flags, "--device", "cuda"])
    if model in words and not args.model:
        check.preparation = [sys.executable, ROOT / "bench/peers/random_llama.py", model]
        if obstacle := "a random one is too large to emulate" if args.emulated else lacks("torch transformers"):
            check.left_out = f"no --model was given, and {obstacle}"
    return check


def alone(args: argparse.Namespace) -> list[Check]:
    bench = args.build / "bin/flashgrad-bench"
    return [timing("alone", each, [bench], [*each.small.split()] if args.emulated else [], args) for each in BENCHMARKS]


def beside_peers(args: argparse.Namespace) -> list[Check]:
    if args.emulated:
        return []
    sees_gpu = output_of(sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())")
    compare: Command = [sys.executable, ROOT / "bench/compare.py"]
    flags: Command = ["--bench", args.build / "bin/flashgrad-bench", "--repeats", "1"]
    checks = []
    for each in BENCHMARKS:
        if each.peer_needs:
            obstacle = lacks(each.peer_needs) or ("" if sees_gpu else "PyTorch does not see the GPU")
            checks.append(replace(timing("beside its peer", each, compare, flags, args), left_out=obstacle))
    return checks


def time_to_loss(args: argparse.Namespace) -> Check:
    script: Command = [sys.executable, ROOT / "bench/time_to_loss.py", args.text]
    script += ["--gpt", args.build / "bin/flashgrad-gpt"]
    command = [*script, "--device", "cuda", *(SMALL_RUN.split() if args.emulated else [])]
    return Check("fast, time to a loss", command, left_out="" if args.text else "no --text was given")


def plan(args: argparse.Namespace) -> list[Check]:
    """Figures mean little if the main kernels are wrong. Peers that compile are slow, and memcheck is the slowest.

    Everything is also timed alone, so that a peer that fails or runs out of time does not cost flashgrad's own figure.
    """
    all_tests = sorted(tests(args), key=lambda test: suite_of(test) not in FIRST_TESTS)
    compared = beside_peers(args)
    checks = [
        *all_tests[: len(FIRST_TESTS)],
        *compared[:2],
        *all_tests[len(FIRST_TESTS) :],
        time_to_loss(args),
        *alone(args),
        *compared[2:],
        *(thoroughly(test) for test in all_tests if suite_of(test) in SAMPLING_TESTS),
        *(memcheck(test, args) for test in all_tests if Path(test.command[0]).name == f"test-{suite_of(test)}"),
    ]
    return [check for check in checks if re.search(args.only, check.name)]
