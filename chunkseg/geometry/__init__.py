"""Voxel grids, images and spatial transforms.

Arrays are indexed (z, y, x). World points are (x, y, z) in LPS millimetres.
"""

from chunkseg.geometry.grid import Box, Grid, Image
from chunkseg.geometry.transform import IDENTITY, Transform

__all__ = ["IDENTITY", "Box", "Grid", "Image", "Transform"]
