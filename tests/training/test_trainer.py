"""The multi-pass recipes, with coarse grids and small classifiers."""

from dataclasses import replace

import numpy as np
import pytest

import chunkseg
from chunkseg.errors import SubjectError
from chunkseg.geometry.resample import resample_to_image
from chunkseg.io import read_image, write_image
from chunkseg.training import trainer

THREAD_OPTIONS = {"scheduler": "threads"}


def create_coarse_recipe(name, **changes):
    recipe = chunkseg.read_recipe(name)
    parameters = {"hidden_layer_sizes": [24], "max_iter": 12, "batch_size": 64, "learning_rate_init": 0.01}
    passes = [
        pass_config.replace(
            spacing_mm=4,
            sampling=pass_config.sampling.replace(per_subject=800),
            classifier=pass_config.classifier.replace(parameters=parameters, partners=[]),
        )
        for pass_config in recipe.passes[:2]
    ]
    return recipe.replace(passes=passes, alignment=recipe.alignment.replace(finest_mm=4), **changes)


@pytest.fixture(scope="module")
def two_pass_tumour_model(get_cached_directory, training_cohorts):
    recipe = create_coarse_recipe("tumour", copies=1, optional=["t1c"])
    return get_cached_directory(
        "two-pass-tumour",
        lambda path: chunkseg.train(training_cohorts["tumour"], recipe, path, **THREAD_OPTIONS),
    )


@pytest.fixture(scope="module")
def two_pass_skull_model(get_cached_directory, training_cohorts):
    recipe = create_coarse_recipe("skull", copies=0)
    return get_cached_directory(
        "two-pass-skull",
        lambda path: chunkseg.train(training_cohorts["skull"], recipe, path, **THREAD_OPTIONS),
    )


def select_first_subject(table, **source_columns):
    """Return a cohort of one subject, in which each keyword takes another column's scan, or for None none."""
    cohort = chunkseg.read_cohort(table)
    subject = cohort.subjects[0]
    source_columns = {column: column for column in subject.scans} | source_columns
    scans = {column: subject.scans[source] for column, source in source_columns.items() if source}
    return cohort.subset([replace(subject, scans=scans)])


@pytest.mark.parametrize("anatomy", ["skull", "tumour"])
def test_multi_pass_result_is_accurate_and_independent_of_chunk_size(
    request, held_out_cohorts, tmp_path, anatomy
):
    model, cohort = (
        request.getfixturevalue(f"two_pass_{anatomy}_model"),
        select_first_subject(held_out_cohorts[anatomy]),
    )
    results = chunkseg.segment(cohort, model, tmp_path / "default")
    chunkseg.segment(cohort, model, tmp_path / "small", chunk=17, workspace=tmp_path / "workspace")
    assert results.rows[0]["status"] == "ok"
    assert chunkseg.evaluate(results, cohort).mean("dice") > 0.8
    expected, actual = (
        read_image(tmp_path / name / "head-4/probability.nii.gz") for name in ("default", "small")
    )
    assert np.array_equal(actual.array, expected.array)


def test_subject_without_t1c_has_tumour_but_no_enhancing_class(
    two_pass_tumour_model, held_out_cohorts, tmp_path
):
    cohort = select_first_subject(held_out_cohorts["tumour"], t1c=None)
    results = chunkseg.segment(cohort, two_pass_tumour_model, tmp_path)
    (row,) = results
    assert row["enhancing_ml"] is None and row["core_ml"] > 0
    assert set(np.unique(read_image(tmp_path / row["labels"]).array)) == {0, 1, 2}
    (scores,) = chunkseg.evaluate(results, cohort)
    assert scores["dice"] > 0.8 and scores["dice_core"] > 0 and scores["dice_enhancing"] is None


def test_swapped_modalities_are_flagged(two_pass_tumour_model, held_out_cohorts, tmp_path):
    cohort = select_first_subject(held_out_cohorts["tumour"], t2="flair", flair="t2")
    (row,) = chunkseg.segment(cohort, two_pass_tumour_model, tmp_path)
    assert row["status"] == "check" and "t2 and flair look swapped" in row["reason"]


@pytest.mark.parametrize("fault", ["ct", "t2", "noise", "blank", "upside down"])
def test_unusable_t1_is_never_ok(two_pass_skull_model, held_out_cohorts, tmp_path, fault):
    directory = held_out_cohorts["skull"].parent / "head-4"
    image = read_image(directory / f"{fault if fault in ('ct', 't2') else 't1'}.nii.gz")
    array_by_fault = {
        "noise": np.random.default_rng(0).random(image.grid.shape, np.float32),
        "blank": np.zeros_like(image.array),
        "upside down": image.array[::-1].copy(),
    }
    write_image(tmp_path / "scan.nii", image.with_array(array_by_fault.get(fault, image.array)))
    (row,) = chunkseg.segment({"t1": tmp_path / "scan.nii"}, two_pass_skull_model, tmp_path / "out")
    assert row["status"] != "ok" and row["reason"]


@pytest.mark.usefixtures("two_pass_tumour_model")  # fills the workspace
def test_later_pass_is_trained_on_out_of_fold_predictions(training_cohorts, tmp_path, monkeypatch):
    fits, keys_by_subject = [], {}
    fit_classifier, predict_passes = trainer.fit_classifier, trainer.predict_passes

    def record_fit(*arguments):
        fits.append(fit_classifier(*arguments))
        return fits[-1]

    def record_prediction(context, subject, recipe, atlas, predictors):
        keys = keys_by_subject.setdefault(subject.preprocessed.reference_scan.pyramid.key, set())
        keys.update(head.classifier.key for predictor in predictors for head in predictor.heads)
        return predict_passes(context, subject, recipe, atlas, predictors)

    monkeypatch.setattr(trainer, "fit_classifier", record_fit)
    monkeypatch.setattr(trainer, "predict_passes", record_prediction)
    recipe = create_coarse_recipe("tumour", copies=1, optional=[])
    chunkseg.train(training_cohorts["tumour"], recipe, tmp_path, scheduler="threads", workers=1)
    actual_keys = [key for (key,) in keys_by_subject.values()]
    assert sorted(actual_keys) == sorted(2 * [classifier.key for classifier in fits[0].fold_classifiers])


def test_subject_that_fails_in_later_pass_is_listed_as_training_subject(
    two_pass_skull_model, training_cohorts, tmp_path, monkeypatch
):
    failing_keys, sample_voxels = [], trainer.sample_voxels

    def sample_or_fail(context, inputs, atlas, ground_truth, pass_index):
        failing_keys.append(ground_truth.key)
        if pass_index == 1 and ground_truth.key == failing_keys[0]:
            raise SubjectError("injected failure")
        return sample_voxels(context, inputs, atlas, ground_truth, pass_index)

    monkeypatch.setattr(trainer, "sample_voxels", sample_or_fail)
    recipe = create_coarse_recipe("skull", copies=0)
    (failed_row,) = chunkseg.train(training_cohorts["skull"], recipe, tmp_path, **THREAD_OPTIONS).failed
    assert failed_row["subject"] in chunkseg.Model.load(tmp_path).subjects


def test_model_trained_on_slices_segments_volume(
    two_pass_skull_model, training_cohorts, held_out_cohorts, tmp_path
):
    slice_subjects = []
    for subject in chunkseg.read_cohort(training_cohorts["skull"]):
        t1 = read_image(subject.scans["t1"])
        results = chunkseg.segment({"t1": subject.scans["t1"]}, two_pass_skull_model, tmp_path / subject.name)
        labels = read_image(results.path / results.rows[0]["labels"])
        for axis, length in enumerate(t1.grid.shape):
            box = list(t1.grid.full_box)
            box[axis] = slice(length // 2, length // 2 + 1)
            grid = t1.grid.crop(tuple(box))
            scans = {
                column: str(tmp_path / f"{subject.name}-{axis}-{column}.nii") for column in ("t1", "label")
            }
            write_image(scans["t1"], resample_to_image(t1, grid))
            write_image(scans["label"], resample_to_image(labels, grid, order=0))
            slice_subjects.append(chunkseg.Subject(f"{subject.name}-{axis}", scans, patient=subject.name))
    slices, recipe = chunkseg.Cohort(tuple(slice_subjects)), create_coarse_recipe("skull", copies=0)
    atlas = two_pass_skull_model / "atlas"

    assert not chunkseg.train(slices, recipe, tmp_path / "model", atlas=atlas, **THREAD_OPTIONS).failed

    assert "head-0" in chunkseg.Model.load(tmp_path / "model").atlas.subjects
    cohort = select_first_subject(held_out_cohorts["skull"])
    results = chunkseg.segment(cohort, tmp_path / "model", tmp_path / "out")
    assert chunkseg.evaluate(results, cohort).mean("dice") > 0.8
