"""BIDS: a subject for each session, with the sessions of one participant grouped as a patient."""

import csv
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chunkseg.cohorts.choices import MIN_HEAD_EXTENT_MM, Choice, Criterion, rank_candidates
from chunkseg.cohorts.cohort import Cohort, Subject
from chunkseg.cohorts.column_names import RESERVED_COLUMNS, STANDARD_SCAN_COLUMNS, resolve_column_name
from chunkseg.cohorts.layouts.scan_files import list_scans, list_subdirectories
from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid
from chunkseg.io import open_scan
from chunkseg.io.csv_tables import read_table_text
from chunkseg.io.sequences import (
    MP2RAGE_INVERSION_PATTERN,
    ContrastAgent,
    classify_t1,
    normalise_description,
    parse_agent_name,
    parse_described_contrast,
    shows_other_anatomy,
)

COLUMN_BY_SUFFIX = {"T1w": "t1", "UNIT1": "t1", "T2w": "t2", "FLAIR": "flair", "ct": "ct", "CT": "ct"}
DATATYPES = ("anat", "ct")
DESCRIPTIVE_ENTITIES = ("acq", "rec", "desc", "voi", "bp")
EQUIVALENT_SCAN_ENTITIES = ("run", "echo", "rec")  # scans that differ only in these are interchangeable
UNENHANCED_LABELS = ("no", "none", "false", "0", "pre", "native")

SidecarLister = Callable[[Path], list[Path]]


@dataclass(frozen=True)
class _Image:
    """A file with its sidecar. `sidecar` is None if one of the JSON files that apply to it is invalid."""

    path: Path
    suffix: str
    entities: dict[str, str]
    sidecar: dict[str, Any] | None

    @property
    def labels(self) -> str:
        """The values of the entities that describe the acquisition."""
        return " ".join(self.entities.get(key, "") for key in DESCRIPTIVE_ENTITIES)

    @functools.cached_property
    def grid(self) -> Grid | None:
        """The grid, or None if the header is unreadable."""
        try:
            return open_scan(self.path).grid
        except SubjectError:
            return None

    def get_text(self, *keys: str) -> str:
        """Return the first of `keys` that the sidecar sets."""
        return next((str(value) for key in keys if (value := (self.sidecar or {}).get(key))), "")


def read_layout(root: Path) -> Cohort | None:
    """Read the dataset `root`, or return None if it has no `sub-*` directory with an anatomical image."""
    participants = [path for path in list_subdirectories(root) if path.name.startswith("sub-")]
    rows = _read_participants_table(root / "participants.tsv") if participants else {}
    list_sidecars = functools.cache(lambda directory: sorted(directory.glob("[!.]*.json")))
    subjects = []
    for participant in participants:
        metadata = dict(rows.get(participant.name, {}))
        site = metadata.pop("site", "")
        sessions = [path for path in list_subdirectories(participant) if path.name.startswith("ses-")]
        for session in [participant, *sessions]:
            scans, reports = _choose_scans(_list_images(root, session, list_sidecars))
            if scans or reports:
                name = participant.name if session == participant else f"{participant.name}_{session.name}"
                subjects.append(Subject(name, scans, site, participant.name, None, metadata, choices=reports))
    return Cohort(tuple(subjects), root) if subjects else None


def _list_images(root: Path, session: Path, list_sidecars: SidecarLister) -> list[_Image]:
    images = []
    for datatype in DATATYPES:
        for stem, paths in list_scans(session / datatype).items():
            entities, suffix = _parse_stem(stem)
            if suffix in COLUMN_BY_SUFFIX:
                directories = [parent for parent in paths[0].parents if parent.is_relative_to(root)][::-1]
                sidecars = [path for directory in directories for path in list_sidecars(directory)]
                sidecar = _merge_sidecars(sidecars, entities, suffix)
                images += [_Image(path, suffix, entities, sidecar) for path in paths]
    return images


def _parse_stem(stem: str) -> tuple[dict[str, str], str]:
    *pairs, suffix = stem.split("_")
    return {key: value for key, _, value in (pair.partition("-") for pair in pairs)}, suffix


def _merge_sidecars(paths: list[Path], entities: dict[str, str], suffix: str) -> dict[str, Any] | None:
    """Merge those of `paths` that apply by the inheritance principle; later ones take precedence."""
    merged: dict[str, Any] = {}
    for path in paths:
        sidecar_entities, sidecar_suffix = _parse_stem(path.stem)
        if sidecar_suffix == suffix and sidecar_entities.items() <= entities.items():
            try:
                merged |= json.loads(path.read_bytes())
            except OSError, ValueError, TypeError, RecursionError:
                return None
    return merged


def _choose_scans(images: list[_Image]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the source of each column, and the report of what was chosen and passed over."""
    images_by_column = defaultdict(list)
    excluded = []
    for image in images:
        if reason := _find_exclusion_reason(image):
            excluded.append(f"{image.path.name} ({reason})")
        else:
            images_by_column[_classify_image(image) or "t1"].append(image)
    choices = {
        column: _choose_image(candidates, has_t1c="t1c" in images_by_column)
        for column, candidates in images_by_column.items()
    }
    reports = []
    if excluded or any(choice.alternatives or choice.ambiguity for choice in choices.values()):
        reports = [choice.format_report(column) for column, choice in choices.items()]
    if excluded:
        reports.append(f"Passed over: {'; '.join(excluded)}.")
    return {column: choice.cell for column, choice in choices.items()}, tuple(reports)


def _find_exclusion_reason(image: _Image) -> str:
    if image.entities.get("part") in ("phase", "real", "imag"):
        return "not the magnitude"
    is_inversion = "inv" in image.entities or MP2RAGE_INVERSION_PATTERN.search(
        normalise_description(image.labels)
    )
    if is_inversion:
        return "MP2RAGE inversion image"
    body_part = image.get_text("BodyPart", "BodyPartExamined")
    if shows_other_anatomy(body_part, f"{image.labels} {image.get_text('SeriesDescription')}"):
        return "not of the head"
    return ""


def _classify_image(image: _Image) -> str:
    """Return the column of `image`, or an empty string for a T1 whose name contradicts its sidecar."""
    column = COLUMN_BY_SUFFIX[image.suffix]
    if column != "t1":
        return column
    if "ce" in image.entities:
        is_unenhanced = image.entities["ce"].lower() in UNENHANCED_LABELS
        described_agent = ContrastAgent.ABSENT if is_unenhanced else ContrastAgent.PRESENT
    else:
        described_agent = parse_described_contrast(image.labels)
    if described_agent is ContrastAgent.UNKNOWN:
        described_agent = parse_described_contrast(image.get_text("SeriesDescription"))
    recorded_agent = parse_agent_name(image.get_text("ContrastBolusIngredient", "ContrastBolusAgent"))
    return classify_t1(recorded_agent, described_agent)


def _covers_head(image: _Image) -> bool:
    return image.grid is not None and bool(
        (image.grid.spacing * image.grid.shape).min() >= MIN_HEAD_EXTENT_MM
    )


CRITERIA: list[Criterion[_Image]] = [
    ("its name and sidecar agree about contrast", lambda image: bool(_classify_image(image))),
    ("it is a conventional T1", lambda image: image.suffix != "UNIT1"),
    ("it covers the head", _covers_head),
    ("its name has the fewest entities", lambda image: -len(image.entities)),
    ("it has the smallest voxels", lambda image: -round(image.grid.voxel_ml, 5) if image.grid else -math.inf),
    ("it is the compressed original", lambda image: image.path.suffix == ".gz"),
]


def _choose_image(candidates: list[_Image], has_t1c: bool) -> Choice:
    best, reason = rank_candidates(candidates, CRITERIA)
    chosen = best[0]
    ambiguity = ""
    if len(best) > 1:
        reason = "it is the first of equivalent scans"
        if any(_get_protocol(image) != _get_protocol(chosen) for image in best):
            ambiguity = "several acquisitions fit equally well"
    if COLUMN_BY_SUFFIX[chosen.suffix] == "t1" and chosen.sidecar is None:
        ambiguity = "its sidecar, which may state a contrast agent, is not valid JSON"
    elif not _classify_image(chosen) and not has_t1c:
        ambiguity = "it is named as unenhanced, but its sidecar records a contrast agent"
    alternatives = [image.path.name for image in candidates if image is not chosen]
    return Choice(str(chosen.path), chosen.path.name, alternatives, reason, ambiguity)


def _get_protocol(image: _Image) -> dict[str, str]:
    return {key: value for key, value in image.entities.items() if key not in EQUIVALENT_SCAN_ENTITIES}


def _read_participants_table(path: Path) -> dict[str, dict[str, str]]:
    """Return the site and the metadata of each participant."""
    if not path.exists():
        return {}
    rows = {}
    for row in csv.DictReader(read_table_text(path).splitlines(), delimiter="\t", restval=""):
        cells = {column.strip().lower(): cell.strip() for column, cell in row.items() if column}
        participant = cells.pop("participant_id", "")
        rows[participant] = {
            column: "" if cell == "n/a" else cell
            for column, cell in cells.items()
            if column == "site"
            or (resolve_column_name(column) or column) not in (*RESERVED_COLUMNS, *STANDARD_SCAN_COLUMNS)
        }
    return rows
