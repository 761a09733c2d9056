"""The `[[passes]]` tables of a recipe. docs/recipes.md describes each key."""

import dataclasses
import pkgutil
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    Tag,
    TypeAdapter,
    model_validator,
)

from chunkseg.classifiers import CLASSIFIER_SPECS, check_classifier_kind
from chunkseg.features import FEATURE_TYPES, Feature
from chunkseg.features.base import get_input_channels
from chunkseg.models.channel_spec import ChannelSource, ChannelSpec, parse_operands
from chunkseg.models.config_section import ConfigSection, Name, check_names
from chunkseg.models.network_config import (
    AugmentationConfig,
    FineTuningConfig,
    OptimisationConfig,
    UNetConfig,
)

FEATURE_PASS_TAG, NETWORK_PASS_TAG = PASS_TAGS = ("feature pass", "network pass")


class CandidateConfig(ConfigSection):
    channel: str
    above: Annotated[float, Field(ge=0, lt=1)] = 0.01
    least_depth_mm: float | None = None

    @property
    def channel_spec(self) -> ChannelSpec:
        return ChannelSpec.parse(self.channel)

    @property
    def input_channels(self) -> list[ChannelSpec]:
        """The channels from which the candidate mask is computed."""
        return [self.channel_spec, *([] if self.least_depth_mm is None else [ChannelSpec.parse("depth")])]

    @property
    def is_from_previous_pass(self) -> bool:
        return self.channel_spec.source is ChannelSource.PROBABILITY

    @property
    def volume_name(self) -> str:
        """The atlas volume that bounds the candidates; for the whole head, the brain that it contains."""
        spec = self.channel_spec
        return spec.member if spec.source is ChannelSource.ATLAS_VOLUME else "brain_mask"


class SamplingConfig(ConfigSection):
    per_subject: PositiveInt = 2000
    foreground_share: Annotated[float, Field(gt=0, lt=1)] | Literal["natural"] = 0.5
    foreground_anywhere: bool = False


class EnsembleMemberConfig(ConfigSection):
    """One of the classifiers whose probabilities are averaged."""

    kind: str
    parameters: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        check_classifier_kind(self.kind, self.parameters)
        return self


class ClassifierConfig(ConfigSection):
    kind: str
    parameters: dict[str, Any] = {}
    search: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    partners: tuple[EnsembleMemberConfig, ...] = ()
    select: PositiveFloat | None = None
    folds: PositiveInt = 3
    threshold: float | Literal["dice", "mcc"] = 0.0

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        check_classifier_kind(self.kind, [*self.parameters, *self.search])
        return self

    @property
    def ensemble_members(self) -> list[EnsembleMemberConfig]:
        return [EnsembleMemberConfig(kind=self.kind, parameters=self.parameters), *self.partners]

    @property
    def plug_in_kinds(self) -> list[str]:
        """The kinds that name a class, as ``package.module:Class``."""
        kinds = [self.kind, *(partner.kind for partner in self.partners)]
        return [kind for kind in kinds if kind not in CLASSIFIER_SPECS]

    @property
    def is_svm(self) -> bool:
        """An SVM separates only two classes, and its decision values are not log-odds."""
        return self.kind.endswith("-svm")


def get_feature_kind(feature: Feature) -> str:
    """Return the `kind` by which a recipe names the class of `feature`."""
    feature_type = type(feature)
    kind_by_type = {built_in_type: kind for kind, built_in_type in FEATURE_TYPES.items()}
    return kind_by_type.get(feature_type, f"{feature_type.__module__}:{feature_type.__qualname__}")


def _parse_feature(table: Any) -> Feature:
    if isinstance(table, Feature):
        return table
    if not isinstance(table, dict) or not isinstance(table.get("kind"), str):
        raise ValueError('a feature needs a kind, as in { kind = "values", channels = ["t1"] }')
    arguments = dict(table)
    kind = arguments.pop("kind")
    if ":" not in kind:
        check_names([kind], FEATURE_TYPES, "feature")
    try:
        feature_type = FEATURE_TYPES.get(kind) or pkgutil.resolve_name(kind)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{kind} cannot be imported ({error}). Install it, or add its directory to PYTHONPATH."
        ) from error
    if not (isinstance(feature_type, type) and issubclass(feature_type, Feature)):
        raise ValueError(f"{kind} is not a subclass of chunkseg.Feature")
    check_names(arguments, [field.name for field in dataclasses.fields(feature_type)], "key")
    return TypeAdapter(feature_type).validate_python(arguments)


def _dump_feature(feature: Feature) -> dict[str, Any]:
    return {"kind": get_feature_kind(feature), **dataclasses.asdict(feature)}


class ComponentFilterConfig(ConfigSection):
    sure_ml: Annotated[float, Field(ge=0)] = 0.0
    least_ml: dict[Name, PositiveFloat] = {}


class PassConfig(ConfigSection):
    """The keys that every kind of pass has."""

    spacing_mm: Annotated[float, Field(ge=0.1, le=10)]
    candidates: CandidateConfig
    weeding: ComponentFilterConfig | None = None

    @property
    @abstractmethod
    def channels(self) -> list[ChannelSpec]:
        """Every channel that the pass reads."""


class FeaturePassConfig(PassConfig):
    """A pass that computes features for each candidate voxel, and classifies them."""

    planes: str | None = None
    features: Annotated[
        tuple[Annotated[Feature, PlainValidator(_parse_feature), PlainSerializer(_dump_feature)], ...],
        Field(min_length=1),
    ]
    sampling: SamplingConfig = SamplingConfig()
    classifier: ClassifierConfig

    @property
    def channels(self) -> list[ChannelSpec]:
        """Every channel that the pass reads, sorted by name."""
        names = [*get_input_channels(self.features), *([self.planes] if self.planes else [])]
        specs = {*map(ChannelSpec.parse, names), *self.candidates.input_channels}
        return sorted(specs, key=lambda spec: spec.name)

    def get_feature_dimensions(self, scan_dimensions: int) -> int:
        """Return the number of dimensions in which the features are computed."""
        return 2 if self.planes else scan_dimensions

    def without_channel(self, name: str) -> Self:
        """Remove the channel `name`, its mirror image and their differences from each feature's `channels`.

        A feature that has no channel left is removed.
        """
        features = []
        for feature in self.features:
            channels = tuple(
                expression
                for expression in feature.channels
                if all(operand.unmirrored.name != name for operand in parse_operands(expression))
            )
            if channels:
                features.append(dataclasses.replace(feature, channels=channels))
        if not features:
            raise ValueError(f"every feature reads {name}")
        return self.replace(features=features)


class NetworkConfig(ConfigSection):
    """A convolutional network: its ordered input channels, its architecture and its training."""

    channels: Annotated[tuple[str, ...], Field(min_length=1)]
    hounsfield: bool = False
    architecture: UNetConfig = UNetConfig()
    training: OptimisationConfig = OptimisationConfig()
    fine_tuning: FineTuningConfig = FineTuningConfig()
    augmentation: AugmentationConfig = AugmentationConfig()

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if len(set(self.channels)) < len(self.channels):
            raise ValueError(f"channels must be distinct, got {list(self.channels)}.")
        for name, schedule in (("training", self.training), ("fine_tuning", self.fine_tuning)):
            if schedule.patch_voxels % (stride := self.architecture.stride):
                raise ValueError(
                    f"{name}.patch_voxels must be a multiple of {stride} for this architecture, "
                    f"got {schedule.patch_voxels}."
                )
        return self

    @property
    def channel_specs(self) -> tuple[ChannelSpec, ...]:
        return tuple(map(ChannelSpec.parse, self.channels))


class NetworkPassConfig(PassConfig):
    """A pass that applies a convolutional network to whole tiles."""

    network: NetworkConfig

    @property
    def channels(self) -> list[ChannelSpec]:
        return list(dict.fromkeys([*self.network.channel_specs, *self.candidates.input_channels]))


def _get_pass_tag(table: Any) -> str:
    is_network = "network" in table if isinstance(table, dict) else isinstance(table, NetworkPassConfig)
    return NETWORK_PASS_TAG if is_network else FEATURE_PASS_TAG


AnyPassConfig = Annotated[
    Annotated[FeaturePassConfig, Tag(FEATURE_PASS_TAG)] | Annotated[NetworkPassConfig, Tag(NETWORK_PASS_TAG)],
    Discriminator(_get_pass_tag),
]
