import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from chunkseg import Subject
from chunkseg.errors import SubjectError, UsageError
from chunkseg.execution.context import open_context
from chunkseg.execution.scheduling import map_subjects
from chunkseg.geometry import IDENTITY, Grid, Image, Transform
from chunkseg.geometry.resample import bin_image, downsample_image, resample_to_image
from chunkseg.registration import compute_similarity, register_deformable, register_linear


def create_transform(degrees=(0, 0, 0), shift=(0, 0, 0), stretch=(1, 1, 1)):
    matrix = np.eye(4)
    stretch = np.diag(stretch) if np.ndim(stretch) == 1 else np.array(stretch)
    matrix[:3, :3] = stretch @ Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    matrix[:3, 3] = shift
    return Transform(matrix)


def transform_header(image, transform):
    return Image(image.array, Grid(image.grid.shape, transform.matrix @ image.grid.affine))


def compute_error_mm(result, expected, fixed):
    points = fixed.grid.index_to_world(np.argwhere(fixed.array > np.nanmean(fixed.array)))
    return np.linalg.norm(result.transform(points) - expected(points), axis=1).mean()


def simulate_ct_contrast(image):
    return image.with_array(np.interp(image.array, [0, 0.15, 0.4, 0.8, 1], [-1000, 900, 600, 100, 300]))


def extract_central_slice(image, axis):
    box = list(image.grid.full_box)
    box[axis] = slice(36, 37)
    return image.crop(tuple(box))


@settings(max_examples=8)
@given(st.tuples(*[st.floats(-25, 25)] * 3), st.tuples(*[st.floats(-800, 800)] * 3))
def test_multimodal_search_recovers_any_translation(phantom_image, degrees, shift):
    rotation, translation = create_transform(degrees), create_transform(shift=shift)
    fixed = resample_to_image(
        simulate_ct_contrast(phantom_image), phantom_image.grid, rotation, fill_value=None
    )
    result = register_linear(fixed, transform_header(phantom_image, translation), "rigid")
    assert compute_error_mm(result, rotation.append_transform(translation), fixed) < 0.15


@pytest.mark.parametrize("metric", ["nmi", "correlation"])
@pytest.mark.parametrize(
    ("model", "stretch"),
    [("scaled", (1.1, 0.94, 1.05)), ("affine", [[1.1, 0.04, 0], [0.04, 0.94, -0.05], [0, -0.05, 1.05]])],
)
def test_scales_and_shears_are_recovered(phantom_image, model, stretch, metric):
    expected = create_transform((20, -5, 8), (3, -4, 2), stretch)
    fixed = resample_to_image(phantom_image, phantom_image.grid, expected)
    assert (
        compute_error_mm(register_linear(fixed, phantom_image, model, metric=metric), expected, fixed) < 0.2
    )


def test_model_restricts_degrees_of_freedom(phantom_image):
    transform = create_transform((10, 0, 5), stretch=[[1.1, 0.05, 0], [0.05, 1, 0], [0, 0, 1]])
    fixed = resample_to_image(phantom_image, phantom_image.grid, transform)
    rigid, scaled = (
        register_linear(fixed, phantom_image, model).transform.matrix[:3, :3] for model in ("rigid", "scaled")
    )
    np.testing.assert_allclose(rigid @ rigid.T, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(np.triu(scaled @ scaled.T, 1), 0, atol=1e-9)


def test_slab_of_thick_slices_is_refined_from_identity(phantom_image):
    expected = create_transform((4, -3, 5), (4, -5, 3))
    thick_slices = bin_image(resample_to_image(phantom_image, phantom_image.grid, expected), (3, 1, 1))
    slab = thick_slices.crop((slice(9, 18), *phantom_image.grid.full_box[1:]))
    result = register_linear(slab, phantom_image, "affine", initial_transform=IDENTITY)
    assert compute_error_mm(result, expected, slab) < 0.5


def test_search_is_robust_to_neck_and_shoulders(phantom_image):
    body = np.zeros((75, *phantom_image.grid.shape[1:]), np.float32)
    body[:, 30:60, 22:50] = body[:35, 15:75] = 0.7
    grid = phantom_image.grid.derive_grid((147, 88, 72), (-75, 0, 0))
    fixed = Image(np.concatenate([body, phantom_image.array]), grid)
    expected = create_transform((35, 0, 0), (0, 0, 300))
    result = register_linear(fixed, transform_header(phantom_image, expected), "affine")
    assert compute_error_mm(result, expected, phantom_image) < 0.2
    assert 0.3 < result.overlap < 0.6


@pytest.mark.parametrize("role", ["fixed", "moving"])
def test_nan_voxels_are_ignored(phantom_image, role):
    expected = create_transform((8, 0, -6), (2, 3, -4))
    images = {
        "fixed": resample_to_image(phantom_image, phantom_image.grid, expected),
        "moving": phantom_image,
    }
    array = images[role].array.copy()
    array[:30] = array[np.random.default_rng(0).random(array.shape) < 0.001] = np.nan
    images[role] = phantom_image.with_array(array)
    result = register_linear(**images, model="scaled", metric="correlation")
    assert compute_error_mm(result, expected, images["fixed"]) < 0.3
    assert result.overlap == 1 if role == "fixed" else 0.5 < result.overlap < 0.75


def test_three_slices_with_different_gains_register_to_volume(phantom_image):
    expected = create_transform((15, -6, 8), (3, 5, -4), (1.08, 1, 1.05))
    fixed = resample_to_image(phantom_image, phantom_image.grid, expected)
    slices = [
        extract_central_slice(fixed.with_array(fixed.array * gain), axis)
        for axis, gain in enumerate((1, 40, 900))
    ]
    assert compute_error_mm(register_linear(slices, phantom_image, "affine"), expected, fixed) < 0.6


@pytest.mark.parametrize("axis", range(3))
def test_offset_slices_are_registered_plane_to_plane(phantom_image, axis):
    normal = np.eye(3)[2 - axis]
    fixed = extract_central_slice(phantom_image, axis)
    expected = create_transform(22 * normal, (30, -40, 55)).append_transform(create_transform((3, 4, -5)))
    moving = transform_header(fixed, expected)
    result = register_linear(fixed, moving, "affine")
    assert compute_error_mm(result, expected, fixed) < 0.2
    corner_indices = moving.grid.world_to_index(result.transform(fixed.grid.compute_corners()))
    assert np.abs(corner_indices[:, axis]).max() < 1e-6


def test_register_linear_is_reproducible_and_preserves_inputs(phantom_image):
    fixed = resample_to_image(phantom_image, phantom_image.grid, create_transform((5, 5, 5)))
    original_array = fixed.array.copy()
    first, second = (register_linear(fixed, phantom_image, "affine") for _ in range(2))
    np.testing.assert_array_equal(first.transform.matrix, second.transform.matrix)
    np.testing.assert_array_equal(fixed.array, original_array)
    assert first.similarity == compute_similarity(fixed, phantom_image, first.transform)


@pytest.mark.parametrize(("metric", "baseline"), [("nmi", 1), ("correlation", 0)])
def test_similarity_decreases_to_baseline_with_translation(phantom_image, metric, baseline):
    values = [
        compute_similarity(phantom_image, phantom_image, create_transform(shift=(shift_mm, 0, 0)), metric)
        for shift_mm in (0, 0.5, 2, 8, 130, 800)
    ]
    assert values[0] > values[1] > values[2] > values[3] > values[4] == values[5] == baseline


def test_distant_initial_transform_gives_zero_overlap(phantom_image):
    transform = create_transform(shift=(0, 0, 800))
    result = register_linear(phantom_image, phantom_image, "affine", initial_transform=transform)
    assert (result.overlap, result.similarity) == (0, 1)


def test_register_linear_rejects_unusable_images(phantom_image):
    axial_slice, coronal_slice = (extract_central_slice(phantom_image, axis) for axis in (0, 1))
    for fixed, moving, message in [
        (phantom_image.with_array(np.zeros_like(phantom_image.array)), phantom_image, "blank"),
        (phantom_image, phantom_image.with_array(np.full_like(phantom_image.array, np.nan)), "blank"),
        (phantom_image.crop((slice(30, 34),) * 3), phantom_image, "too small"),
        (phantom_image.with_array(phantom_image.array[None]), phantom_image, "one volume"),
        (phantom_image, axial_slice, "only one slice"),
        (axial_slice, coronal_slice, "different anatomical planes"),
    ]:
        with pytest.raises(SubjectError, match=message):
            register_linear(fixed, moving, "rigid")


def test_registration_rejects_invalid_arguments(phantom_image):
    with pytest.raises(UsageError, match="rigid, scaled, affine"):
        register_linear(phantom_image, phantom_image, "Affine")
    with pytest.raises(UsageError, match="nmi, correlation"):
        compute_similarity(phantom_image, phantom_image, IDENTITY, "mi")
    with pytest.raises(UsageError, match="no fixed image"):
        register_linear([], phantom_image, "rigid")


@pytest.mark.parametrize("is_deformable", [False, True])
def test_singular_initial_transform_fails_only_its_subject(phantom_image, is_deformable):
    matrices = {"zero": np.zeros((4, 4)), "flat": np.diag([1, 1, 0, 1]), "nan": np.full((4, 4), np.nan)}

    def register_subject(subject):
        transform = Transform(matrices.get(subject.name, np.eye(4)))
        if is_deformable:
            return register_deformable(phantom_image, phantom_image, transform, finest_mm=4)
        return register_linear(phantom_image, phantom_image, "rigid", initial_transform=transform)

    subjects = [Subject(name, {}) for name in (*matrices, "valid")]
    with open_context(len(subjects), scheduler="threads") as context:
        *singular_results, valid_result = map_subjects(context, None, subjects, register_subject)
    assert ["cannot be inverted" in result.failure for result in singular_results] == [True] * 3
    assert valid_result.value.overlap == 1


@pytest.mark.parametrize("name", ["heads/gamma-knife", "heads/rire", "tumour-raw/t1"])
def test_real_head_registers_to_template_consistently_from_distant_pose(real_data_directory, name):
    import nibabel

    def load_image(name):
        nifti = nibabel.load(real_data_directory / f"{name}.nii.gz")
        affine = (np.diag([-1, -1, 1, 1]) @ nifti.affine)[:, [2, 1, 0, 3]]
        return downsample_image(
            Image(nifti.get_fdata(dtype=np.float32).T, Grid(nifti.shape[::-1], affine)), 2.0
        )

    subject, template = load_image(name), load_image("icbm152/t1")
    transform = create_transform((35, 0, 10), (0, 100, 800))
    original_result = register_linear(subject, template, "affine")
    moved_result = register_linear(transform_header(subject, transform), template, "affine")
    assert original_result.similarity > 1.08
    assert (
        compute_error_mm(original_result, transform.append_transform(moved_result.transform), subject) < 1.5
    )
