"""Settings that keep glibc's allocator from returning each freed array to the kernel."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from malloc.h


@cache
def configure_allocator() -> None:
    """Make this process reuse freed memory. glibc offers no way to undo this.

    With the settings of Dask's workers, page faults take a third of a chunk's time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
        mallopt(M_ARENA_MAX, 1)  # threads that start later reuse what the others have freed
