"""The stored format of records, as in format 1. Those of a subject's stages may change."""

import io
import json
from dataclasses import dataclass

import numpy as np
import pytest

from chunkseg.atlas_building.accumulator import AtlasAccumulator
from chunkseg.atlas_building.builder import TemplateRegistration
from chunkseg.atlas_building.reference_space import ReferenceSpace
from chunkseg.evaluation.scoring import EvaluationArtifacts, SubjectEvaluation
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.models.model import CalibratedClassifier
from chunkseg.preprocessing.ground_truth import LabelMapping
from chunkseg.preprocessing.intensity_normalisation import IntensityNormalisation
from chunkseg.storage.serialisation import compute_hash, deserialise_record, register_record, serialise_record
from chunkseg.storage.volume import Pyramid, Volume
from chunkseg.storage.workspace import Workspace
from chunkseg.training.fitting import FitResult
from chunkseg.training.sampling import TrainingSamples

WORKSPACE = Workspace("workspace")
ARRAY = np.arange(6, dtype="<f4").reshape(1, 2, 3)
GRID = Grid(ARRAY.shape, np.eye(4))
IMAGE = Image(ARRAY, GRID)
TRANSFORM = Transform(2 * np.eye(4), IMAGE)
VOLUME = Volume(WORKSPACE, "key", "path", GRID, 1)
PYRAMID = Pyramid([VOLUME], [1, 2])
CLASSIFIER = CalibratedClassifier({"layer": ARRAY}, 0.5, 2.0)

RECORDS = {
    "Frame": ReferenceSpace(IMAGE, None, "t1", GRID, TRANSFORM, True, 0.5),
    "Pyramid": PYRAMID,
    "Rows": TrainingSamples("key", ARRAY, ARRAY + 1, ARRAY + 2),
    "Weights": CLASSIFIER,
    "Fit": FitResult(CLASSIFIER, [CLASSIFIER], [0], {"C": 1}),
    "Placed": TemplateRegistration("key", TRANSFORM, 0.5),
    "Verdict": SubjectEvaluation({"dice": 0.5}, EvaluationArtifacts(b"webp", ARRAY, VOLUME), "warning"),
}
WRITE_ONLY_RECORDS = {
    "Workspace": WORKSPACE,
    "Meaning": LabelMapping([0, 1], 300.0),
    "Sums": AtlasAccumulator(GRID, {"t1": ARRAY}, {"t1": ARRAY + 1}),
}
EXPECTED_HASHES = {
    "Frame": "f788d515a96f3c2eed013ba7aaf0be78",
    "Pyramid": "cdc56323fc0faef737e6ca8417fdf49f",
    "Rows": "6ee726c0b881a0ccddc267acf686a028",
    "Weights": "b519e7c1fb62ad91319785fca4a57a9f",
    "Fit": "f6f93c0bdce9572a549f5ba357c9381d",
    "Placed": "f44b843ec01cf1f070f7911c124040a5",
    "Verdict": "d2fb527035bd57b09ce73dc7e3816b0e",
    "Workspace": "4024303cbd19eb48043e8138639c72ba",
    "Meaning": "0012c5f7444e294810cab375bab1cb9e",
    "Sums": "d824fc22de2c03766fd0db89c4a9dfee",
}


@pytest.mark.parametrize("tag", EXPECTED_HASHES)
def test_compute_hash_matches_format_1(tag):
    assert compute_hash((RECORDS | WRITE_ONLY_RECORDS)[tag]) == EXPECTED_HASHES[tag]


@pytest.mark.parametrize("tag", RECORDS)
def test_deserialise_record_restores_serialised_record(tag):
    restored = deserialise_record(serialise_record(RECORDS[tag]), Workspace=WORKSPACE)
    assert type(restored) is type(RECORDS[tag])
    assert compute_hash(restored) == EXPECTED_HASHES[tag]


def test_serialise_record_writes_tag_and_stored_names():
    with np.load(io.BytesIO(serialise_record(IntensityNormalisation(2.0, 0.5, [1.0])))) as archive:
        stored = json.loads(archive["json"].tobytes())
    assert stored == {"$type": "Levels", "gain": 2.0, "spread": 0.5, "look": [1.0]}


@pytest.mark.parametrize("tag", WRITE_ONLY_RECORDS)
def test_deserialise_record_rejects_write_only_record(tag):
    with pytest.raises(KeyError, match=tag):
        deserialise_record(serialise_record(WRITE_ONLY_RECORDS[tag]))


@dataclass
class Point:
    x: float
    y: float


def test_compute_hash_rejects_unregistered_dataclass():
    with pytest.raises(TypeError, match="Point has no stored format"):
        compute_hash(Point(1, 2))


@pytest.mark.parametrize("stored_names", [{"x": "x"}, {"x": "x", "z": "y"}, {"x": "x", "y": "x"}])
def test_register_record_requires_distinct_stored_name_per_field(stored_names):
    with pytest.raises(TypeError, match="distinct stored name"):
        register_record("Point", **stored_names)(Point)


def test_register_record_rejects_duplicate_tag():
    with pytest.raises(TypeError, match="already belongs to Grid"):
        register_record("Grid", x="x", y="y")(Point)
