"""NIfTI-1 and NIfTI-2, as one file or as a header and image pair."""

import math
from pathlib import Path

import nibabel
import numpy as np

from chunkseg.geometry import Grid
from chunkseg.io.raw import ByteStream, open_raw_scan
from chunkseg.io.scan import (
    RAS_TO_LPS,
    ImageFormatError,
    Scan,
    create_grid_from_header,
    create_orientation_error,
    create_truncation_error,
    get_mm_per_unit,
    select_volume,
)

UNIT_BY_CODE = {1: "m", 3: "um"}  # any other code counts as millimetres
MAX_QUATERNION_EXCESS = 1e-3  # of the squared norm over 1; covers components rounded to four decimals
MIN_LEFT_RIGHT_COSINE = 0.5  # 60°


def list_files(path: Path) -> list[Path]:
    """List the header file of `path`, followed by the image file if they are a pair."""
    gzip_suffix = path.suffix if path.suffix.lower() == ".gz" else ""
    uncompressed = Path(path.name.removesuffix(gzip_suffix))
    if uncompressed.suffix.lower() == ".nii":
        return [path]
    suffixes = (".HDR", ".IMG") if uncompressed.suffix.isupper() else (".hdr", ".img")
    return [path.with_name(uncompressed.stem + suffix + gzip_suffix) for suffix in suffixes]


def read_scan(path: Path, selector: str | None) -> Scan:
    """Open the volume of `path` whose index is `selector`."""
    files = list_files(path)
    header = read_header(path)
    grid = compute_grid(header)
    volume_count = math.prod(header.get_data_shape()[3:])
    slope, intercept = header.get_slope_inter()
    offset = header.get_data_offset()
    return open_raw_scan(
        ByteStream.from_path(files[-1]),
        grid,
        header.get_data_dtype(),
        offset=max(offset, header.single_vox_offset) if len(files) == 1 else offset,
        volume_index=select_volume(volume_count, selector),
        volume_count=volume_count,
        slope=slope or 1,
        intercept=intercept or 0,
    )


def read_header(path: Path) -> nibabel.Nifti1Header:
    """Read the header of `path`, without the repairs that `nibabel.load` makes to an invalid one."""
    block = ByteStream.from_path(list_files(path)[0]).read_prefix(nibabel.Nifti2Header.sizeof_hdr)
    if len(block) < nibabel.Nifti1Header.sizeof_hdr:
        raise create_truncation_error(f"it ends after {len(block)} bytes, within the header")
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(block):
            return header_class(block[: header_class.sizeof_hdr], check=False)
    if nibabel.AnalyzeHeader.may_contain_header(block):
        raise create_orientation_error("it is an Analyze file, which states no orientation")
    raise ImageFormatError("is not a NIfTI file, despite its name. Copy or export it again.")


def compute_grid(header: nibabel.Nifti1Header) -> Grid:
    """Compute the grid from the sform of `header`, or else from its qform.

    Raises
    ------
    ImageFormatError
        If neither form is set, or the two disagree about left and right.
    """
    sform = header.get_sform() if header["sform_code"] > 0 else None
    qform = compute_qform(header)
    affine_ras = qform if sform is None else sform
    if affine_ras is None:
        raise create_orientation_error("it has neither a valid qform nor an sform")
    if sform is not None and qform is not None and _have_opposite_sides(sform[:3, :3], qform[:3, :3]):
        raise create_orientation_error("its qform and its sform disagree about them")
    mm_per_unit = get_mm_per_unit(UNIT_BY_CODE.get(int(header["xyzt_units"]) % 8, "mm"))
    affine_ras_mm = np.diag([mm_per_unit] * 3 + [1]) @ affine_ras
    return create_grid_from_header(header.get_data_shape()[:3], RAS_TO_LPS @ affine_ras_mm)


def compute_qform(header: nibabel.Nifti1Header) -> np.ndarray | None:
    """Compute the qform of `header`, or return None if it is unset or its quaternion is no rotation."""
    excess = sum(float(header[f"quatern_{component}"]) ** 2 for component in "bcd") - 1
    if header["qform_code"] <= 0 or excess >= MAX_QUATERNION_EXCESS:
        return None
    header = header.copy()
    if excess > 0:  # a rotation by 180°, rounded upwards
        header.quaternion_threshold = np.float64(MAX_QUATERNION_EXCESS)
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads 0 as 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    return header.get_qform()


def _have_opposite_sides(sform: np.ndarray, qform: np.ndarray) -> bool:
    """Return whether one matrix mirrors the other, or their left-right axes are over 60° apart."""
    if not (np.isfinite(sform).all() and np.isfinite(qform).all()):
        return False
    is_mirrored = np.linalg.det(sform) * np.linalg.det(qform) < 0
    sform_right, qform_right = (
        form[0] / np.maximum(np.linalg.norm(form, axis=0), 1e-30) for form in (sform, qform)
    )
    norm_product = np.linalg.norm(sform_right) * np.linalg.norm(qform_right)
    return bool(is_mirrored or sform_right @ qform_right < MIN_LEFT_RIGHT_COSINE * norm_product)
