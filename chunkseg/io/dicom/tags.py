"""Fast access to DICOM attributes, including those in the functional groups of enhanced files."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import pydicom
from pydicom.datadict import keyword_dict
from pydicom.tag import BaseTag, Tag

FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "MRImageFrameTypeSequence",
    "CTImageFrameTypeSequence",
    "MREchoSequence",
    "MRModifierSequence",
    "MRTimingAndRelatedParametersSequence",
    "ContrastBolusUsageSequence",
)


class TagReader:
    """Reads each attribute from the first of `datasets` that has it.

    Text and decimal strings are parsed from their bytes. That is several times faster than pydicom's
    conversion, whose warnings would also print any malformed identifier.
    """

    def __init__(self, datasets: Sequence[pydicom.Dataset]) -> None:
        self._datasets = datasets

    def get_text(self, keyword: str) -> str:
        """Return the text attribute `keyword`, or an empty string."""
        tag = _get_tag(keyword)
        for dataset in self._datasets:
            if (element := dataset.get_item(tag)) is not None and element.value:
                return bytes(element.value).decode("latin-1").strip("\0 ")
        return ""

    def get_terms(self, keyword: str) -> tuple[str, ...]:
        """Return the values of the code string `keyword`, in upper case."""
        text = self.get_text(keyword).upper()
        return tuple(term.strip() for term in text.split("\\")) if text else ()

    def get_numbers(self, keyword: str) -> tuple[float, ...]:
        """Return the values of the decimal or integer string `keyword`."""
        return tuple(float(part) for part in self.get_text(keyword).split("\\") if part)

    def get_number(self, keyword: str) -> float:
        """Return the first value of the decimal or integer string `keyword`, or 0."""
        return next(iter(self.get_numbers(keyword)), 0)

    def get_binary_number(self, keyword: str) -> float:
        """Return the first value of the binary attribute `keyword`, or 0."""
        tag = _get_tag(keyword)
        value: Any = next((dataset[tag].value for dataset in self._datasets if tag in dataset), None)
        return float(value[0] if isinstance(value, Sequence) else value) if value else 0


def list_group_items(functional_groups: pydicom.Dataset) -> list[pydicom.Dataset]:
    """List the items of the `FUNCTIONAL_GROUPS` in one shared or per-frame `functional_groups` item."""
    tags = [_get_tag(keyword) for keyword in FUNCTIONAL_GROUPS]
    return [item for tag in tags if tag in functional_groups for item in functional_groups[tag].value]


@cache
def _get_tag(keyword: str) -> BaseTag:
    return Tag(keyword_dict[keyword])
