"""The parsed form of a channel name. docs/recipes.md lists the names."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from chunkseg.features.block import DIFFERENCE_SEPARATOR

MIRROR_PREFIX = "mirror."
BRAIN_DEPTH = "brain_depth"
AXIS_BY_POSITION_CHANNEL = {"position.x": 0, "position.y": 1, "position.z": 2}


class ChannelSource(Enum):
    MODALITY = auto()
    VALIDITY = auto()
    """Where a modality has signal: 0 everywhere if the subject lacks it."""
    ATLAS_VOLUME = auto()
    ATLAS_GEOMETRY = auto()
    """Computed in atlas space: the depth below the brain's surface, or a coordinate."""
    BRAIN_MASK = auto()
    HEAD_MASK = auto()
    SCALP_DEPTH = auto()
    PROBABILITY = auto()
    """From the previous pass: one class, or the sum of all."""
    FIELD_OF_VIEW = auto()


SOURCE_BY_RESERVED_NAME = {
    "brain": ChannelSource.BRAIN_MASK,
    "head": ChannelSource.HEAD_MASK,
    "depth": ChannelSource.SCALP_DEPTH,
    "score": ChannelSource.PROBABILITY,
    "field_of_view": ChannelSource.FIELD_OF_VIEW,
    **dict.fromkeys([BRAIN_DEPTH, *AXIS_BY_POSITION_CHANNEL], ChannelSource.ATLAS_GEOMETRY),
}
SOURCE_BY_PREFIX = {
    "atlas": ChannelSource.ATLAS_VOLUME,
    "score": ChannelSource.PROBABILITY,
    "valid": ChannelSource.VALIDITY,
}


@dataclass(frozen=True)
class ChannelSpec:
    """One input channel of a pass.

    Attributes
    ----------
    name
        The name as a recipe writes it, such as ``mirror.atlas.bone``.
    source
        Where the values come from.
    member
        The modality, atlas volume or class within `source`. It is empty for ``score``, the sum of all
        classes.
    is_mirrored
        Whether the values are reflected across the midline of the atlas.
    """

    name: str
    source: ChannelSource
    member: str
    is_mirrored: bool = False

    @classmethod
    def parse(cls, name: str) -> Self:
        """Parse `name`. Any name that is not reserved is a modality; `Recipe` checks that it exists."""
        base_name = name.removeprefix(MIRROR_PREFIX)
        prefix, separator, suffix = base_name.partition(".")
        if separator and suffix and prefix in SOURCE_BY_PREFIX:
            source, member = SOURCE_BY_PREFIX[prefix], suffix
        else:
            source = SOURCE_BY_RESERVED_NAME.get(base_name, ChannelSource.MODALITY)
            member = "" if source is ChannelSource.PROBABILITY else base_name
        return cls(name, source, member, is_mirrored=base_name != name)

    @property
    def unmirrored(self) -> Self:
        return replace(self, name=self.name.removeprefix(MIRROR_PREFIX), is_mirrored=False)


FIELD_OF_VIEW_CHANNEL = ChannelSpec.parse("field_of_view")


def parse_operands(expression: str) -> list[ChannelSpec]:
    """Parse a channel name, or each operand of a difference such as ``t1c - t1``."""
    return [ChannelSpec.parse(name) for name in expression.split(DIFFERENCE_SEPARATOR)]
