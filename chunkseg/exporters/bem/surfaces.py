"""The inner skull, outer skull and skin, as radii along rays from the centre of the brain.

Surfaces on the same rays cannot intersect as long as their radii are in order.
"""

from dataclasses import dataclass

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.exporters.bem.icosphere import create_icosphere
from chunkseg.exporters.skull_atlas import MAX_UNCOVERED_BRAIN_FRACTION, compute_field_of_view_mask
from chunkseg.geometry import Image
from chunkseg.geometry.interpolation import interpolate_points
from chunkseg.models.atlas import Atlas
from chunkseg.preprocessing.alignment import RegisteredSubject

SUBDIVISION_COUNT = 4  # MNE's default, ico=4
RAY_STEP_MM = 0.5
SAMPLE_RADII_MM = np.arange(0, 170, RAY_STEP_MM)
BONE_SEARCH_RANGE_MM = (-6.0, 10.0)  # for the inner skull, relative to the surface of the atlas's brain
MAX_SKULL_THICKNESS_MM = 14.0
MAX_SCALP_THICKNESS_MM = 70.0  # closes the skin surface in the neck
MIN_SURFACE_GAP_MM = 3.0  # a boundary-element solution loses accuracy where surfaces nearly touch
MIN_ENCLOSED_FRACTION = 0.5
INPAINTING_ITERATIONS = 30


@dataclass(frozen=True)
class BemSurfaces:
    """Nested surfaces with a common topology.

    Attributes
    ----------
    vertices : dict of str to ndarray of shape (vertex_count, 3)
        LPS coordinates in mm, by FreeSurfer's name of each surface.
    triangles : ndarray of int, shape (triangle_count, 3)
    """

    vertices: dict[str, np.ndarray]
    triangles: np.ndarray


def find_bem_surfaces(registered: RegisteredSubject, atlas: Atlas, skull_probability: Image) -> BemSurfaces:
    """Fit the inner skull, outer skull and skin surfaces.

    Parameters
    ----------
    registered : RegisteredSubject
        A T1 that is registered to `atlas`.
    atlas : Atlas
        Must have the volume ``brain_mask``.
    skull_probability : Image
        On the T1's grid.

    Returns
    -------
    BemSurfaces

    Raises
    ------
    SubjectError
        If the scan omits part of the brain, or the skull encloses less than `MIN_ENCLOSED_FRACTION` of it.
    """
    directions, triangles = create_icosphere(SUBDIVISION_COUNT)
    neighbourhoods = _find_neighbourhoods(triangles)
    centre = registered.registration.atlas_to_subject(atlas.centre)
    points = centre + directions[:, None] * SAMPLE_RADII_MM[:, None]  # (ray, sample, 3)
    is_in_view = compute_field_of_view_mask(skull_probability.grid, points)

    atlas_points = registered.registration.subject_to_atlas(points)
    is_brain = interpolate_points(atlas.get_image("brain_mask", 2.0), atlas_points) > 0.5
    brain_mm = _smooth_radii(_find_exit_radii(is_brain), neighbourhoods, iteration_count=2)
    uncovered_fraction = np.mean(_find_exit_radii(is_in_view) < brain_mm)
    if uncovered_fraction > MAX_UNCOVERED_BRAIN_FRACTION:
        raise SubjectError(
            f"{uncovered_fraction:.0%} of the brain's surface lies outside the field of view of the t1. "
            "Use a T1 that covers the head from the vertex to below the cerebellum."
        )

    is_bone = is_in_view & (interpolate_points(skull_probability, points) > 0.5)
    min_offset_mm, max_offset_mm = BONE_SEARCH_RANGE_MM
    bone_entry_mm = _find_entry_radii(is_bone, brain_mm + min_offset_mm, brain_mm + max_offset_mm)
    has_bone = np.isfinite(bone_entry_mm)
    if has_bone.mean() < MIN_ENCLOSED_FRACTION:
        raise SubjectError(
            f"the segmented skull encloses only {has_bone.mean():.0%} of the brain; at least "
            f"{MIN_ENCLOSED_FRACTION:.0%} is required. Check the segmentation."
        )
    inner_skull_mm = brain_mm + _inpaint_radii(bone_entry_mm - brain_mm, neighbourhoods)
    inner_skull_mm = _smooth_radii(inner_skull_mm, neighbourhoods, iteration_count=2)

    is_cranial_bone = is_bone & (inner_skull_mm[:, None] + MAX_SKULL_THICKNESS_MM > SAMPLE_RADII_MM)
    thickness_mm = np.where(has_bone, _find_exit_radii(is_cranial_bone) - inner_skull_mm, np.nan)
    outer_skull_mm = inner_skull_mm + _inpaint_radii(thickness_mm, neighbourhoods)
    outer_skull_mm = _smooth_radii(outer_skull_mm, neighbourhoods, iteration_count=2)
    outer_skull_mm = np.maximum(outer_skull_mm, inner_skull_mm + MIN_SURFACE_GAP_MM)

    is_air = ~is_in_view | (interpolate_points(registered.preprocessed.depth.load(), points) < 0)
    max_skin_mm = outer_skull_mm + MAX_SCALP_THICKNESS_MM
    skin_mm = np.fmin(_find_entry_radii(is_air, inner_skull_mm, max_skin_mm), max_skin_mm)
    skin_mm = _smooth_radii(_inpaint_radii(skin_mm, neighbourhoods), neighbourhoods, iteration_count=1)
    skin_mm = np.maximum(skin_mm, outer_skull_mm + MIN_SURFACE_GAP_MM)

    radii_by_surface = {"inner_skull": inner_skull_mm, "outer_skull": outer_skull_mm, "outer_skin": skin_mm}
    vertices = {name: centre + radii_mm[:, None] * directions for name, radii_mm in radii_by_surface.items()}
    return BemSurfaces(vertices, triangles)


def _find_entry_radii(mask: np.ndarray, min_radii_mm: np.ndarray, max_radii_mm: np.ndarray) -> np.ndarray:
    """Find the radius at which each ray first meets `mask` (ray, sample) within its limits, or NaN."""
    is_within_limits = (min_radii_mm[:, None] <= SAMPLE_RADII_MM) & (max_radii_mm[:, None] >= SAMPLE_RADII_MM)
    hits = mask & is_within_limits
    return np.where(hits.any(axis=1), SAMPLE_RADII_MM[hits.argmax(axis=1)] - RAY_STEP_MM / 2, np.nan)


def _find_exit_radii(mask: np.ndarray) -> np.ndarray:
    """Find the radius at which each ray last leaves `mask` (ray, sample)."""
    return (mask * SAMPLE_RADII_MM).max(axis=1) + RAY_STEP_MM / 2


def _find_neighbourhoods(triangles: np.ndarray) -> np.ndarray:
    """List each vertex and its six neighbours. A vertex with five neighbours is listed twice instead."""
    neighbourhoods = [[vertex] for vertex in range(triangles.max() + 1)]
    for vertex, neighbour in zip(triangles.flat, np.roll(triangles, 1, axis=1).flat, strict=True):
        neighbourhoods[vertex].append(neighbour)
    return np.array([(indices + indices[:1])[:7] for indices in neighbourhoods])


def _smooth_radii(radii_mm: np.ndarray, neighbourhoods: np.ndarray, iteration_count: int) -> np.ndarray:
    for _ in range(iteration_count):
        radii_mm = radii_mm[neighbourhoods].mean(axis=1)
    return radii_mm


def _inpaint_radii(radii_mm: np.ndarray, neighbourhoods: np.ndarray) -> np.ndarray:
    """Fill NaN (foramina, craniotomies) by diffusion, then remove outliers with a median filter."""
    is_missing = np.isnan(radii_mm)
    radii_mm = np.where(is_missing, np.nanmedian(radii_mm), radii_mm)
    for _ in range(INPAINTING_ITERATIONS):
        radii_mm[is_missing] = radii_mm[neighbourhoods[is_missing]].mean(axis=1)
    return np.median(radii_mm[neighbourhoods], axis=1)
