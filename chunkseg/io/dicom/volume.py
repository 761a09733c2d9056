"""Assembly of a stack of slices into a volume in which every voxel has its true position."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.io.dicom.frames import Frame
from chunkseg.io.dicom.stacks import REPEATED_POSITION_TOLERANCE_MM, Stack, compute_frame_normal
from chunkseg.io.scan import (
    ImageFormatError,
    Scan,
    compute_slab_ranges,
    create_grid_from_header,
    create_orientation_error,
)

POSITION_TOLERANCE_MM = 0.1
MAX_ECHO_TIME_RATIO = 1.25
AIR_HU = -1024
MAX_TISSUE_HU = 3071


@dataclass(frozen=True)
class _SliceAxis:
    """The volume's z axis. `frame_indices` holds the fractional index of each slice among the frames."""

    origin_mm: np.ndarray
    step_mm: np.ndarray
    frame_indices: np.ndarray


def assemble_volume(stack: Stack) -> Scan:
    """Assemble the slices of `stack`.

    Gantry tilt becomes shear, which needs no interpolation. Unevenly spaced slices are interpolated linearly.

    Parameters
    ----------
    stack : Stack

    Returns
    -------
    Scan

    Raises
    ------
    ImageFormatError
        If a slice is missing, repeated, shifted or of another echo, or the images are mosaics.
    """
    frames, first = stack.frames, stack.frames[0]
    if "MOSAIC" in first.acquisition.image_type:
        raise ImageFormatError(
            "is a mosaic, as used for time series and diffusion. Choose an anatomical series."
        )
    in_plane_axes = np.reshape(first.orientation, (2, 3))
    if not np.allclose(in_plane_axes @ in_plane_axes.T, np.eye(2), atol=0.01):
        raise create_orientation_error("its rows and columns have no two perpendicular directions")
    _check_single_echo(frames)
    slice_axis = _compute_slice_axis(frames)
    frame_indices = slice_axis.frame_indices
    y_spacing_mm, x_spacing_mm = first.spacing_mm
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [
            in_plane_axes[0] * x_spacing_mm,
            in_plane_axes[1] * y_spacing_mm,
            slice_axis.step_mm,
            slice_axis.origin_mm,
        ]
    )
    grid = create_grid_from_header((*first.pixels.shape[::-1], len(frame_indices)), affine)
    is_interpolated = (frame_indices % 1).any()
    dtype = np.dtype(np.float32) if is_interpolated else _select_dtype(frames)

    def read_slabs() -> Iterator[np.ndarray]:
        read_frame = functools.lru_cache(2)(lambda index: _read_rescaled_frame(frames[index], dtype))
        for z_range in compute_slab_ranges(grid.shape):
            slab = np.empty((len(z_range), *grid.shape[1:]), dtype)
            for plane, z in zip(slab, z_range, strict=True):
                index, weight = int(frame_indices[z]), np.float32(frame_indices[z] % 1)
                plane[:] = read_frame(index)
                if weight:
                    plane += weight * (read_frame(index + 1) - plane)
            yield slab

    return Scan(grid, dtype, read_slabs)


def _compute_slice_axis(frames: Sequence[Frame]) -> _SliceAxis:
    normal = compute_frame_normal(frames[0])
    positions = np.array([frame.position_mm for frame in frames])
    indices = np.arange(len(frames), dtype=float)
    if len(frames) == 1:
        return _SliceAxis(positions[0], normal * (abs(frames[0].thickness_mm) or 1), indices)
    depths = positions @ normal
    _check_no_repeated_slice(depths, positions)
    if evenly_spaced_line := _fit_line(indices, positions):
        return _SliceAxis(*evenly_spaced_line, indices)
    _check_no_missing_slice(frames, depths, positions)
    line = _fit_line(depths, positions)
    if line is None:
        raise ImageFormatError(
            "has slices that are shifted sideways against each other. Export one stack alone."
        )
    origin_mm, step_per_mm = line
    spacing_mm, anchor_depth = _select_slice_spacing(depths)
    first_step = np.ceil((depths[0] - anchor_depth - POSITION_TOLERANCE_MM) / spacing_mm)
    last_step = np.floor((depths[-1] - anchor_depth + POSITION_TOLERANCE_MM) / spacing_mm)
    output_depths = anchor_depth + spacing_mm * np.arange(first_step, last_step + 1)
    return _SliceAxis(
        origin_mm + output_depths[0] * step_per_mm,
        spacing_mm * step_per_mm,
        np.interp(output_depths, depths, indices).round(4),
    )


def _select_slice_spacing(depths: np.ndarray) -> tuple[float, float]:
    """Return the finest spacing that recurs, and the depth of a slice that has it.

    A single gap does not count: where two blocks of slices meet, it can have any size.
    """
    gaps = np.diff(depths)
    recurring_runs = [run for run in _find_equal_gap_runs(gaps) if len(run) > 1]
    if not recurring_runs:
        return np.median(gaps), depths[0]
    finest_run = min(recurring_runs, key=lambda run: gaps[run[0]])
    return gaps[finest_run].mean(), depths[finest_run[0]]


def _fit_line(coordinates: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Fit ``positions = origin + coordinates * step``. Return None if a position is beyond the tolerance."""
    step, origin = np.polyfit(coordinates, positions, 1)
    errors_mm = np.linalg.norm(origin + coordinates[:, None] * step - positions, axis=1)
    return (origin.round(9), step.round(12)) if errors_mm.max() < POSITION_TOLERANCE_MM else None


def _find_equal_gap_runs(gaps: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each run of equal `gaps`."""
    is_change = np.abs(np.diff(gaps)) > np.minimum(1.5 * POSITION_TOLERANCE_MM, gaps[1:] / 4)
    return np.split(np.arange(len(gaps)), np.flatnonzero(is_change) + 1)


def _check_single_echo(frames: Sequence[Frame]) -> None:
    echo_times_ms = [frame.acquisition.echo_ms for frame in frames if frame.acquisition.echo_ms]
    if echo_times_ms and max(echo_times_ms) > MAX_ECHO_TIME_RATIO * min(echo_times_ms) + 1:
        raise ImageFormatError(
            f"mixes slices with echo times from {min(echo_times_ms):g} to {max(echo_times_ms):g} ms, "
            "and no echo is complete. Export the series again."
        )


def _check_no_repeated_slice(depths: np.ndarray, positions: np.ndarray) -> None:
    is_repeat = np.diff(depths) < REPEATED_POSITION_TOLERANCE_MM
    position_indices = np.cumsum(np.r_[False, ~is_repeat])
    min_slice_count = np.bincount(position_indices).min()
    if min_slice_count > 1:
        raise ImageFormatError(
            f"has {min_slice_count} different slices at every position, as a time series has. "
            "Export one volume."
        )
    if is_repeat.any():
        raise ImageFormatError(
            f"has a repeated slice at {_format_position(positions, is_repeat.argmax())}, and the two images "
            "differ. Remove the wrong one, or export the series again."
        )


def _check_no_missing_slice(frames: Sequence[Frame], depths: np.ndarray, positions: np.ndarray) -> None:
    """Distinguish a missing slice from a change of spacing, by the adjacent gaps and the instance numbers."""
    gaps = np.diff(depths)
    missing = [*_find_outlying_gaps(frames, gaps), *_find_skipped_instances(frames, gaps)]
    if missing:
        index = missing[0]
        raise ImageFormatError(
            f"has no slice between {_format_position(positions, index)} and "
            f"{_format_position(positions, index + 1)} "
            f"(the others are {np.median(np.delete(gaps, index)):.1f} mm apart). Export the series again."
        )


def _find_outlying_gaps(frames: Sequence[Frame], gaps: np.ndarray) -> Iterator[int]:
    """Yield the indices of gaps that exceed their neighbours, unless thicker slices account for them."""
    thickness_mm = np.array([frame.thickness_mm for frame in frames])
    is_covered = (np.ptp(thickness_mm) > 0) & (gaps < 0.6 * (thickness_mm[1:] + thickness_mm[:-1]))
    for run in _find_equal_gap_runs(gaps):
        adjacent_gaps = [gaps[index] for index in (run[0] - 1, run[-1] + 1) if 0 <= index < len(gaps)]
        is_outlier = len(run) < 3 and adjacent_gaps and gaps[run[0]] > 1.5 * max(adjacent_gaps)
        if is_outlier and not is_covered[run[0]]:
            yield run[0]


def _find_skipped_instances(frames: Sequence[Frame], gaps: np.ndarray) -> Iterator[int]:
    """Yield the indices of gaps at which the instance numbers skip, if the skipped slices would fit."""
    increments = np.diff([frame.instance_number for frame in frames])
    is_monotonic = (increments > 0).all() or (increments < 0).all()
    if is_monotonic and np.abs(increments).min() == 1:
        for index, increment in enumerate(np.abs(increments)):
            if 1 < increment <= gaps[index] / gaps.min() + 1:
                yield index


def _format_position(positions: np.ndarray, index: int | np.integer) -> str:
    axis = int(np.ptp(positions, axis=0).argmax())
    return f"{'xyz'[axis]} = {positions[index, axis]:.1f} mm"


def _select_dtype(frames: Sequence[Frame]) -> np.dtype:
    encodings = {(frame.slope, frame.intercept, frame.pixels.dtype) for frame in frames}
    if any(slope != 1 or intercept % 1 or dtype.itemsize > 2 for slope, intercept, dtype in encodings):
        return np.dtype(np.float32)
    if frames[0].series.modality == "CT":
        return np.dtype(np.int16)
    is_unscaled = len(encodings) == 1 and frames[0].intercept == 0
    return frames[0].pixels.dtype if is_unscaled else np.dtype(np.float32)


def _read_rescaled_frame(frame: Frame, dtype: np.dtype) -> np.ndarray:
    """Read and rescale `frame`. Padding becomes air in CT, and zero in other modalities."""
    stored = frame.pixels.read_frame(frame.index)
    is_ct = frame.series.modality == "CT"
    if dtype.kind == "f":
        values = stored.astype(dtype) * dtype.type(frame.slope) + dtype.type(frame.intercept)
    else:
        values = np.add(stored, int(frame.intercept), dtype=np.int32) if is_ct else stored
    if is_ct:
        np.clip(values, AIR_HU, np.iinfo(np.int16).max, out=values)
    if frame.pixels.padding_range is not None:
        low, high = frame.pixels.padding_range
        # Low CT padding is already clipped to air. Replacing a value that tissue can have would erase tissue.
        if not is_ct or low * frame.slope + frame.intercept > MAX_TISSUE_HU:
            values[(stored >= low) & (stored <= high)] = AIR_HU if is_ct else 0
    return values
