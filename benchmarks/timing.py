"""The timer and the result table of all benchmarks."""

import argparse
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class BenchmarkRow:
    """The time of one `task` in chunkseg and in a `peer`, measured in the same run."""

    task: str
    peer: str
    chunkseg_s: float
    peer_s: float
    target_ratio: float | None = None
    note: str = ""


def measure_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Call `function` repeatedly, and return the shortest wall time."""
    durations_s = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - start)
    return min(durations_s)


def print_table(rows: Iterable[BenchmarkRow]) -> None:
    """Print `rows` as Markdown. The ratio is the peer's time divided by chunkseg's."""
    print("| Work | Peer | chunkseg (s) | Peer (s) | Ratio | Target | Note |\n" + "| --- " * 7 + "|")
    for row in rows:
        ratio = row.peer_s / row.chunkseg_s
        target = ""
        if row.target_ratio is not None:
            target = f"{row.target_ratio:g}×" + (", missed" if ratio < row.target_ratio else "")
        cells = [
            row.task,
            row.peer,
            f"{row.chunkseg_s:.3g}",
            f"{row.peer_s:.3g}",
            f"{ratio:.2f}×",
            target,
            row.note,
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def run_benchmark(measure_rows: Callable[[Path], Iterable[BenchmarkRow]]) -> None:
    """Call `measure_rows` with the data directory from the command line, and print the table."""
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="the directory of real scans")
    print_table(measure_rows(parser.parse_args().data.resolve()))
