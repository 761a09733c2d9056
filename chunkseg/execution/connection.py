"""Starting a local Dask cluster, or connecting to the user's."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dask.utils import format_bytes
from distributed import Client, LocalCluster

from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.execution import process_settings
from chunkseg.execution.dashboard import CohortPlugin
from chunkseg.execution.progress import DASHBOARD_NAME
from chunkseg.execution.resources import get_host_memory_limit

CONNECT_TIMEOUT_S = 10
MIN_WORKER_MEMORY_BYTES = 400e6  # Python and the libraries take most of this
WORKER_PRELOAD_SCRIPT = """
import gc, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)  # the client stops the workers
gc.set_threshold(20_000, 20, 100)
"""


@contextmanager
def open_client(scheduler: str | Client | None, local_worker_count: int) -> Iterator[Client]:
    """Yield a client of a cluster that is ready for chunkseg's tasks.

    Parameters
    ----------
    scheduler : str, Client or None
        A scheduler's address, the user's client (which stays open), or None to start a local cluster.
    local_worker_count : int
        The size of the local cluster.

    Raises
    ------
    UsageError
        If the scheduler does not answer or cannot import chunkseg, or the workers have too little memory.
    """
    with ExitStack() as stack:
        stack.enter_context(process_settings.NO_LARGE_GRAPH_WARNING)
        if isinstance(scheduler, Client):
            client = scheduler
        else:
            address = scheduler or stack.enter_context(_start_local_cluster(local_worker_count))
            client = stack.enter_context(_connect_client(address))
        if isinstance(client.cluster, LocalCluster):
            stack.enter_context(process_settings.NO_LOST_WORKER_TIMEOUT)
        workers = client.scheduler_info()["workers"].values()
        memory_limits = [worker["memory_limit"] or float("inf") for worker in workers]
        _check_worker_memory(max(memory_limits, default=float("inf")))
        _register_dashboard(client)
        yield client


def _connect_client(address: str | LocalCluster) -> Client:
    try:
        return Client(address, set_as_default=False, timeout=CONNECT_TIMEOUT_S)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"No scheduler answers at {address}. Check the address, and the certificates if it uses TLS. "
            f"({error})"
        ) from error


def _register_dashboard(client: Client) -> None:
    try:
        client.register_plugin(CohortPlugin())
    except ImportError as error:
        raise UsageError(
            f"The scheduler cannot import chunkseg ({error}). Install it there and on every worker."
        ) from error
    except Exception as error:  # the page uses Dask's internals, and the run does not depend on it
        log_message(f"The dashboard has no page for the cohort ({error!r}).")
    else:
        log_message(f"Dashboard: {client.dashboard_link.removesuffix('status')}{DASHBOARD_NAME}")


@contextmanager
def _start_local_cluster(worker_count: int) -> Iterator[LocalCluster]:
    memory_limit = get_host_memory_limit() // worker_count
    _check_worker_memory(memory_limit)
    with (
        process_settings.HIDDEN_MAIN_MODULE,
        process_settings.TEMPORARY_NANNY_ENVIRONMENT,
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            memory_limit=memory_limit,
            # Without each of these four, something listens on every interface.
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            preload=[WORKER_PRELOAD_SCRIPT],
            scheduler_kwargs={"allowed_failures": 1},
        ) as cluster,
    ):
        yield cluster


def _check_worker_memory(memory_limit: float) -> None:
    if memory_limit < MIN_WORKER_MEMORY_BYTES:
        raise UsageError(
            f"A worker would have {format_bytes(int(memory_limit))} of memory, in which no subject fits. "
            "Use fewer workers, with 1 GB or more each."
        )
