"""Segmentations drawn over a scan in three planes. Only the voxels of those planes are read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike
from PIL import ImageDraw

from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.resample import VoxelSource, resample_to_array
from chunkseg.reporting import palette
from chunkseg.reporting.canvas import PANEL_PIXELS, draw_orientation_labels, join_panels, load_font
from chunkseg.reporting.view_planes import create_view_planes

PREVIEW_PIXELS = 64  # of the coarse view in which the foreground is located
MARGIN_FACTOR = 1.18  # leaves space for the orientation labels
MIN_VIEW_VOXELS = 32
CT_AIR_THRESHOLD_HU = -800
BONE_WINDOW_HU = (-300.0, 1300.0)
PROBABILITY_COLOUR_MAP = {
    0.0: (0, 0, 0),
    0.15: (70, 20, 120),
    0.5: (215, 70, 80),
    0.8: (252, 170, 30),
    1.0: (252, 250, 170),
}


@dataclass(frozen=True)
class _View:
    """The pixel grid of one panel, and the slab of each source that contains its plane."""

    grid: Grid
    slabs: list[Image]


def render_overlay(
    scan: VoxelSource,
    *,
    prediction: VoxelSource | None = None,
    ground_truth: VoxelSource | None = None,
    outline: VoxelSource | None = None,
    to_outline: Transform | None = None,
    display_centre: ArrayLike | None = None,
) -> bytes:
    """Render label maps over a scan, in axial, coronal and sagittal planes.

    Parameters
    ----------
    scan : VoxelSource
        The greyscale background. A single slice gives a single panel.
    prediction, ground_truth : VoxelSource, optional
        Label maps in the space of `scan`. With one, each label has a colour. With both, the colours show
        true positives, false positives and false negatives.
    outline : VoxelSource, optional
        A probability map, whose contour at 0.5 is drawn.
    to_outline : Transform, optional
        Maps points of `scan` to points of `outline`. The default is the identity.
    display_centre : array_like, shape (3,), optional
        The LPS point at which the planes intersect. The default is the centre of `scan`.

    Returns
    -------
    bytes
        A WebP image.
    """
    label_maps = [source for source in (prediction, ground_truth) if source is not None]
    views = _read_views([scan, *label_maps], display_centre)
    panels = _render_greyscale_panels(views)
    for panel, view in zip(panels, views, strict=True):
        label_planes = [resample_to_array(slab, view.grid, order=0)[0] for slab in view.slabs[1:]]
        if len(label_planes) == 2:
            _draw_errors(panel, label_planes[0] > 0, label_planes[1] > 0)
        elif label_planes:
            _draw_labels(panel, label_planes[0])
        if outline is not None:
            _draw_outline(panel, resample_to_array(outline, view.grid, to_outline, fill_value=np.nan)[0])
        draw_orientation_labels(panel, *view.grid.direction.T[1:])
    return join_panels(panels)


def render_probability_overlay(scan: VoxelSource | None, probability: VoxelSource) -> bytes:
    """Render a probability map in colour, in axial, coronal and sagittal planes.

    Parameters
    ----------
    scan : VoxelSource or None
        The greyscale background, in the space of `probability`. With None, the background is black.
    probability : VoxelSource
        Values from 0 to 1.

    Returns
    -------
    bytes
        A WebP image.
    """
    if scan is None:
        views = _read_views([probability], None)
        panels = [PIL.Image.new("RGB", (PANEL_PIXELS, PANEL_PIXELS)) for _ in views]
    else:
        views = _read_views([scan, probability], None)
        panels = _render_greyscale_panels(views)
    for panel, view in zip(panels, views, strict=True):
        probabilities = np.nan_to_num(resample_to_array(view.slabs[-1], view.grid)[0])
        _blend_colour(panel, _apply_colour_map(probabilities), np.clip(3 * probabilities, 0, 0.85))
        draw_orientation_labels(panel, *view.grid.direction.T[1:])
    _draw_colour_bar(panels[-1])
    return join_panels(panels)


def find_foreground_centre(labels: Image) -> np.ndarray | None:
    """Find a `display_centre` that shows the foreground of a label map.

    Parameters
    ----------
    labels : Image
        Sampled at every third voxel along each axis.

    Returns
    -------
    ndarray of shape (3,) or None
        The median LPS position of the sampled foreground, or None if it is empty.
    """
    stride = 3
    indices = np.argwhere(labels.array[::stride, ::stride, ::stride] > 0) * stride
    return labels.grid.index_to_world(np.median(indices, axis=0)) if len(indices) else None


def _read_views(sources: Sequence[VoxelSource], display_centre: ArrayLike | None) -> list[_View]:
    """Read the view planes of the first source, and crop them to the foreground of all, at one scale."""
    grid = sources[0].grid
    centre = grid.centre if display_centre is None else np.asarray(display_centre)
    cropped_planes, slabs_by_plane = [], []
    for plane in create_view_planes(grid, centre):
        preview_grid = plane.create_grid(plane.size_mm.max(), PREVIEW_PIXELS)
        slabs = [_read_slab(source, preview_grid) for source in sources]
        intensities = resample_to_array(slabs[0], preview_grid, fill_value=np.nan)
        black, white = _compute_display_window(intensities)
        foreground = intensities > black + 0.1 * (white - black)
        for slab in slabs[1:]:
            foreground |= resample_to_array(slab, preview_grid) > 0.05
        cropped_planes.append(plane.fit_to_points(preview_grid.index_to_world(np.argwhere(foreground))))
        slabs_by_plane.append(slabs)

    extent_mm = max(plane.size_mm.max() for plane in cropped_planes)
    side_mm = MARGIN_FACTOR * max(extent_mm, MIN_VIEW_VOXELS * grid.spacing.min())
    return [
        _View(plane.create_grid(side_mm, PANEL_PIXELS), slabs)
        for plane, slabs in zip(cropped_planes, slabs_by_plane, strict=True)
    ]


def _read_slab(source: VoxelSource, plane_grid: Grid) -> Image:
    """Read the box of `source` that encloses `plane_grid`, with a margin of one pixel."""
    pixel_to_voxel = np.linalg.inv(source.grid.affine) @ plane_grid.affine
    margin_voxels = np.abs(pixel_to_voxel[:3, 1:3]).sum(axis=1)
    box = source.grid.compute_enclosing_box(plane_grid.compute_corners(), margin_voxels)
    return Image(source.read(box), source.grid.crop(box))


def _compute_display_window(intensities: np.ndarray) -> tuple[float, float]:
    """Compute the intensities to display as black and as white."""
    intensities = intensities[np.isfinite(intensities)]
    if not intensities.size or intensities.min() == intensities.max():
        return 0.0, 1.0
    background = float(np.percentile(intensities, 1))
    if background < CT_AIR_THRESHOLD_HU:
        return BONE_WINDOW_HU
    foreground = intensities[intensities > background]
    if not foreground.size:
        return float(intensities.min()), background
    return background, float(np.percentile(foreground, 99.5))


def _render_greyscale_panels(views: Sequence[_View]) -> list[PIL.Image.Image]:
    """Render the first source of each view, with one display window for all."""
    planes = [resample_to_array(view.slabs[0], view.grid, fill_value=np.nan)[0] for view in views]
    black, white = _compute_display_window(np.stack(planes)[:, ::3, ::3])
    panels = []
    for plane in planes:
        scaled = (plane - black) * (255 / (white - black))
        grey_levels = np.fmin(np.fmax(scaled, 0), 255)  # unlike clip, fmax maps NaN to 0
        panels.append(PIL.Image.fromarray(grey_levels.astype(np.uint8)).convert("RGB"))
    return panels


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Find the pixels of `mask` that have a 4-neighbour outside it."""
    padded = np.pad(mask, 1, "edge")
    interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return mask & ~interior


def _blend_colour(panel: PIL.Image.Image, colour: str | PIL.Image.Image, opacity: np.ndarray) -> None:
    panel.paste(colour, None, PIL.Image.fromarray((255 * opacity).astype(np.uint8)))


def _draw_labels(panel: PIL.Image.Image, labels: np.ndarray) -> None:
    for label in np.unique(labels[labels > 0]):
        mask = labels == label
        _blend_colour(panel, palette.get_label_colour(int(label)), 0.22 * mask + 0.6 * _find_boundary(mask))


def _draw_errors(panel: PIL.Image.Image, predicted_mask: np.ndarray, true_mask: np.ndarray) -> None:
    _blend_colour(panel, palette.TRUE_POSITIVE, 0.42 * (predicted_mask & true_mask))
    for colour, mask in (
        (palette.FALSE_POSITIVE, predicted_mask & ~true_mask),
        (palette.FALSE_NEGATIVE, true_mask & ~predicted_mask),
    ):
        _blend_colour(panel, colour, 0.55 * mask + 0.4 * _find_boundary(mask))


def _draw_outline(panel: PIL.Image.Image, probabilities: np.ndarray) -> None:
    mask = probabilities > 0.5
    # NaN lies outside the atlas's field of view, whose edge is not a contour.
    contour = mask & _find_boundary(mask | np.isnan(probabilities))
    _blend_colour(panel, palette.OUTLINE, 0.85 * contour)


def _apply_colour_map(probabilities: np.ndarray) -> PIL.Image.Image:
    knots, knot_colours = list(PROBABILITY_COLOUR_MAP), np.array(list(PROBABILITY_COLOUR_MAP.values()))
    channels = [np.interp(np.linspace(0, 1, 256), knots, channel) for channel in knot_colours.T]
    image = PIL.Image.fromarray((255 * probabilities.clip(0, 1)).astype(np.uint8))
    image.putpalette(np.column_stack(channels).astype(np.uint8).tobytes())
    return image.convert("RGB")


def _draw_colour_bar(panel: PIL.Image.Image) -> None:
    left, top, width, height = PANEL_PIXELS - 80, PANEL_PIXELS - 11, 64, 6
    panel.paste(_apply_colour_map(np.tile(np.linspace(0, 1, width), (height, 1))), (left, top))
    draw = ImageDraw.Draw(panel)
    draw.text((left - 7, top + height // 2), "0", "white", load_font(11), "mm")
    draw.text((left + width + 7, top + height // 2), "1", "white", load_font(11), "mm")
