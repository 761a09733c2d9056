"""The left half of a healthy head, as layers of tissue. Coordinates are close to MNI's, in mm."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chunkseg.phantoms.shapes import (
    CoordinateField,
    Layer,
    interpolate_polyline,
    intersect_shapes,
    unite_shapes,
)


class Tissue(NamedTuple):
    """Channel values of a tissue: MR signals relative to white matter in T1, mask values, and CT in HU."""

    t1: float
    t1c: float
    t2: float
    flair: float
    skull: float = 0
    brain: float = 0
    ct: float = 40


AIR = Tissue(0, 0, 0, 0, ct=-1000)
SKIN = Tissue(0.62, 0.68, 0.35, 0.45)
FAT = Tissue(1.35, 1.35, 0.85, 0.9, ct=-90)
MUSCLE = Tissue(0.52, 0.58, 0.22, 0.35, ct=50)
MUCOSA = Tissue(0.6, 1.15, 0.8, 0.7)
BONE = Tissue(0.07, 0.07, 0.04, 0.04, skull=1, ct=1400)
MARROW = Tissue(0.55, 0.57, 0.35, 0.35, skull=1, ct=700)
VITREOUS = Tissue(0.2, 0.2, 1.3, 0.1, ct=10)
LENS = Tissue(0.6, 0.6, 0.15, 0.3, ct=80)
VEIN = Tissue(0.45, 1.4, 0.15, 0.15, ct=55)
SPINAL_FLUID = Tissue(0.22, 0.22, 1.35, 0.1, ct=8)
SPINAL_CORD = Tissue(0.9, 0.9, 0.45, 0.6, ct=32)
CSF = SPINAL_FLUID._replace(brain=1)
GREY_MATTER = Tissue(0.66, 0.69, 0.66, 0.8, brain=1, ct=38)
NUCLEUS = Tissue(0.8, 0.82, 0.54, 0.72, brain=1, ct=35)
WHITE_MATTER = Tissue(1, 1, 0.44, 0.62, brain=1, ct=28)


def generate_layers(coordinates: CoordinateField, rng: np.random.Generator) -> Iterator[Layer]:
    """Generate the tissue layers of one random head.

    Parameters
    ----------
    coordinates : CoordinateField
        Coordinates of the left half, x > 0.
    rng : numpy.random.Generator
        Consumed as the layers are iterated.

    Yields
    ------
    Layer
        From the outside in, for `rasterise_layers`.
    """
    perturbation_mm = coordinates.generate_band_limited_noise(rng, 130)
    cerebrum = _create_cerebrum(coordinates) + perturbation_mm
    cerebellum = coordinates.create_ellipsoid((19, -62, -33), (38, 32, 27)) + perturbation_mm
    cisterns = coordinates.create_ellipsoid((0, -36, -20), (27, 26, 40))
    cranial_cavity = unite_shapes(cerebrum, cerebellum, cisterns, fillet_mm=14) - rng.uniform(0.5, 2.0)
    thickness_mm = (
        rng.uniform(6.0, 8.0)
        + 0.7 * coordinates.generate_band_limited_noise(rng, 70)
        - interpolate_polyline(coordinates.x, {45: 0, 75: 1.5})
    )
    vault = cranial_cavity - thickness_mm
    spine_y = interpolate_polyline(coordinates.z, {-130: -44, -80: -44, -55: -40, -25: -28})
    spinal_canal = intersect_shapes(coordinates.create_cylinder(0, spine_y, (12, 11)), coordinates.z + 30)

    yield AIR, np.array(-np.inf)
    yield from _generate_soft_tissue_layers(coordinates, vault - rng.uniform(5.5, 8.0), rng)
    yield from _generate_bone_layers(coordinates, vault, cranial_cavity, spinal_canal)
    yield from _generate_face_layers(coordinates, vault, cranial_cavity, rng)
    yield SPINAL_FLUID, spinal_canal
    yield SPINAL_CORD, spinal_canal + 5.5
    yield CSF, cranial_cavity
    yield from _generate_brain_layers(coordinates, cerebrum, cerebellum, spinal_canal, rng)
    sagittal_sinus = np.hypot(coordinates.x, cranial_cavity + 2.5) - 3.5
    sinus_floor_z = interpolate_polyline(coordinates.y, {-80: -15, -60: 40})
    yield VEIN, intersect_shapes(sagittal_sinus, sinus_floor_z - coordinates.z)


def _create_cerebrum(coordinates: CoordinateField) -> np.ndarray:
    dome = unite_shapes(
        coordinates.create_ellipsoid((5, -27, 12), (66, 79, 69)),
        coordinates.create_ellipsoid((8, 20, 10), (50, 52, 52)),
        fillet_mm=8,
    )
    floor_z = interpolate_polyline(
        coordinates.y, {-105: -16, -75: -17, -45: -10, -10: -14, 20: -24, 45: -20, 70: -10}
    )
    above_floor = floor_z - coordinates.z
    temporal_lobe = coordinates.create_ellipsoid((42, -20, -16), (28, 46, 27), shear=-0.3)
    return unite_shapes(-unite_shapes(-dome, -above_floor, fillet_mm=8), temporal_lobe, fillet_mm=6)


def _generate_soft_tissue_layers(
    coordinates: CoordinateField, scalp: np.ndarray, rng: np.random.Generator
) -> Iterator[Layer]:
    face = coordinates.create_ellipsoid((8, 26, -60), (59, 59, 76))
    neck = intersect_shapes(
        coordinates.create_cylinder(0, -38, (rng.uniform(56, 63), 64)), coordinates.z + 30
    )
    nose = coordinates.create_ellipsoid((0, 85, -54), (12, rng.uniform(15, 19), 17), shear=-0.9)
    ear = coordinates.create_ellipsoid((81, -26, -34), (6, 14, 22), shear=-0.4)
    head = unite_shapes(unite_shapes(scalp, face, neck, fillet_mm=18), nose, ear, fillet_mm=6)
    fat_thickness_mm = interpolate_polyline(coordinates.z, {-60: rng.uniform(8, 12), 0: 5.5})
    yield SKIN, head
    yield FAT, head + 1.5
    yield MUSCLE, head + fat_thickness_mm
    fat_planes = 7 * np.abs(coordinates.generate_band_limited_noise(rng, 55)) + 0.1
    yield FAT, intersect_shapes(fat_planes, head + 4, coordinates.z + 35)


def _generate_bone_layers(
    coordinates: CoordinateField, vault: np.ndarray, cranial_cavity: np.ndarray, spinal_canal: np.ndarray
) -> Iterator[Layer]:
    petrous = coordinates.create_ellipsoid((48, -30, -42), (24, 13, 15))
    clivus = coordinates.create_ellipsoid((0, -6, -42), (17, 20, 15), shear=0.8)
    maxilla = coordinates.create_ellipsoid((16, 46, -46), (31, 27, 38))
    mandibular_arch = np.hypot(coordinates.create_cylinder(0, 18, (38, 46)), (coordinates.z + 106) / 2.4) - 5
    ramus = coordinates.create_ellipsoid((41, 4, -78), (4, 11, 33), shear=-0.8)
    mandible = unite_shapes(intersect_shapes(mandibular_arch, -coordinates.y), ramus)
    discs = 2 - np.abs((coordinates.z + 66) % 18 - 9)
    spine = unite_shapes(spinal_canal - 5, coordinates.create_cylinder(0, -23, (12, 9)))
    vertebrae = intersect_shapes(spine, discs, coordinates.z + 68)
    bone = unite_shapes(unite_shapes(vault, petrous, clivus, maxilla, fillet_mm=5), mandible, vertebrae)
    yield BONE, bone
    yield MARROW, intersect_shapes(bone + 2.2, 2.2 - cranial_cavity)


def _generate_face_layers(
    coordinates: CoordinateField, vault: np.ndarray, cranial_cavity: np.ndarray, rng: np.random.Generator
) -> Iterator[Layer]:
    extracranial = 3 - cranial_cavity
    yield FAT, intersect_shapes(coordinates.create_ellipsoid((31, 50, -37), (17, 27, 16)), extracranial)
    eye = coordinates.create_ellipsoid((33, 59, -37), (12.5, 12.5, 12.5))
    yield MUSCLE, unite_shapes(eye - 1, coordinates.create_ellipsoid((29, 38, -35), (2.5, 14, 2.5)))
    yield VITREOUS, eye + 0.5
    yield LENS, coordinates.create_ellipsoid((33, 67, -37), (4.5, 2.2, 4.5))
    nasal_cavity = coordinates.create_ellipsoid((6, 46, -56), (5, 40, 14))
    yield MUCOSA, intersect_shapes(nasal_cavity - 2.5, extracranial)
    sinuses = unite_shapes(
        intersect_shapes(coordinates.create_ellipsoid((9, 72, -15), (13, 7, 10)), vault + 3),  # frontal
        coordinates.create_ellipsoid((6, 14, -36), (10, 12, 8)),  # sphenoid
        coordinates.create_ellipsoid((27, 44, -64), (12, 16, 11)),  # maxillary
        coordinates.create_ellipsoid((58, -32, -45), (7, 7, 8)),  # mastoid
    )
    pharynx = coordinates.create_ellipsoid((0, 3, -95), (13, 6, 42))
    ear_canal = coordinates.create_ellipsoid((72, -18, -42), (20, 2.5, 3))
    air_spaces = unite_shapes(sinuses + rng.uniform(-0.5, 1.5), nasal_cavity + 1, pharynx, ear_canal)
    yield AIR, intersect_shapes(air_spaces, extracranial - 1)


def _generate_brain_layers(
    coordinates: CoordinateField,
    cerebrum: np.ndarray,
    cerebellum: np.ndarray,
    spinal_canal: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[Layer]:
    corpus_callosum = coordinates.create_ellipsoid((0, -6, 5), (60, 41, 28))
    longitudinal_fissure = intersect_shapes(coordinates.x - 0.4, -corpus_callosum)
    fissure_z = 2.5 * np.sin(coordinates.x / 6 + coordinates.y / 9) - 0.4 * coordinates.y - 4
    sylvian_fissure = intersect_shapes(
        np.abs(coordinates.z - fissure_z), 40 - coordinates.x, -42 - coordinates.y, coordinates.y - 24
    )
    pia = -unite_shapes(
        -cerebrum,
        _create_sulci(coordinates, -cerebrum, rng),
        longitudinal_fissure - 0.3,
        sylvian_fissure - 0.3,
        fillet_mm=2,
    )
    yield GREY_MATTER, pia
    yield WHITE_MATTER, np.maximum(pia + 2.6, 3.2 - longitudinal_fissure)

    folia = np.sin(
        0.9 * np.hypot(coordinates.y + 42, coordinates.z + 32)
        + np.arctan2(coordinates.z + 32, -42 - coordinates.y) * 9
    )
    yield GREY_MATTER, intersect_shapes(cerebellum + 0.8 + 0.7 * folia, 1.5 - cerebrum)
    cerebellar_white_matter = coordinates.create_ellipsoid((14, -52, -35), (25, 21, 11)) + 2 * folia
    yield WHITE_MATTER, intersect_shapes(cerebellar_white_matter, 3 - cerebrum)
    pons = coordinates.create_ellipsoid((0, -26, -33), (16, 13, 15))
    midbrain = coordinates.create_ellipsoid((4, -23, -10), (13, 11, 18))
    yield (
        WHITE_MATTER,
        unite_shapes(pons, midbrain, intersect_shapes(spinal_canal + 4, -62 - coordinates.z), fillet_mm=6),
    )

    thalamus = coordinates.create_ellipsoid((11, -18, 7), (10, 15, 9))
    putamen = coordinates.create_ellipsoid((26, 1, 1), (6, 16, 10))
    caudate = coordinates.create_ellipsoid((15, 11, 9), (5.5, 10, 9), shear=-0.5)
    yield NUCLEUS, unite_shapes(thalamus, putamen, caudate)

    ventricle_x = interpolate_polyline(coordinates.y, {-62: 25, -42: 22, -22: 11, 0: 6, 12: 7, 28: 14})
    ventricle_z = interpolate_polyline(coordinates.y, {-62: 5, -42: 12, -26: 21, -6: 22, 12: 16, 28: 5})
    radius_knots_mm = {-68.0: -3, -56: 2, -40: 5.5, -20: 4, 16: 5, 26: 3, 32: -3}
    ventricle_radius_mm = rng.uniform(1.0, 1.5) * interpolate_polyline(coordinates.y, radius_knots_mm)
    lateral_ventricle = (
        np.hypot(coordinates.x - ventricle_x, coordinates.z - ventricle_z) - ventricle_radius_mm
    )
    third_ventricle = coordinates.create_ellipsoid((0, -12, 1), (2.2, 15, 11))
    fourth_ventricle = coordinates.create_ellipsoid((0, -44, -33), (7, 4.5, 9))
    yield CSF, unite_shapes(lateral_ventricle, third_ventricle, fourth_ventricle)


def _create_sulci(coordinates: CoordinateField, depth_mm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Create the signed distance to radial sulci: the zeros of a sum of plane waves on a sphere."""
    cortex_mask = (depth_mm > -3) & (depth_mm < 34)
    x, y, z = (
        np.broadcast_to(axis, cortex_mask.shape)[cortex_mask]
        for axis in (coordinates.x, coordinates.y, coordinates.z)
    )
    directions = np.stack([x - 22, 0.75 * (y + 18), z - 16])
    directions += 2.2 * np.sin(np.stack([y + z, z - x, x + y]) / 7)  # makes the sulci tortuous
    radius_mm = np.linalg.norm(directions, axis=0) + 1e-3
    directions /= radius_mm
    wave_vectors = rng.standard_normal((12, 3), np.float32)
    wave_vectors *= 11 / np.linalg.norm(
        wave_vectors, axis=1, keepdims=True
    )  # radians of phase per radian of direction
    phases = wave_vectors @ directions + 2 * np.pi * rng.random((12, 1), np.float32)
    gradient = wave_vectors.T @ np.cos(phases)
    gradient -= directions * (gradient * directions).sum(0)
    tangential_distance_mm = (
        radius_mm * np.abs(np.sin(phases).sum(0)) / (np.linalg.norm(gradient, axis=0) + 6)
    )
    sulcus_depth_mm = (21 + 5 * np.sin(phases[0] / 2)) * (radius_mm / 46).clip(0, 1)
    distance = np.full(cortex_mask.shape, 10, np.float32)
    below_sulcus_mm = (depth_mm[cortex_mask] - sulcus_depth_mm).clip(0)
    distance[cortex_mask] = (
        np.hypot(tangential_distance_mm, below_sulcus_mm) + 0.04 * depth_mm[cortex_mask] - 0.5
    )
    return distance
