"""A DICOM export with a directory per patient. Subjects are named after directories, never headers."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from chunkseg.cohorts.choices import Choice
from chunkseg.cohorts.cohort import Cohort, Subject
from chunkseg.cohorts.layouts.scan_files import list_subdirectories
from chunkseg.cohorts.layouts.series_ranking import select_series
from chunkseg.errors import UsageError
from chunkseg.io.dicom.frames import Frame, FrameListing, read_frames
from chunkseg.io.dicom.stacks import Stack, find_continuations, group_frames
from chunkseg.io.scan import list_files_recursively

MAX_MERGED_STUDY_DAYS = 7  # MR studies further apart may show different states of a tumour


@dataclass(frozen=True, repr=False)
class _Study:
    """The choice for each column of a study, and descriptions of the stacks that fit no column."""

    date: str
    choices: dict[str, Choice]
    excluded: list[str]


class _SourceResolver:
    """Finds the source that names a stack among the `frames` of a patient's `directory`."""

    def __init__(self, directory: Path, frames: Sequence[Frame]) -> None:
        self._directory = directory
        self._frames = frames
        self._get_stacks_below = functools.cache(self._group_frames_below)

    def resolve_source(self, stack: Stack, continuations: Sequence[Stack] = ()) -> str:
        """Name the deepest directory that holds `stack`, so that reading it later opens few other files.

        With `continuations`, the source names the whole series, so that reading fails and lists the parts.
        """
        paths = {frame.pixels.path for part in (stack, *continuations) for frame in part.frames}
        directory = os.path.commonpath({path.parent for path in paths})
        stacks = self._get_stacks_below(directory)
        if len(stacks) == 1:
            return directory
        if continuations:
            return f"{directory}#{stack.frames[0].series.number}"
        selector = next(other.selector for other in stacks if stack.frames[0] in other.frames)
        return f"{directory}#{selector}"

    def format_source(self, stack: Stack) -> str:
        """Return the source of `stack`, starting with the name of the patient's directory."""
        return os.path.relpath(self.resolve_source(stack), self._directory.parent)

    def _group_frames_below(self, directory: str) -> list[Stack]:
        prefix = directory + os.sep
        return group_frames([frame for frame in self._frames if str(frame.pixels.path).startswith(prefix)])


def read_layout(root: Path) -> Cohort | None:
    """Read the patients in the subdirectories of `root`, or `root` itself if it holds a single patient."""
    has_slices_at_root = read_frames(path for path in root.iterdir() if path.is_file()).frames
    subjects = None if has_slices_at_root else _read_patient_directories(root)
    if subjects is None:
        subjects = _create_subjects(root, read_frames(list_files_recursively(root)))
    return Cohort(tuple(subjects), root) if subjects else None


def _read_patient_directories(root: Path) -> list[Subject] | None:
    """Return None if two subdirectories share a study, which makes them series rather than patients."""
    subjects = []
    previous_studies: set[tuple[str, str]] = set()
    for directory in list_subdirectories(root):
        listing = read_frames(list_files_recursively(directory))
        studies = {_get_study_key(frame) for frame in listing.frames if frame.series.study_uid}
        if studies & previous_studies:
            return None
        previous_studies |= studies
        if listing.frames or listing.damaged_files:
            subjects += _create_subjects(directory, listing)
    return subjects


def _create_subjects(directory: Path, listing: FrameListing) -> list[Subject]:
    """Create one subject if the studies complement each other, as MR and CT do, or else one per study."""
    if len({frame.series.patient_id for frame in listing.frames}) > 1:
        raise UsageError(
            f"{directory} holds several patients. Give a directory with a subdirectory for each."
        )
    stacks_by_study = defaultdict(list)
    for stack in group_frames(listing.frames):
        stacks_by_study[_get_study_key(stack.frames[0])].append(stack)
    resolver = _SourceResolver(directory, listing.frames)
    studies = [_choose_series(stacks_by_study[key], resolver) for key in sorted(stacks_by_study)]

    damaged_file_count = len(listing.damaged_files)
    if _can_merge_studies(studies):
        return [_create_subject(directory.name, directory.name, studies, damaged_file_count)]
    usable_studies = [study for study in studies if study.choices]
    return [
        _create_subject(f"{directory.name}_{ordinal}", directory.name, [study], damaged_file_count)
        for ordinal, study in enumerate(usable_studies, 1)
    ]


def _create_subject(name: str, patient: str, studies: Sequence[_Study], damaged_file_count: int) -> Subject:
    choices = {column: choice for study in studies for column, choice in study.choices.items()}
    reports = [choice.format_report(column) for column, choice in choices.items()]
    if (study_count := sum(bool(study.choices) for study in studies)) > 1:
        reports.append(f"These come from {study_count} studies.")
    if excluded := [description for study in studies for description in study.excluded]:
        reports.append(f"Passed over: {'; '.join(excluded)}.")
    if damaged_file_count:
        reports.append(f"Unreadable files: {damaged_file_count}.")
    scans = {column: choice.cell for column, choice in choices.items()}
    return Subject(name, scans, patient=patient, choices=tuple(reports))


def _choose_series(stacks: Sequence[Stack], resolver: _SourceResolver) -> _Study:
    stacks_by_column = defaultdict(list)
    for stack in stacks:
        stacks_by_column[stack.series_type.column].append(stack)
    excluded = [
        f"{resolver.format_source(stack)} ({stack.series_type.kind})"
        for stack in stacks_by_column.pop("", [])
    ]

    choices = {}
    for column, candidates in stacks_by_column.items():
        selection = select_series(column, candidates, stacks_by_column.get("t1c", []))
        continuations = find_continuations(selection.stack, candidates)
        chosen, *alternatives = (
            f"{resolver.format_source(stack)} ({stack.format_summary(include_column=False)})"
            for stack in sorted(candidates, key=lambda stack: stack is not selection.stack)
        )
        source = resolver.resolve_source(selection.stack, continuations)
        if continuations:
            reason = "the slices of its series differ in orientation or size"
            choices[column] = Choice(source, "unreadable", [chosen, *alternatives], reason)
        else:
            choices[column] = Choice(source, chosen, alternatives, selection.reason, selection.ambiguity)
    return _Study(stacks[0].frames[0].series.study_date, choices, excluded)


def _can_merge_studies(studies: Sequence[_Study]) -> bool:
    """Return whether no column recurs, and the MR studies are at most `MAX_MERGED_STUDY_DAYS` apart."""
    columns = [column for study in studies for column in study.choices]
    days = []
    for study in studies:
        if set(study.choices) - {"ct"}:
            with contextlib.suppress(ValueError):  # anonymisers remove dates
                days.append(date.fromisoformat(study.date).toordinal())
    return len(set(columns)) == len(columns) and (not days or max(days) - min(days) <= MAX_MERGED_STUDY_DAYS)


def _get_study_key(frame: Frame) -> tuple[str, str]:
    return frame.series.study_date, frame.series.study_uid
