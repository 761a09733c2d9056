"""The memory and the cores that this process may use."""

import runpy
from importlib.util import find_spec
from pathlib import Path

from dask.system import CPU_COUNT

DEFAULT_WORKER_MEMORY_BYTES = 1.5e9


def get_host_memory_limit() -> int:
    """Return Dask's memory limit in bytes: the least of the host's memory, its cgroup's and the rlimit."""
    # `distributed.system` is self-contained. Importing its package would add 0.3 s to a run on threads.
    package = find_spec("distributed")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("system.py")))["MEMORY_LIMIT"]


def choose_worker_count() -> int:
    """Return one worker per core, as far as each gets `DEFAULT_WORKER_MEMORY_BYTES`, and at least one."""
    return max(min(CPU_COUNT, int(get_host_memory_limit() / DEFAULT_WORKER_MEMORY_BYTES)), 1)
