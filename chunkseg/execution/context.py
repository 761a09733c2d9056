"""The execution context of a command: its options, workspace, executor, cache and broadcast values."""

import errno
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack
from weakref import WeakValueDictionary

from dask.delayed import Delayed

from chunkseg.errors import UsageError
from chunkseg.execution.cluster import ClusterExecutor
from chunkseg.execution.executors import Executor, ThreadExecutor
from chunkseg.execution.resources import choose_worker_count
from chunkseg.execution.tasks import TaskSpec
from chunkseg.storage.cache_versions import create_cache_key
from chunkseg.storage.workspace import Workspace

if TYPE_CHECKING:
    from distributed import Client

MIN_CHUNK_SIZE = 8
MAX_BROADCAST_COUNT = 16


class ExecutionOptions(TypedDict, total=False):
    """Where and how a command runs. No option changes a result."""

    workspace: str | Path | None
    """The directory or URL of the cache; by default $CHUNKSEG_WORKSPACE, or ./chunkseg-workspace."""
    workers: int | None
    """The size of the local cluster; by default one worker per core, as far as the memory allows."""
    scheduler: str | Client | None
    """A scheduler's address, a `Client`, or "threads" to stay in this process."""
    chunk: int | None
    """The longest edge of a chunk, in voxels."""


@dataclass
class _SharedState:
    """The mutable state of a command, which all copies of its context share."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    broadcasts: dict[str, Delayed] = field(default_factory=dict)
    """By key, from the least to the most recently used."""
    cache_locks: WeakValueDictionary[str, threading.RLock] = field(default_factory=WeakValueDictionary)
    thread_pools: list[ThreadPoolExecutor] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class ExecutionContext:
    """What the stages of a command need in order to run tasks and cache results. It is thread-safe.

    Attributes
    ----------
    workspace : Workspace
        The cache.
    executor : Executor
        Runs the tasks.
    chunk_size : int or None
        The longest edge of a chunk in voxels, or None for each stage's default.
    use_gpu : bool
        Whether workers classify on their GPUs.
    source_hashes : dict of str to str
        The memo of `hash_source_files`.
    """

    workspace: Workspace
    executor: Executor
    chunk_size: int | None = None
    use_gpu: bool = False
    source_hashes: dict[str, str] = field(default_factory=dict, repr=False)
    _state: _SharedState = field(default_factory=_SharedState, repr=False)

    def run_task[T](self, name: str, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, computed on a worker as a task called `name`."""
        (result,) = self.executor.compute([TaskSpec(name, function, *arguments).create_task()])
        return result

    def broadcast_value(self, name: str, key: str, value: Any) -> Delayed:
        """Return a task argument for a large value, which is sent to each worker once.

        Parameters
        ----------
        name : str
            The name on the dashboard.
        key : str
            Identifies `value`. Workers keep the values of the `MAX_BROADCAST_COUNT` latest keys.
        value : object
            What tasks receive in place of the returned argument.
        """
        broadcasts = self._state.broadcasts
        with self._state.lock:
            handle = broadcasts.pop(key) if key in broadcasts else self.executor.broadcast_value(name, value)
            broadcasts[key] = handle
            if len(broadcasts) > MAX_BROADCAST_COUNT:
                del broadcasts[next(iter(broadcasts))]
            return handle

    def clear_broadcasts(self) -> None:
        """Make `broadcast_value` send each value again."""
        with self._state.lock:
            self._state.broadcasts.clear()

    def load_or_compute[T](self, stage: str, inputs: Sequence[Any], compute: Callable[[str], T]) -> T:
        """Return a stage's cached result, after computing and storing it if necessary.

        Parameters
        ----------
        stage : str
            A key of `CACHE_VERSIONS`.
        inputs : sequence
            Everything that determines the result, as values that `compute_hash` accepts.
        compute : callable
            Takes the cache key, and returns the result. Threads that need the same key wait for one call.
        """
        key = create_cache_key(stage, inputs)
        with self._state.lock:
            key_lock = self._state.cache_locks.setdefault(self.workspace.prefix + key, threading.RLock())
        with key_lock:
            result = self.workspace.load_record(key)
            if result is None:
                result = compute(key)
                self.workspace.save_record(key, result)
            return result

    @contextmanager
    def use_temporary_workspace(self) -> Iterator[ExecutionContext]:
        """Yield a copy of this context whose new cache entries are deleted on exit."""
        with self.workspace.use_temporary_prefix() as workspace:
            yield replace(self, workspace=workspace)

    def create_thread_pool(self, thread_count: int, name: str) -> ThreadPoolExecutor:
        """Return a pool of client threads, which `close` joins after it has cancelled their tasks."""
        pool = ThreadPoolExecutor(thread_count, thread_name_prefix=name)
        self._state.thread_pools.append(pool)
        return pool

    def close(self) -> None:
        """Cancel all tasks, and wait until no thread of this command runs. Repeated calls do nothing."""
        self.executor.close()
        while self._state.thread_pools:
            self._state.thread_pools.pop().shutdown(cancel_futures=True)


def is_disk_full_error(error: Exception) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def open_context(
    subject_count: int, *, use_gpu: bool = False, **options: Unpack[ExecutionOptions]
) -> Iterator[ExecutionContext]:
    """Open the workspace and the executor of a command.

    Parameters
    ----------
    subject_count : int
        The size of the cohort. By default a single subject runs on threads, and starts no cluster.
    use_gpu : bool
        Whether workers classify on their GPUs.
    **options
        See `ExecutionOptions`.

    Yields
    ------
    ExecutionContext

    Raises
    ------
    UsageError
        If an option is invalid, or a disk fills up within the block.
    """
    _validate_options(options)
    workspace = Workspace.open(options.get("workspace"))
    scheduler, worker_count = options.get("scheduler"), options.get("workers") or choose_worker_count()
    uses_threads = scheduler == "threads" or (scheduler is None and subject_count == 1)
    executor = ThreadExecutor(worker_count) if uses_threads else ClusterExecutor(scheduler, worker_count)
    context = ExecutionContext(workspace, executor, options.get("chunk"), use_gpu)
    try:
        yield context
    except OSError as error:
        if is_disk_full_error(error):
            raise UsageError("The disk is full. Free some space; the same command then continues.") from error
        raise
    finally:
        context.close()


def _validate_options(options: ExecutionOptions) -> None:
    if unknown_names := options.keys() - ExecutionOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {unknown_names.pop()!r}")
    worker_count, chunk_size = options.get("workers"), options.get("chunk")
    if worker_count is not None and worker_count < 1:
        raise UsageError(f"workers (--workers) must be at least 1, got {worker_count}.")
    if chunk_size is not None and chunk_size < MIN_CHUNK_SIZE:
        raise UsageError(f"chunk (--chunk) must be at least {MIN_CHUNK_SIZE} voxels, got {chunk_size}.")
    if worker_count and options.get("scheduler") not in (None, "threads"):
        raise UsageError("--workers sizes the local cluster, and --scheduler joins another. Give only one.")
