"""Voxel features. `FEATURE_TYPES` maps the `kind` in a recipe to the feature class."""

from chunkseg.features.base import Feature
from chunkseg.features.block import Block, Voxels
from chunkseg.features.contrast import Contrast
from chunkseg.features.directional import Profile, Spherical
from chunkseg.features.neighbourhood import Moments, Neighbours
from chunkseg.features.patches import NearestPatch, VonNeumann
from chunkseg.features.scale_space import Deviation, Symmetry, Values
from chunkseg.features.texture import MR8

__all__ = ["FEATURE_TYPES", "Block", "Feature", "Voxels"]

FEATURE_TYPES: dict[str, type[Feature]] = {
    "values": Values,
    "symmetry": Symmetry,
    "deviation": Deviation,
    "neighbours": Neighbours,
    "moments": Moments,
    "profile": Profile,
    "contrast": Contrast,
    "spherical": Spherical,
    "mr8": MR8,
    "von-neumann": VonNeumann,
    "nearest-patch": NearestPatch,
}
