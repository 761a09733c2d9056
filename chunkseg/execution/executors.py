"""The interface of an executor, and the executor that runs tasks on threads of this process."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

import dask
import dask.threaded
from dask.delayed import Delayed

from chunkseg.execution.allocator import configure_allocator
from chunkseg.execution.process_settings import SINGLE_THREADED_BLAS
from chunkseg.execution.progress import ProgressCounter
from chunkseg.execution.resources import get_host_memory_limit
from chunkseg.execution.tasks import create_constant_task


class Executor(Protocol):
    """Runs Dask tasks. All methods are thread-safe."""

    def get_thread_count(self) -> int:
        """Return the number of tasks that can run at once."""

    def get_memory_limit(self) -> float:
        """Return the memory of each thread in bytes."""

    def compute(self, tasks: Sequence[Delayed]) -> list[Any]:
        """Run `tasks`, and return their results in order."""

    def broadcast_value(self, name: str, value: Any) -> Delayed:
        """Return a task argument called `name` for a large `value`, which is sent to each worker once."""

    def get_dask_scheduler(self) -> Any:
        """Return a function that Dask and dask-ml accept as their `scheduler`."""

    def open_span(self, subject_name: str) -> AbstractContextManager[Any]:
        """Return a context in which the dashboard attributes this thread's tasks to `subject_name`."""

    def publish_progress(self, counter: ProgressCounter) -> None:
        """Show `counter` on the dashboard."""

    def find_inaccessible_paths(self, paths: Sequence[str]) -> list[str]:
        """Return those of `paths` that exist in this process but not on some worker."""

    def close(self) -> None:
        """Cancel pending tasks and release resources. Later calls to `compute` raise an exception."""


class ThreadExecutor:
    """An `Executor` with `thread_count` threads in this process."""

    def __init__(self, thread_count: int) -> None:
        configure_allocator()
        self._thread_count = thread_count
        self._pool = ThreadPoolExecutor(thread_count, thread_name_prefix="chunkseg")
        self._resources = ExitStack()
        self._resources.enter_context(SINGLE_THREADED_BLAS)
        self._resources.callback(self._pool.shutdown, cancel_futures=True)

    def get_thread_count(self) -> int:
        return self._thread_count

    def get_memory_limit(self) -> float:
        return get_host_memory_limit() / self._thread_count

    def compute(self, tasks: Sequence[Delayed]) -> list[Any]:
        return list(dask.compute(*tasks, scheduler=self.get_dask_scheduler()))

    def broadcast_value(self, name: str, value: Any) -> Delayed:
        return create_constant_task(name, value)

    def get_dask_scheduler(self) -> Any:
        return lambda graph, keys, **_: dask.threaded.get(graph, keys, pool=self._pool)

    def open_span(self, subject_name: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def publish_progress(self, counter: ProgressCounter) -> None:
        pass

    def find_inaccessible_paths(self, paths: Sequence[str]) -> list[str]:
        return []

    def close(self) -> None:
        self._resources.close()
