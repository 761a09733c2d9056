"""Scheduling of a cohort's subjects, with retries and isolation of failures.

Each subject has a thread on the client, in which its stages are plain sequential code. They submit one small
graph at a time, so no graph grows with the cohort.
"""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, replace

from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import ChunksegError, CorruptCacheError, SubjectError, UsageError
from chunkseg.execution.cluster import WorkerCrashError
from chunkseg.execution.context import ExecutionContext, is_disk_full_error
from chunkseg.execution.progress import ProgressCounter, open_progress_bar
from chunkseg.io import split_source
from chunkseg.reporting.redaction import redact_paths

MAX_REBUILD_COUNT = 3  # of one cache entry, for one subject
MAX_CONCURRENT_SUBJECTS = 256
SUBJECTS_PER_THREAD = 2  # one subject's client-side work overlaps with another's task
PUBLISH_INTERVAL_S = 1
HEARTBEAT_INTERVAL_S = 2


@dataclass(frozen=True)
class SubjectResult[T]:
    """The outcome of processing one subject.

    Attributes
    ----------
    subject : Subject
    value : object or None
        What the subject's function returned, or None if it failed.
    failure : str
        The reason for a failure, without file paths, so that it may be stored. Empty on success.
    """

    subject: Subject
    value: T | None = None
    failure: str = ""


def iterate_subjects[T](
    context: ExecutionContext,
    title: str | None,
    subjects: Sequence[Subject],
    function: Callable[[Subject], T],
) -> Iterator[SubjectResult[T]]:
    """Apply a function to subjects concurrently. A subject that fails does not stop the others.

    Parameters
    ----------
    context : ExecutionContext
    title : str or None
        The label of the progress bar, or None for no bar.
    subjects : sequence of Subject
    function : callable
        Runs on a client thread, and submits its tasks through `context`. It is called again after a worker
        crash or a corrupt cache entry, so it must be idempotent.

    Yields
    ------
    SubjectResult
        In the order of completion. Only the console shows a failure with its file paths.
    """
    counter, last_publish_time = ProgressCounter(title or "", len(subjects)), 0.0
    retry_subjects: list[Subject] = []
    results = itertools.chain(
        _stream_results(context, subjects, function, retry_subjects),
        _stream_results(context, retry_subjects, function, None),
    )
    with open_progress_bar(title, len(subjects)) if title else nullcontext(lambda: None) as advance_bar:
        for result in results:
            if result is not None:
                if result.failure:
                    log_message(f"{result.subject.name}: {result.failure}")
                    result = replace(result, failure=redact_paths(result.failure, result.subject))
                counter.record_result(result.subject.name, result.failure)
                advance_bar()
                yield result
            is_publish_due = time.monotonic() - last_publish_time > PUBLISH_INTERVAL_S
            if title and (is_publish_due or counter.remaining_count == 0):
                last_publish_time = time.monotonic()
                context.executor.publish_progress(counter)


def map_subjects[T](
    context: ExecutionContext,
    title: str | None,
    subjects: Sequence[Subject],
    function: Callable[[Subject], T],
) -> list[SubjectResult[T]]:
    """Like `iterate_subjects`, but return all results in the order of `subjects`."""
    results = iterate_subjects(context, title, subjects, function)
    result_by_name = {result.subject.name: result for result in results}
    return [result_by_name[subject.name] for subject in subjects]


def _stream_results[T](
    context: ExecutionContext,
    subjects: Sequence[Subject],
    function: Callable[[Subject], T],
    retry_subjects: list[Subject] | None,
) -> Iterator[SubjectResult[T] | None]:
    """Yield results as they complete, and None as a heartbeat while none does.

    If a worker crashes, append its subjects to `retry_subjects`. If `retry_subjects` is None, process
    `subjects` serially and report a crash as a failure of the current subject.
    """
    queued_subjects = iter(subjects)
    pending_futures: set[Future[SubjectResult[T] | None]] = set()
    pool = context.create_thread_pool(MAX_CONCURRENT_SUBJECTS, "subject")
    try:
        while True:
            concurrency = 1 if retry_subjects is None else _get_subject_concurrency(context)
            for subject in itertools.islice(queued_subjects, max(concurrency - len(pending_futures), 0)):
                pending_futures.add(pool.submit(_process_subject, context, function, subject, retry_subjects))
            if not pending_futures:
                return
            done_futures, pending_futures = wait(pending_futures, HEARTBEAT_INTERVAL_S, FIRST_COMPLETED)
            if not done_futures:
                yield None
            for future in done_futures:
                yield future.result()
    finally:
        # Running threads end only once their tasks are cancelled, so `context.close` joins them.
        pool.shutdown(wait=False, cancel_futures=True)


def _get_subject_concurrency(context: ExecutionContext) -> int:
    return min(SUBJECTS_PER_THREAD * context.executor.get_thread_count(), MAX_CONCURRENT_SUBJECTS)


def _process_subject[T](
    context: ExecutionContext,
    function: Callable[[Subject], T],
    subject: Subject,
    retry_subjects: list[Subject] | None,
) -> SubjectResult[T] | None:
    """Return the result of `subject`, or None if it was appended to `retry_subjects`."""
    try:
        with context.executor.open_span(subject.name):
            return SubjectResult(subject, _retry_on_corruption(context, function, subject))
    except WorkerCrashError as error:
        context.clear_broadcasts()  # the scheduler may have marked their tasks as failed too
        if retry_subjects is None:
            return SubjectResult(subject, failure=str(error))
        retry_subjects.append(subject)
        return None
    except SubjectError as error:
        return SubjectResult(subject, failure=_describe_inaccessible_path(context, subject) or str(error))
    except Exception as error:
        if isinstance(error, UsageError) or is_disk_full_error(error):
            raise
        logging.getLogger("chunkseg").debug("%s failed", subject.name, exc_info=True)
        failure = str(error) if isinstance(error, ChunksegError) else f"{type(error).__name__}: {error}"
        return SubjectResult(subject, failure=failure)


def _retry_on_corruption[T](
    context: ExecutionContext, function: Callable[[Subject], T], subject: Subject
) -> T:
    rebuild_counts: Counter[str] = Counter()
    while True:
        try:
            return function(subject)
        except CorruptCacheError as error:
            rebuild_counts[error.key] += 1
            if rebuild_counts[error.key] > MAX_REBUILD_COUNT:
                raise
            context.workspace.invalidate_entry(error.key)


def _describe_inaccessible_path(context: ExecutionContext, subject: Subject) -> str:
    """Return a failure if a worker lacks a scan of `subject` that the client has, or else ""."""
    paths = [str(split_source(source)[0]) for source in subject.scans.values()]
    inaccessible_paths = context.executor.find_inaccessible_paths(paths)
    if not inaccessible_paths:
        return ""
    return (
        f"{inaccessible_paths[0]} is on this host, but a worker cannot see it. "
        "Put the scans where every host has them at the same path."
    )
