"""Dispatch from a source, which is a path with an optional `#selector`, to the reader of its format."""

import gzip
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, cast

import numpy as np
from isal import igzip_lib

from chunkseg.errors import ChunksegError, SubjectError
from chunkseg.geometry import Image
from chunkseg.io.scan import ImageFormatError, Scan

READER_BY_SUFFIX = {
    **dict.fromkeys([".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz"], "nifti"),
    **dict.fromkeys([".mgz", ".mgh"], "mgh"),
    **dict.fromkeys([".nrrd", ".nhdr"], "nrrd"),
    **dict.fromkeys([".mha", ".mhd"], "metaimage"),
    **dict.fromkeys([".mnc", ".mnc.gz"], "minc"),
    ".zarr": "omezarr",
    ".dcm": "dicom",
}

# Raise a reader's version whenever a source that it used to read gives other voxels or another grid.
READER_VERSIONS = {"nifti": 1, "mgh": 1, "metaimage": 1, "nrrd": 2, "minc": 2, "omezarr": 2, "dicom": 2}

UNCONFIRMED_MARK = "?"
"""Ends the selector of a source that is only one of several candidates for its column."""


class Reader(Protocol):
    """The interface of each module in `READER_BY_SUFFIX`."""

    def list_files(self, path: Path) -> list[Path]:
        """List the files whose bytes determine the scan at `path`, in a fixed order."""

    def read_scan(self, path: Path, selector: str | None) -> Scan:
        """Read and validate the header of the volume that `selector` names in `path`."""


def get_scan_suffix(name: str) -> str:
    """Return the scan format's suffix of the file `name`, in its own letter case, or an empty string."""
    return next((name[-len(suffix) :] for suffix in READER_BY_SUFFIX if name.lower().endswith(suffix)), "")


def split_source(source: str | Path) -> tuple[Path, str | None]:
    """Split `source` at its last ``#``, unless that is part of a file's or directory's name.

    Parameters
    ----------
    source : str or Path
        A path with an optional ``#selector``.

    Returns
    -------
    path : Path
    selector : str or None
    """
    path, separator, selector = str(source).rpartition("#")
    is_part_of_path = "/" in selector or "\\" in selector or get_scan_suffix(selector)
    if separator and not is_part_of_path and not Path(source).exists():
        return Path(path), selector or None
    return Path(source), None


def mark_unconfirmed(source: str) -> str:
    """Return `source` with a selector that makes reading fail until the user confirms the choice."""
    has_selector = split_source(source)[1] is not None
    return f"{source}{'' if has_selector else '#'}{UNCONFIRMED_MARK}"


def list_source_files(source: str | Path) -> list[Path]:
    """List the files whose bytes determine a scan.

    Parameters
    ----------
    source : str or Path
        A path with an optional ``#selector``.

    Returns
    -------
    list of Path
        Existing files, in a fixed order.

    Raises
    ------
    SubjectError
        If a file is missing or unreadable.
    """
    with translate_read_errors(source):
        path, _ = _split_confirmed_source(source)
        files = _import_reader(path).list_files(path)
        for file in files:
            file.stat()
        return files


def open_scan(source: str | Path) -> Scan:
    """Read and validate a scan's header.

    Parameters
    ----------
    source : str or Path
        A path with an optional ``#selector``.

    Returns
    -------
    Scan
        Its `read_slabs` raises `SubjectError` if the voxels are corrupt.

    Raises
    ------
    SubjectError
        If the file is missing, invalid, ambiguous or too large.
    """
    with translate_read_errors(source):
        path, selector = _split_confirmed_source(source)
        scan = _import_reader(path).read_scan(path, selector)

    def read_slabs() -> Iterator[np.ndarray]:
        with translate_read_errors(source):
            yield from scan.read_slabs()

    return replace(scan, read_slabs=read_slabs)


def read_image(source: str | Path) -> Image:
    """Read a whole scan into memory.

    Parameters
    ----------
    source : str or Path
        A path with an optional ``#selector``.

    Returns
    -------
    Image
        The array is (z, y, x) in the file's own voxel order, and the grid maps it to LPS millimetres.

    Raises
    ------
    SubjectError
        If the scan cannot be read.
    """
    scan = open_scan(source)
    array = np.empty(scan.grid.shape, scan.dtype)
    z = 0
    for slab in scan.read_slabs():
        array[z : z + len(slab)] = slab
        z += len(slab)
    return Image(array, scan.grid)


@contextmanager
def translate_read_errors(source: str | Path) -> Iterator[None]:
    """Convert any failure to read `source` into a `SubjectError` that names it."""
    try:
        yield
    except ChunksegError, MemoryError, ImportError:
        raise
    except ImageFormatError as error:
        raise SubjectError(f"{source} {error}") from None
    except FileNotFoundError as error:
        raise SubjectError(f"{error.filename or source} does not exist. Correct the path.") from None
    except PermissionError as error:
        raise SubjectError(f"{error.filename or source} may not be read. Check its permissions.") from None
    except EOFError:
        raise SubjectError(f"{source} is cut short. Copy or export it again.") from None
    except gzip.BadGzipFile, igzip_lib.IsalError:  # type: ignore[misc]  # isal's stub is wrong
        raise SubjectError(
            f"{source} is damaged (invalid compressed data or checksum). Copy or export it again."
        ) from None
    except Exception as error:
        # Parsers raise many types on corrupt input, and their messages may quote the header.
        raise SubjectError(
            f"{source} is damaged ({type(error).__name__}). Copy or export it again."
        ) from error


def get_format_name(source: str | Path) -> str:
    """Return the name of the reader of `source`. A path without another format's suffix is DICOM."""
    path, _ = split_source(source)
    if not path.is_dir():
        return READER_BY_SUFFIX.get(get_scan_suffix(path.name).lower(), "dicom")
    return "omezarr" if (path / "zarr.json").exists() or (path / ".zattrs").exists() else "dicom"


def get_reader_version(source: str | Path) -> int:
    """Return the version of the reader of `source`, which belongs in the key of its cached conversion."""
    return READER_VERSIONS[get_format_name(source)]


def is_dicom(source: str | Path) -> bool:
    """Return whether `source` would be read as DICOM."""
    return get_format_name(source) == "dicom"


def _split_confirmed_source(source: str | Path) -> tuple[Path, str | None]:
    path, selector = split_source(source)
    if selector and selector.endswith(UNCONFIRMED_MARK):
        raise ImageFormatError(
            "needs confirmation: the headers and file names do not tell whether it is the right scan. "
            "Run `chunkseg ingest COHORT --table TABLE`, read the column `choices`, and then remove the "
            f"`{UNCONFIRMED_MARK}` from this cell or name another scan."
        )
    return path, selector


def _import_reader(path: Path) -> Reader:
    path.stat()
    return cast(Reader, importlib.import_module(f"chunkseg.io.{get_format_name(path)}"))
