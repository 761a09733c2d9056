import numpy as np
import pytest
from scipy import ndimage

from chunkseg.features import FEATURE_TYPES, Block, Voxels
from chunkseg.features.base import compute_features, compute_halo_voxels, get_input_channels

SPACING_MM = 2.0
LOCAL_KINDS = ["values", "symmetry", "deviation", "neighbours", "moments", "profile", "contrast"]


def draw_noise(shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def draw_channels(feature, shape):
    return {name: draw_noise(shape, seed) for seed, name in enumerate(get_input_channels([feature]))}


def compute_feature_maps(block, feature):
    """Return `feature` at every voxel of `block`, with shape (column_count, Z, Y, X)."""
    shape = next(iter(block.channels.values())).shape
    return compute_features([feature], block, Voxels.from_mask(np.ones(shape, bool))).reshape(-1, *shape)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2), (0, 2), (0, 1)])
@pytest.mark.parametrize("kind", LOCAL_KINDS)
def test_feature_reads_only_within_halo(kind, axes):
    options_by_kind = {"values": {"sigmas_mm": (0, 3)}, "profile": {"across_mm": (-5, 0), "sigma_mm": 2}}
    feature = FEATURE_TYPES[kind](channels=("t1",), **options_by_kind.get(kind, {}))
    halo = compute_halo_voxels([feature], SPACING_MM)
    channels = draw_channels(feature, (2 * halo + 9,) * 3)
    box, core = np.s_[..., 3:-2, 3:-2, 3:-2], (..., *[slice(halo, halo + 4)] * 3)
    cropped_channels = {name: np.ascontiguousarray(array[box]) for name, array in channels.items()}
    expected = compute_feature_maps(Block(channels, SPACING_MM, axes), feature)
    actual = compute_feature_maps(Block(cropped_channels, SPACING_MM, axes), feature)
    assert len(expected) == len(feature.columns(len(axes))) and expected.std() > 0
    assert np.array_equal(actual[core], expected[box][core])


def test_neighbours_has_19_columns_in_volume_and_13_in_slice():
    feature = FEATURE_TYPES["neighbours"](("t1",))
    assert [len(feature.columns(dimensions)) for dimensions in (3, 2)] == [19, 13]


def test_moments_match_definition():
    image = draw_noise((3, 3, 3))
    actual = compute_feature_maps(Block({"t1": image}, 1.0), FEATURE_TYPES["moments"](("t1",)))[:, 1, 1, 1]
    expected = [image.mean(), *(((image - image.mean()) ** power).sum() for power in range(2, 6))]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2), (0, 2), (0, 1)])
def test_profile_matches_scipy_interpolation_along_and_across_guide(axes):
    image, indices = draw_noise((9, 10, 11)), np.indices((9, 10, 11), np.float32)
    normal = np.array([0.3, -0.5, 0.8]) * np.isin(range(3), axes)
    normal /= np.linalg.norm(normal)
    tangent = np.zeros(3)
    tangent[list(axes[-2:])] = -normal[axes[-1]], normal[axes[-2]]
    block = Block({"t1": image, "depth": np.tensordot(normal, indices, 1).astype(np.float32)}, 2.0, axes)
    feature = FEATURE_TYPES["profile"](("t1",), distances_mm=(5,), across_mm=(-3,))
    (actual,) = compute_feature_maps(block, feature)
    shifted_indices = indices + (2.5 * normal - 1.5 * tangent)[:, None, None, None]
    expected = ndimage.map_coordinates(image, shifted_indices, order=1, mode="nearest")
    np.testing.assert_allclose(actual[1:-1, 1:-1, 1:-1], expected[1:-1, 1:-1, 1:-1], atol=1e-4)


def test_contrast_is_difference_from_foreground_and_background():
    score = np.zeros((1, 20, 20), np.float32)
    score[..., 10:] = 1
    block = Block({"t1": 1 + 2 * score, "score": score}, SPACING_MM, (1, 2))
    feature_maps = compute_feature_maps(block, FEATURE_TYPES["contrast"](("t1",)))
    foreground_contrast, background_contrast = feature_maps[:, 0, 10, 9:11]
    np.testing.assert_allclose(foreground_contrast, [-2, 0], atol=0.1)
    np.testing.assert_allclose(background_contrast, [0, 2], atol=0.1)


@pytest.mark.parametrize("terms", [("t1",), ("t1c", "t1"), ("t1c", "t1", "t2")])
def test_symmetry_mirrors_every_term_of_difference(terms):
    feature = FEATURE_TYPES["symmetry"]((" - ".join(terms),), sigmas_mm=(0, 3))
    channels = draw_channels(feature, (4, 5, 6))
    block = Block(channels, SPACING_MM)
    difference = np.subtract.reduce([channels[term] for term in terms])
    mirrored_difference = np.subtract.reduce([channels[f"mirror.{term}"] for term in terms])
    asymmetry = difference - mirrored_difference
    expected = [asymmetry, block.smooth_array(asymmetry, 3)]
    np.testing.assert_allclose(compute_feature_maps(block, feature), expected, atol=1e-6)
