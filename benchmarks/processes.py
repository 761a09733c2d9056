"""The time and memory of a whole command, from the start of its process to its exit."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class ResourceUsage:
    """Times and peak resident memory. The client's process includes the scheduler of a local cluster."""

    wall_s: float
    cpu_s: float
    client_mb: float
    worker_mb: float

    def __str__(self) -> str:
        return (
            f"{self.wall_s:.0f} s, {self.cpu_s:.0f} CPU s, "
            f"{self.client_mb:.0f} MB in the client, {self.worker_mb:.0f} MB in a worker"
        )


def measure_command(*arguments: object, workers: Sequence[psutil.Process] = ()) -> ResourceUsage:
    """Run chunkseg with `arguments`. `workers` belong to an external cluster; their CPU time is excluded."""
    start, times_before = time.perf_counter(), os.times()
    process = psutil.Popen([sys.executable, "-m", "chunkseg", *map(str, arguments)], stdout=sys.stderr)
    client_bytes = worker_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            client_bytes = max(client_bytes, process.memory_info().rss)
            for child in workers or process.children():
                worker_bytes = max(worker_bytes, child.memory_info().rss)
        time.sleep(0.2)
    if process.returncode:
        raise RuntimeError(f"chunkseg {arguments[0]} exited with status {process.returncode}")
    times_after = os.times()
    cpu_s = (
        times_after.children_user
        + times_after.children_system
        - times_before.children_user
        - times_before.children_system
    )
    return ResourceUsage(time.perf_counter() - start, cpu_s, client_bytes / 1e6, worker_bytes / 1e6)
