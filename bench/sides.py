"""Runs the sides of a comparison, each of which prints a JSON object for each case, and prints tables."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Row = dict[str, Any]


def rows_of(*command: object) -> list[Row]:
    """The JSON lines that a command prints."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{' '.join(words)} failed with status {done.returncode}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def print_table(rows: list[list[str]]) -> None:
    """In Markdown, with the first row as its headings."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def median_runs(repeats: int, cost: Callable[[Row], float], *sides: Callable[[], list[Row]]) -> list[list[Row]]:
    """For each side, each row from the run in which its cost was the median.

    The sides alternate, so that a drift in the machine's speed reaches all of them.
    """
    rounds = [[side() for side in sides] for _ in range(repeats)]
    return [
        [sorted(rows, key=cost)[(repeats - 1) // 2] for rows in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]


def next_row(process: "subprocess.Popen[str]") -> Row | None:
    """None if the process ends first."""
    assert process.stdout
    return next((json.loads(line) for line in process.stdout if line.startswith("{")), None)


@contextmanager
def prepared_together(commands: list[list[object]]) -> Iterator[Callable[[], list[Row]]]:
    """A side whose processes get ready at the same time, and are then timed one by one, with the others idle.

    Each prints a row when it is ready, and another for each line that it reads. One that fails to get ready is left
    out, so that the others' work is not lost.
    """

    def ask(process: "subprocess.Popen[str]") -> Row:
        print(file=process.stdin, flush=True)
        return next_row(process) or sys.exit(f"{process.args!r} failed with status {process.wait()}")

    with ExitStack() as stack:
        processes = []
        for command in commands:
            words = [str(word) for word in command]
            process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
        ready = [process for process in processes if next_row(process)]
        yield lambda: [ask(process) for process in ready]
