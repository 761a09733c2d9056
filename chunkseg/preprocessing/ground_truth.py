"""A subject's ground truth: its label image, or the bone in its CT."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from chunkseg.cohorts import Cohort, Subject
from chunkseg.cohorts.label_schemes import UNKNOWN_SCHEME, build_tumour_lookup
from chunkseg.errors import SubjectError, UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.scheduling import iterate_subjects
from chunkseg.geometry import IDENTITY, Box, Grid, Transform
from chunkseg.geometry.grid import create_box
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import Scan
from chunkseg.io.scan import compute_slab_ranges
from chunkseg.models.recipe import TargetConfig
from chunkseg.preprocessing.correction import MAX_AIR_HU, coregister_scans
from chunkseg.preprocessing.ingestion import MAX_LABEL_VALUE, ingest_scan
from chunkseg.storage.cache_versions import INGESTION_STAGE
from chunkseg.storage.pyramid import write_pyramid
from chunkseg.storage.serialisation import compute_hash, register_write_only_record
from chunkseg.storage.volume import Pyramid, Volume
from chunkseg.storage.workspace import Workspace

UNKNOWN_CLASS = -1
TUMOUR_LABEL_VALUES = {1, 2, 3}
REGISTRATION_RANGE_HU = (-1000, 1500)


@register_write_only_record("Meaning", class_by_label="class_of", ct_above_hu="ct_above_hu")
@dataclass(frozen=True)
class LabelMapping:
    """Maps a cohort's files to classes: labels by `class_by_label`, or CT above `ct_above_hu` to class 1."""

    class_by_label: Sequence[int]
    ct_above_hu: float | None = None

    def select_column(self, subject: Subject) -> str:
        """Return the column that holds the ground truth of `subject`."""
        return "ct" if self.ct_above_hu is not None and "label" not in subject.scans else "label"

    def select_for_subject(self, subject: Subject) -> LabelMapping:
        """Return the mapping of the label image of `subject`."""
        return self


@register_write_only_record(
    "MixedMeaning", class_by_label="class_of", ct_above_hu="ct_above_hu", mapping_by_scheme="by_scheme"
)
@dataclass(frozen=True)
class MixedLabelMapping(LabelMapping):
    """The mappings of a cohort whose subjects have different label schemes."""

    mapping_by_scheme: Mapping[str, LabelMapping] = field(default_factory=dict)

    def select_for_subject(self, subject: Subject) -> LabelMapping:
        return self.mapping_by_scheme.get(subject.label_scheme or "", self)


@dataclass(frozen=True)
class GroundTruth:
    """`to_scan` maps points in subject space to the space of `pyramid`.

    `mask` lies in subject space. Where it is 0, the ground truth is unknown.
    """

    pyramid: Pyramid
    is_ct: bool
    label_mapping: LabelMapping
    to_scan: Transform = IDENTITY
    mask: Pyramid | None = None

    @property
    def key(self) -> str:
        return compute_hash(self.pyramid.key, self.label_mapping, self.to_scan, self.mask and self.mask.key)

    def resample_to_grid(
        self, grid: Grid, to_subject: Transform = IDENTITY, box: Box | None = None
    ) -> np.ndarray:
        """Return the int8 class of each voxel in `box` of `grid`, or `UNKNOWN_CLASS`."""
        values = self.resample_values(grid, to_subject, box)
        is_unknown = np.isnan(values)
        values[is_unknown] = 0
        if self.is_ct:
            classes = (values > self.label_mapping.ct_above_hu).view(np.int8)
        else:
            classes = np.array(self.label_mapping.class_by_label, np.int8)[values.astype(np.uint8)]
        classes[is_unknown] = UNKNOWN_CLASS
        return classes

    def resample_values(
        self, grid: Grid, to_subject: Transform = IDENTITY, box: Box | None = None
    ) -> np.ndarray:
        """Return the CT in HU or the label values on `box` of `grid`, with NaN outside the scan or `mask`."""
        level, order = _select_fine_level(self.pyramid, grid), 1 if self.is_ct else 0
        to_scan = to_subject.append_transform(self.to_scan)
        values = resample_to_array(level, grid, to_scan, order=order, fill_value=np.nan, box=box)
        return self.apply_mask(values, grid, to_subject, box)

    def apply_mask(
        self, values: np.ndarray, grid: Grid, to_subject: Transform = IDENTITY, box: Box | None = None
    ) -> np.ndarray:
        """Set the float `values` on `box` of `grid` to NaN outside `mask`, in place, and return them."""
        if self.mask:
            level = _select_fine_level(self.mask, grid)
            values[resample_to_array(level, grid, to_subject, order=0, box=box) == 0] = np.nan
        return values


def require_ground_truth(cohort: Cohort, target: TargetConfig) -> None:
    """Raise `UsageError` if `cohort` has no column from which the ground truth of `target` can be read."""
    if target.ct_above_hu is None:
        cohort.require_columns(["label"], "the ground truth")
    elif "ct" not in cohort.columns:
        cohort.require_columns(["label"], "the ground truth, unless there is a 'ct'")


def build_label_mapping(
    target: TargetConfig, label_scheme: str | None, label_images: Iterable[Pyramid]
) -> LabelMapping:
    """Map the values of a cohort's label images to the classes of `target`.

    Parameters
    ----------
    target
        The classes. Their values are those of the files, unless `target.tumour_labels` is set.
    label_scheme
        The tumour label scheme that the cohort declares, if any.
    label_images
        All label images of the cohort, whose values together identify an undeclared scheme.
    """
    file_values = {value for pyramid in label_images for value in pyramid.label_values}
    recipe_value_by_file_value = {value: value for value in file_values}
    # Every scheme counts 1, 2 and 3 as tumour, so the whole tumour needs no scheme.
    is_whole_tumour = [set(values) for values in target.classes.values()] == [TUMOUR_LABEL_VALUES]
    is_scheme_irrelevant = is_whole_tumour and file_values <= TUMOUR_LABEL_VALUES
    if target.tumour_labels and (label_scheme or not is_scheme_irrelevant):
        recipe_value_by_file_value = build_tumour_lookup(label_scheme, file_values)

    class_by_label = [0] * (MAX_LABEL_VALUE + 1)
    for file_value in file_values:
        recipe_value = recipe_value_by_file_value[file_value]
        for class_index, class_values in enumerate(target.classes.values(), 1):
            if recipe_value in class_values or (recipe_value != 0 and not class_values):
                class_by_label[file_value] = class_index
                break
    if file_values and not any(class_by_label):
        raise UsageError(
            f"The label values are {sorted(file_values)}, and the recipe's classes have none of them. "
            "Correct target.classes."
        )
    return LabelMapping(class_by_label, target.ct_above_hu)


def read_label_mapping(context: ExecutionContext, cohort: Cohort, target: TargetConfig) -> LabelMapping:
    """Ingest the label images of `cohort`, and call `build_label_mapping`."""
    subjects_by_scheme: dict[str | None, list[Subject]] = {}
    for subject in cohort:
        if "label" in subject.scans:
            subjects_by_scheme.setdefault(cohort.get_label_scheme(subject), []).append(subject)
    if len(subjects_by_scheme) < 2 or not target.tumour_labels:
        scheme = next(iter(subjects_by_scheme), cohort.labels)
        return build_label_mapping(target, scheme, ingest_label_images(context, cohort.subjects))
    mapping_by_scheme = {}
    for scheme, subjects in subjects_by_scheme.items():
        if scheme is None or scheme == UNKNOWN_SCHEME:
            raise UsageError(
                f"The cohort mixes label schemes, and {subjects[0].name} has none. "
                "Fill in the column label_scheme for every subject with a label image."
            )
        mapping_by_scheme[scheme] = build_label_mapping(
            target, scheme, ingest_label_images(context, subjects)
        )
    return MixedLabelMapping([0] * (MAX_LABEL_VALUE + 1), target.ct_above_hu, mapping_by_scheme)


def ingest_label_images(context: ExecutionContext, subjects: Sequence[Subject]) -> list[Pyramid]:
    """Return the readable label images of `subjects`, in any order. The others fail their subject later."""

    def ingest_label_image(subject: Subject) -> Pyramid | None:
        try:
            return ingest_scan(context, subject, "label")
        except SubjectError:
            return None

    labelled_subjects = [subject for subject in subjects if "label" in subject.scans]
    if not labelled_subjects:
        return []
    results = iterate_subjects(context, "Reading labels", labelled_subjects, ingest_label_image)
    return [result.value for result in results if result.value]


def load_ground_truth(
    context: ExecutionContext, subject: Subject, label_mapping: LabelMapping, modality: str | None
) -> GroundTruth:
    """Return the ground truth of `subject` in the space of its `modality` scan, or for None in its own."""
    label_mapping = label_mapping.select_for_subject(subject)
    column = label_mapping.select_column(subject)
    pyramid = ingest_scan(context, subject, column)
    mask = ingest_scan(context, subject, "mask") if "mask" in subject.scans else None
    if mask and not mask.label_values:
        raise SubjectError("the mask is empty, so no ground truth is known. Correct it, or clear its cell.")
    if modality is None:
        return GroundTruth(pyramid, column == "ct", label_mapping, mask=mask)
    reference = ingest_scan(context, subject, modality)
    if column == "label":
        labels = pad_label_image(context, pyramid, reference.grid, modality)
        return GroundTruth(labels, False, label_mapping, mask=mask)
    if pyramid.grid.to_canonical().axes != reference.grid.to_canonical().axes:
        raise SubjectError(
            f"the ct and {modality} scans are not both volumes, or slices in one plane. Give a matching pair."
        )
    reference_to_ct = context.load_or_compute(
        "ct-registration",
        [reference.key, pyramid.key],
        lambda _: context.run_task("register-ct", _register_ct, reference, pyramid),
    )
    if mask and _is_same_grid(mask.grid, pyramid.grid) and not _is_same_grid(mask.grid, reference.grid):
        # The mask was drawn on the CT.
        mask = replace(mask, levels=[level.apply_transform(reference_to_ct) for level in mask.levels])
    return GroundTruth(pyramid, True, label_mapping, reference_to_ct, mask)


def pad_label_image(context: ExecutionContext, labels: Pyramid, scan_grid: Grid, modality: str) -> Pyramid:
    """Return `labels` with the extent of `scan_grid`. 3D Slicer crops label images to their bounding box.

    Raises
    ------
    SubjectError
        If `labels` is neither on `scan_grid` nor on a box of it.
    """
    if not _is_cropped_grid(labels.grid.to_canonical(), scan_grid.to_canonical()):
        check_label_grid(labels.grid, scan_grid, modality)
        return labels
    return context.load_or_compute(
        INGESTION_STAGE,
        [labels.key, scan_grid],
        lambda key: context.run_task(
            "pad-labels", _write_padded_labels, context.workspace, key, labels, scan_grid
        ),
    )


def check_label_grid(label_grid: Grid, scan_grid: Grid, modality: str) -> None:
    """Raise `SubjectError` unless the grids are equal but for the order and direction of their axes."""
    if not _is_same_grid(label_grid, scan_grid):
        raise SubjectError(
            f"the label image ({_format_grid(label_grid)}) is on another grid than the {modality} scan "
            f"({_format_grid(scan_grid)}). Resample the label image onto that scan."
        )


def check_hounsfield_units(values: np.ndarray) -> None:
    """Raise `SubjectError` if the CT `values` contain no air."""
    if values.min() > MAX_AIR_HU:
        raise SubjectError(
            f"the ct scan has a minimum of {values.min():g} where air is -1000, so it is not in Hounsfield "
            "units. Export it with its rescaling."
        )


def _select_fine_level(pyramid: Pyramid, grid: Grid) -> Volume:
    return pyramid.select_level(min(grid.spacing.min(), 1.0))


def _is_same_grid(first: Grid, second: Grid) -> bool:
    return first.to_canonical().matches(second.to_canonical())


def _is_cropped_grid(grid: Grid, full_grid: Grid) -> bool:
    """Return whether `grid` is a smaller box of `full_grid`. One labelled slice of a volume is not."""
    start = np.rint(full_grid.world_to_index(grid.origin))
    stop = start + grid.shape
    is_inside = (start >= 0).all() and (stop <= full_grid.shape).all()
    is_smaller = grid.shape != full_grid.shape and grid.axes == full_grid.axes
    return bool(is_inside and is_smaller and full_grid.crop(create_box(start, stop)).matches(grid))


def _write_padded_labels(workspace: Workspace, key: str, labels: Pyramid, grid: Grid) -> Pyramid:
    def read_slabs() -> Iterator[np.ndarray]:
        for z_range in compute_slab_ranges(grid.shape):
            box = create_box((z_range.start, 0, 0), (z_range.stop, *grid.shape[1:]))
            yield resample_to_array(labels.levels[0], grid, order=0, box=box).astype(np.uint8)

    pyramid = write_pyramid(workspace, key, Scan(grid, np.dtype(np.uint8), read_slabs), "label")
    return replace(pyramid, label_values=labels.label_values)


def _register_ct(mr: Pyramid, ct: Pyramid) -> Transform:
    ct_image = ct.load_coarse_image()
    check_hounsfield_units(ct_image.array)
    clipped_ct = ct_image.with_array(np.clip(ct_image.array, *REGISTRATION_RANGE_HU))
    return coregister_scans(mr.load_coarse_image(), clipped_ct)


def _format_grid(grid: Grid) -> str:
    return f"{' × '.join(map(str, grid.shape[::-1]))} voxels from {np.round(grid.origin, 1).tolist()} mm"
