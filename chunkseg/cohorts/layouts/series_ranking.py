"""The choice among the DICOM series of one study that fit the same column."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.cohorts.choices import MIN_HEAD_EXTENT_MM, Criterion, rank_candidates
from chunkseg.io.dicom.stacks import Stack
from chunkseg.io.sequences import find_dixon_image

MAX_REPEAT_INTERVAL_S = 600  # between the starts of a scan and its immediate repeat


@dataclass(frozen=True, repr=False)
class SeriesSelection:
    """The best stack, why it is preferred, and why the user has to confirm it (empty if there is no need)."""

    stack: Stack
    reason: str
    ambiguity: str = ""


def select_series(column: str, candidates: Sequence[Stack], t1c_stacks: Sequence[Stack]) -> SeriesSelection:
    """Select the best of `candidates` for `column`.

    Parameters
    ----------
    column : str
    candidates : sequence of Stack
        The study's stacks that fit `column`, in order of series number.
    t1c_stacks : sequence of Stack
        The study's contrast-enhanced T1s. A T1 that follows one is enhanced, whatever its header says.

    Returns
    -------
    SeriesSelection
    """

    def follows_injection(stack: Stack) -> bool:
        time_s = stack.frames[0].time_s
        t1c_times_s = [t1c_time_s for t1c in t1c_stacks if (t1c_time_s := t1c.frames[0].time_s) is not None]
        return (
            column == "t1" and time_s is not None and any(t1c_time_s < time_s for t1c_time_s in t1c_times_s)
        )

    criteria: list[Criterion[Stack]] = [
        ("it is a volume", lambda stack: len(stack.frames) > 1),
        ("it precedes the contrast agent", lambda stack: not follows_injection(stack)),
        ("it records no contrast agent", lambda stack: not stack.series_type.has_contrast_conflict),
        ("it covers the head", _covers_head),
        ("it is acquired, not derived", _is_acquired),
        ("it retains the fat signal", lambda stack: find_dixon_image(stack.frames[0].acquisition) != "water"),
        ("it has the most slices", lambda stack: len(stack.frames)),
        ("it has the smallest pixels", lambda stack: -round(max(stack.frames[0].spacing_mm), 2)),
        ("it is axial", lambda stack: stack.plane == "axial"),
        ("it is corrected for distortion", _is_distortion_corrected),
    ]
    best, reason = rank_candidates(candidates, criteria)
    if len(best) > 1 and len({stack.frames[0].series.uid for stack in best}) == 1:
        sign, criterion = (1, "it is the last echo") if column == "t2" else (-1, "it is the first echo")
        best, reason = rank_candidates(
            best, [(criterion, lambda stack: sign * stack.frames[0].acquisition.echo_ms)]
        )
    chosen = best[-1]  # a scan is usually repeated because the first attempt failed
    if len(best) > 1:
        reason = "it is the last of equivalent series"

    if follows_injection(chosen):
        return SeriesSelection(chosen, reason, "it was acquired after a contrast-enhanced T1")
    if column == "t1" and not t1c_stacks:
        if chosen.series_type.has_contrast_conflict:
            return SeriesSelection(chosen, reason, "its header and its description disagree about contrast")
        if not _are_immediate_repeats(best):
            return SeriesSelection(best[0], reason, "the later of several equal T1s may be contrast-enhanced")
    return SeriesSelection(chosen, reason)


def _covers_head(stack: Stack) -> bool:
    first, last = stack.frames[0], stack.frames[-1]
    in_plane_mm = np.multiply(first.pixels.shape, first.spacing_mm)
    through_plane_mm = np.linalg.norm(np.subtract(last.position_mm, first.position_mm)) + first.thickness_mm
    return bool(min(*in_plane_mm, through_plane_mm) >= MIN_HEAD_EXTENT_MM)


def _is_acquired(stack: Stack) -> bool:
    """Dixon and MP2RAGE images are marked as derived, but are the primary result of their sequence."""
    acquisition = stack.frames[0].acquisition
    image_type = acquisition.image_type
    if {"MPR", "REFORMATTED"} & set(image_type):
        return False
    return image_type[:1] != ("DERIVED",) or "UNI" in image_type or bool(find_dixon_image(acquisition))


def _is_distortion_corrected(stack: Stack) -> bool:
    return bool({"DIS2D", "DIS3D"} & set(stack.frames[0].acquisition.image_type))


def _are_immediate_repeats(stacks: Sequence[Stack]) -> bool:
    """Return whether `stacks` are one series, or follow each other within `MAX_REPEAT_INTERVAL_S`."""
    if len({stack.frames[0].series.uid for stack in stacks}) == 1:
        return True
    times_s = [time_s for stack in stacks if (time_s := stack.frames[0].time_s) is not None]
    return len(times_s) == len(stacks) and bool(np.diff(sorted(times_s)).max() <= MAX_REPEAT_INTERVAL_S)
