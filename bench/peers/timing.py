"""How the peers are timed, which is as bench/bench.h times flashgrad."""

import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def median_ms(work: Work, device: str, calls: int, rounds: int) -> float:
    """The time of one call: the median of `rounds` rounds of `calls` calls, after one round that is not counted."""
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        for _ in range(calls):
            work()
        wait(device)
        times.append(1e3 * (time.perf_counter() - began) / calls)
    return statistics.median(times[1:])


def captured(work: Work, calls: int = 1) -> Work:
    """Warms `work` up, and returns the replay of a CUDA graph of that many calls. The caller keeps its tensors alive.

    The peak of memory starts again with the recording, so that it leaves out what compiling and tuning took.
    """
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph, stream=side):
        for _ in range(calls):
            work()
    return graph.replay


def peak_memory(device: str) -> dict[str, int]:
    """Nothing for the CPU, where PyTorch keeps no count."""
    return {"peak_mib": torch.cuda.max_memory_allocated() >> 20} if device == "cuda" else {}
