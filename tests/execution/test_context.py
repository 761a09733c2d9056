import dataclasses
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dask
import distributed.system
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from chunkseg import UsageError
from chunkseg.execution.cluster import WorkerCrashError
from chunkseg.execution.context import open_context
from chunkseg.execution.resources import get_host_memory_limit


def get_blas_thread_counts():
    assert np.ones(2) @ np.ones(2) == 2  # BLAS is loaded
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_context_is_immutable():
    with open_context(1) as context, pytest.raises(dataclasses.FrozenInstanceError):
        context.use_gpu = True


def test_load_or_compute_computes_once_for_concurrent_callers(tmp_path):
    barrier, computed_keys = threading.Barrier(4), []

    def compute_value(key):
        computed_keys.append(key)
        threading.Event().wait(0.1)
        return 7

    def load_value(_):
        barrier.wait(60)
        return context.load_or_compute("scan", ["input"], compute_value)

    with open_context(1, workspace=tmp_path) as context, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(load_value, range(4))) == [7] * 4
    assert len(computed_keys) == 1


def test_overlapping_contexts_restore_blas_threads():
    with threadpool_limits(2), ExitStack() as first, ExitStack() as second:
        initial_counts = get_blas_thread_counts()
        first.enter_context(open_context(1))
        second.enter_context(open_context(1))
        first.close()
        assert get_blas_thread_counts() == {1}
        second.close()
        assert get_blas_thread_counts() == initial_counts == {2}


def test_default_worker_count_respects_container_memory_limit(monkeypatch):
    resource = pytest.importorskip("resource")
    limit_bytes = 750_000_000
    # Dask treats RLIMIT_RSS as it treats a cgroup's memory.max.
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit_bytes, limit_bytes))
    monkeypatch.setattr("chunkseg.execution.resources.CPU_COUNT", 16)
    assert get_host_memory_limit() == distributed.system.memory_limit() == limit_bytes
    for subject_count in (1, 2):  # on threads, and on a local cluster
        with open_context(subject_count) as context:
            assert context.executor.get_thread_count() == 1
            assert context.executor.get_memory_limit() == limit_bytes


def test_worker_count_beyond_memory_is_refused():
    with pytest.raises(UsageError, match="fewer workers"), open_context(2, workers=1_000_000) as context:
        context.run_task("nothing", int)


def test_local_cluster_survives_slow_restart_and_leaves_process_unchanged(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    environment, main_spec = dict(os.environ), sys.modules["__main__"].__spec__
    # Every restart outlasts this timeout, after which Dask would close the nanny.
    timeouts = {"distributed.deploy.lost-worker-timeout": "10ms", "chunkseg.worker-timeout": "30s"}
    with dask.config.set(timeouts):
        with open_context(2, workers=1) as context:
            with pytest.raises(WorkerCrashError):
                context.run_task("crash", os._exit, 1)
            assert context.run_task("environment", os.getenv, "OMP_NUM_THREADS") == "1"
        assert dask.config.get("distributed.deploy.lost-worker-timeout") == "10ms"
    assert dict(os.environ) == environment
    assert sys.modules["__main__"].__spec__ is main_spec
