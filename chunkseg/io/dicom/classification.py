"""The cohort column that a DICOM series fits."""

from dataclasses import dataclass

from chunkseg.io.dicom.frames import Frame
from chunkseg.io.sequences import (
    SCOUT_PATTERN,
    classify_t1,
    classify_weighting,
    find_dixon_image,
    normalise_description,
    parse_described_contrast,
    shows_other_anatomy,
)


@dataclass(frozen=True)
class SeriesType:
    """The result of `classify_frame`. It contains no text from the header.

    Attributes
    ----------
    column : str
        The cohort column, or empty.
    kind : str
        What else is known, such as the reason why no column fits.
    is_auxiliary : bool
        True for scouts and images other than the magnitude.
    has_contrast_conflict : bool
        True if the header names a contrast agent and the description denies one. `column` is then t1.
    """

    column: str = ""
    kind: str = ""
    is_auxiliary: bool = False
    has_contrast_conflict: bool = False


def classify_frame(frame: Frame) -> SeriesType:
    """Classify the series of `frame` by its acquisition parameters, and then by its description."""
    acquisition, series = frame.acquisition, frame.series
    is_scout = SCOUT_PATTERN.search(normalise_description(acquisition.description))
    if is_scout or "LOCALIZER" in acquisition.image_type:
        return SeriesType(kind="scout", is_auxiliary=True)
    if frame.image_component:
        return SeriesType(kind=frame.image_component, is_auxiliary=True)
    if series.modality not in ("CT", "MR"):
        return SeriesType(kind="neither CT nor MR")
    if shows_other_anatomy(series.body_part, acquisition.description):
        return SeriesType(kind="not of the head")
    if series.modality == "CT":
        return SeriesType("ct")

    weighting = classify_weighting(acquisition)
    dixon_image = find_dixon_image(acquisition)
    kind = f"Dixon {dixon_image} image" if dixon_image else weighting.kind
    if weighting.column != "t1":
        return SeriesType(weighting.column, kind)
    if column := classify_t1(frame.contrast_agent, parse_described_contrast(acquisition.description)):
        return SeriesType(column, kind)
    return SeriesType("t1", "described as unenhanced, but records an agent", has_contrast_conflict=True)
