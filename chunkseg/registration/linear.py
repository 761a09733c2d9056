"""Rigid, scaled and affine registration: a global search over poses, then refinement from coarse to fine."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from chunkseg.geometry import Image, Transform
from chunkseg.registration.image_pair import ImagePair, RegistrationResult, check_choice
from chunkseg.registration.level import ResolutionLevel
from chunkseg.registration.metrics import SimilarityMetric
from chunkseg.registration.parameterisation import TransformModel, TransformParameterisation, get_free_axes

CRANIAL_VAULT_MM = 100.0
"""The search starts by aligning the centroids of the foreground within this distance of the vertex."""

HEAD_HEIGHT_MM = 170.0
"""The search samples only within this distance of the vertex, which excludes neck and shoulders."""

# The grid of initial poses.
PITCH_ANGLES_DEGREES = (0, -18, 18, -36, 36)
YAW_ROLL_ANGLES_DEGREES = (0, -25, 25)
SCALE_CHANGES = (0, -0.1, 0.11)
POSTERIOR_SHIFTS_MM = (0, -12, 12)
SUPERIOR_SHIFTS_MM = tuple(range(-60, 61, 12))

SEARCH_TOLERANCE_VOXELS = 0.05
RESTART_ANGLES_DEGREES = (-16, 16)
MAX_RESTART_COUNT = 3
MIN_RESTART_IMPROVEMENT = 0.02
"""Restarts end when the objective improves by no more than this fraction."""


def register_linear(
    fixed: Image | Sequence[Image],
    moving: Image,
    model: TransformModel,
    *,
    metric: SimilarityMetric = "nmi",
    initial_transform: Transform | None = None,
) -> RegistrationResult:
    """Find the linear transform from the space of `fixed` to the space of `moving`.

    Parameters
    ----------
    fixed : Image or sequence of Image
        One volume or slice, or several in the same space.
    moving : Image
        A volume or, if `fixed` is one slice, a slice. Two slices are registered within their planes.
    model : {"rigid", "scaled", "affine"}
        Degrees of freedom. "scaled" is rigid with a scale factor along each axis of the moving space.
    metric : {"nmi", "correlation"}, optional
        Similarity metric. Correlation needs images of similar contrast.
    initial_transform : Transform, optional
        Transform whose matrix is refined. Without one, a global search allows any translation between the
        heads, and rotations of up to about 45°.

    Returns
    -------
    RegistrationResult
        The transform, its similarity and its overlap.

    Raises
    ------
    SubjectError
        If an image is blank or too small, two slices lie in different planes, or `initial_transform` is
        singular.
    UsageError
        If `model` or `metric` is unknown, or `fixed` is empty.
    """
    check_choice("model", model, TransformModel)
    check_choice("metric", metric, SimilarityMetric)
    pair = ImagePair.from_images(fixed, moving)
    if initial_transform is None:
        matrix = _search_poses(pair, model, metric)
    else:
        matrix = _refine_initial_matrix(pair, pair.constrain_matrix(initial_transform.matrix), model, metric)
    fine_level = ResolutionLevel.from_pair(pair, 2, pair.select_cells(matrix), metric)
    matrix = fine_level.refine_matrix(matrix, model, tolerance_voxels=0.005)
    return pair.evaluate_transform(Transform(matrix), metric)


def _refine_initial_matrix(
    pair: ImagePair, matrix: np.ndarray, model: TransformModel, metric: SimilarityMetric
) -> np.ndarray:
    cells = pair.select_cells(matrix)
    coarse_level, middle_level = (ResolutionLevel.from_pair(pair, level, cells, metric) for level in (0, 1))
    # The coarse level has a larger capture range, but can diverge from a good initial matrix. So try both.
    poses = matrix, coarse_level.refine_matrix(matrix, model)
    return max(
        (middle_level.refine_matrix(pose, model) for pose in poses), key=middle_level.compute_objective
    )


def _search_poses(pair: ImagePair, model: TransformModel, metric: SimilarityMetric) -> np.ndarray:
    """Return the best matrix of a multi-start search at the coarse and middle levels."""
    foreground_points = pair.get_foreground_points()
    vault_centre = _compute_vault_centre(foreground_points)
    min_height_mm = _estimate_vertex_height(foreground_points) - HEAD_HEIGHT_MM
    cells = [
        (grid, indices[grid.index_to_world(indices)[:, 2] > min_height_mm])
        for grid, indices in pair.select_cells()
    ]
    coarse_level, middle_level = (ResolutionLevel.from_pair(pair, level, cells, metric) for level in (0, 1))
    search_model: TransformModel = "rigid" if model == "rigid" else "scaled"

    def refine_poses(level: ResolutionLevel, poses: Iterable[np.ndarray]) -> list[np.ndarray]:
        return [level.refine_matrix(pose, search_model, SEARCH_TOLERANCE_VOXELS) for pose in poses]

    pose_count = 4 if pair.is_planar else 14
    initial_poses = _generate_initial_poses(pair, vault_centre, model)
    poses = coarse_level.select_best_poses(initial_poses, pose_count, min_separation_mm=12)
    poses = refine_poses(coarse_level, poses)
    poses = middle_level.select_best_poses(poses, pose_count // 2, min_separation_mm=4)
    poses.append(pair.constrain_matrix(np.eye(4)))  # the pose that the headers state
    best_pose = max(refine_poses(middle_level, poses), key=middle_level.compute_objective)

    # A head is nearly spherical, so a pose with a wrong rotation scores almost as well as the correct one.
    for _ in range(MAX_RESTART_COUNT):
        poses = list(
            _generate_rotated_poses(best_pose, vault_centre, get_free_axes(middle_level.moving.grid))
        )
        candidate_pose = max(refine_poses(middle_level, poses), key=middle_level.compute_objective)
        improvement = middle_level.compute_objective(candidate_pose) - middle_level.compute_objective(
            best_pose
        )
        if improvement > 0:
            best_pose = candidate_pose
        if improvement <= MIN_RESTART_IMPROVEMENT * abs(middle_level.compute_objective(best_pose)):
            break
    return middle_level.refine_matrix(best_pose, model)


def _generate_initial_poses(
    pair: ImagePair, vault_centre: np.ndarray, model: TransformModel
) -> Iterator[np.ndarray]:
    """Yield a grid of poses around the translation that aligns the two cranial vaults.

    Poses with yaw or roll vary only in pitch and in height. For slices, "pitch" is the in-plane rotation.
    """
    translation = np.eye(4)
    translation[:3, 3] = _compute_vault_centre(pair.moving.get_foreground_points()) - vault_centre
    axes = get_free_axes(pair.moving.levels[-1].grid)
    parameterisation = TransformParameterisation.from_matrix(
        pair.constrain_matrix(translation), vault_centre, axes, "scaled"
    )
    _, is_posterior_free, is_superior_free = (axes**2).sum(axis=0) > 0.5
    superior_shifts_mm = SUPERIOR_SHIFTS_MM if is_superior_free else (0,)
    yaw_roll_grids = [YAW_ROLL_ANGLES_DEGREES] * (len(parameterisation.rotation_generators) - 1)
    for *yaw_roll, pitch in itertools.product(*yaw_roll_grids, PITCH_ANGLES_DEGREES):
        is_upright = not any(yaw_roll)
        scale_changes = SCALE_CHANGES if is_upright and model != "rigid" else (0,)
        posterior_shifts_mm = POSTERIOR_SHIFTS_MM if is_upright and is_posterior_free else (0,)
        for scale_change in scale_changes:
            parameters = np.r_[[0] * len(axes), np.radians([*yaw_roll, pitch]), [scale_change] * len(axes)]
            unshifted_pose = parameterisation.compute_matrix(parameters)
            for posterior_mm, superior_mm in itertools.product(posterior_shifts_mm, superior_shifts_mm):
                pose = unshifted_pose.copy()
                pose[:3, 3] += axes @ (0, posterior_mm, superior_mm) @ axes  # projected on the free axes
                yield pose


def _generate_rotated_poses(matrix: np.ndarray, centre: np.ndarray, axes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `matrix` rotated about `centre` by each of `RESTART_ANGLES_DEGREES`, about each rotation axis."""
    parameterisation = TransformParameterisation.from_matrix(matrix, centre, axes, "rigid")
    unit_rotations = np.eye(parameterisation.parameter_count)[len(axes) :]
    for unit_rotation, angle_degrees in itertools.product(unit_rotations, RESTART_ANGLES_DEGREES):
        yield parameterisation.compute_matrix(unit_rotation * np.radians(angle_degrees))


def _estimate_vertex_height(foreground_points: np.ndarray) -> float:
    """Return the superior coordinate of the top of the head, ignoring outliers."""
    return float(np.quantile(foreground_points[:, 2], 0.995))


def _compute_vault_centre(foreground_points: np.ndarray) -> np.ndarray:
    min_height_mm = _estimate_vertex_height(foreground_points) - CRANIAL_VAULT_MM
    return foreground_points[foreground_points[:, 2] > min_height_mm].mean(axis=0)
