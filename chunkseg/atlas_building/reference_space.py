"""The space of an atlas. A new one has the cohort's mean size and pose, and is centred on the origin."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from chunkseg.errors import UsageError
from chunkseg.geometry import IDENTITY, Grid, Image, Transform
from chunkseg.models.atlas import Atlas, compute_centroid
from chunkseg.registration import register_linear
from chunkseg.storage.serialisation import deserialise_record, register_record, serialise_record
from chunkseg.storage.volume import get_coarse_spacing_mm

MARGIN_MM = 16.0
REFERENCE_SPACE_FILE = "frame.npz"


@register_record(
    "Frame",
    template="template",
    brain_mask="brain",
    volume_name="role",
    grid="grid",
    to_template="to_template",
    is_symmetric="symmetric",
    median_alignment="usual_alignment",
)
@dataclass(frozen=True)
class ReferenceSpace:
    """How subjects are mapped to the grid of an atlas.

    Attributes
    ----------
    template
        The registration target. NaN is unknown.
    brain_mask
        Masks `template` for skull-stripped scans.
    volume_name
        The modality or prior of a subject that is registered to `template`.
    grid
        The grid of the atlas.
    to_template
        Maps points in atlas space to the space of `template`.
    is_symmetric
        Whether each subject is also added as its mirror image.
    median_alignment
        The median correlation with `template` of the subjects from which the atlas was first built.
    """

    template: Image
    brain_mask: Image | None
    volume_name: str
    grid: Grid
    to_template: Transform = IDENTITY
    is_symmetric: bool = False
    median_alignment: float | None = None

    @classmethod
    def from_atlas(cls, atlas: Atlas, volume_name: str) -> Self:
        spacing_mm = get_coarse_spacing_mm(atlas.grid)
        brain_mask = atlas.get_image("brain_mask", spacing_mm) if "brain_mask" in atlas.volumes else None
        return cls(atlas.get_template(volume_name, spacing_mm), brain_mask, volume_name, atlas.grid)

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / REFERENCE_SPACE_FILE
        try:
            return deserialise_record(path.read_bytes())
        except OSError, zipfile.BadZipFile, KeyError, ValueError:
            raise UsageError(
                f"{path} is missing or damaged. Build the atlas again, without --extend."
            ) from None

    def write(self, directory: Path) -> None:
        (directory / REFERENCE_SPACE_FILE).write_bytes(serialise_record(self))


def compute_mean_transform(
    template: Image, template_to_subjects: Sequence[Transform], is_symmetric: bool
) -> Transform:
    """Return the transform from the subjects' mean space to that of `template`.

    If `is_symmetric`, the midline lies at x = 0 in the mean space.
    """
    from scipy.spatial.transform import Rotation

    # The stretches and the rotations of the polar decompositions are averaged separately.
    left, singular_values, right = np.linalg.svd(
        [transform.matrix[:3, :3] for transform in template_to_subjects]
    )
    mean_linear = np.einsum("nji,nj,njk->ik", right, singular_values, right) / len(template_to_subjects)
    if len(template.grid.axes) == 3:  # a slice must stay in its plane
        mean_linear = Rotation.from_matrix(left @ right).mean().as_matrix() @ mean_linear
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = np.linalg.inv(mean_linear), compute_centroid(template)
    if is_symmetric:
        mean_grid = Grid(template.grid.shape, np.linalg.inv(matrix) @ template.grid.affine)
        matrix = matrix @ _find_midline_transform(Image(template.array, mean_grid))
    return Transform(matrix)


def _find_midline_transform(image: Image) -> np.ndarray:
    """Return the rigid matrix that maps the plane x = 0 to the plane of symmetry of `image`."""
    from scipy.spatial.transform import Rotation

    mirror = np.diag([-1.0, 1, 1, 1])
    mirrored_image = Image(image.array, Grid(image.grid.shape, mirror @ image.grid.affine))
    registration = register_linear(
        image, mirrored_image, "rigid", metric="correlation", initial_transform=IDENTITY
    )
    reflection = mirror @ registration.transform.matrix
    # The normal of a reflection's plane is its eigenvector with the eigenvalue -1.
    normal = np.linalg.eigh(reflection[:3, :3] + reflection[:3, :3].T).eigenvectors[:, 0]
    normal *= np.sign(normal[0])
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.align_vectors(normal, [1, 0, 0])[0].as_matrix()
    matrix[:3, 3] = normal * (normal @ reflection[:3, 3]) / 2
    return matrix


def create_enclosing_grid(template: Image, to_template: Transform, spacing_mm: float) -> Grid:
    """Return a grid in atlas space, symmetric about x = 0, that holds `template` with a margin."""
    canonical_grid = template.grid.to_canonical()
    affine = np.eye(4)
    direction = np.eye(3)[::-1] if len(canonical_grid.axes) == 3 else canonical_grid.direction
    affine[:3, :3] = direction * spacing_mm
    unit_grid = Grid((1, 1, 1), affine)
    foreground_indices = np.argwhere(template.array > 0.15 * np.nanquantile(template.array, 0.99))
    points = to_template.inverse()(template.grid.index_to_world(foreground_indices))
    indices, margin_voxels = unit_grid.world_to_index(points), MARGIN_MM / spacing_mm
    first, last = np.floor(indices.min(0) - margin_voxels), np.ceil(indices.max(0) + margin_voxels)
    last[2] = max(last[2], -first[2])
    first[2] = -last[2]
    has_extent = np.array(canonical_grid.shape) > 1
    return unit_grid.derive_grid((last - first) * has_extent + 1, first * has_extent)
