"""`chunkseg plan`."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import psutil
from dask.utils import format_bytes

from chunkseg.api.results import CohortLike, resolve_cohort
from chunkseg.cohorts import Subject
from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionOptions, open_context
from chunkseg.execution.progress import format_duration
from chunkseg.execution.scheduling import SUBJECTS_PER_THREAD, map_subjects
from chunkseg.models.model import Model
from chunkseg.outputs.disk_space import MAX_CACHED_SUBJECTS, check_workspace_space, estimate_stored_bytes
from chunkseg.pipeline import get_model_sources, write_subject_results
from chunkseg.preprocessing.ingestion import find_missing_files

IDLE_WORKER_BYTES = 250_000_000
MAX_TRIAL_COUNT = 3
MEMORY_POLL_INTERVAL_S = 0.02


@dataclass(frozen=True)
class DiskUsage:
    """A total size, and the number of files and directories."""

    size_bytes: int
    files: int

    def __mul__(self, subject_count: int) -> DiskUsage:
        return DiskUsage(self.size_bytes * subject_count, self.files * subject_count)

    def __str__(self) -> str:
        return f"{format_bytes(self.size_bytes)} in {self.files:,} files and directories"


@dataclass(frozen=True)
class Estimate:
    """The resources that `segment` needs, starting from an empty workspace.

    Attributes
    ----------
    subjects, workers : int
        The number of subjects whose scans exist, and of workers.
    cpu_s_per_subject : float
        The CPU time of a subject of median size.
    memory_bytes : int
        The peak memory of one worker.
    workspace, results : DiskUsage
        The final size of the workspace and of the results directory.
    """

    subjects: int
    workers: int
    cpu_s_per_subject: float
    memory_bytes: int
    workspace: DiskUsage
    results: DiskUsage

    @property
    def time_s(self) -> float:
        """The wall-clock time, without Dask's overhead."""
        return self.cpu_s_per_subject * self.subjects / self.workers

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Subjects:  {self.subjects:,}, at {self.cpu_s_per_subject:.1f} s of one core each",
                f"Time:      about {format_duration(self.time_s)} with --workers {self.workers}",
                f"Memory:    {format_bytes(self.memory_bytes)} per worker",
                f"Workspace: {self.workspace}",
                f"Results:   {self.results}",
            ]
        )


def plan(cohort: CohortLike, model: str | Path | Model, **options: Unpack[ExecutionOptions]) -> Estimate:
    """Estimate the time, memory and disk space that `segment` will take.

    Two subjects are segmented in this process: the largest for the memory, and the median for the rest.

    Parameters
    ----------
    cohort : str, Path or Cohort
        A table, or a directory in a known layout.
    model : str, Path or Model
        The name of a pretrained model, or a directory that `train` wrote.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`, as they will be given to `segment`.

    Returns
    -------
    Estimate

    Raises
    ------
    UsageError
        If a worker's memory or the workspace's disk is too small, or no trial succeeds.
    """
    cohort, model = resolve_cohort(cohort), Model.load(model)
    recipe = model.recipe
    cohort.require_columns(recipe.required_modalities, f"the model {recipe.name}")
    failures = find_missing_files(cohort.subjects, lambda subject: recipe.select_modalities(subject.scans))
    largest_first = sorted(
        (subject for subject in cohort if subject.name not in failures),
        key=lambda subject: -estimate_stored_bytes(get_model_sources(subject, model).values()),
    )
    subject_count = len(largest_first)
    with open_context(len(cohort), **options) as context:
        worker_count, memory_limit = context.executor.get_thread_count(), context.executor.get_memory_limit()
        # The first trial also imports and compiles the code, so only the second is timed.
        largest = _measure_first_success(largest_first, model, context.chunk_size)
        median = _measure_first_success(largest_first[subject_count // 2 :], model, context.chunk_size)
        cached_count = min(subject_count, MAX_CACHED_SUBJECTS + SUBJECTS_PER_THREAD * worker_count)
        estimate = Estimate(
            subjects=subject_count,
            workers=worker_count,
            cpu_s_per_subject=median.cpu_s_per_subject,
            memory_bytes=max(largest.memory_bytes, median.memory_bytes),
            workspace=median.workspace * cached_count,
            results=median.results * subject_count,
        )
        if estimate.memory_bytes > memory_limit:
            raise UsageError(
                f"The run does not fit: a worker needs {format_bytes(estimate.memory_bytes)} of memory, and "
                f"has {format_bytes(int(memory_limit))}. Use fewer and larger workers, or lower --chunk."
            )
        check_workspace_space(context.workspace, estimate.workspace.size_bytes, estimate.workspace.files)
    return estimate


def _measure_first_success(subjects: list[Subject], model: Model, chunk_size: int | None) -> Estimate:
    """Measure the first of `subjects` that can be segmented, starting from an empty workspace."""
    failure = "none has its scans."
    for subject in subjects[:MAX_TRIAL_COUNT]:
        with (
            tempfile.TemporaryDirectory() as workspace,
            tempfile.TemporaryDirectory() as output_directory,
            ThreadPoolExecutor(1) as pool,
            open_context(1, workspace=workspace, scheduler="threads", workers=1, chunk=chunk_size) as context,
        ):
            process, start_time = psutil.Process(), time.process_time()
            initial_bytes = peak_bytes = process.memory_info().rss
            future = pool.submit(
                map_subjects,
                context,
                None,
                [subject],
                lambda subject: write_subject_results(context, subject, model, Path(output_directory)),
            )
            while wait([future], timeout=MEMORY_POLL_INTERVAL_S).not_done:
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            failure = future.result()[0].failure
            if not failure:
                return Estimate(
                    subjects=1,
                    workers=1,
                    cpu_s_per_subject=time.process_time() - start_time,
                    memory_bytes=IDLE_WORKER_BYTES + peak_bytes - initial_bytes,
                    workspace=_measure_disk_usage(Path(workspace)),
                    results=_measure_disk_usage(Path(output_directory)),
                )
    raise UsageError(f"No subject that was tried can be segmented: {failure}")


def _measure_disk_usage(directory: Path) -> DiskUsage:
    paths = [directory, *directory.rglob("*")]
    return DiskUsage(sum(path.stat().st_size for path in paths), len(paths))
