"""Registration of a subject to an atlas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from chunkseg.errors import SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.models.atlas import Atlas
from chunkseg.models.recipe import AlignmentConfig, Recipe
from chunkseg.preprocessing.corrected_scan import PreprocessedSubject
from chunkseg.preprocessing.intensity_normalisation import IntensityNormalisation
from chunkseg.registration import register_deformable, register_linear
from chunkseg.storage.serialisation import register_record
from chunkseg.storage.volume import get_coarse_spacing_mm

DESCRIPTION_BY_AXES: dict[tuple[int, ...], str] = {
    (1, 2): "an axial slice",
    (0, 2): "a coronal slice",
    (0, 1): "a sagittal slice",
    (0, 1, 2): "a volume",
}


@register_record(
    "Transforms", key="key", subject_to_atlas="subject_to_atlas", atlas_to_subject="atlas_to_subject"
)
@dataclass(frozen=True)
class AtlasTransforms:
    key: str
    subject_to_atlas: Transform
    atlas_to_subject: Transform


@register_record(
    "Pose",
    key="key",
    subject_to_atlas="subject_to_atlas",
    atlas_to_subject="atlas_to_subject",
    normalisations="levels",
    alignment="alignment",
)
@dataclass(frozen=True)
class AtlasRegistration:
    """A subject's transforms, with what they allow to be measured.

    `normalisations` are by modality. `alignment` is the registered scan's correlation with the template.
    """

    key: str
    subject_to_atlas: Transform
    atlas_to_subject: Transform
    normalisations: Mapping[str, IntensityNormalisation]
    alignment: float


@dataclass(frozen=True)
class RegisteredSubject:
    """The result of preprocessing, and the input of every pass."""

    preprocessed: PreprocessedSubject
    registration: AtlasRegistration


def register_subject(
    context: ExecutionContext,
    subject: PreprocessedSubject,
    recipe: Recipe,
    atlas: Atlas,
    joint_slices: Sequence[PreprocessedSubject] = (),
) -> AtlasTransforms:
    """Register the reference scan of `subject` to the template of `atlas`.

    `joint_slices` are slices of one scan in different planes, `subject` among them. They are registered
    together, which constrains the transform better than one slice does.
    """
    is_slice_in_volume = len(subject.grid.axes) == 2 and len(atlas.grid.axes) == 3
    if not (recipe.is_multiplanar and is_slice_in_volume):
        check_matching_planes(subject.grid, atlas.grid)
    subjects = list(joint_slices) or [subject]

    def register(key: str) -> AtlasTransforms:
        shared_atlas = context.broadcast_value("atlas", atlas.key, atlas)
        return context.run_task("align", _fit_transforms, key, subjects, shared_atlas, recipe.alignment)

    inputs = [[member.key for member in subjects], atlas.key, recipe.alignment.model_dump()]
    return context.load_or_compute("registration", inputs, register)


def check_matching_planes(scan_grid: Grid, atlas_grid: Grid) -> None:
    """Raise `SubjectError` unless both grids are volumes, or slices in the same anatomical plane."""
    actual, expected = (
        DESCRIPTION_BY_AXES.get(grid.to_canonical().axes, "a line") for grid in (scan_grid, atlas_grid)
    )
    if actual != expected:
        raise SubjectError(
            f"the scan is {actual}, and the atlas is {expected}. Use a model or cohort of the same kind."
        )


def register_to_template(
    image: Image | Sequence[Image],
    template: Image,
    config: AlignmentConfig,
    metric: Literal["nmi", "correlation"] = "nmi",
    initial_transform: Transform | None = None,
) -> Transform:
    """Return the transform from `image` to `template`: linear, and with `config.stiffness` deformable."""
    is_single_slice = isinstance(image, Image) and len(image.grid.axes) < len(template.grid.axes)
    # One slice does not constrain shear.
    model = "scaled" if is_single_slice and config.model == "affine" else config.model
    linear = register_linear(image, template, model, metric=metric, initial_transform=initial_transform)
    if not config.stiffness:
        return linear.transform
    return register_deformable(
        image, template, linear.transform, stiffness=config.stiffness, finest_mm=config.finest_mm
    ).transform


def create_symmetric_grid(atlas: Atlas, spacing_mm: float) -> Grid:
    """Return a grid over `atlas` with canonical axes, whose last axis is centred on the midline."""
    grid = atlas.grid.to_canonical().with_spacing(spacing_mm)
    if 2 not in grid.axes:
        return grid
    midline_index = grid.world_to_index(atlas.centre)[2]
    return grid.derive_grid(grid.shape, (0, 0, midline_index - (grid.shape[2] - 1) / 2))


def select_template(subject: PreprocessedSubject, atlas: Atlas) -> Image:
    """Return the template of the reference modality, masked to the brain if `subject` is skull-stripped."""
    spacing_mm = get_coarse_spacing_mm(atlas.grid)
    template = atlas.get_template(atlas.select_template_name(subject.reference_modality), spacing_mm)
    if subject.is_stripped and "brain_mask" in atlas.volumes:
        return template.with_array(template.array * atlas.get_image("brain_mask", spacing_mm).array)
    return template


def _fit_transforms(
    key: str, subjects: Sequence[PreprocessedSubject], atlas: Atlas, config: AlignmentConfig
) -> AtlasTransforms:
    images = [subject.reference_scan.load_coarse_image() for subject in subjects]
    template = select_template(subjects[0], atlas)
    subject_to_atlas = register_to_template(images if len(images) > 1 else images[0], template, config)
    return AtlasTransforms(key, subject_to_atlas, subject_to_atlas.inverse())
