"""A trained model, and its directory format, which holds no pickle."""

import itertools
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from chunkseg.classifiers import Classifier, deserialise_classifier, serialise_classifier, upload_to_gpu
from chunkseg.errors import SubjectError, UsageError
from chunkseg.io.manifest import read_complete_manifest, replace_directory_contents
from chunkseg.models.atlas import MODEL_ATLAS_DIRECTORY, Atlas
from chunkseg.models.plug_ins import hash_plug_in_code
from chunkseg.models.recipe import Recipe
from chunkseg.models.recipe_hashing import dump_recipe_for_hash
from chunkseg.models.recipe_io import format_recipe, read_model_recipe
from chunkseg.models.subject_set import SubjectSet
from chunkseg.storage.serialisation import compute_hash, register_record

PRETRAINED_DIRECTORY = Path(__file__).parent / "pretrained"
RECIPE_FILE = "recipe.toml"
NETWORK_FILE = "network.onnx"


@register_record("Weights", arrays="arrays", threshold="threshold", slope="slope")
@dataclass(frozen=True, eq=False)
class CalibratedClassifier:
    """The classifier of a pass. Its foreground log-odds become `slope` × (log-odds − `threshold`)."""

    arrays: Mapping[str, np.ndarray]
    threshold: float = 0.0
    slope: float = 1.0

    @classmethod
    def from_classifier(cls, classifier: Classifier) -> Self:
        return cls(serialise_classifier(classifier))

    @cached_property
    def key(self) -> str:
        return compute_hash(self)

    @cached_property
    def classifier(self) -> Classifier:
        return deserialise_classifier(dict(self.arrays))

    def predict_foreground(self, features: np.ndarray, use_gpu: bool = False) -> np.ndarray:
        """Map `features` (column_count, voxel_count) to probabilities (class_count, voxel_count).

        The background has no row.
        """
        classifier = upload_to_gpu(self.classifier) if use_gpu else self.classifier
        probabilities = classifier.predict_probabilities(features)
        probabilities[0] *= np.float32(np.exp(self.threshold))
        if self.slope != 1:
            probabilities **= np.float32(self.slope)
        return probabilities[1:] / sum(probabilities)


@register_record("Network", onnx="onnx")
@dataclass(frozen=True, eq=False)
class Network:
    """A convolutional network, as a serialised ONNX model."""

    onnx: bytes = field(repr=False)

    @cached_property
    def key(self) -> str:
        return compute_hash(self)


@dataclass(frozen=True, eq=False)
class Model:
    """Everything that segmentation needs.

    Attributes
    ----------
    recipe
        The method, with the features and parameters that training selected.
    atlas
        The templates and priors that the recipe reads.
    classifiers
        One for each pass that has features.
    subjects
        The training subjects. It supports ``len`` and ``name in model.subjects``; a saved model holds only
        salted hashes of the names.
    training_statistics
        The quality metrics of the training subjects, with which new subjects are compared.
    fallback_classifiers
        By optional modality, the classifiers for subjects that lack it.
    plug_in_hashes
        By kind, the hash of the code of each plug-in feature and classifier at the time of training.
    network
        The network of the last pass, if it has one.
    """

    recipe: Recipe
    atlas: Atlas
    classifiers: Sequence[CalibratedClassifier]
    subjects: SubjectSet = field(default_factory=SubjectSet)
    training_statistics: Mapping[str, Sequence[float]] = field(default_factory=dict)
    fallback_classifiers: Mapping[str, Sequence[CalibratedClassifier]] = field(default_factory=dict)
    plug_in_hashes: Mapping[str, str] = field(default_factory=dict)
    network: Network | None = None

    @classmethod
    def load(cls, model: str | Path | Self) -> Self:
        """Load a model.

        Parameters
        ----------
        model
            The name of a pretrained model, or a directory that `train` wrote. A `Path` is always a directory.
            A `Model` is returned unchanged.

        Returns
        -------
        Model

        Raises
        ------
        UsageError
            If `model` is absent, damaged or ambiguous, or the code of a plug-in has changed since training.
        """
        if isinstance(model, cls):
            return model
        directory = _resolve_directory(model) if isinstance(model, str) else Path(str(model))
        manifest = read_complete_manifest(directory, "model")
        if manifest is None:
            choices = ", ".join(_list_pretrained_names())
            raise UsageError(
                f"{model} is no model. Give a directory that `chunkseg train` wrote, or one of {choices}."
            )
        remedy = "Copy it again, or train it again."
        if missing_files := [name for name in manifest["files"] if not (directory / name).is_file()]:
            raise UsageError(f"The model {model} lacks its file {missing_files[0]}. {remedy}")
        try:
            classifiers = _read_classifiers(directory, manifest["passes"])
            fallback_classifiers = {
                modality: _read_classifiers(directory, entries)
                for modality, entries in manifest["without"].items()
            }
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"The model {model} is damaged ({error}). {remedy}") from error
        network = Network((directory / NETWORK_FILE).read_bytes()) if "network" in manifest else None
        if network and network.key != manifest["network"]:
            raise UsageError(f"The model {model} is damaged ({NETWORK_FILE} has changed). {remedy}")
        loaded = cls(
            read_model_recipe(directory / RECIPE_FILE),
            Atlas.load(directory / MODEL_ATLAS_DIRECTORY),
            classifiers,
            SubjectSet.from_manifest(manifest["subjects"]),
            manifest["typical"],
            fallback_classifiers,
            manifest.get("plug_ins", {}),
            network,
        )
        loaded._check_plug_ins(model)
        return loaded

    def save(self, folder: str | Path) -> None:
        """Write the model.

        Parameters
        ----------
        folder
            A new or empty directory, or that of an earlier model, which is replaced.
        """
        classifier_by_file: dict[str, CalibratedClassifier] = {}

        def add_files(classifiers: Sequence[CalibratedClassifier], suffix: str = "") -> list[dict[str, Any]]:
            entries = []
            for pass_number, classifier in enumerate(classifiers, 1):
                classifier_by_file[name := f"pass-{pass_number}{suffix}.npz"] = classifier
                entries.append({"file": name, "threshold": classifier.threshold, "slope": classifier.slope})
            return entries

        # The key is a salt that differs between models, and keeps the files reproducible.
        manifest = {
            "passes": add_files(self.classifiers),
            "without": {
                modality: add_files(classifiers, f"-without-{modality}")
                for modality, classifiers in self.fallback_classifiers.items()
            },
            "typical": self.training_statistics,
            "subjects": self.subjects.with_default_salt(self.key).to_manifest(),
            "atlas_subjects": self.atlas.subjects.with_default_salt(self.key).to_manifest(),
            "plug_ins": self.plug_in_hashes,
            "versions": get_package_versions(),
        }
        if self.network:
            manifest["network"] = self.network.key
        with replace_directory_contents(Path(folder), "model", manifest) as staging_directory:
            if self.network:
                (staging_directory / NETWORK_FILE).write_bytes(self.network.onnx)
            (staging_directory / RECIPE_FILE).write_text(format_recipe(self.recipe), "utf-8")
            self.atlas.write(staging_directory / MODEL_ATLAS_DIRECTORY, compact=True)
            for name, classifier in classifier_by_file.items():
                np.savez_compressed(staging_directory / name, allow_pickle=False, **classifier.arrays)

    @cached_property
    def key(self) -> str:
        """A hash of all that determines a result. Stored results are resumed by it, so it must be stable."""
        classifier_keys = [
            [classifier.key for classifier in classifiers]
            for classifiers in (self.classifiers, *self.fallback_classifiers.values())
        ]
        parts = [dump_recipe_for_hash(self.recipe), self.atlas.key, classifier_keys, self.training_statistics]
        newer_parts = [self.plug_in_hashes, self.network and self.network.key]  # format 1 has neither
        return compute_hash(*parts, *filter(None, newer_parts))

    def select_for_modalities(self, modalities: Collection[str]) -> Self:
        """Return the model for a subject that has `modalities`: this one, or one of its fallbacks."""
        absent_modality = next((name for name in self.recipe.optional if name not in modalities), None)
        if absent_modality is None or self.network:
            return self
        if absent_modality not in self.fallback_classifiers:
            raise SubjectError(
                f"there is no {absent_modality} scan, and the model was not trained without one. Add it."
            )
        return replace(
            self,
            recipe=self.recipe.without_modality(absent_modality),
            classifiers=self.fallback_classifiers[absent_modality],
            fallback_classifiers={},
        )

    def find_training_subjects(self, names: Collection[str]) -> list[str]:
        """Return those of `names` that the model or its atlas was trained on, sorted."""
        return sorted(name for name in names if name in self.subjects or name in self.atlas.subjects)

    def _check_plug_ins(self, model_name: object) -> None:
        if any(pass_config.classifier.plug_in_kinds for pass_config in self.recipe.feature_passes):
            # Deserialising refuses a module that is unsafe to import, so it must precede hashing.
            for classifier in itertools.chain(self.classifiers, *self.fallback_classifiers.values()):
                _ = classifier.classifier
        current_hashes = hash_plug_in_code(self.recipe.feature_passes) if self.plug_in_hashes else {}
        for kind, stored_hash in self.plug_in_hashes.items():
            if current_hashes.get(kind, stored_hash) != stored_hash:
                raise UsageError(
                    f"The code of {kind} has changed since the model {model_name} was trained. "
                    "Restore that code, or train the model again."
                )


def get_package_versions() -> dict[str, str]:
    """Return the installed versions of chunkseg and of the libraries that affect its results."""
    return {name: version(name) for name in ("chunkseg", "numpy", "numba", "scikit-learn", "dask", "zarr")}


def _list_pretrained_names() -> list[str]:
    return sorted(path.parent.name for path in PRETRAINED_DIRECTORY.glob("*/model.json"))


def _resolve_directory(model: str) -> Path:
    if model not in _list_pretrained_names():
        return Path(model)
    pretrained_directory = PRETRAINED_DIRECTORY / model
    if Path(model, "model.json").is_file() and not pretrained_directory.samefile(model):
        raise UsageError(
            f"{model} names both a pretrained model and a model in the current directory. "
            f"Give ./{model} for yours, or {pretrained_directory} for the pretrained one."
        )
    return pretrained_directory


def _read_classifiers(directory: Path, entries: Sequence[Mapping[str, Any]]) -> list[CalibratedClassifier]:
    classifiers = []
    for entry in entries:
        with np.load(directory / entry["file"], allow_pickle=False) as archive:
            classifiers.append(CalibratedClassifier(dict(archive), entry["threshold"], entry["slope"]))
    return classifiers
