"""`chunkseg status`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from chunkseg.execution.progress import RECENT_EVENT_COUNT, compute_rate_per_minute, format_duration
from chunkseg.outputs.journal import read_journal
from chunkseg.outputs.results_directory import is_directory_locked, read_results_manifest

MAX_PRINTED_FAILURES = 20


@dataclass(frozen=True)
class Status:
    """The progress of `segment` in one results directory.

    Attributes
    ----------
    done : sequence of str
        The subjects that have a result.
    failed : mapping of str to str
        The reason for each failed subject.
    left : sequence of str
        The subjects that are yet to be segmented.
    running : bool
        Whether a run is writing to the directory.
    rate : float or None
        The recent number of subjects per minute.
    """

    done: Sequence[str]
    failed: Mapping[str, str]
    left: Sequence[str]
    running: bool
    rate: float | None

    def __str__(self) -> str:
        lines = [f"{len(self.done)} done, {len(self.failed)} failed, {len(self.left)} left."]
        if self.running and self.rate and self.left:
            time_left = format_duration(60 * len(self.left) / self.rate)
            lines.append(f"Running at {self.rate:.1f} subjects a minute, with about {time_left} to go.")
        elif self.running:
            lines.append("Running.")
        elif self.left:
            lines.append("Not running. The same command continues from here.")
        lines += [
            f"{name}: {reason}"
            for name, reason in itertools.islice(self.failed.items(), MAX_PRINTED_FAILURES)
        ]
        if len(self.failed) > MAX_PRINTED_FAILURES:
            lines.append(f"results.csv lists {len(self.failed) - MAX_PRINTED_FAILURES} more failures.")
        return "\n".join(lines)


def status(out: str | PathLike[str]) -> Status:
    """Report the progress of `segment`, while it runs or afterwards.

    Parameters
    ----------
    out : str or path-like
        The results directory.

    Returns
    -------
    Status
    """
    directory = Path(out)
    names, journal = read_results_manifest(directory)["subjects"], read_journal(directory)
    entries = {name: journal[name] for name in names if name in journal and journal[name].get_listed_row()}
    done_entries = [entry for entry in entries.values() if not entry.failure]
    times = sorted(entry.timestamp for entry in done_entries if entry.timestamp)
    return Status(
        done=[entry.subject_name for entry in done_entries],
        failed={name: entry.failure for name, entry in entries.items() if entry.failure},
        left=[name for name in names if name not in entries],
        running=is_directory_locked(directory),
        rate=compute_rate_per_minute(times[-RECENT_EVENT_COUNT:]),
    )
