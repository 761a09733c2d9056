"""Scans with their fitted corrections, which are applied lazily to whichever box is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.filters.denoise import SUSAN_HALO_VOXELS, apply_susan_filter
from chunkseg.filters.separable import (
    SPLINE_RADIUS_VOXELS,
    apply_gaussian_filter,
    compute_gaussian_radius,
    compute_spline_coefficients,
)
from chunkseg.geometry import IDENTITY, Box, Grid, Image, Transform
from chunkseg.geometry.grid import create_box, get_box_start
from chunkseg.geometry.resample import resample_to_array
from chunkseg.storage.serialisation import register_record
from chunkseg.storage.volume import Pyramid, Volume

HEAD_CELL_MM = 6.0


@register_record(
    "Corrected",
    pyramid="scan",
    to_scan="to_scan",
    gain="gain",
    gain_fields="factors",
    noise_threshold="noise_threshold",
    use_spline="spline",
    gamma="power",
    blur_mm="blur_mm",
)
@dataclass(frozen=True)
class CorrectedScan:
    """A scan and its corrections.

    Attributes
    ----------
    pyramid
        The ingested scan.
    to_scan
        Maps world points of the subject's reference scan to those of this one.
    gain, gain_fields
        A global factor, and smooth fields of factors: slice gains and the inverse of the bias field.
    noise_threshold
        The intensity threshold of the SUSAN filter, or 0 for no denoising.
    use_spline
        Whether interpolation is cubic rather than linear.
    gamma, blur_mm
        An exponent, and a Gaussian sigma for each axis. Only augmentation sets them.
    """

    pyramid: Pyramid
    to_scan: Transform = IDENTITY
    gain: float = 1.0
    gain_fields: Sequence[Image] = ()
    noise_threshold: float = 0.0
    use_spline: bool = False
    gamma: float = 1.0
    blur_mm: Sequence[float] = (0.0, 0.0, 0.0)

    def resample_to_grid(
        self,
        grid: Grid,
        to_subject: Transform = IDENTITY,
        box: Box | None = None,
        fill_value: float | None = None,
    ) -> np.ndarray:
        """Return the corrected scan on `box` of `grid`, interpolated once."""
        return _LevelStack([self.select_level(grid)]).resample_to_grid(grid, to_subject, box, fill_value)[0]

    def select_level(self, grid: Grid) -> _CorrectedLevel:
        return _CorrectedLevel(self, self.pyramid.select_level(grid.spacing.min()))

    def load_coarse_image(self) -> Image:
        """Return the scan at coarse spacing in its own space, with gains but without denoising."""
        image = self.pyramid.load_coarse_image()
        return image.with_array(self.correct_intensities(image.array, image.grid))

    def correct_intensities(self, values: np.ndarray, grid: Grid, box: Box | None = None) -> np.ndarray:
        """Apply the gains and `gamma` to `values`, which lie on `box` of `grid`."""
        values = np.multiply(values, self.gain, dtype=np.float32)
        for gain_field in self.gain_fields:
            values *= resample_to_array(gain_field, grid, fill_value=None, box=box)
        return values if self.gamma == 1 else np.maximum(values, 0) ** np.float32(self.gamma)


@dataclass(frozen=True)
class _CorrectedLevel:
    """A pyramid level that is corrected as it is read."""

    scan: CorrectedScan
    volume: Volume

    @property
    def grid(self) -> Grid:
        return self.volume.grid

    def read(self, box: Box) -> np.ndarray:
        scan = self.scan
        blur_voxels = np.divide(scan.blur_mm, self.grid.spacing)
        halo_voxels = compute_gaussian_radius(blur_voxels.max())
        halo_voxels += SUSAN_HALO_VOXELS if scan.noise_threshold else 0
        halo_voxels += SPLINE_RADIUS_VOXELS if scan.use_spline else 0
        start, stop = get_box_start(box), np.array([side.stop for side in box])
        padded_start = np.maximum(start - halo_voxels, 0)
        padded_box = create_box(padded_start, np.minimum(stop + halo_voxels, self.grid.shape))

        values = apply_susan_filter(self.volume.read(padded_box), self.grid.spacing, scan.noise_threshold)
        values = apply_gaussian_filter(scan.correct_intensities(values, self.grid, padded_box), blur_voxels)
        if scan.use_spline:
            values = compute_spline_coefficients(values)
        return values[create_box(start - padded_start, stop - padded_start)]


@dataclass(frozen=True)
class _LevelStack:
    """Levels that have one grid and one `to_scan`, as the channels of one voxel source."""

    levels: Sequence[_CorrectedLevel]

    @property
    def grid(self) -> Grid:
        return self.levels[0].grid

    def read(self, box: Box) -> np.ndarray:
        return np.stack([level.read(box) for level in self.levels])

    def resample_to_grid(
        self, grid: Grid, to_subject: Transform, box: Box | None, fill_value: float | None
    ) -> np.ndarray:
        scan = self.levels[0].scan
        to_scan = to_subject.append_transform(scan.to_scan)
        order = 3 if scan.use_spline else 1
        return resample_to_array(self, grid, to_scan, order=order, fill_value=fill_value, box=box)


@register_record(
    "Head", key="key", scans="scans", is_stripped="stripped", depth="depth", head_cells="head_cells"
)
@dataclass(frozen=True)
class PreprocessedSubject:
    """A subject's corrected MR scans, in which deep tissue has an intensity of about 1.

    Attributes
    ----------
    key
        The cache key.
    scans
        By modality, in the recipe's order. The first is the reference, which defines subject space.
    is_stripped
        Whether the reference scan is skull-stripped.
    depth
        The signed depth below the surface of the head in mm, at coarse spacing.
    head_cells
        Which cells of `HEAD_CELL_MM` contain part of the head. It locates the head without reading `depth`.
    """

    key: str
    scans: Mapping[str, CorrectedScan]
    is_stripped: bool
    depth: Volume
    head_cells: Image

    @property
    def reference_modality(self) -> str:
        return next(iter(self.scans))

    @property
    def reference_scan(self) -> CorrectedScan:
        return self.scans[self.reference_modality]

    @property
    def grid(self) -> Grid:
        return self.reference_scan.pyramid.grid

    def resample_to_grid(
        self,
        modalities: Sequence[str],
        grid: Grid,
        to_subject: Transform,
        box: Box | None,
        fill_value: float | None,
    ) -> dict[str, np.ndarray]:
        """Return `modalities` on `box` of `grid`. Scans of equal geometry are interpolated together."""
        levels_by_geometry: dict[bytes, dict[str, _CorrectedLevel]] = {}
        for modality in modalities:
            level = self.scans[modality].select_level(grid)
            geometry = np.r_[level.grid.shape, level.grid.affine.flat, level.scan.to_scan.matrix.flat]
            levels_by_geometry.setdefault(geometry.tobytes(), {})[modality] = level
        arrays: dict[str, np.ndarray] = {}
        for levels in levels_by_geometry.values():
            stack = _LevelStack(list(levels.values())).resample_to_grid(grid, to_subject, box, fill_value)
            arrays |= zip(levels, stack, strict=True)
        return {modality: arrays[modality] for modality in modalities}
