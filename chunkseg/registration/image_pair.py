"""The fixed and moving images of a registration, their sample points, and the evaluation of a transform."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np

from chunkseg.errors import SubjectError, UsageError
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.grid import apply_matrix
from chunkseg.registration.interpolation import interpolate_with_gradient
from chunkseg.registration.metrics import (
    BASELINE_SIMILARITY,
    SimilarityMetric,
    compute_correlation,
    compute_normalised_mutual_information,
)
from chunkseg.registration.parameterisation import project_onto_plane
from chunkseg.registration.pyramid import RegistrationPyramid

SampleCells = list[tuple[Grid, np.ndarray]]
"""The region to sample in each fixed image: its coarsest grid, and voxel indices (N, 3) on that grid."""

MIN_OVERLAP = 0.05
"""With less overlap than this, a high similarity is due to chance."""

MIN_DETERMINANT = 1e-6
MAX_SAMPLES_PER_VOXEL = 2
EVALUATION_SAMPLE_COUNT = 30_000


@dataclass(frozen=True)
class RegistrationResult:
    """A transform and its quality.

    Attributes
    ----------
    transform : Transform
        Maps world points of the fixed images to world points of the moving image.
    similarity : float
        Value of the metric at the finest level; its baseline if `overlap` is below `MIN_OVERLAP`.
    overlap : float
        Fraction of the fixed foreground that maps to valid voxels of the moving image.
    """

    transform: Transform
    similarity: float
    overlap: float


@dataclass(frozen=True)
class IntensitySamples:
    """Samples of the fixed images.

    Attributes
    ----------
    points : (3, N) ndarray of float32
        World points.
    values : (N,) ndarray of float32
        Intensities at `points`.
    image_slices : tuple of slice
        The range of samples that belongs to each fixed image.
    """

    points: np.ndarray
    values: np.ndarray
    image_slices: tuple[slice, ...]

    @classmethod
    def from_cells(cls, images: Sequence[Image], cells: SampleCells, sample_count: int) -> Self:
        """Sample `images` at up to `sample_count` points, spread evenly over `cells`.

        Points are jittered within their cells, so that no transform gains by aligning the voxel grids.
        """
        rng = np.random.default_rng(0)
        samples_per_cell = sample_count / max(sum(len(indices) for _, indices in cells), 1)
        point_arrays, value_arrays, image_slices, start = [], [], [], 0
        for image, (grid, cell_indices) in zip(images, cells, strict=True):
            density = min(samples_per_cell, MAX_SAMPLES_PER_VOXEL * grid.voxel_ml / image.grid.voxel_ml)
            selected_cells = (np.arange(int(density * len(cell_indices))) / density).astype(np.intp)
            indices = cell_indices.T.astype(np.float32).take(selected_cells, axis=1)
            for axis in grid.axes:
                indices[axis] += rng.random(len(selected_cells), np.float32) - 0.5
            affine = grid.affine.astype(np.float32)
            points = affine[:3, :3] @ indices + affine[:3, 3:]
            values = interpolate_with_gradient(image, points)[0]
            is_valid = np.isfinite(values)
            point_arrays.append(points.compress(is_valid, axis=1))
            value_arrays.append(values[is_valid])
            stop = start + len(value_arrays[-1])
            image_slices.append(slice(start, stop))
            start = stop
        return cls(np.concatenate(point_arrays, axis=1), np.concatenate(value_arrays), tuple(image_slices))

    def compute_similarity(
        self, moving_values: np.ndarray, metric: SimilarityMetric
    ) -> tuple[float, np.ndarray, int]:
        """Compare the samples with `moving_values`, separately for each fixed image's intensity scale.

        Parameters
        ----------
        moving_values : (N,) ndarray of float32
            Intensities of the moving image at the transformed points, or NaN where unknown.
        metric : {"nmi", "correlation"}
            Similarity metric.

        Returns
        -------
        similarity : float
            Mean over the fixed images, weighted by their numbers of valid samples.
        derivatives : (N,) ndarray of float32
            Derivative of `similarity` with respect to each moving value, times `valid_count`.
        valid_count : int
            Number of samples that were compared.
        """
        derivatives = np.empty_like(moving_values)
        weighted_sum, valid_count = 0.0, 0
        for image_slice in self.image_slices:
            fixed, moving = self.values[image_slice], moving_values[image_slice]
            if metric == "nmi":
                bin_count = min(max(int(len(fixed) ** 0.5 / 3), 8), 40)  # about ten samples per joint bin
                similarity, pair_count = compute_normalised_mutual_information(
                    fixed, moving, bin_count, derivatives[image_slice]
                )
            else:
                similarity, pair_count = compute_correlation(fixed, moving, derivatives[image_slice])
            weighted_sum += similarity * pair_count
            valid_count += pair_count
        similarity = weighted_sum / valid_count if valid_count else BASELINE_SIMILARITY[metric]
        return similarity, derivatives, valid_count


@dataclass(frozen=True)
class ImagePair:
    """The pyramids of the fixed images and of the moving image."""

    fixed: tuple[RegistrationPyramid, ...]
    moving: RegistrationPyramid

    @classmethod
    def from_images(cls, fixed: Image | Sequence[Image], moving: Image, finest_mm: float = 2.0) -> Self:
        """Build the pyramids of `fixed` and `moving`, down to a resolution of `finest_mm`."""
        fixed_images = [fixed] if isinstance(fixed, Image) else fixed
        if not fixed_images:
            raise UsageError("fixed is empty, so there is no fixed image to register. Pass one or more.")
        pair = cls(
            tuple(RegistrationPyramid.from_image(image, finest_mm) for image in fixed_images),
            RegistrationPyramid.from_image(moving, finest_mm),
        )
        is_single_slice = len(fixed_images) == 1 and len(pair.fixed[0].levels[-1].grid.axes) <= 2
        if pair.is_planar and not is_single_slice:
            raise SubjectError(
                "only one slice can be registered to a slice. Use a 3D image as the reference."
            )
        return pair

    @property
    def is_planar(self) -> bool:
        """Whether a slice is being registered to a slice."""
        return len(self.moving.levels[-1].grid.axes) == 2

    def constrain_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Return `matrix` or, for two slices, the nearest matrix that maps one plane onto the other."""
        determinant = np.linalg.det(matrix) if np.isfinite(matrix).all() else np.nan
        if not abs(determinant) >= MIN_DETERMINANT:
            raise SubjectError(
                f"the initial transform of the registration cannot be inverted: its determinant is "
                f"{determinant:.3g}. Check the voxel size and the orientation in the scan's header."
            )
        if not self.is_planar:
            return matrix
        return project_onto_plane(matrix, self.fixed[0].levels[-1].grid, self.moving.levels[-1].grid)

    def get_foreground_points(self) -> np.ndarray:
        """Return the world points (N, 3) of the coarse foreground voxels of all fixed images."""
        return np.concatenate([pyramid.get_foreground_points() for pyramid in self.fixed])

    def select_cells(self, matrix: np.ndarray | None = None) -> SampleCells:
        """Return all fixed cells, or only those that `matrix` maps into or near the moving image."""
        cells = [(pyramid.levels[0].grid, pyramid.cells) for pyramid in self.fixed]
        if matrix is None:
            return cells
        moving_grid = self.moving.levels[0].grid
        world_to_moving_index = np.linalg.inv(moving_grid.affine) @ matrix
        selected_cells = []
        for grid, indices in cells:
            moving_indices = apply_matrix(world_to_moving_index @ grid.affine, indices)
            is_near = (moving_indices > -1.5) & (moving_indices < np.array(moving_grid.shape) + 0.5)
            selected_cells.append((grid, indices[is_near.all(axis=1)]))
        return selected_cells

    def evaluate_transform(self, transform: Transform, metric: SimilarityMetric) -> RegistrationResult:
        """Compute the overlap and similarity of `transform`, at sample points that do not depend on it."""
        moving = self.moving.levels[-1]
        foreground_values = interpolate_with_gradient(moving, transform(self.get_foreground_points()).T)[0]
        overlap = float(np.isfinite(foreground_values).mean())
        if overlap < MIN_OVERLAP:
            return RegistrationResult(transform, BASELINE_SIMILARITY[metric], overlap)
        fixed_images = [pyramid.levels[-1] for pyramid in self.fixed]
        samples = IntensitySamples.from_cells(fixed_images, self.select_cells(), EVALUATION_SAMPLE_COUNT)
        moving_values = interpolate_with_gradient(moving, transform(samples.points.T).T)[0]
        similarity, _, _ = samples.compute_similarity(moving_values, metric)
        return RegistrationResult(transform, similarity, overlap)


def check_choice(parameter_name: str, value: str, literal_type: Any) -> None:
    """Raise `UsageError` unless `value` is one of the strings of `literal_type`."""
    if value not in (choices := get_args(literal_type)):
        raise UsageError(f"{parameter_name} must be one of {', '.join(choices)}; got {value!r}.")


def compute_similarity(
    fixed: Image | Sequence[Image], moving: Image, transform: Transform, metric: SimilarityMetric = "nmi"
) -> float:
    """Compute the similarity that `register_linear` would report for `transform`.

    Parameters
    ----------
    fixed : Image or sequence of Image
        One volume or slice, or several in the same space.
    moving : Image
        A volume or, if `fixed` is one slice, a slice.
    transform : Transform
        Maps fixed points to moving points.
    metric : {"nmi", "correlation"}, optional
        Similarity metric.

    Returns
    -------
    float
        The similarity. Images that barely overlap get the value of unrelated ones: 1 for "nmi", and 0 for
        "correlation".
    """
    check_choice("metric", metric, SimilarityMetric)
    return ImagePair.from_images(fixed, moving).evaluate_transform(transform, metric).similarity
