"""Selection among several candidates for a column, and the report of those choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from chunkseg.cohorts.cohort import Cohort, Subject
from chunkseg.console import log_message
from chunkseg.io.registry import UNCONFIRMED_MARK, mark_unconfirmed

MIN_HEAD_EXTENT_MM = 100  # along every axis; slabs of the orbits or the pituitary are thinner
MAX_REPORTED_SUBJECT_COUNT = 20

type Criterion[T] = tuple[str, Callable[[T], Any]]
"""The reason to state, and a score of which the highest is best."""


@dataclass(frozen=True)
class Choice:
    """The source that fills a column.

    Attributes
    ----------
    source : str
    description : str
        How the report names the source.
    alternatives : sequence of str
        How the report names the candidates that were passed over.
    reason : str
        Why `source` is preferred.
    ambiguity : str
        Why the user has to confirm `source`; empty if the choice is clear.
    """

    source: str
    description: str
    alternatives: Sequence[str] = ()
    reason: str = ""
    ambiguity: str = ""

    @property
    def cell(self) -> str:
        """The value for the cohort. If the choice is ambiguous, reading it fails and asks the user."""
        return mark_unconfirmed(self.source) if self.ambiguity else self.source

    def format_report(self, column: str) -> str:
        """State what was chosen for `column`, why, and what was passed over."""
        if self.ambiguity:
            report = f"{column} needs confirmation, because {self.ambiguity}. It could be {self.description}"
            return "".join([report, *(f" or {alternative}" for alternative in self.alternatives), "."])
        report = f"{column} is {self.description}"
        if self.alternatives:
            report += f", because {self.reason}. Passed over: {'; '.join(self.alternatives)}"
        return f"{report}."


def rank_candidates[T](candidates: Sequence[T], criteria: Sequence[Criterion[T]]) -> tuple[list[T], str]:
    """Apply one criterion after another, until one candidate is left.

    Parameters
    ----------
    candidates : sequence
    criteria : sequence of Criterion
        The most important first.

    Returns
    -------
    best : list
        The candidates that tie for best, in their original order.
    reason : str
        The reason of the last criterion that eliminated a candidate.
    """
    best, deciding_reason = list(candidates), ""
    for reason, compute_score in criteria:
        if len(best) < 2:
            break
        scores = [compute_score(candidate) for candidate in best]
        if min(scores) < max(scores):
            best = [candidate for candidate, score in zip(best, scores, strict=True) if score == max(scores)]
            deciding_reason = reason
    return best, deciding_reason


def report_choices(cohort: Cohort) -> None:
    """Print the choices of the subjects in `cohort`, starting with those that need confirmation."""
    subjects = sorted((subject for subject in cohort if subject.choices), key=_is_unconfirmed, reverse=True)
    for subject in subjects[:MAX_REPORTED_SUBJECT_COUNT]:
        log_message("\n  ".join([f"{subject.name}:", *subject.choices]))
    table_command = "`chunkseg ingest COHORT --table TABLE`"
    if (omitted_count := len(subjects) - MAX_REPORTED_SUBJECT_COUNT) > 0:
        log_message(f"The choices for {omitted_count} more subjects are in the table of {table_command}.")
    if unconfirmed_count := sum(map(_is_unconfirmed, subjects)):
        log_message(
            f"{unconfirmed_count} of {len(cohort)} subjects have a scan that needs confirmation. "
            f"Write a table with {table_command}, and edit the cells that end in `{UNCONFIRMED_MARK}`."
        )


def _is_unconfirmed(subject: Subject) -> bool:
    return any(source.endswith(UNCONFIRMED_MARK) for source in subject.scans.values())
