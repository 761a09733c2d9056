"""Shared fixtures. Their files are created once per session, and tests must not modify them."""

import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import chunkseg

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

SPACING_MM = 4
COARSE_RECIPES = {
    "skull": """
        extends = "skull-svm"
        alignment = { finest_mm = 4 }
        [[passes]]
        spacing_mm = 4
        features = [
            { kind = "values", channels = ["atlas.bone"] },
            { kind = "neighbours", channels = ["t1"], distances_mm = [4, 8] },
            { kind = "moments", channels = ["t1"], radius_mm = 4 },
        ]
        sampling = { per_subject = 300 }
        classifier = { parameters = { C = 4, gamma = 0.1 }, search = {}, folds = 1 }
    """,
    "tumour": """
        extends = "tumour-svm"
        preparation = { denoise = false, slice_gains = false, spline = false }
        alignment = { finest_mm = 4 }
        [[passes]]
        spacing_mm = 4
        [cleanup]
        median_passes = 1
    """,
}


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real scans beside the checkout. Tests that use it skip where it is absent."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("no real scans beside the checkout")
    return directory


@pytest.fixture(scope="session", autouse=True)
def default_workspace(tmp_path_factory):
    """Keeps stores out of the checkout, and lets a test reuse what an earlier one computed.

    A test that counts, damages or deletes stored results passes a `workspace` of its own.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHUNKSEG_WORKSPACE", str(directory := tmp_path_factory.mktemp("workspace")))
        yield directory


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Keeps the source index out of the user's home. It is shared, as the cached results are."""
    directory = get_shared_root(tmp_path_factory) / "state"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHUNKSEG_STATE", str(directory))
        yield directory


def get_shared_root(tmp_path_factory):
    """Return the temporary directory that all workers of pytest-xdist share."""
    root = tmp_path_factory.getbasetemp()
    return root.parent if "PYTEST_XDIST_WORKER" in os.environ else root


@pytest.fixture(scope="session")
def get_cached_directory(tmp_path_factory):
    """Return a function of `name` and `fill_directory`, which fills that directory once per session."""
    root = get_shared_root(tmp_path_factory)

    def get_directory(name, fill_directory):
        with FileLock(root / f"{name}.lock"):
            if not (marker_path := root / f"{name}.marker_path").exists():
                (root / name).mkdir(exist_ok=True)
                fill_directory(root / name)
                marker_path.touch()
        return root / name

    return get_directory


def write_cohort_tables(get_cached_directory, name, seeds):
    from chunkseg.phantoms.cohort import TABLE_COLUMNS, write_phantom_cohort

    directory = get_cached_directory(
        name, lambda directory: write_phantom_cohort(directory, seeds, SPACING_MM)
    )
    return {anatomy: directory / f"{anatomy}.csv" for anatomy in TABLE_COLUMNS}


@pytest.fixture(scope="session")
def training_cohorts(get_cached_directory):
    """Tables of head-0 to head-3, at sites A and B: `skull` (t1, ct) and `tumour` (four MRs, label)."""
    return write_cohort_tables(get_cached_directory, "training-phantoms", range(4))


@pytest.fixture(scope="session")
def held_out_cohorts(get_cached_directory):
    """Likewise of head-4 and head-5, which no model has seen. Files lie beside: `head-4/t1.nii.gz`."""
    return write_cohort_tables(get_cached_directory, "held-out-phantoms", range(4, 6))


@pytest.fixture(scope="session")
def coarse_recipes(get_cached_directory):
    """The published methods at the phantoms' coarse spacing, as the files `skull` and `tumour`."""

    def write_recipes(directory):
        for name, text in COARSE_RECIPES.items():
            (directory / f"coarse-{name}.toml").write_text(text)

    directory = get_cached_directory("recipes", write_recipes)
    return {name: directory / f"coarse-{name}.toml" for name in COARSE_RECIPES}


def train_cached_model(get_cached_directory, cohorts, recipes, name):
    return get_cached_directory(
        f"{name}-model", lambda out: chunkseg.train(cohorts[name], recipes[name], out, scheduler="threads")
    )


def segment_cached_cohort(get_cached_directory, cohorts, model, name):
    return get_cached_directory(
        f"{name}-results", lambda out: chunkseg.segment(cohorts[name], model, out, scheduler="threads")
    )


@pytest.fixture(scope="session")
def skull_model(get_cached_directory, training_cohorts, coarse_recipes):
    return train_cached_model(get_cached_directory, training_cohorts, coarse_recipes, "skull")


@pytest.fixture(scope="session")
def tumour_model(get_cached_directory, training_cohorts, coarse_recipes):
    return train_cached_model(get_cached_directory, training_cohorts, coarse_recipes, "tumour")


@pytest.fixture(scope="session")
def skull_results(get_cached_directory, held_out_cohorts, skull_model):
    """The directory that `segment` wrote for the held-out phantoms. Copy it before writing to it."""
    return segment_cached_cohort(get_cached_directory, held_out_cohorts, skull_model, "skull")


@pytest.fixture(scope="session")
def tumour_results(get_cached_directory, held_out_cohorts, tumour_model):
    return segment_cached_cohort(get_cached_directory, held_out_cohorts, tumour_model, "tumour")
