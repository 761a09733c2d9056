"""The samples of all training subjects, concatenated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from chunkseg.training.sampling import TrainingSamples


@dataclass(frozen=True)
class TrainingSet:
    """Each array has one row for each sampled voxel. See `TrainingSamples`.

    `subject_indices` distinguish augmented variants too, whereas `patient_indices` decide the folds.
    """

    features: np.ndarray
    classes: np.ndarray
    weights: np.ndarray
    subject_indices: np.ndarray
    patient_indices: np.ndarray

    @classmethod
    def from_samples(cls, samples: Sequence[TrainingSamples], patient_indices: Sequence[int]) -> Self:
        """Concatenate `samples`, of which `patient_indices` gives the patient of each."""
        subject_indices = np.repeat(np.arange(len(samples)), [len(part.classes) for part in samples])
        return cls(
            np.concatenate([part.features for part in samples]),
            np.concatenate([part.classes for part in samples]),
            np.concatenate([part.weights for part in samples]),
            subject_indices,
            np.asarray(patient_indices)[subject_indices],
        )

    def select_columns(self, column_indices: np.ndarray) -> Self:
        return replace(self, features=np.ascontiguousarray(self.features[:, column_indices]))
