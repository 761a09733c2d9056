"""The input of every exporter: one subject's segmentation, and the user's options."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid, Image
from chunkseg.io import read_image
from chunkseg.models.recipe import TargetConfig
from chunkseg.outputs.results_directory import LABELS_FILE, PROBABILITY_FILE


@dataclass(frozen=True)
class ExportOptions:
    """The format-specific parameters of `chunkseg.export`, which documents them."""

    dicom: bool = False
    kvp: float | None = None
    station: str | None = None
    reference: str | None = None


@dataclass(frozen=True)
class ExportSubject:
    """One subject's segmentation, to be exported.

    Attributes
    ----------
    subject : Subject
        With the name under which it is exported.
    modality : str
        The scan on whose grid the label map lies.
    target : TargetConfig
        The anatomy, classes and regions of the recipe.
    results_directory : Path
        Holds this subject's label map and probability map.
    output_directory : Path
        The root of the export.
    options : ExportOptions
    merged_classes : tuple of str
        Classes that this subject's scans cannot distinguish. All have the label of the first.
    """

    subject: Subject
    modality: str
    target: TargetConfig
    results_directory: Path
    output_directory: Path
    options: ExportOptions = ExportOptions()
    merged_classes: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        """The path of the scan on whose grid the label map lies."""
        return self.subject.scans[self.modality]

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each label. That of `merged_classes` is ``"a or b"``."""
        return {
            label: " or ".join(self.merged_classes) if name in self.merged_classes else name
            for label, name in enumerate(self.target.classes, 1)
            if name not in self.merged_classes[1:]
        }

    def read_labels(self, expected_grid: Grid | None = None) -> Image:
        """Read the label map, including any manual corrections.

        Raises
        ------
        SubjectError
            If `expected_grid` is given and differs from the label map's grid.
        """
        labels = read_image(self.results_directory / LABELS_FILE)
        if expected_grid and not labels.grid.matches(expected_grid):
            raise SubjectError(
                f"{LABELS_FILE} (shape {labels.grid.shape}) is no longer on the grid of the {self.modality} "
                f"(shape {expected_grid.shape}). Resample it to that grid, or segment the subject again."
            )
        if labels.array.dtype.kind == "f":
            return labels.with_array(np.rint(labels.array).astype(np.uint8))
        return labels

    def read_probability(self, expected_grid: Grid) -> Image:
        """Read the foreground probability, which must lie on `expected_grid`.

        Where postprocessing or a manual correction changed the label map, the probability is set to 0 or 1
        to agree with it.
        """
        foreground = self.read_labels(expected_grid).array > 0
        probability = read_image(self.results_directory / PROBABILITY_FILE)
        np.copyto(probability.array, foreground, where=foreground != (probability.array > 0.5))
        return probability

    def find_structures(self, labels: Image) -> dict[str, list[int]]:
        """List the classes and regions that are not empty in `labels`.

        `merged_classes` are never listed separately. They form one structure: the recipe's region of exactly
        those classes, or else ``a_or_b``.

        Returns
        -------
        dict of str to list of int
            The labels of each structure, by its name.

        Raises
        ------
        SubjectError
            If `labels` holds no class.
        """
        label_by_class = {name: label for label, name in enumerate(self.target.classes, 1)}
        present_classes = {name for name, label in label_by_class.items() if (labels.array == label).any()}
        merged = set(self.merged_classes)

        regions = dict(self.target.regions)
        if merged and merged not in map(set, regions.values()):
            regions["_or_".join(self.merged_classes)] = self.merged_classes
        candidates: Mapping[str, tuple[str, ...]] = {name: (name,) for name in label_by_class} | regions

        structures = {}
        for name, classes in candidates.items():
            splits_merged_classes = not (merged.issubset(classes) or merged.isdisjoint(classes))
            if present_classes.intersection(classes) and not splits_merged_classes:
                structures[name] = [label_by_class[class_name] for class_name in classes]
        if not structures:
            raise SubjectError(
                f"{LABELS_FILE} is empty, so there is no structure to export. Check the segmentation."
            )
        return structures
