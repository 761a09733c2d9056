"""The text headers of NRRD and MetaImage, whose geometry and pixel type SimpleITK parses.

ITK is given only those fields, so it never opens a file that a header names. The voxels are streamed by
`chunkseg.io.raw`, as for NIfTI: ITK would load them all at once, and returns arbitrary values without an
error from a corrupt compressed stream.
"""

import math
import re
import stat
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chunkseg.geometry import Grid
from chunkseg.io.scan import ImageFormatError, create_grid_from_header, create_pixel_type_error

MAX_HEADER_BYTES = 2**20
MAX_ITK_LINE_LENGTH = 450  # a 4 × 4 matrix at full precision

_ITK_LOCK = threading.Lock()  # the NRRD and MetaImage libraries keep their parser state in globals


@dataclass(frozen=True)
class ItkHeader:
    """`dtype` has the native byte order. `volume_count` counts components and the axes after the third."""

    grid: Grid
    dtype: np.dtype
    volume_count: int

    @property
    def byte_count(self) -> int:
        """The size of all volumes, decompressed."""
        return math.prod(self.grid.shape) * self.volume_count * self.dtype.itemsize


def read_header_lines(path: Path, is_last_line: Callable[[str], bool]) -> tuple[list[str], int]:
    """Read the text lines at the start of `path` until `is_last_line`; return them and their byte count."""
    lines: list[str] = []
    with path.open("rb") as file:
        while file.tell() < MAX_HEADER_BYTES and (line := file.readline(MAX_HEADER_BYTES)):
            lines.append(line.decode(errors="surrogateescape").strip())
            if is_last_line(lines[-1]):
                break
        return lines, file.tell()


def resolve_data_file(header_path: Path, name: str) -> Path:
    """Return the path of the data file `name`, which must be a regular file below `header_path.parent`."""
    if re.match(r"(SKIP)?LIST\b|.*%\d*d", name):
        raise ImageFormatError("spreads its voxels over many files. Save it as one file.")
    directory = header_path.absolute().parent
    if ".." in Path(name).parts or not (directory / name).is_relative_to(directory):
        raise ImageFormatError(
            "names a data file outside its directory. Move the data file beside the header and correct "
            "the header, or save the scan as one file."
        )
    data_path = header_path.parent / name
    if not stat.S_ISREG(data_path.stat().st_mode):
        raise ImageFormatError("names a data file that is not a regular file. Export it again.")
    return data_path


def parse_header(lines: list[str], suffix: str, mm_per_unit: np.ndarray | float = 1.0) -> ItkHeader:
    """Parse a header with SimpleITK, and validate its geometry.

    Parameters
    ----------
    lines : list of str
        A header whose voxels would follow it in the same file. ITK assumes an orientation if it has none.
    suffix : {".nrrd", ".mha"}
        The header's format.
    mm_per_unit : ndarray of shape (3,) or float, optional
        The length of the header's unit along each world axis. ITK ignores units.

    Returns
    -------
    ItkHeader
    """
    import SimpleITK

    # A long line overflows a buffer in ITK, and a control character could start another field.
    if not all(len(line) <= MAX_ITK_LINE_LENGTH and line.replace("\t", " ").isprintable() for line in lines):
        raise ImageFormatError("has a damaged header. Copy or export it again.")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if suffix == ".nrrd" else "MetaImageIO")
    with tempfile.TemporaryDirectory() as directory:  # ITK reads only files
        path = Path(directory, f"header{suffix}")
        path.write_bytes("\n".join([*lines, "", ""]).encode())
        reader.SetFileName(str(path))
        with _ITK_LOCK:
            reader.ReadImageInformation()

    shape, dimension_count = reader.GetSize(), reader.GetDimension()
    direction = np.reshape(reader.GetDirection(), (dimension_count, dimension_count))
    affine = np.eye(4)
    affine[:3, :3] = (direction * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    affine[:3] *= np.reshape(mm_per_unit, (-1, 1))
    grid = create_grid_from_header(shape[:3], affine)
    dtype = SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], reader.GetPixelID())).dtype
    if dtype.kind == "c":
        raise create_pixel_type_error()
    return ItkHeader(grid, dtype, math.prod(shape[3:]) * reader.GetNumberOfComponents())
