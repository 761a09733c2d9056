"""The executor that runs tasks on a Dask cluster, and detects the loss of its workers or its scheduler."""

import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask
from dask.delayed import Delayed
from dask.utils import parse_timedelta

from chunkseg.console import log_message
from chunkseg.errors import SubjectError, UsageError
from chunkseg.execution.progress import DASHBOARD_NAME, ProgressCounter, format_duration
from chunkseg.execution.resources import get_host_memory_limit
from chunkseg.execution.tasks import create_constant_task

if TYPE_CHECKING:
    from distributed import Client, Future

WORKER_TIMEOUT_KEY = "chunkseg.worker-timeout"
DEFAULT_WORKER_TIMEOUT = "60s"
POLL_INTERVAL_S = 3


class WorkerCrashError(SubjectError):
    """A task's worker died repeatedly. The cause may be another task on that worker."""


class ClusterExecutor:
    """An `Executor` on a Dask cluster. It connects on first use, so a finished run starts no cluster.

    Parameters
    ----------
    scheduler : str, Client or None
        A scheduler's address, the user's client, or None for a local cluster.
    local_worker_count : int
        The size of the local cluster.
    """

    def __init__(self, scheduler: str | Client | None, local_worker_count: int) -> None:
        self._scheduler = scheduler
        self._local_worker_count = local_worker_count
        self._client: Client | None = None
        self._lock = threading.RLock()
        self._resources = ExitStack()
        self._stop_reason = ""
        self._worker_info: list[dict[str, Any]] = []
        self._worker_info_time = -float("inf")
        self._no_workers_since: float | None = None

    @property
    def client(self) -> Client:
        from chunkseg.execution.connection import open_client

        with self._lock:
            if self._stop_reason:
                raise UsageError(self._stop_reason)
            if self._client is None:
                try:
                    connection = open_client(self._scheduler, self._local_worker_count)
                    self._client = self._resources.enter_context(connection)
                except UsageError as error:
                    self._stop_reason = str(error)
                    raise
            return self._client

    def get_thread_count(self) -> int:
        if self._scheduler is None:
            return self._local_worker_count
        return max(sum(worker["nthreads"] for worker in self._get_worker_info()), 1)

    def get_memory_limit(self) -> float:
        if self._scheduler is None:
            return get_host_memory_limit() / self._local_worker_count
        return min(map(_get_memory_per_thread, self._get_worker_info()), default=float("inf"))

    def compute(self, tasks: Sequence[Delayed]) -> list[Any]:
        with self._translate_cluster_errors() as client:
            futures = client.compute(list(tasks))
            try:
                for future in futures:
                    self._wait_for_future(future)
                return client.gather(futures, direct=self._scheduler is None)
            finally:
                for future in futures:
                    future.release()

    def broadcast_value(self, name: str, value: Any) -> Delayed:
        # A task, not `scatter`: the scheduler can then recompute the value when its workers die.
        with self._translate_cluster_errors() as client:
            return client.persist(create_constant_task(name, value))

    def get_dask_scheduler(self) -> Any:
        # Given `client.get` itself, dask-ml looks for a default client, which this one is not.
        def compute_graph(graph: Any, keys: Any, **_: Any) -> Any:
            with self._translate_cluster_errors() as client:
                return client.get(graph, keys)

        return compute_graph

    def open_span(self, subject_name: str) -> AbstractContextManager[Any]:
        # Equivalent to `distributed.span`, without its import, and with an id that the dashboard recognises.
        return dask.annotate(span={"name": (subject_name,), "ids": (f"{DASHBOARD_NAME}-{uuid.uuid4()}",)})

    def publish_progress(self, counter: ProgressCounter) -> None:
        if self._client is not None:
            with self._translate_cluster_errors() as client:
                client.log_event(DASHBOARD_NAME, counter.to_dict())

    def find_inaccessible_paths(self, paths: Sequence[str]) -> list[str]:
        if self._scheduler is None:
            return []
        with self._translate_cluster_errors() as client:
            missing_by_worker = client.run(_find_missing_paths, paths, on_error="ignore")
        missing_on_workers = set().union(*missing_by_worker.values())
        return sorted(missing_on_workers - set(_find_missing_paths(paths)))

    def close(self) -> None:
        with self._lock:
            self._stop_reason = "The run was stopped."
            self._resources.close()

    @contextmanager
    def _translate_cluster_errors(self) -> Iterator[Client]:
        """Yield the client, and turn the death of a worker or the scheduler into chunkseg's errors."""
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        client = self.client
        try:
            yield client
        except KilledWorker as error:
            raise WorkerCrashError(
                "the subject crashed its worker. Give workers more memory, or lower --chunk."
            ) from error
        except Exception as error:
            if client.status == "running" and not isinstance(error, CommClosedError):
                raise
            self._stop_reason = "The scheduler has gone. Start it again; the same command then continues."
            raise UsageError(self._stop_reason) from error

    def _wait_for_future(self, future: Future) -> None:
        while not future.done():
            with suppress(TimeoutError):
                future.exception(timeout=POLL_INTERVAL_S)
            if not future.done():
                self._check_workers_available()
        if future.status != "finished":
            future.result()  # raises the task's exception
        # A worker has just finished a task, so an outage that a poll has seen is over.
        self._no_workers_since = None

    def _check_workers_available(self) -> None:
        """Raise `UsageError` after the timeout if no worker can run tasks. Dask would wait indefinitely."""
        timeout_s = parse_timedelta(dask.config.get(WORKER_TIMEOUT_KEY, DEFAULT_WORKER_TIMEOUT))
        with self._lock:
            workers, no_workers_since = self._get_worker_info(), self._no_workers_since
            state = "only workers that are out of memory" if workers else "no workers"
            if any(worker.get("status") != "paused" for worker in workers):
                self._no_workers_since = None
            elif no_workers_since is None:
                self._no_workers_since = time.monotonic()
                log_message(f"The cluster has {state}. Waiting up to {format_duration(timeout_s)} for one.")
            elif time.monotonic() - no_workers_since > timeout_s:
                raise UsageError(f"The cluster has {state}. Start new ones; the same command then continues.")

    def _get_worker_info(self) -> list[dict[str, Any]]:
        """Return the scheduler's description of each worker, at most `POLL_INTERVAL_S` old."""
        with self._lock, self._translate_cluster_errors() as client:
            if time.monotonic() - self._worker_info_time > POLL_INTERVAL_S:
                self._worker_info = list(client.sync(client.scheduler.identity)["workers"].values())
                self._worker_info_time = time.monotonic()
            return self._worker_info


def _find_missing_paths(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


def _get_memory_per_thread(worker: dict[str, Any]) -> float:
    return (worker["memory_limit"] or float("inf")) / worker["nthreads"]
