"""OME-Zarr 0.4 and 0.5, and chunkseg's own stores."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from chunkseg.geometry import Grid
from chunkseg.io.scan import (
    RAS_TO_LPS,
    ImageFormatError,
    Scan,
    apply_rescaling,
    compute_slab_ranges,
    create_grid_from_header,
    create_truncation_error,
    get_mm_per_unit,
    list_files_recursively,
    select_volume,
)

ANATOMICAL_DIRECTIONS = ("left", "posterior", "superior", "right", "anterior", "inferior")
LPS_VECTOR_BY_AXIS_CODE = dict(zip("LPSRAI", np.vstack([np.eye(3), -np.eye(3)]), strict=True))

list_files = list_files_recursively


def read_scan(path: Path, selector: str | None) -> Scan:
    """Open the finest level of the image at `path`.

    `selector` is a volume index, the axis codes of x, y and z (``LPS``), or both (``LPS.1``).
    """
    group: Any = zarr.open(str(path), mode="r")
    attributes = group.attrs.asdict()
    selector_parts = [part for part in (selector or "").upper().split(".") if part]
    axis_codes = next((part for part in selector_parts if part.isalpha()), None)
    volume_selector = next((part for part in selector_parts if part != axis_codes), None)

    if "levels" in attributes.get("chunkseg", {}):
        array = group["0"]
        spatial_axes = list(range(array.ndim))[-3:]
        affine = Grid.from_json(attributes["chunkseg"]["levels"][0]).affine[:, [2, 1, 0, 3]]
        if array.nchunks_initialized < array.nchunks:  # chunkseg writes them all, and Zarr would read zeros
            raise create_truncation_error("some of its chunks are missing")
    elif multiscales := attributes.get("ome", attributes).get("multiscales"):
        array = group[multiscales[0]["datasets"][0]["path"]]
        spatial_axes = _find_spatial_axes(multiscales[0])
        affine = _compute_affine(multiscales[0], spatial_axes, axis_codes)
    else:
        raise ImageFormatError(
            "is Zarr, but no OME-Zarr image. Give the directory whose attributes hold `multiscales`."
        )
    grid = create_grid_from_header([array.shape[axis] for axis in spatial_axes[::-1]], affine)

    volume_axes = [axis for axis in range(array.ndim) if axis not in spatial_axes]
    volume_shape = [array.shape[axis] for axis in volume_axes]
    volume_index = np.unravel_index(select_volume(math.prod(volume_shape), volume_selector), volume_shape)
    selection: list[Any] = [slice(None)] * array.ndim
    for axis, index in zip(volume_axes, volume_index, strict=True):
        selection[axis] = int(index)
    z_axis = spatial_axes[0]

    def read_slabs() -> Iterator[np.ndarray]:
        for z_range in compute_slab_ranges(grid.shape, array.chunks[z_axis]):
            yield array[*selection[:z_axis], z_range.start : z_range.stop, *selection[z_axis + 1 :]]

    return apply_rescaling(grid, np.dtype(array.dtype), read_slabs)


def _find_spatial_axes(multiscale: dict[str, Any]) -> list[int]:
    names = [axis["name"].lower() for axis in multiscale["axes"]]
    spatial_axes = [index for index, name in enumerate(names) if name in ("x", "y", "z")]
    if len(spatial_axes) != 3:
        raise ImageFormatError(
            "has no axes x, y and z. Save it in three dimensions; a slice is one voxel thick."
        )
    return spatial_axes


def _compute_affine(
    multiscale: dict[str, Any], spatial_axes: list[int], axis_codes: str | None
) -> np.ndarray:
    """Compute the affine from an index along `spatial_axes`, fastest first, to LPS millimetres."""
    scale, translation = _compose_transformations(multiscale)
    affine = np.diag([0.0, 0, 0, 1])
    world_origin_mm = np.zeros(3)
    for column, axis_index in enumerate(spatial_axes[::-1]):
        axis = multiscale["axes"][axis_index]
        direction = LPS_VECTOR_BY_AXIS_CODE[_get_axis_code(axis, axis_codes)]
        mm_per_unit = get_mm_per_unit(axis.get("unit") or "mm")
        affine[:3, column] = direction * mm_per_unit * scale[axis_index]
        affine[:3, 3] += direction * mm_per_unit * translation[axis_index]
        world_origin_mm["xyz".index(axis["name"].lower())] = mm_per_unit * translation[axis_index]

    # In the specification, a translation is measured along its own axis. ngff-zarr stores the origin of the
    # converted image instead, whatever the axes' directions: in RAS from nibabel, and in LPS from ITK.
    if multiscale.get("@type") == "ngff:Image":
        is_from_nibabel = multiscale.get("name") == "nibabel_converted_image" or any(
            isinstance(axis.get("orientation"), str) for axis in multiscale["axes"]
        )
        if is_from_nibabel:
            affine[:3, 3] = RAS_TO_LPS[:3, :3] @ world_origin_mm
        elif any(axis.get("orientation") for axis in multiscale["axes"]):
            affine[:3, 3] = world_origin_mm
    return affine


def _compose_transformations(multiscale: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the translation of each axis at the finest level."""
    axis_count = len(multiscale["axes"])
    scale, translation = np.ones(axis_count), np.zeros(axis_count)
    for metadata in (multiscale["datasets"][0], multiscale):
        for transformation in metadata.get("coordinateTransformations") or []:
            if transformation["type"] not in ("identity", "scale", "translation"):
                raise ImageFormatError(
                    "has a transformation other than scale and translation. Save it as NIfTI."
                )
            factor = np.array(transformation.get("scale", 1.0))
            scale = scale * factor
            translation = translation * factor + transformation.get("translation", 0.0)
    return scale, translation


def _get_axis_code(axis: dict[str, Any], axis_codes: str | None) -> str:
    """Return the code of `axis` from the user's `axis_codes`, or else from its orientation (NGFF RFC-4)."""
    if axis_codes is not None:
        code = axis_codes["xyz".index(axis["name"].lower())] if len(axis_codes) == 3 else ""
    else:
        orientation = axis.get("orientation") or ""
        value = orientation if isinstance(orientation, str) else orientation.get("value", "")
        direction = value.rpartition("-to-")[2]
        code = direction[0].upper() if direction in ANATOMICAL_DIRECTIONS else ""
    if code not in LPS_VECTOR_BY_AXIS_CODE:
        raise ImageFormatError(
            "leaves left and right in doubt: its axes have no anatomical `orientation`. Add to the path the "
            "directions in which x, y and z increase: #LPS if ITK wrote it, #RAS for a NIfTI world."
        )
    return code
