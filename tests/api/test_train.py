import shutil

import pytest

import chunkseg


@pytest.mark.parametrize("name", ["skull", "tumour"])
def test_published_method_segments_held_out_phantoms(request, held_out_cohorts, tmp_path, name):
    results_directory = shutil.copytree(request.getfixturevalue(f"{name}_results"), tmp_path / "out")
    scores = chunkseg.evaluate(results_directory, held_out_cohorts[name], scheduler="threads")
    assert [row["status"] for row in scores] == ["ok", "ok"]
    assert min(row["dice"] for row in scores) > 0.85


def test_model_is_independent_of_chunk_size_and_failed_subjects(
    training_cohorts, coarse_recipes, skull_model, write_cohort_table, tmp_path
):
    subjects = {
        subject.name: dict(subject.scans) for subject in chunkseg.read_cohort(training_cohorts["skull"])
    }
    cohort = write_cohort_table({"bad": subjects["head-0"] | {"ct": "gone.nii"}} | subjects)
    options = {"scheduler": "threads", "workers": 3, "chunk": 27, "workspace": tmp_path / "workspace"}
    results = chunkseg.train(cohort, coarse_recipes["skull"], tmp_path / "model", **options)
    assert [row["subject"] for row in results.failed] == ["bad"]
    model = chunkseg.Model.load(tmp_path / "model")
    assert model.key == chunkseg.Model.load(skull_model).key and model.find_training_subjects(
        ["bad", *subjects]
    ) == list(subjects)
    assert len(model.subjects) == len(subjects)


def test_ambiguous_label_scheme_is_never_guessed(training_cohorts, coarse_recipes, tmp_path):
    recipe = tmp_path / "core.toml"
    recipe.write_text(f"extends = '{coarse_recipes['tumour']}'\ntarget.classes = {{ core = [1, 3] }}")
    undeclared = chunkseg.Cohort(chunkseg.read_cohort(training_cohorts["tumour"]).subjects)
    with pytest.raises(chunkseg.UsageError, match=r"\{1, 2, 3\}.*--labels"):
        chunkseg.train(undeclared, recipe, tmp_path / "model", scheduler="threads")
    assert not (tmp_path / "model").exists()
