"""The manual's commands and examples, run on phantoms. Those for other hosts are tested in `deploy/`."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import chunkseg
from chunkseg.cli import main
from chunkseg.execution.executors import ThreadExecutor
from chunkseg.models import recipe_io
from tests.exporters.conftest import create_oblique_series, phantom_images  # noqa: F401
from tests.io import dicom_files

ROOT = Path(__file__).parents[1]
T1_PATHS = ("head.nii.gz", "scans/001.nii.gz", "scans/002.nii.gz", "mni/t1.nii.gz", "scans/head-4/pet.nii.gz")


@pytest.fixture
def example_files(training_cohorts, held_out_cohorts, coarse_recipes, tmp_path, monkeypatch):
    """Create the files that the pages refer to, and replace the built-in recipes by coarse, fast ones."""
    monkeypatch.chdir(tmp_path)
    test_cohort = chunkseg.read_cohort(held_out_cohorts["tumour"])
    for path in map(Path, T1_PATHS):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(test_cohort.subjects[0].scans["t1"], path)
    test_cohort.subset(test_cohort.subjects[:1]).write("cohort.csv")
    test_cohort.write("unseen.csv")
    chunkseg.read_cohort(training_cohorts["tumour"]).write("training.csv")
    chunkseg.read_cohort(training_cohorts["skull"]).write("pairs.csv")
    for name, table in (("cts.csv", training_cohorts["skull"]), ("more-cts.csv", held_out_cohorts["skull"])):
        ct_subjects = (
            chunkseg.Subject(subject.name, {"ct": subject.scans["ct"]})
            for subject in chunkseg.read_cohort(table)
        )
        chunkseg.Cohort(tuple(ct_subjects)).write(name)
    shutil.copytree(recipe_io.BUILT_IN_RECIPE_DIRECTORY, "recipes")
    for name, recipe in coarse_recipes.items():
        shutil.copy(recipe, f"recipes/{name}.toml")
    monkeypatch.setattr(recipe_io, "BUILT_IN_RECIPE_DIRECTORY", tmp_path / "recipes")


@pytest.mark.parametrize("page", ["README", "docs/api", "docs/models", "docs/exports", "docs/clusters"])
def test_page_examples_run_in_order(page, example_files, create_oblique_series, monkeypatch):  # noqa: F811
    text = (ROOT / f"{page}.md").read_text("utf-8").split("\n## Other hosts")[0]
    if "study/" in text:
        for name in ("t1", "t1c", "t2", "flair"):
            dicom_files.save_series(Path("study", name), create_oblique_series())
    if "chunkseg clean" in text:
        monkeypatch.setenv("CHUNKSEG_WORKSPACE", "workspace")
    monkeypatch.setattr("chunkseg.execution.context.ClusterExecutor", lambda *_: ThreadExecutor(2))
    example_count = 0
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python" and block.startswith("import chunkseg"):
            exec(block, {})
            example_count += 1
        for line in re.findall(r"^chunkseg (.*)", block, re.MULTILINE):
            assert main(shlex.split(line, comments=True)) == 0, line
            example_count += 1
    assert example_count
