"""Adoption of manually corrected labels as a subject's result."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import open_scan, read_image, write_image
from chunkseg.io.ownership import hash_file
from chunkseg.models.recipe import TargetConfig
from chunkseg.outputs.journal import JournalEntry
from chunkseg.outputs.result_rows import Row, compute_volume_columns, get_merged_classes
from chunkseg.outputs.results_directory import (
    LABELS_FILE,
    PROBABILITY_FILE,
    THUMBNAIL_FILE,
    ResultsDirectory,
    get_subject_files,
)

LABEL_TOLERANCE = 0.05  # scaled integers are not exact
LATTICE_TOLERANCE_VOXELS = 0.05
REMEDY = f"Save the correction again, or delete {LABELS_FILE} to restore the model's labels."
WARNING_PREFIX = "before the manual correction: "


class UnreadableLabelsError(SubjectError):
    """The labels are not an image file, so they are damaged rather than corrected."""


def adopt_labels(
    results: ResultsDirectory, name: str, sources: Mapping[str, str], labels: Image | None = None
) -> None:
    """Make corrected labels a subject's result, and update its volumes, status and thumbnail.

    The caller rewrites the table and the report afterwards.

    Parameters
    ----------
    results : ResultsDirectory
    name : str
        A subject that has a result.
    sources : mapping of str to str
        Its scans, for the thumbnail. If none can be read, the thumbnail shows the probability map.
    labels : Image, optional
        The corrected labels. By default the subject's labels.nii.gz, which the user has edited.

    Raises
    ------
    SubjectError
        If the labels do not fit the subject's grid or the model's classes. Nothing is changed.
    """
    from chunkseg.reporting.overlays import find_foreground_centre, render_overlay

    entry, target = results.entries[name], TargetConfig.model_validate(results.manifest["target"])
    directory = get_subject_files(results.path, entry).directory
    # The hash precedes the read, so that an edit in between is adopted by the next run.
    labels_hash = hash_file(directory / LABELS_FILE)
    edited = labels or read_edited_labels(directory)
    conformed = conform_labels(edited, directory, target)

    staging_directory, file_hashes = results.create_staging_directory(), dict(entry.file_hashes)
    if labels is None and labels_hash and edited.grid.matches(conformed.grid):
        file_hashes[LABELS_FILE] = labels_hash
    else:
        write_image(staging_directory / LABELS_FILE, conformed)
    modality, background = _load_background(entry, sources, directory, conformed.grid)
    thumbnail = render_overlay(
        background, prediction=conformed, display_centre=find_foreground_centre(conformed)
    )
    (staging_directory / THUMBNAIL_FILE).write_bytes(thumbnail)

    label_values = range(1, len(target.classes) + 1)
    voxel_counts = [int(np.count_nonzero(conformed.array == value)) for value in label_values]
    merged_classes = get_merged_classes(entry.row, target)
    volumes = compute_volume_columns(voxel_counts, conformed.grid.voxel_ml, target, merged_classes)
    row = mark_row_corrected(entry.row) | volumes
    corrected_entry = replace(
        entry, row=row, file_hashes=file_hashes, thumbnail_modality=modality, failure=""
    )
    results.publish_result(corrected_entry, staging_directory)


def mark_row_corrected(row: Row) -> Row:
    """Return `row` of results.csv as `ok`, since a person has checked it. A warning stays in `reason`."""
    warning = row["reason"].removeprefix(WARNING_PREFIX)
    return row | {"status": "ok", "reason": warning and WARNING_PREFIX + warning, "corrected": True}


def read_edited_labels(subject_directory: Path) -> Image:
    """Read the labels in `subject_directory`, or raise `UnreadableLabelsError`."""
    try:
        return read_image(subject_directory / LABELS_FILE)
    except SubjectError as error:
        raise UnreadableLabelsError(str(error)) from error


def conform_labels(labels: Image, subject_directory: Path, target: TargetConfig) -> Image:
    """Return `labels` as uint8 on the grid of the result in `subject_directory`.

    Editors may reorient or crop an image, which is undone without interpolation.

    Raises
    ------
    SubjectError
        If a value is not a label of `target`, or the voxels do not coincide with those of the grid.
    """
    values = np.unique(labels.array[labels.array != 0])
    is_valid = (np.abs(values - np.rint(values)) <= LABEL_TOLERANCE) & (values >= -LABEL_TOLERANCE)
    is_valid &= values <= len(target.classes) + LABEL_TOLERANCE
    if not is_valid.all():
        legend = ", ".join(f"{label} ({name})" for label, name in enumerate(["background", *target.classes]))
        raise SubjectError(f"the corrected labels hold {values[~is_valid][0]:g}; expected {legend}. {REMEDY}")
    array = np.rint(labels.array) if labels.array.dtype.kind == "f" else labels.array
    labels, grid = (
        labels.with_array(array.astype(np.uint8)),
        open_scan(subject_directory / PROBABILITY_FILE).grid,
    )
    if labels.grid.matches(grid):
        return Image(labels.array, grid)
    resampled = resample_to_array(labels, grid, order=0).astype(np.uint8)
    if not _is_same_lattice(labels.grid, grid) or np.count_nonzero(resampled) != np.count_nonzero(
        labels.array
    ):
        raise SubjectError(
            f"the corrected labels (shape {labels.grid.shape[::-1]}) are not on the grid of the scan "
            f"(shape {grid.shape[::-1]}). {REMEDY}"
        )
    return Image(resampled, grid)


def _is_same_lattice(grid: Grid, other: Grid) -> bool:
    """Return whether the grids differ only by flips, an axis permutation and a shift by whole voxels."""
    index_to_index = np.linalg.solve(other.affine, grid.affine)
    rounded = np.rint(index_to_index)
    max_error_voxels = (np.abs(index_to_index - rounded) @ (*grid.shape, 1)).max()
    is_signed_permutation = (np.abs(rounded[:3, :3]).sum(axis=0) == 1).all()
    return bool(is_signed_permutation and max_error_voxels < LATTICE_TOLERANCE_VOXELS)


def _load_background(
    entry: JournalEntry, sources: Mapping[str, str], subject_directory: Path, grid: Grid
) -> tuple[str, Image]:
    """Return the name and the image of a scan on `grid`, preferring the one in the previous thumbnail."""
    for modality in sorted(sources, key=lambda modality: modality != entry.thumbnail_modality):
        with suppress(SubjectError):
            if open_scan(sources[modality]).grid.matches(grid):
                return modality, read_image(sources[modality])
    return "probability", read_image(subject_directory / PROBABILITY_FILE)
