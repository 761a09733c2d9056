"""One subject's input to an atlas: an image to register, and its contribution to each volume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.anatomy.head_mask import AIR_HU, compute_patient_mask
from chunkseg.anatomy.tissue_classes import TISSUE_NAMES, classify_tissues, compute_brain_mask
from chunkseg.cohorts import Subject
from chunkseg.errors import SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.resample import downsample_image, resample_to_array
from chunkseg.models.recipe import AlignmentConfig, PreprocessingConfig
from chunkseg.preprocessing.corrected_scan import PreprocessedSubject
from chunkseg.preprocessing.correction import correct_scans
from chunkseg.preprocessing.ground_truth import (
    UNKNOWN_CLASS,
    GroundTruth,
    LabelMapping,
    check_hounsfield_units,
    load_ground_truth,
)
from chunkseg.preprocessing.ingestion import ingest_scan
from chunkseg.storage.serialisation import compute_hash
from chunkseg.storage.volume import Volume, get_coarse_spacing_mm, save_volume
from chunkseg.storage.workspace import Workspace

BRAIN_VOLUME_NAMES = ("brain_mask", *TISSUE_NAMES)
FOREGROUND_CHANNEL, VALID_CHANNEL = range(2)


@dataclass(frozen=True)
class AtlasConfig:
    """What to build.

    Attributes
    ----------
    modalities
        The MR scans to read. The first is registered; without any, the ground truth is.
    volume_names
        The volumes to average.
    prior_name
        The volume that is the mean of the ground truth. If None, labels mark lesions to exclude.
    label_mapping
        How to read the ground truth, if there is any.
    preprocessing, alignment
        As in a recipe.
    spacing_mm
        The spacing of a new grid.
    """

    modalities: Sequence[str]
    volume_names: Sequence[str]
    prior_name: str | None
    label_mapping: LabelMapping | None
    preprocessing: PreprocessingConfig
    alignment: AlignmentConfig
    spacing_mm: float

    @property
    def reference_modality(self) -> str | None:
        return self.modalities[0] if self.modalities else None

    def get_required_columns(self, subject: Subject) -> list[str]:
        """Return the columns in which `subject` must have a scan."""
        if self.prior_name and self.label_mapping:
            return [*self.modalities, self.label_mapping.select_column(subject)]
        return list(self.modalities)


@dataclass(frozen=True)
class AtlasInput:
    """The data of one subject.

    `coarse_mask` exists if a prior is built, in the space of the ground truth's scan. `FOREGROUND_CHANNEL` is
    the foreground fraction of each voxel. `VALID_CHANNEL` is the patient in a CT, or the region that the scan
    behind a mask is assumed to have covered.
    """

    preprocessed: PreprocessedSubject | None
    ground_truth: GroundTruth | None
    coarse_mask: Volume | None

    @property
    def key(self) -> str:
        return compute_hash(
            self.preprocessed and self.preprocessed.key, self.ground_truth and self.ground_truth.key
        )

    @property
    def grid(self) -> Grid:
        return self.preprocessed.grid if self.preprocessed else self._select_mask_channel(VALID_CHANNEL).grid

    @property
    def has_only_label_image(self) -> bool:
        return not self.preprocessed and self.ground_truth is not None and not self.ground_truth.is_ct

    def has_modality(self, name: str) -> bool:
        return self.preprocessed is not None and name in self.preprocessed.scans

    def load_registration_image(self, volume_name: str) -> Image:
        """Return the coarse image to register to the atlas volume `volume_name`. NaN is unknown."""
        if self.preprocessed and self.has_modality(volume_name):
            return self.preprocessed.reference_scan.load_coarse_image()
        assert self.ground_truth
        image = (
            self._select_mask_channel(FOREGROUND_CHANNEL).apply_transform(self.ground_truth.to_scan).load()
        )
        return image.with_array(self.ground_truth.apply_mask(image.array, image.grid))

    def resample_volumes(
        self, config: AtlasConfig, grid: Grid, to_subject: Transform
    ) -> dict[str, np.ndarray]:
        """Return the subject's contribution to each of `config.volume_names` on `grid`. NaN is unknown."""
        volumes = {}
        if self.preprocessed:
            volumes = {
                modality: scan.resample_to_grid(grid, to_subject, fill_value=np.nan)
                for modality, scan in self.preprocessed.scans.items()
                if modality in config.volume_names
            }
            if set(BRAIN_VOLUME_NAMES) & set(config.volume_names):
                masks = resample_to_array(
                    _segment_brain(self.preprocessed), grid, to_subject, fill_value=np.nan
                )
                volumes |= zip(BRAIN_VOLUME_NAMES, masks, strict=True)
        if self.ground_truth and config.prior_name:
            foreground = self._resample_foreground(self.ground_truth, grid, to_subject)
            volumes[config.prior_name] = self.ground_truth.apply_mask(foreground, grid, to_subject)
        elif self.ground_truth:
            # A voxel of unknown class may be a lesion too.
            lesion_mask = self.ground_truth.resample_to_grid(grid, to_subject) != 0
            for name in volumes.keys() - {"brain_mask"}:
                volumes[name][lesion_mask] = np.nan
        return {name: volumes[name] for name in config.volume_names}

    def _select_mask_channel(self, channel_index: int) -> Volume:
        assert self.coarse_mask
        return self.coarse_mask.select_channel(channel_index)

    def _resample_foreground(
        self, ground_truth: GroundTruth, grid: Grid, to_subject: Transform
    ) -> np.ndarray:
        valid_volume = self._select_mask_channel(VALID_CHANNEL)
        if ground_truth.is_ct:
            ct = ground_truth.pyramid.select_level(1.0).load()
            np.copyto(ct.array, AIR_HU, where=~_upsample_mask(valid_volume.load(), ct.grid), casting="unsafe")
            hu = resample_to_array(
                ct, grid, to_subject.append_transform(ground_truth.to_scan), fill_value=np.nan
            )
            return np.greater(hu, ground_truth.label_mapping.ct_above_hu or 0, out=hu, where=~np.isnan(hu))
        classes = ground_truth.resample_to_grid(grid, to_subject)
        if self.preprocessed:
            is_unknown = classes == UNKNOWN_CLASS
        else:  # the mask may be cropped to its bone, so its own extent is not that of its scan
            is_unknown = resample_to_array(valid_volume, grid, to_subject, order=0, fill_value=None) == 0
        return np.where(is_unknown, np.float32("nan"), classes > 0)


def load_atlas_input(context: ExecutionContext, subject: Subject, config: AtlasConfig) -> AtlasInput:
    """Ingest and correct the scans and the ground truth of `subject` that `config` needs."""
    pyramids = {modality: ingest_scan(context, subject, modality) for modality in config.modalities}
    preprocessed = (
        correct_scans(context, pyramids, config.preprocessing, config.spacing_mm) if pyramids else None
    )
    if config.label_mapping is None or (config.prior_name is None and "label" not in subject.scans):
        return AtlasInput(preprocessed, None, None)
    ground_truth = load_ground_truth(context, subject, config.label_mapping, config.reference_modality)
    if config.prior_name is None:
        return AtlasInput(preprocessed, ground_truth, None)
    coarse_mask = context.load_or_compute(
        "atlas-mask",
        [ground_truth.pyramid.key, ground_truth.label_mapping],
        lambda key: context.run_task("mask", _create_coarse_mask, context.workspace, key, ground_truth),
    )
    return AtlasInput(preprocessed, ground_truth, coarse_mask)


def _create_coarse_mask(workspace: Workspace, key: str, ground_truth: GroundTruth) -> Volume:
    image, label_mapping = ground_truth.pyramid.select_level(1.0).load(), ground_truth.label_mapping
    spacing_mm = get_coarse_spacing_mm(image.grid)
    if ground_truth.is_ct:
        check_hounsfield_units(image.array)
        fraction = downsample_image(image.with_array(image.array > label_mapping.ct_above_hu), spacing_mm)
        valid_mask = compute_patient_mask(downsample_image(image, spacing_mm))
        foreground = fraction.array * valid_mask
    else:
        mask = np.array(label_mapping.class_by_label, bool)[image.array]
        fraction = downsample_image(image.with_array(mask), spacing_mm)
        valid_mask = _mask_above_lowest_foreground(fraction)
        foreground = np.where(valid_mask, fraction.array, np.nan)
    if not (foreground > 0).any():
        raise SubjectError("the CT or label image has no foreground. Check the file, or remove the subject.")
    return save_volume(
        workspace, key, fraction.with_array(np.stack([foreground, valid_mask]).astype(np.float32))
    )


def _upsample_mask(mask: Image, fine_grid: Grid) -> np.ndarray:
    """Repeat the voxels of `mask`, which was downsampled from `fine_grid`."""
    values = mask.array > 0
    for axis in (2, 1, 0):
        values = values.repeat(round(mask.grid.spacing[axis] / fine_grid.spacing[axis]), axis)
    return values[fine_grid.full_box]


def _mask_above_lowest_foreground(image: Image) -> np.ndarray:
    """Return the slices from the most inferior one with foreground to the top of the grid."""
    superior_direction = image.grid.direction[2]
    axis = int(np.abs(superior_direction).argmax())
    has_foreground = image.array.any(axis=tuple({0, 1, 2} - {axis}), keepdims=True)
    if superior_direction[axis] > 0:
        is_above = np.logical_or.accumulate(has_foreground, axis)
    else:
        is_above = np.flip(np.logical_or.accumulate(np.flip(has_foreground, axis), axis), axis)
    return np.broadcast_to(is_above, image.array.shape)


def _segment_brain(subject: PreprocessedSubject) -> Image:
    """Return `BRAIN_VOLUME_NAMES` as the channels of a coarse image in subject space."""
    t1, depth_mm = subject.reference_scan.load_coarse_image(), subject.depth.load().array
    brain_mask = depth_mm > 0 if subject.is_stripped else compute_brain_mask(t1, depth_mm)
    if not brain_mask.any():
        raise SubjectError(
            f"no brain was found in the {subject.reference_modality} scan. Check that it is a T1 of a head."
        )
    return t1.with_array(np.concatenate([brain_mask[None], classify_tissues(t1.array, brain_mask)]))
