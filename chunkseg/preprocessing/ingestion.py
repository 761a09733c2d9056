"""Conversion of a subject's scan files into Zarr pyramids in the workspace."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import SubjectError
from chunkseg.execution.chunking import ChunkPlan
from chunkseg.execution.context import ExecutionContext
from chunkseg.io import get_reader_version, list_source_files, open_scan, split_source
from chunkseg.storage.cache_versions import INGESTION_STAGE
from chunkseg.storage.pyramid import write_pyramid
from chunkseg.storage.volume import ImageType, Pyramid
from chunkseg.storage.workspace import Workspace

MAX_LABEL_VALUE = 255
LABEL_TOLERANCE = 0.05  # scaled integers are not exact
VERIFY_CHUNK_VOXELS = 256


def ingest_scan(context: ExecutionContext, subject: Subject, column: str, verify: bool = False) -> Pyramid:
    """Return one scan of `subject` as a pyramid, converting it unless the workspace has it.

    Parameters
    ----------
    context
        The workspace and executor.
    subject
        The subject.
    column
        A modality, ``ct`` or ``label``.
    verify
        Read every chunk of a stored pyramid, so that corruption is detected now.
    """
    image_type: ImageType = "label" if column in ("label", "mask") else "intensity"
    return ingest_source(context, get_source(subject, column), image_type, verify)


def ingest_source(
    context: ExecutionContext, source: str, image_type: ImageType, verify: bool = False
) -> Pyramid:
    """Like `ingest_scan`, for a path with an optional selector."""
    content_hash = hash_source_files(context, source)
    is_new = False

    def convert(key: str) -> Pyramid:
        nonlocal is_new
        is_new = True
        return context.run_task(
            "ingest", _convert_source, context.workspace, key, source, image_type, content_hash
        )

    inputs: list[str | int] = [content_hash, image_type]
    if (reader_version := get_reader_version(source)) > 1:  # the keys of format 1 have no reader version
        inputs.append(reader_version)
    pyramid = context.load_or_compute(INGESTION_STAGE, inputs, convert)
    if verify and not is_new:
        context.run_task("verify", _read_all_chunks, pyramid)
    return pyramid


def find_missing_files(
    subjects: Sequence[Subject], get_columns: Callable[[Subject], Iterable[str]]
) -> dict[str, str]:
    """Log and return, by subject name, why a scan in `get_columns(subject)` is absent. No voxel is read."""
    failures = {}
    for subject in subjects:
        try:
            for column in get_columns(subject):
                list_source_files(get_source(subject, column))
        except SubjectError as error:
            log_message(f"{subject.name}: {error}")
            failures[subject.name] = str(error)
    return failures


def get_source(subject: Subject, column: str) -> str:
    """Return the path, with any selector, of the scan in `column`. Raise `SubjectError` if there is none."""
    if column not in subject.scans:
        location = f" (line {subject.line})" if subject.line else ""
        raise SubjectError(f"there is no {column} scan. Fill in that cell of the cohort{location}.")
    return subject.scans[column]


def hash_source_files(context: ExecutionContext, source: str) -> str:
    """Return a hash of the selector and the file contents of `source`, computed once for each `context`."""
    if source not in context.source_hashes:
        context.source_hashes[source] = _compute_content_hash(source)
    return context.source_hashes[source]


def _compute_content_hash(source: str) -> str:
    _, selector = split_source(source)
    digest = hashlib.sha256((selector or "").encode())
    for path in list_source_files(source):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _convert_source(
    workspace: Workspace, key: str, source: str, image_type: ImageType, content_hash: str
) -> Pyramid:
    if image_type == "label":
        pyramid = _convert_labels(workspace, key, source)
    else:
        pyramid = write_pyramid(workspace, key, open_scan(source), image_type)
    # The client hashed the files earlier. Other contents would stay in the workspace under that hash.
    if _compute_content_hash(source) != content_hash:
        raise SubjectError(f"{source} changed while it was being read. Run the command again.")
    return pyramid


def _convert_labels(workspace: Workspace, key: str, source: str) -> Pyramid:
    scan = open_scan(source)
    label_values: set[int] = set()

    def read_integer_slabs() -> Iterator[np.ndarray]:
        for slab in scan.read_slabs():
            values = np.unique(slab[slab != 0])
            is_fractional = np.abs(values - np.rint(values)) > LABEL_TOLERANCE
            is_invalid = is_fractional | (values < 0) | (values > MAX_LABEL_VALUE + LABEL_TOLERANCE)
            if is_invalid.any():
                raise SubjectError(
                    f"{source} is no label image: it contains the value {values[is_invalid][0]:g}. "
                    f"Save it with integers from 0 to {MAX_LABEL_VALUE}."
                )
            label_values.update(np.rint(values).astype(int).tolist())
            yield (np.rint(slab) if slab.dtype.kind == "f" else slab).astype(np.uint8)

    integer_scan = replace(scan, dtype=np.dtype(np.uint8), read_slabs=read_integer_slabs)
    pyramid = write_pyramid(workspace, key, integer_scan, "label")
    return replace(pyramid, label_values=sorted(label_values - {0}))


def _read_all_chunks(pyramid: Pyramid) -> None:
    for level in pyramid.levels:
        plan = ChunkPlan.from_grid(level.grid, VERIFY_CHUNK_VOXELS)
        for chunk_index in plan.list_indices():
            level.read(plan.get_bounds(chunk_index).core_box)
