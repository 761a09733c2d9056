"""Compilation of kernels with Numba, and their on-disk cache."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function on its first call. The kernel releases the GIL.

    Machine code is cached in the first writable directory of `NUMBA_CACHE_DIR`, the module's `__pycache__`
    and the user's cache directory. If there is none, each process compiles the kernel again.

    The cache does not detect edits to other source files, so a kernel may call only kernels of its own file.

    Parameters
    ----------
    **options
        Further options for `numba.njit`.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
        if dispatcher is not function:  # they are the same under NUMBA_DISABLE_JIT
            with contextlib.suppress(RuntimeError):  # no directory is writable
                dispatcher._cache = _KernelCache(function)
        return dispatcher

    return decorate


class _KernelCache(FunctionCache):
    """Numba's cache, made safe for concurrent writers, such as cluster nodes that share an installation.

    Numba numbers the variants of a function (one per CPU and signature) in a shared index, without a lock.
    Two processes can choose the same number, after which one loads the other's machine code. Here each
    variant has its own index and data file, so processes that write the same file write equivalent contents.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file: Any = _VariantFiles(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with contextlib.suppress(OSError):  # for example, another user's file
            return super().load_overload(signature, target_context)

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # for example, an exceeded quota
            super().save_overload(signature, data)


class _VariantFiles:
    """The cache files of one function, named by a hash of the variant, the source and Numba's version."""

    def __init__(self, directory: str, filename_base: str, source_stamp: Any) -> None:
        self._directory, self._filename_base, self._source_stamp = directory, filename_base, source_stamp

    def load(self, key: Any) -> Any:
        return self._open_variant(key).load(key)

    def save(self, key: Any, data: Any) -> None:
        self._open_variant(key).save(key, data)

    def _open_variant(self, key: Any) -> Any:
        identity = repr((key, self._source_stamp, numba.__version__))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return IndexDataCacheFile(self._directory, f"{self._filename_base}.{digest}", self._source_stamp)
