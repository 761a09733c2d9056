"""The command `chunkseg atlas`."""

from pathlib import Path
from typing import Unpack

from chunkseg.api.results import CohortLike, Results, resolve_cohort
from chunkseg.atlas_building.accumulator import AtlasAccumulator
from chunkseg.atlas_building.atlas_directory import HASH_COLUMN, read_subject_rows, write_atlas_directory
from chunkseg.atlas_building.builder import AtlasBuild, AtlasBuilder
from chunkseg.atlas_building.inputs import BRAIN_VOLUME_NAMES, AtlasConfig
from chunkseg.atlas_building.label_content import has_non_skull_labels
from chunkseg.atlas_building.reference_space import ReferenceSpace
from chunkseg.cohorts import Cohort, Subject
from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionContext, ExecutionOptions, open_context
from chunkseg.io.manifest import check_output_directory, read_complete_manifest
from chunkseg.models.atlas import Atlas
from chunkseg.models.recipe import AlignmentConfig, PreprocessingConfig
from chunkseg.outputs.disk_space import check_workspace_space, estimate_stored_bytes
from chunkseg.outputs.result_rows import Row, create_status_row
from chunkseg.preprocessing.ground_truth import LabelMapping
from chunkseg.preprocessing.ingestion import MAX_LABEL_VALUE, find_missing_files
from chunkseg.reporting.redaction import redact_paths

BONE_THRESHOLD_HU = 300.0
MIN_SPACING_MM, MAX_SPACING_MM = 0.25, 10
MR_MODALITIES = ("t1", "t1c", "t2", "flair")


def atlas(
    cohort: CohortLike,
    out: str | Path,
    *,
    template: str | Path | None = None,
    extend: bool = False,
    spacing_mm: float = 1.0,
    **options: Unpack[ExecutionOptions],
) -> Results:
    """Build an atlas: a bone prior from CTs or skull masks, and templates and tissue priors from MR scans.

    Label images that are not shaped like a skull mark lesions, which are excluded from the averages.

    Parameters
    ----------
    cohort
        A cohort table, a directory in a known layout, or a `Cohort`.
    out
        The directory of the atlas.
    template
        A T1 or an atlas in whose space to build. By default, the space is the cohort's mean.
    extend
        Add the subjects that the atlas in `out` does not have yet.
    spacing_mm
        The spacing of the atlas, unless `template` or `extend` determines it.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`. None of them changes the atlas.

    Returns
    -------
    Results
        The rows of subjects.csv, with the name in `subject`. The file has only `subject_hash` there, as has
        the row of an earlier subject that is not in `cohort`.

    Raises
    ------
    UsageError
        If an argument is invalid, or no subject can be used.
    """
    cohort, output_directory = resolve_cohort(cohort), Path(out)
    check_output_directory(output_directory, "atlas")
    if not MIN_SPACING_MM <= spacing_mm <= MAX_SPACING_MM:
        raise UsageError(
            f"spacing_mm (--spacing) must be from {MIN_SPACING_MM} to {MAX_SPACING_MM}, got {spacing_mm:g}."
        )
    if extend and (template or not read_complete_manifest(output_directory, "atlas")):
        raise UsageError(
            f"--extend adds to the atlas in {output_directory}. Build that first, and give no --template."
        )
    if not {"ct", "label"} & set(cohort.columns) or set(MR_MODALITIES) & set(cohort.columns):
        cohort.require_columns(["t1"], "an atlas that is not built from 'ct' or 'label' alone")
    base_path = output_directory if extend else template
    base = Atlas.load(base_path) if base_path else None
    earlier_rows = _read_finished_rows(output_directory, base, cohort) if base and extend else []
    earlier_names = {row["subject"] for row in earlier_rows}
    subjects = [subject for subject in cohort if subject.name not in earlier_names]

    with open_context(len(subjects), **options) as context:
        config = _create_config(context, cohort, float(base.grid.spacing.min()) if base else spacing_mm)
        builder = AtlasBuilder(
            context, config, subjects, find_missing_files(subjects, config.get_required_columns)
        )
        sources = [
            subject.scans[column]
            for subject in builder.remaining_subjects
            for column in config.get_required_columns(subject)
        ]
        check_workspace_space(context.workspace, estimate_stored_bytes(sources))
        build = _extend_atlas(builder, output_directory, base) if base and extend else builder.build(base)
        new_atlas = build.accumulator.create_atlas(
            base, [subject.name for subject in builder.remaining_subjects]
        )
        new_rows = [_create_subject_row(subject, builder, build) for subject in subjects]
        rows = write_atlas_directory(output_directory, new_atlas, build, earlier_rows + new_rows)
    for row in rows[len(earlier_rows) :]:
        exclusion = f", excluded: {row['reason']}" if row["reason"] else ""
        log_message(f"{row['subject']} is {row[HASH_COLUMN]} in the atlas{exclusion}")
    return Results(rows, output_directory)


def _create_config(context: ExecutionContext, cohort: Cohort, spacing_mm: float) -> AtlasConfig:
    modalities = [modality for modality in MR_MODALITIES if modality in cohort.columns]
    prior_name = "bone" if _has_bone(context, cohort, len(modalities)) else None
    label_mapping = None
    if prior_name or "label" in cohort.columns:
        label_mapping = LabelMapping([0] + [1] * MAX_LABEL_VALUE, BONE_THRESHOLD_HU if prior_name else None)
    volume_names = [
        *modalities,
        *(BRAIN_VOLUME_NAMES if modalities else ()),
        *([prior_name] if prior_name else []),
    ]
    alignment = AlignmentConfig(model="scaled" if prior_name else "affine")
    return AtlasConfig(
        modalities,
        volume_names,
        prior_name,
        label_mapping,
        PreprocessingConfig(bias=True),
        alignment,
        spacing_mm,
    )


def _has_bone(context: ExecutionContext, cohort: Cohort, modality_count: int) -> bool:
    """Return whether `cohort` has CTs or skull masks. Labels beside several MR sequences are lesions."""
    has_ct = "ct" in cohort.columns
    if "label" not in cohort.columns or (modality_count > 1 and not has_ct):
        return has_ct
    if not has_non_skull_labels(context, cohort.subjects):
        return True
    if has_ct or not modality_count:
        raise UsageError(
            "The label images are not shaped like skulls, so they give no bone prior. Remove the column "
            "'label', or give it with MR scans and without 'ct' to exclude lesions from their averages."
        )
    log_message("The label images are not shaped like skulls, so they are treated as lesions.")
    return False


def _read_finished_rows(directory: Path, base: Atlas, cohort: Cohort) -> list[Row]:
    """Return the rows of the atlas, except those of excluded subjects that `cohort` offers again."""
    cohort_names = {subject.name for subject in cohort}
    rows = read_subject_rows(directory, base.subjects, cohort)
    return [row for row in rows if row["status"] == "ok" or row["subject"] not in cohort_names]


def _extend_atlas(builder: AtlasBuilder, directory: Path, base: Atlas) -> AtlasBuild:
    accumulator, volume_names = AtlasAccumulator.read(directory, base), builder.config.volume_names
    if set(accumulator.totals) != set(volume_names):
        raise UsageError(
            f"{directory} averages {', '.join(accumulator.totals)}, and this cohort gives "
            f"{', '.join(volume_names)}. Give the same columns."
        )
    return builder.extend(ReferenceSpace.read(directory), accumulator)


def _create_subject_row(subject: Subject, builder: AtlasBuilder, build: AtlasBuild) -> Row:
    failure = redact_paths(builder.excluded_subjects.get(subject.name, ""), subject)
    registration = build.registrations.get(subject.name)
    alignment = registration.alignment if registration else None
    return create_status_row(subject.name, failure) | {"site": subject.site, "alignment": alignment}
