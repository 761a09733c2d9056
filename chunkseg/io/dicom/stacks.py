"""Grouping of slices into stacks, and selection of the stack that a source names."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from chunkseg.io.dicom.classification import SeriesType, classify_frame
from chunkseg.io.dicom.frames import Frame
from chunkseg.io.scan import ImageFormatError

# These cover values that are rounded to three decimals, which move a slice's far corner by up to 0.5 mm.
ORIENTATION_TOLERANCE = 1.5e-3
SPACING_TOLERANCE_MM = 1.1e-3
ECHO_TOLERANCE_MS = 0.11
REPEATED_POSITION_TOLERANCE_MM = 0.01
MIN_VOLUME_SLICE_COUNT = 10
MIN_CONTINUATION_COSINE = 0.85  # about 30°
MAX_CONTINUATION_GAP_MM = 20


@dataclass(frozen=True, repr=False)
class Stack:
    """Parallel slices of one series, in order along their normal. `selector` names it in its directory."""

    frames: tuple[Frame, ...]
    selector: str

    @cached_property
    def series_type(self) -> SeriesType:
        """The cohort column that the stack fits, or the reason why it fits none."""
        return classify_frame(self.frames[0])

    @property
    def plane(self) -> str:
        """The nearest anatomical plane: sagittal, coronal or axial."""
        return ("sagittal", "coronal", "axial")[np.abs(compute_frame_normal(self.frames[0])).argmax()]

    def format_summary(self, include_column: bool = True) -> str:
        """Describe the stack in one line, without the header's free text, which can identify the patient."""
        first = self.frames[0]
        row_count, column_count = first.pixels.shape
        acquisition, series_type = first.acquisition, self.series_type
        timing = {"TR": acquisition.repetition_ms, "TE": acquisition.echo_ms, "TI": acquisition.inversion_ms}
        details = [
            f"{len(self.frames)} {self.plane} slices of {column_count} × {row_count}",
            f"{first.thickness_mm:g} mm thick" if first.thickness_mm else "",
            *(f"{name} {time_ms:g} ms" for name, time_ms in timing.items() if time_ms),
            f"seems to be {series_type.column}" if include_column and series_type.column else "",
            series_type.kind,
        ]
        return ", ".join(filter(None, details))


def compute_frame_normal(frame: Frame) -> np.ndarray:
    """Compute the unit normal of `frame`, in LPS."""
    normal = np.cross(frame.orientation[:3], frame.orientation[3:])
    return normal / (np.linalg.norm(normal) or 1)


def group_frames(frames: Sequence[Frame]) -> list[Stack]:
    """Group slices into stacks.

    A series is divided by matrix size, orientation, pixel spacing and image component. It is divided by echo,
    image type and inversion time only where it has several images at one position, so that a parameter that
    varies from slice to slice does not split a volume. Copies of an image are dropped.

    Parameters
    ----------
    frames : sequence of Frame
        Slices of any number of series.

    Returns
    -------
    list of Stack
        In order of series number. The selector is that number, or ``5.1``, ``5.2``, ... if stacks share it.
    """
    groups = [
        group
        for series_frames in _group_by_key(frames, _get_series_key)
        for parallel_frames in _split_by_geometry(series_frames)
        for group in _split_repeated_positions(_drop_duplicates(parallel_frames))
    ]
    groups.sort(key=_get_sort_key)
    stack_counts = Counter(group[0].series.number for group in groups)
    ordinals: Counter[int] = Counter()
    stacks = []
    for group in groups:
        number = group[0].series.number
        ordinals[number] += 1
        selector = str(number) if stack_counts[number] == 1 else f"{number}.{ordinals[number]}"
        order = np.argsort(_project_positions(group, group[0]), kind="stable")
        stacks.append(Stack(tuple(group[index] for index in order), selector))
    return stacks


def select_stack(stacks: Sequence[Stack], selector: str | None) -> Stack:
    """Select the stack that `selector` names, or else the only anatomical volume.

    Parameters
    ----------
    stacks : sequence of Stack
        The result of `group_frames`.
    selector : str or None
        A series number, or a stack's own selector.

    Returns
    -------
    Stack

    Raises
    ------
    ImageFormatError
        If there is no such stack, or several. The message lists all stacks.
    """
    matches = [
        stack for stack in stacks if selector in (None, stack.selector, stack.selector.partition(".")[0])
    ]
    if len(matches) == 1 and selector is not None:
        return matches[0]
    images = [stack for stack in matches if not stack.series_type.is_auxiliary]
    candidates = [stack for stack in images if not any(_is_supplement(stack, other) for other in images)]
    if len(candidates) == 1:
        return candidates[0]
    if not matches:
        problem = f"has no series #{selector}"
    elif not candidates:
        problem = "holds only scouts or phase images"
    elif all(find_continuations(stack, candidates) for stack in candidates):
        problem = (
            "holds a series whose slices differ in orientation or size, so each stack is only a part of it"
        )
    else:
        problem = "holds several series"
    summaries = "".join(f"\n  #{stack.selector}: {stack.format_summary()}" for stack in stacks)
    raise ImageFormatError(
        f"{problem}. Choose one by adding its number to the path, "
        f"as in scans#{(candidates or stacks)[0].selector}:{summaries}"
    )


def find_continuations(stack: Stack, stacks: Sequence[Stack]) -> list[Stack]:
    """List those of `stacks` that continue the volume of `stack` with another tilt or pixel size."""
    return [other for other in stacks if other is not stack and _is_continuation(stack, other)]


def has_repeated_positions(frames: Sequence[Frame]) -> bool:
    """Return whether two of the parallel `frames` lie in the same plane."""
    gaps_mm = np.diff(np.sort(_project_positions(frames, frames[0])))
    return bool((gaps_mm < REPEATED_POSITION_TOLERANCE_MM).any())


def _is_continuation(stack: Stack, other: Stack) -> bool:
    first, other_first = stack.frames[0], other.frames[0]
    if _get_series_key(first) != _get_series_key(other_first):
        return False
    if abs(compute_frame_normal(first) @ compute_frame_normal(other_first)) < MIN_CONTINUATION_COSINE:
        return False
    normal = compute_frame_normal(first)
    depths, other_depths = (
        np.array([_compute_frame_centre(frame) for frame in frames]) @ normal
        for frames in (stack.frames, other.frames)
    )
    gap_mm = max(depths.min(), other_depths.min()) - min(depths.max(), other_depths.max())
    shorter_extent_mm = min(np.ptp(depths), np.ptp(other_depths))
    return bool(REPEATED_POSITION_TOLERANCE_MM - shorter_extent_mm / 4 < gap_mm < MAX_CONTINUATION_GAP_MM)


def _is_supplement(stack: Stack, volume: Stack) -> bool:
    """Return whether `stack` is a few images that accompany `volume`; within the same series, one image."""
    if len(volume.frames) < MIN_VOLUME_SLICE_COUNT:
        return False
    if stack.frames[0].series.uid == volume.frames[0].series.uid:
        return len(stack.frames) == 1 and not _is_continuation(volume, stack)
    return len(stack.frames) < MIN_VOLUME_SLICE_COUNT


def _compute_frame_centre(frame: Frame) -> np.ndarray:
    half_size_mm = (np.array(frame.pixels.shape) - 1) * frame.spacing_mm / 2
    return frame.position_mm + half_size_mm[::-1] @ np.reshape(frame.orientation, (2, 3))


def _project_positions(frames: Sequence[Frame], reference: Frame) -> np.ndarray:
    return np.array([frame.position_mm for frame in frames]) @ compute_frame_normal(reference)


def _group_by_key(frames: Sequence[Frame], get_key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return list(groups.values())


def _get_series_key(frame: Frame) -> Hashable:
    is_localiser = "LOCALIZER" in frame.acquisition.image_type
    return frame.series.uid, frame.series.number, frame.image_component, is_localiser


def _get_sort_key(group: list[Frame]) -> tuple[int, str, str, str, int]:
    series = group[0].series
    first_instance_number = min(frame.instance_number for frame in group)
    return series.number, series.study_date, series.study_uid, series.uid, first_instance_number


def _split_by_geometry(frames: list[Frame]) -> list[list[Frame]]:
    groups: list[list[Frame]] = []
    for frame in frames:
        group = next((group for group in groups if _have_same_geometry(group[0], frame)), None)
        if group is None:
            groups.append([frame])
        else:
            group.append(frame)
    return groups


def _have_same_geometry(first: Frame, second: Frame) -> bool:
    return (
        first.pixels.shape == second.pixels.shape
        and _compute_max_difference(first.orientation, second.orientation) < ORIENTATION_TOLERANCE
        and _compute_max_difference(first.spacing_mm, second.spacing_mm) < SPACING_TOLERANCE_MM
    )


def _compute_max_difference(first: Sequence[float], second: Sequence[float]) -> float:
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def _split_repeated_positions(frames: list[Frame]) -> list[list[Frame]]:
    """Divide `frames` by one parameter after another, until no position repeats within a group."""
    splitters: list[Callable[[list[Frame]], list[list[Frame]]]] = [
        _split_by_echo_time,
        lambda group: _group_by_key(group, lambda frame: frame.acquisition.image_type),
        lambda group: _group_by_key(group, lambda frame: round(frame.acquisition.inversion_ms, -1)),
    ]
    groups = [frames]
    for split in splitters:
        groups = [
            part for group in groups for part in (split(group) if has_repeated_positions(group) else [group])
        ]
    return groups


def _split_by_echo_time(frames: list[Frame]) -> list[list[Frame]]:
    echo_times_ms = sorted({frame.acquisition.echo_ms for frame in frames})
    echo_index_by_time = {echo_times_ms[0]: 0}
    for previous_ms, echo_ms in pairwise(echo_times_ms):
        is_new_echo = echo_ms - previous_ms > ECHO_TOLERANCE_MS
        echo_index_by_time[echo_ms] = echo_index_by_time[previous_ms] + is_new_echo
    return _group_by_key(frames, lambda frame: echo_index_by_time[frame.acquisition.echo_ms])


def _drop_duplicates(frames: list[Frame]) -> list[Frame]:
    """Keep one copy of each image. Anonymisers may give all files one UID, so the pixels are compared too."""
    groups = _group_by_key(
        frames,
        lambda frame: (
            frame.instance_uid,
            frame.index,
            frame.position_mm,
            frame.acquisition,
            frame.slope,
            frame.intercept,
        ),
    )
    duplicates = {frame for first, *others in groups for frame in others if _have_same_pixels(first, frame)}
    return [frame for frame in frames if frame not in duplicates]


def _have_same_pixels(first: Frame, second: Frame) -> bool:
    try:
        return np.array_equal(first.pixels.read_frame(first.index), second.pixels.read_frame(second.index))
    except Exception:  # the codecs raise many types; the series then fails as having a repeated slice
        return False
