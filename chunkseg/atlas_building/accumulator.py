"""Integer running sums, so that an atlas does not depend on the order in which subjects finish."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from chunkseg.geometry import Grid, Image
from chunkseg.io import read_image, write_image
from chunkseg.jit import compile_kernel
from chunkseg.models.atlas import Atlas
from chunkseg.models.subject_set import SubjectSet
from chunkseg.storage.serialisation import register_write_only_record

FIXED_POINT_SCALE = 256
UNKNOWN_VALUE = np.iinfo(np.uint16).max


def encode_contribution(values: np.ndarray) -> bytes:
    """Quantise and compress one subject's volume. NaN marks the voxels that it does not cover."""
    quantised = np.empty(values.size, np.uint16)
    _quantise_values(values.reshape(-1), quantised)
    return _create_codec().encode(quantised)


@register_write_only_record("Sums", grid="grid", totals="totals", counts="counts")
@dataclass
class AtlasAccumulator:
    """By volume name, the fixed-point `totals` and the `counts` of the subjects that cover each voxel."""

    grid: Grid
    totals: dict[str, np.ndarray] = field(default_factory=dict)
    counts: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path, atlas: Atlas) -> Self:
        """Recover the sums of `atlas`, which is stored in `directory`."""
        counts = {
            path.name.split(".")[0]: read_image(path).array.astype(np.uint32)
            for path in sorted(directory.glob("counts/*.nii.gz"))
        }
        totals = {
            name: np.rint(atlas.volumes[name] * (FIXED_POINT_SCALE * count.astype(float))).astype(np.uint32)
            for name, count in counts.items()
        }
        return cls(atlas.grid, totals, counts)

    def write_counts(self, directory: Path) -> None:
        for name, count in self.counts.items():
            narrow_count = count.astype(np.min_scalar_type(count.max()))
            write_image(directory / "counts" / f"{name}.nii.gz", Image(narrow_count, self.grid))

    @classmethod
    def from_checkpoint(cls, grid: Grid, checkpoint: Mapping[str, list[bytes]]) -> Self:
        accumulator = cls(grid)
        for name, (total, count) in checkpoint.items():
            accumulator.totals[name] = _decode_array(total, grid, np.uint32)
            accumulator.counts[name] = _decode_array(count, grid, np.uint32)
        return accumulator

    def to_checkpoint(self) -> dict[str, list[bytes]]:
        codec = _create_codec()
        return {
            name: [codec.encode(total), codec.encode(self.counts[name])]
            for name, total in self.totals.items()
        }

    def add_contributions(self, contributions: Mapping[str, bytes], add_mirror_image: bool = False) -> None:
        """Add one subject's results of `encode_contribution`, by volume name."""
        for name, encoded in contributions.items():
            if name not in self.totals:
                self.totals[name], self.counts[name] = np.zeros((2, *self.grid.shape), np.uint32)
            total, count = self.totals[name].reshape(-1), self.counts[name].reshape(-1)
            values = _decode_array(encoded, self.grid, np.uint16)
            _add_values(values.ravel(), total, count)
            if add_mirror_image:
                _add_values(values[..., ::-1].ravel(), total, count)

    def compute_means(self, fill_value: float = 0.0) -> dict[str, np.ndarray]:
        """Return the float32 mean of each volume, with `fill_value` where no subject covers a voxel."""
        means = {}
        for name, total in self.totals.items():
            divisor = FIXED_POINT_SCALE * self.counts[name].astype(float)
            mean = np.divide(total, divisor, out=np.full(total.shape, fill_value), where=divisor > 0)
            means[name] = mean.astype(np.float32)
        return means

    def create_atlas(self, base: Atlas | None, subject_names: Iterable[str]) -> Atlas:
        """Return the means together with the other volumes of `base`, and the subjects of both."""
        volumes, subjects = (base.volumes, base.subjects) if base else ({}, SubjectSet())
        return Atlas(self.grid, {**volumes, **self.compute_means()}, subjects.with_names(subject_names))


def _create_codec() -> Any:
    from numcodecs import Blosc

    return Blosc("lz4")


def _decode_array(encoded: bytes, grid: Grid, dtype: type) -> np.ndarray:
    array: np.ndarray = np.empty(grid.shape, dtype)
    _create_codec().decode(encoded, array)
    return array


@compile_kernel()
def _quantise_values(values: np.ndarray, output: np.ndarray) -> None:
    for i in range(len(values)):
        if np.isnan(values[i]):
            output[i] = UNKNOWN_VALUE
        else:
            output[i] = int(min(max(values[i] * FIXED_POINT_SCALE + 0.5, 0), UNKNOWN_VALUE - 1))


@compile_kernel()
def _add_values(values: np.ndarray, total: np.ndarray, count: np.ndarray) -> None:
    for i in range(len(values)):
        is_valid = values[i] != UNKNOWN_VALUE
        total[i] += np.uint32(values[i] if is_valid else 0)
        count[i] += np.uint32(is_valid)
