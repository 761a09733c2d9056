"""Shaded surfaces, coloured by segmentation error, after Sjölund et al., Fig. 5."""

import numpy as np
import PIL.Image
from PIL import ImageColor, ImageDraw
from scipy import ndimage

from chunkseg.filters.regions import compute_bounding_box
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.reporting import palette
from chunkseg.reporting.canvas import PANEL_PIXELS, draw_orientation_labels, join_panels, load_font
from chunkseg.reporting.view_planes import LEFT, POSTERIOR, SUPERIOR

CUBE_VOXELS = 161  # odd, so that a single slice through the centre is sampled
MIN_VIEW_VOXELS = 32
MARGIN_FACTOR = 1.2
SATURATION_ERROR_MM = 3.0
SURFACE_COLOUR = (236, 230, 216)
LIGHT_DIRECTION = np.array([-0.4, -0.3, 0.866])  # components: down, right, and towards the viewer
VIEW_AXES = {  # the directions down and right in the image
    "front": (-SUPERIOR, LEFT),
    "left side": (-SUPERIOR, POSTERIOR),
    "back": (-SUPERIOR, -LEFT),
    "right side": (-SUPERIOR, -POSTERIOR),
    "top": (POSTERIOR, -LEFT),
}


def render_error_surfaces(prediction: Image, ground_truth: Image) -> bytes:
    """Render the union of two foregrounds from five sides, coloured by their surface distance.

    Parameters
    ----------
    prediction, ground_truth : Image
        Label maps in one space. The surface has the false-positive colour where `prediction` lies outside
        `ground_truth`, and the false-negative colour where it lies inside. Both saturate at
        `SATURATION_ERROR_MM`.

    Returns
    -------
    bytes
        A WebP image.
    """
    masks = [labels.with_array(labels.array > 0) for labels in (prediction, ground_truth)]
    grid = _create_enclosing_cube(masks)
    spacing_mm = grid.spacing[0]
    volumes = [resample_to_array(mask, grid) for mask in masks]
    panels = []
    for view_name, (down, right) in VIEW_AXES.items():
        directions = np.stack([np.cross(right, down), down, right])  # the first points away from the viewer
        predicted_depth_mm, true_depth_mm = (
            _compute_depth_map(_reorient_volume(volume, directions)) * spacing_mm for volume in volumes
        )
        panel = PIL.Image.fromarray(_shade_surfaces(predicted_depth_mm, true_depth_mm, spacing_mm))
        panel = panel.resize((PANEL_PIXELS, PANEL_PIXELS), PIL.Image.Resampling.BICUBIC)
        caption_position = (PANEL_PIXELS // 2, PANEL_PIXELS - 9)
        ImageDraw.Draw(panel).text(caption_position, view_name, "silver", load_font(12), "mm")
        panels.append(draw_orientation_labels(panel, down, right))
    return join_panels(panels)


def _create_enclosing_cube(masks: list[Image]) -> Grid:
    """Create a cubic grid around the foreground of `masks`, or around the first grid if all are empty."""
    grids = [mask.grid.crop(compute_bounding_box(mask.array)) for mask in masks if mask.array.any()]
    corners = np.concatenate([grid.compute_corners() for grid in grids or [masks[0].grid]])
    extent_mm = np.ptp(corners, axis=0).max()
    side_mm = MARGIN_FACTOR * max(extent_mm, MIN_VIEW_VOXELS * masks[0].grid.spacing.min())
    origin = (corners.min(axis=0) + corners.max(axis=0) - side_mm) / 2
    return Grid.from_spacing((CUBE_VOXELS,) * 3, side_mm / (CUBE_VOXELS - 1), origin)


def _reorient_volume(volume: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return a view of the (z, y, x) `volume` whose axes follow the LPS unit vectors in `directions`."""
    axis_order = 2 - np.abs(directions).argmax(axis=1)
    reversed_axes = np.flatnonzero(directions.sum(axis=1) < 0)
    return np.flip(volume.transpose(axis_order), tuple(reversed_axes))


def _compute_depth_map(volume: np.ndarray) -> np.ndarray:
    """Compute the fractional index along axis 0 at which `volume` first reaches 0.5, or NaN."""
    first_index = (volume >= 0.5).argmax(axis=0)[None]
    inside_value = np.take_along_axis(volume, first_index, 0)[0]
    outside_value = np.take_along_axis(volume, np.maximum(first_index - 1, 0), 0)[0]
    overshoot = (inside_value - 0.5) / np.maximum(inside_value - outside_value, 1e-6)
    return np.where(inside_value >= 0.5, first_index[0] - overshoot, np.nan)


def _shade_surfaces(predicted_depth_mm: np.ndarray, true_depth_mm: np.ndarray, pixel_mm: float) -> np.ndarray:
    """Compute the RGB pixels of the nearer of two depth maps, with diffuse lighting and depth cueing."""
    max_depth_mm = CUBE_VOXELS * pixel_mm
    has_surface = ~(np.isnan(predicted_depth_mm) & np.isnan(true_depth_mm))
    predicted_depth_mm = np.nan_to_num(predicted_depth_mm, nan=max_depth_mm)
    true_depth_mm = np.nan_to_num(true_depth_mm, nan=max_depth_mm)
    depth_mm = np.minimum(predicted_depth_mm, true_depth_mm)

    # Smoothing suppresses the staircase artefact of a voxel mask.
    row_gradient, column_gradient = (
        ndimage.uniform_filter(gradient.clip(-3, 3), 3, mode="nearest")
        for gradient in np.gradient(depth_mm, pixel_mm)
    )
    view_cosine = 1 / np.sqrt(1 + row_gradient**2 + column_gradient**2)
    light_down, light_right, light_front = LIGHT_DIRECTION
    light_cosine = view_cosine * (light_down * row_gradient + light_right * column_gradient + light_front)
    depth_cue = 1.05 - 0.5 * depth_mm / max_depth_mm
    brightness = has_surface * (0.25 + 0.8 * light_cosine.clip(0)) * depth_cue

    error_mm = (true_depth_mm - predicted_depth_mm) * view_cosine  # along the normal, not along the ray
    knots_mm = (-SATURATION_ERROR_MM, 0, SATURATION_ERROR_MM)
    knot_colours = np.array(
        [ImageColor.getrgb(palette.FALSE_NEGATIVE), SURFACE_COLOUR, ImageColor.getrgb(palette.FALSE_POSITIVE)]
    )
    colours = np.stack([np.interp(error_mm, knots_mm, channel) for channel in knot_colours.T], axis=-1)
    return (colours * brightness[..., None]).clip(0, 255).astype(np.uint8)
