"""NIfTI output."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from isal import igzip
from numpy.typing import DTypeLike

from chunkseg.geometry import Grid, Image
from chunkseg.io.atomic_write import write_file_atomically
from chunkseg.io.registry import get_format_name, split_source, translate_read_errors
from chunkseg.io.scan import RAS_TO_LPS, compute_slab_ranges

if TYPE_CHECKING:
    from nibabel import Nifti1Header

QFORM_TOLERANCE_MM = 0.1
FORM_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


def write_nifti(
    path: str | Path,
    grid: Grid,
    dtype: DTypeLike,
    slabs: Iterable[np.ndarray],
    slope: float = 1.0,
    *,
    reference: str | Path | None = None,
) -> None:
    """Write a NIfTI-1 file atomically, one slab at a time.

    Parameters
    ----------
    path : str or Path
        The file to create or replace. It is compressed if its name ends in ``.gz``.
    grid : Grid
        The volume's grid.
    dtype : dtype
        The stored type. Booleans are stored as uint8.
    slabs : iterable of ndarray
        Consecutive (z, y, x) blocks along z.
    slope : float, optional
        The factor that readers apply to the stored values.
    reference : str or Path, optional
        The source of the scan that the file is to overlay. If that is a NIfTI file on `grid` whose qform
        differs from its sform, both forms are copied, because viewers differ in which one they use.

    Raises
    ------
    ValueError
        If `slabs` do not fill `grid` exactly.
    """
    stored_dtype = np.dtype(np.uint8 if np.dtype(dtype).kind == "b" else dtype).newbyteorder("<")
    header = _create_header(grid, stored_dtype, slope)
    if reference is not None:
        _copy_distinct_forms(reference, grid, header)
    is_compressed = str(path).endswith(".gz")
    with (
        write_file_atomically(path) as file,
        igzip.IGzipFile("", "wb", 1, file, mtime=0) if is_compressed else nullcontext(file) as stream,
    ):
        stream.write(header.binaryblock + bytes(4))  # no header extensions
        slice_count = 0
        for slab in slabs:
            if slab.shape[1:] != grid.shape[1:]:
                raise ValueError(f"a slab of shape {slab.shape} does not fit a grid of {grid.shape}")
            stream.write(np.ascontiguousarray(slab, stored_dtype).reshape(-1).view(np.uint8).data)
            slice_count += len(slab)
        if slice_count != grid.shape[0]:
            raise ValueError(f"{slice_count} slices do not fill a grid of {grid.shape}")


def write_image(path: str | Path, image: Image, *, reference: str | Path | None = None) -> None:
    """Write an image as NIfTI-1.

    Parameters
    ----------
    path : str or Path
        The file to create or replace.
    image : Image
        The voxels and their grid.
    reference : str or Path, optional
        See `write_nifti`.
    """
    slabs = (image.array[z_range.start : z_range.stop] for z_range in compute_slab_ranges(image.grid.shape))
    write_nifti(path, image.grid, image.array.dtype, slabs, reference=reference)


def _create_header(grid: Grid, stored_dtype: np.dtype, slope: float) -> Nifti1Header:
    import nibabel

    header = nibabel.Nifti1Header(endianness="<")
    header.set_data_shape(grid.shape[::-1])
    header.set_data_dtype(stored_dtype)
    header.set_data_offset(header.single_vox_offset)
    header.set_slope_inter(slope, 0)
    header.set_xyzt_units("mm")
    affine_ras = RAS_TO_LPS @ grid.affine[:, [2, 1, 0, 3]]
    header.set_sform(affine_ras, "scanner")
    header.set_qform(affine_ras, "scanner")
    if not _are_forms_equal(header.get_qform(), affine_ras, grid):
        header["qform_code"] = 0  # a qform cannot represent shear
    return header


def _copy_distinct_forms(reference: str | Path, grid: Grid, header: Nifti1Header) -> None:
    """Copy the qform and sform of `reference` to `header`, if they differ and `reference` is on `grid`."""
    from chunkseg.io import nifti

    if get_format_name(reference) != "nifti":
        return
    with translate_read_errors(reference):
        reference_header = nifti.read_header(split_source(reference)[0])
        reference_grid = nifti.compute_grid(reference_header)
    qform = nifti.compute_qform(reference_header)
    if qform is None or reference_header["sform_code"] <= 0 or not reference_grid.matches(grid):
        return
    if not _are_forms_equal(qform, reference_header.get_sform(), grid):
        for field in FORM_FIELDS:
            header[field] = reference_header[field]
        header["pixdim"][:4] = reference_header["pixdim"][:4]
        header["xyzt_units"] = int(reference_header["xyzt_units"]) % 8


def _are_forms_equal(first_affine: np.ndarray, second_affine: np.ndarray, grid: Grid) -> bool:
    """Return whether two NIfTI affines agree within `QFORM_TOLERANCE_MM` at the corners of `grid`."""
    first_corners, second_corners = (
        Grid(grid.shape, affine[:, [2, 1, 0, 3]]).compute_corners()
        for affine in (first_affine, second_affine)
    )
    return bool(np.abs(first_corners - second_corners).max() <= QFORM_TOLERANCE_MM)
