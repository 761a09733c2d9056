"""The directory that `chunkseg atlas` writes. Its files identify subjects only by salted hashes."""

from collections.abc import Sequence
from pathlib import Path

from chunkseg.atlas_building.builder import AtlasBuild
from chunkseg.atlas_building.inputs import BRAIN_VOLUME_NAMES
from chunkseg.cohorts import Cohort
from chunkseg.geometry import Image
from chunkseg.io.csv_tables import read_table, write_table
from chunkseg.io.manifest import replace_directory_contents
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import get_package_versions
from chunkseg.models.subject_set import SubjectSet
from chunkseg.outputs.result_rows import Row
from chunkseg.reporting.html_report import write_report
from chunkseg.reporting.overlays import render_probability_overlay

SUBJECTS_FILE = "subjects.csv"
HASH_COLUMN = "subject_hash"


def read_subject_rows(directory: Path, subjects: SubjectSet, cohort: Cohort) -> list[Row]:
    """Read the table of an atlas whose manifest lists `subjects`.

    A row of format 1 has only a name. Any other row gets `HASH_COLUMN`, and the name if `cohort` has it.
    """
    name_by_hash = {subjects.hash_name(subject.name): subject.name for subject in cohort}
    rows = []
    for stored_row in read_table(directory / SUBJECTS_FILE):
        row: Row = stored_row | {
            "alignment": float(stored_row["alignment"]) if stored_row["alignment"] else None
        }
        if subjects.salt:
            subject_hash = stored_row["subject"]
            row |= {"subject": name_by_hash.get(subject_hash, subject_hash), HASH_COLUMN: subject_hash}
        rows.append(row)
    return rows


def write_atlas_directory(directory: Path, atlas: Atlas, build: AtlasBuild, rows: Sequence[Row]) -> list[Row]:
    """Write `atlas` with its sums, its table and its report. Return `rows` with `HASH_COLUMN`."""
    subjects = atlas.subjects.with_default_salt(atlas.key)
    rows = [row | {HASH_COLUMN: row.get(HASH_COLUMN) or subjects.hash_name(row["subject"])} for row in rows]
    stored_rows = [
        {column: value for column, value in row.items() if column != HASH_COLUMN}
        | {"subject": row[HASH_COLUMN]}
        for row in rows
    ]
    manifest = {"subjects": subjects.to_manifest(), "versions": get_package_versions()}
    with replace_directory_contents(directory, "atlas", manifest) as staging_directory:
        atlas.write(staging_directory)
        build.accumulator.write_counts(staging_directory)
        build.reference_space.write(staging_directory)
        write_table(staging_directory / SUBJECTS_FILE, stored_rows)
        write_report(
            staging_directory / "report.html",
            title="Atlas",
            rows=stored_rows,
            thumbnails={},
            figures=_render_priors(atlas),
            versions=get_package_versions(),
        )
    return rows


def _render_priors(atlas: Atlas) -> list[tuple[str, bytes]]:
    t1 = Image(atlas.volumes["t1"], atlas.grid) if "t1" in atlas.volumes else None
    names = [name for name in ("bone", *BRAIN_VOLUME_NAMES) if name in atlas.volumes]
    return [(name, render_probability_overlay(t1, Image(atlas.volumes[name], atlas.grid))) for name in names]
