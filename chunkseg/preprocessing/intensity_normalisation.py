"""The fitted intensity normalisation of one modality."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.models.recipe import NormalisationMethod
from chunkseg.storage.serialisation import register_record

SPREAD_UNIT = 0.6  # in standard deviations: "spread" compresses differences beyond this


@register_record("Levels", scale="gain", standard_deviation="spread", contrast_descriptors="look")
@dataclass(frozen=True)
class IntensityNormalisation:
    """`scale` brings the brain's intensity to 1, and `standard_deviation` is that of the scaled brain.

    `contrast_descriptors` are the result of `compute_contrast_descriptors`.
    """

    scale: float = 1.0
    standard_deviation: float = 0.25
    contrast_descriptors: Sequence[float] = ()

    def apply(self, values: np.ndarray, method: NormalisationMethod) -> np.ndarray:
        """Return the normalised `values`, which are overwritten."""
        values *= np.float32(self.scale)
        if method == "root":  # bright fat would otherwise dominate the differences between dark tissues
            return np.sqrt(np.maximum(values, 0, out=values), out=values)
        if method == "spread":
            values -= 1
            values /= np.float32(SPREAD_UNIT * self.standard_deviation)
            return np.copysign(np.log1p(np.abs(values)), values)
        return values
