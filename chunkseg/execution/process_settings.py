"""Process-wide settings that apply while any command needs them, and are then restored."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import dask
from threadpoolctl import threadpool_limits


class SharedSetting:
    """A reference-counted context manager: the first entry applies a setting, and the last exit undoes it.

    Commands on several threads would otherwise each save and restore the values of another.
    """

    def __init__(self, apply_setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._apply_setting = apply_setting
        self._lock = threading.Lock()
        self._user_count = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._stack.enter_context(self._apply_setting())
            self._user_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                self._stack.close()


@contextmanager
def _hide_main_module() -> Iterator[None]:
    main_module = sys.modules["__main__"]
    original_spec = getattr(main_module, "__spec__", None)
    main_module.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main_module.__spec__ = original_spec


@contextmanager
def _restore_nanny_environment() -> Iterator[None]:
    names = {*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED", "__DASK_PARENT_PID"}
    original_values = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(original_values)


SINGLE_THREADED_BLAS = SharedSetting(lambda: threadpool_limits(1))
"""Tasks already occupy every core."""

HIDDEN_MAIN_MODULE = SharedSetting(_hide_main_module)
"""Spawned workers do not import the user's script, which therefore needs no `__main__` guard."""

TEMPORARY_NANNY_ENVIRONMENT = SharedSetting(_restore_nanny_environment)
"""A nanny sets OMP_NUM_THREADS and other variables in its parent process, for its worker to inherit."""

NO_LARGE_GRAPH_WARNING = SharedSetting(
    lambda: dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
)
"""Broadcast values are sent in a graph on purpose."""

NO_LOST_WORKER_TIMEOUT = SharedSetting(
    lambda: dask.config.set({"distributed.deploy.lost-worker-timeout": "1000 days"})
)
"""A `LocalCluster` closes a nanny for good if its worker is absent 15 s after any of its exits.

That strikes when a restart is slow, or when the next worker has crashed too and is just being restarted.
"""
