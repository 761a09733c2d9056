"""A stage whose output changes must get a new version, or workspaces would serve its old results.

`stage_outputs.json` holds, for each stage, its version and statistics of its outputs on phantoms. After
raising a version in `CACHE_VERSIONS`, update it with

    CHUNKSEG_RECORD_STAGES=1 pytest tests/storage/test_cache_versions.py

That refuses to record a changed output under an unchanged version, unless the phantoms have changed too.
"""

import dataclasses
import io
import json
import os
import platform
from collections import defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import llvmlite.binding
import numpy as np
import onnx
import PIL.Image
import pytest

import chunkseg
from chunkseg.execution.context import open_context
from chunkseg.io import read_image
from chunkseg.models.model import Network
from chunkseg.storage import cache_versions
from chunkseg.storage.cache_versions import CACHE_VERSIONS, INGESTION_STAGE, create_cache_key, get_scan_seed
from chunkseg.storage.serialisation import compute_hash
from chunkseg.storage.volume import Volume
from chunkseg.storage.workspace import Workspace

RECORD_PATH = Path(__file__).with_name("stage_outputs.json")
SAME_PLATFORM_TOLERANCE = 1e-6
OTHER_PLATFORM_TOLERANCE = 0.1  # rounding differs between CPUs, and registration amplifies it
HAS_TORCH = find_spec("torch") is not None
NETWORK_STAGES = ("network-volume", "network")
NETWORK_RECIPE = """
extends = "tumour-unet"
[[passes]]
spacing_mm = 4
network.architecture = { widths = [8], encoder_blocks = [1], decoder_blocks = [] }
network.training = { steps = 3, patch_voxels = 16, learning_rate = 0.001 }
"""
SKULL_RECIPE = """
modalities = ["t1"]
target = { classes = { skull = [] }, ct_above_hu = 300, prior = "bone" }
alignment = { model = "scaled", space = "upright", standardise = "root" }
cleanup = { median_passes = 1, largest_only = true }

[[passes]]
spacing_mm = 4
candidates = { channel = "atlas.bone", least_depth_mm = -3 }
features = [
    { kind = "values", channels = ["atlas.bone", "depth"] },
    { kind = "neighbours", channels = ["t1"], distances_mm = [4] },
]
classifier = { kind = "linear-svm", parameters = { C = 0.01 } }
"""
TUMOUR_RECIPE = """
modalities = ["t1", "flair"]
copies = 1
target = { classes = { tumour = [] } }
preparation = { denoise = true, slice_gains = true, bias = true, spline = true }
alignment = { stiffness = 20, finest_mm = 4, space = "atlas", standardise = "spread", strip = true }

[[passes]]
spacing_mm = 4
candidates = { channel = "brain", above = 0.1 }
features = [
    { kind = "values", channels = ["t1", "flair", "brain_depth"], sigmas_mm = [0, 4] },
    { kind = "symmetry", channels = ["flair"] },
]
classifier = { kind = "linear-svm", parameters = { C = 0.01 }, folds = 1 }
weeding = { sure_ml = 0.01 }

[[passes]]
spacing_mm = 4
planes = "brain_depth"
candidates = { channel = "score" }
features = [{ kind = "profile", channels = ["score", "flair"], guide = "brain_depth", distances_mm = [0, 4] }]
classifier = { kind = "linear-svm", parameters = { C = 0.01 } }
"""


def run_all_stages(training_cohorts, directory):
    options = {"scheduler": "threads", "workspace": directory / "workspace"}
    (directory / "skull.toml").write_text(SKULL_RECIPE)
    (directory / "tumour.toml").write_text(TUMOUR_RECIPE)
    skulls, tumours = (chunkseg.read_cohort(training_cohorts[name]) for name in ("skull", "tumour"))

    atlas_subject = skulls.subjects[2]
    cts = skulls.subset([chunkseg.Subject("ct", {"ct": atlas_subject.scans["ct"]})])
    atlas = chunkseg.atlas(cts, directory / "atlas", template=atlas_subject.scans["t1"], **options).path
    recipe = chunkseg.read_recipe(directory / "skull.toml")
    methods = [recipe, recipe.replace(name="other", cleanup={"markov_beta": 1}), "skull-best-prior"]
    pair = skulls.subset(skulls.subjects[:2])
    assert not chunkseg.crossval(
        pair, methods, directory / "crossval", folds=2, atlas=atlas, **options
    ).failed

    subject = tumours.subset(tumours.subjects[:1])
    model = chunkseg.train(subject, directory / "tumour.toml", directory / "model", **options).path
    assert not chunkseg.segment(subject, model, directory / "results", **options).failed


def run_network_stages(training_cohorts, directory):
    tumours = chunkseg.read_cohort(training_cohorts["tumour"])
    (directory / "network.toml").write_text(NETWORK_RECIPE)
    options = {"scheduler": "threads", "workers": 1, "workspace": directory / "workspace"}
    subject = tumours.subset(tumours.subjects[:1])
    assert not chunkseg.train(subject, directory / "network.toml", directory / "network", **options).failed


def iterate_arrays(value, path=""):
    """Yield the numeric leaves of a stage's output. Paths use positions, so fields can be renamed."""
    if isinstance(value, Volume):
        yield path, value.load().array
    elif isinstance(value, Network):
        for tensor in onnx.load_from_string(value.onnx).graph.initializer:
            yield path, onnx.numpy_helper.to_array(tensor)
    elif isinstance(value, bytes) and value.startswith(b"PK"):
        return  # a checkpoint, which the finished network stands for
    elif isinstance(value, bytes) and value.startswith(b"RIFF"):
        yield path, np.asarray(PIL.Image.open(io.BytesIO(value)))
    elif isinstance(value, bytes):
        from numcodecs import Blosc

        yield path, np.frombuffer(Blosc().decode(value), np.uint32)
    elif dataclasses.is_dataclass(value):
        for index, field in enumerate(dataclasses.fields(value)):
            yield from iterate_arrays(getattr(value, field.name), f"{path}/{index}")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from iterate_arrays(item, f"{path}/{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_arrays(item, path)
    elif value is not None and np.asarray(value).dtype.kind in "biuf":
        yield path, np.asarray(value)


def summarise_outputs(outputs):
    """Return, for each leaf, the summed magnitudes with and without a weight that depends on the position."""
    sums = defaultdict(lambda: np.zeros(2))
    for output in outputs:
        for path, array in iterate_arrays(output):
            magnitudes = np.abs(np.nan_to_num(array.astype(float).ravel(), posinf=0, neginf=0))
            sums[path] += magnitudes.sum(), magnitudes @ np.linspace(1, 2, magnitudes.size)
    return {path: " ".join(f"{value:.9g}" for value in sums[path]) for path in sorted(sums)}


def is_close(actual, expected, tolerance):
    actual_values, expected_values = (
        np.array(" ".join(summary.values()).split(), float) for summary in (actual, expected)
    )
    return actual.keys() == expected.keys() and np.allclose(
        actual_values, expected_values, tolerance, tolerance
    )


def describe_platform():
    features = llvmlite.binding.get_host_cpu_features()
    return {
        "machine": platform.machine(),
        "instructions": [name for name in ("avx2", "fma", "avx512f") if features.get(name)],
        "numba_cpu": os.environ.get("NUMBA_CPU_NAME", ""),
        **{name: version(name) for name in ("numpy", "numba", "scipy", "scikit-learn", "pillow")},
    }


def test_stage_output_is_unchanged_unless_version_is_raised(training_cohorts, tmp_path, monkeypatch):
    output_by_key, save_record = {}, Workspace.save_record

    def record_output(workspace, key, value):
        # Temporary volumes are deleted later, so their stages are summarised from their other outputs.
        if not workspace.prefix:
            output_by_key[key] = value
        save_record(workspace, key, value)

    monkeypatch.setattr(Workspace, "save_record", record_output)
    run_all_stages(training_cohorts, tmp_path)
    if HAS_TORCH:  # its other stages are left out, so that their summaries are the same without PyTorch
        earlier_outputs = dict(output_by_key)
        run_network_stages(training_cohorts, tmp_path)
        network_outputs = {
            key: value for key, value in output_by_key.items() if key.startswith(NETWORK_STAGES)
        }
        output_by_key = earlier_outputs | network_outputs
    stages = {}
    for stage, stage_version in CACHE_VERSIONS.items():
        if stage in NETWORK_STAGES and not HAS_TORCH:
            continue
        outputs = [
            value for key, value in output_by_key.items() if key.startswith(f"{stage}-{stage_version}/")
        ]
        assert outputs, f"run_all_stages must run the stage {stage}"
        stages[stage] = {"version": stage_version, "outputs": summarise_outputs(outputs)}
    phantom_paths = sorted(training_cohorts["skull"].parent.glob("head-[012]/*.nii.gz"))
    phantoms = summarise_outputs(read_image(path) for path in phantom_paths)
    actual = {"platform": describe_platform(), "phantoms": phantoms, "stages": stages}

    expected = json.loads(RECORD_PATH.read_text())
    is_recording = bool(os.environ.get("CHUNKSEG_RECORD_STAGES"))
    tolerance = (
        SAME_PLATFORM_TOLERANCE if actual["platform"] == expected["platform"] else OTHER_PLATFORM_TOLERANCE
    )
    has_same_phantoms = is_close(phantoms, expected["phantoms"], tolerance)
    assert has_same_phantoms or is_recording, f"The phantoms have changed.\n\n{__doc__}"
    recorded_stages = [
        name for name in stages if expected["stages"].get(name, {}).get("version") == CACHE_VERSIONS[name]
    ]
    if has_same_phantoms:
        changed_stages = [
            name
            for name in recorded_stages
            if not is_close(stages[name]["outputs"], expected["stages"][name]["outputs"], tolerance)
        ]
        assert not changed_stages, f"Raise CACHE_VERSIONS for {changed_stages}.\n\n{__doc__}"
    if is_recording:
        RECORD_PATH.write_text(json.dumps(actual, indent=1) + "\n")
    else:
        assert recorded_stages == list(stages), f"A version has not been recorded.\n\n{__doc__}"


def test_stage_without_version_cannot_be_cached():
    with open_context(1) as context, pytest.raises(KeyError, match="new-stage"):
        context.load_or_compute("new-stage", [], lambda key: 1)


def test_package_version_is_in_every_key_except_ingestion(monkeypatch):
    old_keys = {stage: create_cache_key(stage, ["input"]) for stage in CACHE_VERSIONS}
    monkeypatch.setattr(cache_versions, "_get_package_version", lambda: "99.0")
    assert [stage for stage, key in old_keys.items() if create_cache_key(stage, ["input"]) == key] == [
        INGESTION_STAGE
    ]


def test_scan_seed_is_that_of_format_1_for_any_ingestion_version(monkeypatch):
    monkeypatch.setitem(CACHE_VERSIONS, INGESTION_STAGE, 7)
    assert (
        get_scan_seed(create_cache_key(INGESTION_STAGE, ["content"])) == f"scan-1/{compute_hash('content')}"
    )
