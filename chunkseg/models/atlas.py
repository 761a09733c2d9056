"""An atlas: named volumes on one grid."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from chunkseg.anatomy.head_mask import compute_signed_depth
from chunkseg.errors import SubjectError, UsageError
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import downsample_image
from chunkseg.io import read_image, write_nifti
from chunkseg.io.manifest import read_complete_manifest, read_manifest
from chunkseg.models.channel_spec import AXIS_BY_POSITION_CHANNEL, BRAIN_DEPTH
from chunkseg.models.subject_set import SubjectSet
from chunkseg.storage.serialisation import compute_hash

REGION_CELL_MM = 6.0
MODEL_ATLAS_DIRECTORY = "atlas"


@dataclass(frozen=True, eq=False)
class Atlas:
    """Templates and priors in one space.

    Attributes
    ----------
    grid
        The grid of every volume.
    volumes
        Float32 arrays: intensities under the name of a modality, and otherwise probabilities.
    subjects
        The subjects that the volumes were built from, where known.
    """

    grid: Grid
    volumes: Mapping[str, np.ndarray]
    subjects: SubjectSet = field(default_factory=SubjectSet)
    _cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def load(cls, path: str | Path | Self, volume_names: Collection[str] | None = None) -> Self:
        """Load a directory of NIfTI volumes, or one scan as the volume ``t1``.

        Parameters
        ----------
        path
            The directory or scan. An `Atlas` is returned unchanged.
        volume_names
            The volumes to load; by default all.
        """
        if isinstance(path, cls):
            return path
        path = Path(str(path))
        if path.is_file():
            files = {"t1": path}
        else:
            files = {file.name.split(".")[0].lower(): file for file in sorted(path.glob("[!.]*.nii*"))}
        files = {name: file for name, file in files.items() if volume_names is None or name in volume_names}
        if not files:
            raise UsageError(f"{path} is no atlas. Give a directory of NIfTI volumes, such as t1.nii.gz.")
        try:
            images = {name: read_image(file) for name, file in files.items()}
        except SubjectError as error:
            raise UsageError(f"The atlas {path} cannot be read: {error}") from error
        first_name = next(iter(images))
        grid = images[first_name].grid
        for name, image in images.items():
            if not image.grid.matches(grid):
                raise UsageError(
                    f"In the atlas {path}, {name} is not on the grid of {first_name}. Resample it."
                )
        volumes = {name: np.ascontiguousarray(image.array, np.float32) for name, image in images.items()}
        return cls(grid, volumes, _read_subjects(path))

    def write(self, directory: Path, compact: bool = False) -> None:
        """Write the volumes as NIfTI files. With `compact`, they are quantised to 8 bits."""
        directory.mkdir(exist_ok=True)
        for name, array in self.volumes.items():
            slope = float(max(array.max(), 1) / 255) if compact else 1.0
            stored = np.rint(np.maximum(array, 0) / slope).astype(np.uint8) if compact else array
            write_nifti(directory / f"{name}.nii.gz", self.grid, stored.dtype, [stored], slope)

    @cached_property
    def key(self) -> str:
        return compute_hash(self.grid, sorted(self.volumes.items()))

    @cached_property
    def centre(self) -> np.ndarray:
        """The centroid of the brain, or else of the head, in mm. Its x coordinate is the midline."""
        name = next(name for name in ("brain_mask", "t1", *self.volumes) if name in self.volumes)
        return compute_centroid(Image(self.volumes[name], self.grid))

    def get_image(self, volume_name: str, spacing_mm: float) -> Image:
        """Return one volume, downsampled to about `spacing_mm`."""
        stack = self.stack_volumes([volume_name], spacing_mm)
        return stack.with_array(stack.array[0])

    def select_template_name(self, modality: str) -> str:
        """Return the volume to register `modality` to: its own template, or else that of T1."""
        return modality if modality in self.volumes else "t1"

    def get_template(self, volume_name: str, spacing_mm: float) -> Image:
        """Return a volume as a registration target: NaN outside the volume ``field_of_view``, if any."""
        image = self.get_image(volume_name, spacing_mm)
        if "field_of_view" not in self.volumes:
            return image
        valid_mask = self.get_image("field_of_view", spacing_mm).array > 0.99
        return image.with_array(np.where(valid_mask, image.array, np.nan))

    def stack_volumes(self, volume_names: Iterable[str], spacing_mm: float) -> Image:
        """Return volumes as the channels of one image, downsampled to about `spacing_mm`."""
        volume_names = tuple(volume_names)
        if (volume_names, spacing_mm) not in self._cache:
            stack = Image(np.stack([self._get_volume(name) for name in volume_names]), self.grid)
            self._cache[volume_names, spacing_mm] = downsample_image(stack, spacing_mm)
        return self._cache[volume_names, spacing_mm]

    def _get_volume(self, name: str) -> np.ndarray:
        """Return a stored volume, the depth below the brain's surface, or a coordinate, both in mm."""
        if name in AXIS_BY_POSITION_CHANNEL:
            world_axis = AXIS_BY_POSITION_CHANNEL[name]
            *steps_mm, origin_mm = self.grid.affine[world_axis]
            indices = np.indices(self.grid.shape, sparse=True)
            offsets_mm = sum(step_mm * index for step_mm, index in zip(steps_mm, indices, strict=True))
            return (offsets_mm + origin_mm - self.centre[world_axis]).astype(np.float32)
        if name == BRAIN_DEPTH:
            if name not in self._cache:
                self._cache[name] = compute_signed_depth(Image(self.volumes["brain_mask"], self.grid))
            return self._cache[name]
        return self.volumes[name]

    def find_region_points(self, volume_name: str, threshold: float) -> np.ndarray:
        """Return the centres of the cells, `REGION_CELL_MM` wide, in which a volume exceeds `threshold`."""
        if (volume_name, threshold) not in self._cache:
            cells = downsample_image(Image(self.volumes[volume_name] > threshold, self.grid), REGION_CELL_MM)
            self._cache[volume_name, threshold] = cells.grid.index_to_world(np.argwhere(cells.array))
        return self._cache[volume_name, threshold]

    def reduce_for_model(
        self, volume_names: Iterable[str], modalities: Collection[str], spacing_mm: float
    ) -> Atlas:
        """Keep only `volume_names`, downsampled and rescaled.

        The volumes named in `modalities` get a median of 1 in the brain, and the others a maximum of at
        most 1.
        """
        images = {
            name: downsample_image(Image(self.volumes[name], self.grid), spacing_mm)
            for name in volume_names
            if name in self.volumes
        }
        brain = images["brain_mask"].array if "brain_mask" in images else None
        volumes = {}
        for name, image in images.items():
            tissue_mask = image.array > image.array.mean() if brain is None else brain > 0.5 * brain.max()
            scale = np.median(image.array[tissue_mask]) if name in modalities else max(image.array.max(), 1)
            volumes[name] = image.array / np.float32(scale)
        return Atlas(image.grid, volumes, self.subjects)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}


def compute_centroid(image: Image) -> np.ndarray:
    """Return the intensity-weighted centroid of `image` in world coordinates. NaN counts as 0."""
    profiles = [np.nansum(image.array, axis=tuple({0, 1, 2} - {axis}), dtype=float) for axis in range(3)]
    centroid_index = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
    return image.grid.index_to_world(centroid_index)


def _read_subjects(path: Path) -> SubjectSet:
    """Return the subjects behind an atlas directory, the atlas of a model, or one volume of either."""
    path = path.resolve()
    directory = path.parent if path.is_file() else path
    manifest = read_complete_manifest(directory, "atlas")
    if manifest and (path == directory or path.name in manifest["files"]):
        return SubjectSet.from_manifest(manifest.get("subjects", ()))
    if directory.name == MODEL_ATLAS_DIRECTORY and (manifest := read_manifest(directory.parent, "model")):
        return SubjectSet.from_manifest(manifest.get("atlas_subjects", ()))
    return SubjectSet()
