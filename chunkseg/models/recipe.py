"""The configuration of a method, as frozen and validated values. docs/recipes.md describes each key."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from chunkseg.errors import SubjectError, UsageError
from chunkseg.models.channel_spec import BRAIN_DEPTH, SOURCE_BY_RESERVED_NAME, ChannelSource
from chunkseg.models.config_section import ConfigSection, Name, check_names
from chunkseg.models.pass_config import AnyPassConfig, FeaturePassConfig, NetworkPassConfig, PassConfig

Anatomy = Literal["skull", "tumour", "other"]
NormalisationMethod = Literal["median", "symmetry", "root", "spread"]


def infer_anatomy(target: dict[str, Any]) -> Anatomy:
    """Return the anatomy of a `target` table that states none, as in every format-1 recipe and manifest."""
    if target.get("ct_above_hu") is not None:
        return "skull"
    return "tumour" if target.get("tumour_labels") else "other"


class TargetConfig(ConfigSection):
    """The structures to segment. A class lists its label values; an empty list selects all but 0."""

    classes: Annotated[dict[Name, tuple[int, ...]], Field(min_length=1)]
    regions: dict[Name, tuple[Name, ...]] = {}
    alike_without: dict[Name, Annotated[tuple[Name, ...], Field(min_length=2)]] = {}
    tumour_labels: bool = False
    ct_above_hu: float | None = None
    prior: Name | None = None
    anatomy: Anatomy = Field(default_factory=infer_anatomy)

    @model_validator(mode="after")
    def _check_class_names(self) -> Self:
        for class_names in (*self.regions.values(), *self.alike_without.values()):
            check_names(class_names, self.classes, "class")
        return self


class PreprocessingConfig(ConfigSection):
    denoise: bool = False
    slice_gains: bool = False
    bias: bool = False
    spline: bool = False


class AlignmentConfig(ConfigSection):
    model: Literal["rigid", "scaled", "affine"] = "affine"
    stiffness: PositiveFloat | None = None
    finest_mm: PositiveFloat = 2.0
    space: Literal["subject", "upright", "atlas", "adaptive"] = "subject"
    standardise: NormalisationMethod = "median"
    ceiling: PositiveFloat | None = None
    strip: bool = False


class PostprocessingConfig(ConfigSection):
    markov_beta: PositiveFloat | None = None
    median_passes: Annotated[int, Field(ge=0, le=64)] = 0
    largest_only: bool = False
    smallest_ml: Annotated[float, Field(ge=0)] = 0.0


class Recipe(ConfigSection):
    """A segmentation method: its target, preprocessing, passes and postprocessing.

    The attributes are the keys of a recipe file. Use `read_recipe` to create one, and `replace` to modify it.
    """

    name: str
    modalities: Annotated[tuple[Name, ...], Field(min_length=1)]
    optional: tuple[Name, ...] = ()
    target: TargetConfig
    preparation: PreprocessingConfig = PreprocessingConfig()
    alignment: AlignmentConfig = AlignmentConfig()
    passes: Annotated[tuple[AnyPassConfig, ...], Field(min_length=1)]
    cleanup: PostprocessingConfig = PostprocessingConfig()
    copies: Annotated[int, Field(ge=0, le=100)] = 0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if reserved_names := [name for name in self.modalities if name in SOURCE_BY_RESERVED_NAME]:
            raise ValueError(f"the modality {reserved_names[0]!r} has the name of a channel. Rename it.")
        if any(isinstance(pass_config, NetworkPassConfig) for pass_config in self.passes[:-1]):
            raise ValueError("only the last pass may have a network. Remove the passes after it.")
        if self.feature_passes:
            check_names(self.optional, self.modalities[1:], "modality after the first named")
            if self.alignment.space == "adaptive":
                raise ValueError('alignment.space = "adaptive" needs a network as the only pass.')
        check_names(self.optional, self.modalities, "modality")
        if self.modalities[0] in self.optional and self.modalities[0] != "t1":
            raise ValueError(
                f'the first modality may be optional only if it is "t1", got {self.modalities[0]!r}.'
            )
        if self.optional and self.feature_passes and self.network_pass:
            raise ValueError("`optional` needs either features or a network, not both. Remove one of them.")
        if self.predicts_hounsfield and self.target.ct_above_hu is None:
            raise ValueError("network.hounsfield needs a CT as the ground truth. Set target.ct_above_hu.")
        for pass_index, pass_config in enumerate(self.passes):
            self._check_channels(pass_config, has_previous_pass=pass_index > 0)
            if pass_config.weeding:
                check_names(pass_config.weeding.least_ml, self.target.classes, "class")
        for pass_config in self.feature_passes:
            if len(self.target.classes) > 1 and pass_config.classifier.is_svm:
                raise ValueError(
                    f"an SVM segments one class, and target.classes has {len(self.target.classes)}. "
                    "Merge the classes, or choose another classifier."
                )
        return self

    def _check_channels(self, pass_config: PassConfig, has_previous_pass: bool) -> None:
        valid_names = [*self.modalities, *(name for name in SOURCE_BY_RESERVED_NAME if name != "score")]
        valid_names += [f"valid.{name}" for name in self.modalities]
        if has_previous_pass:
            valid_names += ["score", *(f"score.{name}" for name in self.target.classes)]
        for spec in pass_config.channels:
            if spec.source is not ChannelSource.ATLAS_VOLUME:
                check_names([spec.unmirrored.name], valid_names, "channel")
            if spec.is_mirrored and self.alignment.space != "atlas":
                raise ValueError(f'the channel {spec.name!r} needs alignment.space = "atlas"')
        candidates = pass_config.candidates.channel_spec
        is_atlas_volume = candidates.source is ChannelSource.ATLAS_VOLUME and not candidates.is_mirrored
        if not is_atlas_volume and candidates.name not in ("score", "brain", "head"):
            raise ValueError(
                'candidates.channel must be "brain", "head", "score" or an atlas volume ("atlas.bone"), '
                f"got {candidates.name!r}"
            )

    @property
    def feature_passes(self) -> list[FeaturePassConfig]:
        return [pass_config for pass_config in self.passes if isinstance(pass_config, FeaturePassConfig)]

    @property
    def network_pass(self) -> NetworkPassConfig | None:
        """The last pass, if it has a network."""
        return self.passes[-1] if isinstance(self.passes[-1], NetworkPassConfig) else None

    @property
    def predicts_hounsfield(self) -> bool:
        return self.network_pass is not None and self.network_pass.network.hounsfield

    def select_reference_modality(self, available: Collection[str]) -> str:
        """Return the modality that is registered to the atlas, and on whose grid the labels lie."""
        return self.select_modalities(available)[0]

    @property
    def required_modalities(self) -> list[str]:
        return [name for name in self.modalities if name not in self.optional]

    def select_modalities(self, available: Collection[str]) -> list[str]:
        """Return the modalities to read, given the `available` ones.

        A network alone accepts any subset of the optional modalities. Features allow one to be absent.
        """
        absent = [name for name in self.optional if name not in available]
        if len(absent) == len(self.modalities):
            raise SubjectError(f"there is no scan of {', '.join(absent)}. Add at least one.")
        if len(absent) > 1 and self.feature_passes:
            raise SubjectError(
                f"there is no {' and no '.join(absent)} scan, and only one may be absent. Add a scan."
            )
        return [name for name in self.modalities if name not in absent]

    def without_modality(self, modality: str) -> Self:
        """Return the recipe for subjects that lack the optional `modality`. It has no network pass."""
        passes = []
        for pass_number, pass_config in enumerate(self.feature_passes, 1):
            try:
                passes.append(pass_config.without_channel(modality))
                if any(spec.unmirrored.name == modality for spec in passes[-1].channels):
                    raise ValueError("it is named in `planes`, or in a feature's key other than `channels`")
            except ValueError as error:
                raise UsageError(
                    f"The recipe {self.name}, at passes.{pass_number}: the pass cannot run without "
                    f"{modality}, as {error}. Change the pass, or remove {modality} from `optional`."
                ) from None
        modalities = [name for name in self.modalities if name != modality]
        return self.replace(modalities=modalities, optional=(), passes=passes)

    def get_merged_classes(self, modalities: Collection[str]) -> tuple[str, ...]:
        """Return the classes that `modalities` cannot distinguish. They get the label of the first."""
        for modality, class_names in self.target.alike_without.items():
            if modality not in modalities:
                return class_names
        return ()

    @property
    def is_multiplanar(self) -> bool:
        has_planes = not self.network_pass and all(pass_config.planes for pass_config in self.feature_passes)
        return has_planes and self.alignment.space != "atlas"

    @property
    def atlas_volume_names(self) -> list[str]:
        """The volumes that an atlas must have. The first is the registration template."""
        specs = [spec for pass_config in self.passes for spec in pass_config.channels]
        names = [self.modalities[0]]
        names += [spec.member for spec in specs if spec.source is ChannelSource.ATLAS_VOLUME]
        if self.network_pass and self.target.prior:  # no channel need read it, but quality control does
            names.append(self.target.prior)
        if (
            self.alignment.strip
            or self.alignment.standardise in ("symmetry", "spread")
            or any(spec.unmirrored.name in ("brain", "head", BRAIN_DEPTH) for spec in specs)
        ):
            names.append("brain_mask")
        return list(dict.fromkeys(names))

    @property
    def finest_spacing_mm(self) -> float:
        return min(pass_config.spacing_mm for pass_config in self.passes)
