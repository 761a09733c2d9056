"""The result type of all readers, and their common validation of geometry and values."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chunkseg.geometry import Grid

MAX_VOXELS = 2048**3
MAX_SLICE_VOXELS = 8192**2
MAX_EXTENT_MM = 5000.0
MIN_DIRECTION_DETERMINANT = 0.01
SLAB_VOXELS = 2**22

MM_PER_UNIT = {
    **dict.fromkeys(["", "mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["um", "µm", "micron", "micrometer", "micrometre"], 0.001),
}
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse

SlabReader = Callable[[], Iterator[np.ndarray]]


@dataclass(frozen=True)
class Scan:
    """A scan whose header has been read and whose voxels are read on demand.

    Attributes
    ----------
    grid : Grid
        Shape and geometry, in the file's own voxel order.
    dtype : numpy.dtype
        The type of the slabs, after rescaling.
    read_slabs : callable
        Each call reads the file again and yields consecutive (z, y, x) blocks along z.
    """

    grid: Grid
    dtype: np.dtype
    read_slabs: SlabReader


class ImageFormatError(Exception):
    """An invalid or unsupported file. `open_scan` prefixes the source and raises a `SubjectError`."""


def create_orientation_error(cause: str) -> ImageFormatError:
    """Create the error for a header whose orientation is missing or contradictory because of `cause`."""
    return ImageFormatError(
        f"leaves left and right in doubt: {cause}. Convert it again from the scanner's DICOM, "
        "or write its true orientation into the header."
    )


def create_truncation_error(detail: str) -> ImageFormatError:
    """Create the error for a truncated file, with `detail` as the evidence."""
    return ImageFormatError(f"is cut short: {detail}. Copy or export it again.")


def list_files_recursively(path: Path) -> list[Path]:
    """List the files below the directory `path` in sorted order, except file managers' metadata."""
    files: list[Path] = []
    for directory, subdirectories, names in os.walk(path, onerror=_raise_error):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        files += [Path(directory, name) for name in sorted(names) if not is_file_manager_metadata(name)]
    return files


def is_file_manager_metadata(name: str) -> bool:
    """Return whether the file `name` is one that macOS adds to a directory."""
    return name.startswith(("._", ".DS_Store"))


def _raise_error(error: OSError) -> None:
    raise error


def get_mm_per_unit(unit: str) -> float:
    """Return the length of `unit` in millimetres. An empty `unit` means millimetres."""
    factor = MM_PER_UNIT.get(unit.lower().removesuffix("s"))
    if factor is None:
        raise ImageFormatError("gives lengths in an unknown unit. Save it in millimetres.")
    return factor


def _validate_shape(shape_xyz: Sequence[int]) -> None:
    size = " × ".join(map(str, shape_xyz))
    if min(shape_xyz) < 1:
        raise ImageFormatError(f"has no voxels: its header gives the size {size}. Export it again.")
    if math.prod(shape_xyz) > MAX_VOXELS or shape_xyz[0] * shape_xyz[1] > MAX_SLICE_VOXELS:
        raise ImageFormatError(
            f"claims {size} voxels, and the limit is 2048³ in all and 8192² in a slice. "
            "If the header is right, crop or bin the scan."
        )


def create_grid_from_header(shape_xyz: Sequence[int], affine_xyz: np.ndarray) -> Grid:
    """Validate a header's geometry and convert it to a grid.

    Parameters
    ----------
    shape_xyz : sequence of int
        Up to three axis lengths, fastest axis first.
    affine_xyz : ndarray, shape (4, 4)
        Maps an index in that order to LPS millimetres. The column of an axis of length 1 may be zero.

    Returns
    -------
    Grid
        The same geometry, indexed (z, y, x).

    Raises
    ------
    ImageFormatError
        If the shape is empty or too large, or the affine is not finite, singular or implausibly large.
    """
    shape = [int(length) for length in shape_xyz] + [1] * (3 - len(shape_xyz))
    _validate_shape(shape)
    affine = np.array(affine_xyz, float)
    if not np.isfinite(affine).all():
        raise create_orientation_error("its orientation is not a number")
    for axis in range(3):
        if shape[axis] == 1 and not affine[:3, axis].any():  # a slice need not state its thickness
            normal = np.cross(affine[:3, axis - 2], affine[:3, axis - 1])
            affine[:3, axis] = normal / (np.linalg.norm(normal) or 1)
    grid = Grid(tuple(shape[::-1]), affine[:, [2, 1, 0, 3]])
    if not grid.spacing.all() or abs(np.linalg.det(grid.direction)) < MIN_DIRECTION_DETERMINANT:
        raise create_orientation_error("its three axes do not span a volume")
    extent_mm = (grid.spacing * grid.shape).max()
    if extent_mm > MAX_EXTENT_MM:
        raise ImageFormatError(
            f"claims to be {extent_mm / 1000:.3g} m long. Correct its voxel size or its unit."
        )
    return grid


def compute_slab_ranges(shape: Sequence[int], multiple: int = 1) -> list[range]:
    """Divide the z axis into slabs of about `SLAB_VOXELS` voxels.

    Parameters
    ----------
    shape : sequence of int
        The volume's shape, as (z, y, x).
    multiple : int, optional
        Every slab but the last has a multiple of this depth, such as the depth of the file's chunks.

    Returns
    -------
    list of range
        The z indices of each slab.
    """
    depth = max(SLAB_VOXELS // (shape[1] * shape[2] * multiple), 1) * multiple
    return [range(z, min(z + depth, shape[0])) for z in range(0, shape[0], depth)]


def select_volume(volume_count: int, selector: str | None) -> int:
    """Parse `selector` as an index below `volume_count`. It may be None only for a single volume."""
    if selector is None and volume_count == 1:
        return 0
    if selector is None:
        raise ImageFormatError(
            f"holds {volume_count} volumes (a time series, or several channels), and one is needed. "
            f"Choose it by adding #0 to #{volume_count - 1} to the path."
        )
    if not selector.isdecimal() or int(selector) >= volume_count:
        raise ImageFormatError(f"has no volume #{selector}. Choose from #0 to #{volume_count - 1}.")
    return int(selector)


def apply_rescaling(
    grid: Grid, stored_dtype: np.dtype, read_stored_slabs: SlabReader, slope: float = 1, intercept: float = 0
) -> Scan:
    """Create the scan whose values are ``slope * stored + intercept``.

    Parameters
    ----------
    grid : Grid
        The scan's grid.
    stored_dtype : numpy.dtype
        The type of the stored values.
    read_stored_slabs : callable
        Yields writable slabs of stored values, which may be modified in place.
    slope, intercept : float, optional
        The header's linear rescaling.

    Returns
    -------
    Scan
        Its type is the stored one, int16 or float32, and its values are finite.
    """
    if stored_dtype.kind not in "biuf":
        raise create_pixel_type_error()
    dtype = _select_rescaled_dtype(stored_dtype, slope, intercept)

    def read_rescaled_slabs() -> Iterator[np.ndarray]:
        for slab in read_stored_slabs():
            with np.errstate(over="ignore", invalid="ignore"):
                values = np.ascontiguousarray(slab, dtype)
                if slope != 1:
                    values *= dtype.type(slope)
                if intercept != 0:
                    values += dtype.type(intercept)
            yield values

    if stored_dtype.kind == "f":
        return Scan(grid, dtype, functools.partial(_replace_non_finite_values, read_rescaled_slabs))
    return Scan(grid, dtype, read_rescaled_slabs)


def create_pixel_type_error() -> ImageFormatError:
    """Create the error for voxels that are not real numbers."""
    return ImageFormatError("holds colours or complex numbers. Export it with one real number per voxel.")


def _select_rescaled_dtype(stored_dtype: np.dtype, slope: float, intercept: float) -> np.dtype:
    if stored_dtype.kind == "b":
        return np.dtype(np.uint8)
    if stored_dtype.kind != "f" and slope == 1:
        if intercept == 0:
            return stored_dtype.newbyteorder("=")
        limits = np.iinfo(stored_dtype)
        fits_int16 = limits.min + intercept >= -(2**15) and limits.max + intercept < 2**15
        if intercept % 1 == 0 and fits_int16:
            return np.dtype(np.int16)
    return np.dtype(np.float32)


def _replace_non_finite_values(read_slabs: SlabReader) -> Iterator[np.ndarray]:
    """Replace NaN and infinity by 0, or by the scan's minimum if that is lower, as air is in CT."""
    background = None
    for slab in read_slabs():
        is_finite = np.isfinite(slab)
        if not is_finite.all():
            if background is None:
                background = min(other.min(where=np.isfinite(other), initial=0) for other in read_slabs())
            slab[~is_finite] = background
        yield slab
