"""The pretrained models. No training subject is scored."""

import numpy as np
import pytest

import chunkseg
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image
from chunkseg.models.model import PRETRAINED_DIRECTORY


def segment_scans(model, directory, **paths):
    """Return the row and the labels of one subject."""
    (row,) = chunkseg.segment(paths, model, directory / "out")
    return row, row["labels"] and read_image(directory / "out" / row["labels"])


def compute_dice(predicted_mask, true_mask):
    return 2 * (predicted_mask & true_mask).sum() / (predicted_mask.sum() + true_mask.sum())


def test_pretrained_models_are_small_and_have_cards():
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.rglob("*")) < 25e6
    assert "non-commercial" in (PRETRAINED_DIRECTORY / "skull.md").read_text("utf-8")
    for name in ("skull", "tumour"):
        assert f"{len(chunkseg.Model.load(name).subjects)} patients" in (
            PRETRAINED_DIRECTORY / f"{name}.md"
        ).read_text("utf-8")


@pytest.mark.parametrize("name", ["skull", "tumour"])
def test_pretrained_model_has_built_in_recipe(name):
    assert chunkseg.Model.load(name).recipe == chunkseg.read_recipe(f"{name}-unet")


@pytest.mark.parametrize("name", ["skull", "tumour"])
def test_pretrained_model_segments_phantom(held_out_cohorts, tmp_path, name):
    cohort = chunkseg.read_cohort(held_out_cohorts[name])
    cohort = cohort.subset(cohort.subjects[:1])
    assert chunkseg.evaluate(chunkseg.segment(cohort, name, tmp_path), cohort).mean("dice") > 0.6


def test_skull_model_matches_real_ground_truth(real_data_directory, tmp_path):
    row, labels = segment_scans("skull", tmp_path, t1=real_data_directory / "heads/colin27.nii.gz")
    ground_truth = resample_to_array(
        read_image(real_data_directory / "heads/colin27_skull.nii.gz"), labels.grid, order=0
    )
    assert row["status"] == "ok" and compute_dice(labels.array > 0, ground_truth > 0) > 0.73


def test_skull_model_flags_stripped_scan(real_data_directory, tmp_path):
    row, _ = segment_scans(
        "skull", tmp_path, t1=chunkseg.read_cohort(real_data_directory / "tumour").subjects[0].scans["t1"]
    )
    assert row["status"] != "ok" and "stripped" in row["reason"]


def test_skull_model_flags_t2_given_as_t1(real_data_directory, tmp_path):
    row, _ = segment_scans("skull", tmp_path, t1=real_data_directory / "tumour-raw/t2.nii.gz")
    assert row["status"] == "check" and "does not look like" in row["reason"]


def test_tumour_model_finds_no_tumour_in_healthy_brain(real_data_directory, tmp_path):
    t1, t2 = (real_data_directory / f"icbm152/{name}.nii.gz" for name in ("t1", "t2"))
    assert segment_scans("tumour", tmp_path, t1=t1, t2=t2)[0]["whole_ml"] < 1


@pytest.mark.parametrize("modalities", [("t1", "t2"), ("t1c", "flair"), ("flair",)])
def test_tumour_model_segments_subset_of_sequences(held_out_cohorts, tmp_path, modalities):
    directory = held_out_cohorts["tumour"].parent / "head-4"
    _, labels = segment_scans(
        "tumour", tmp_path, **{name: directory / f"{name}.nii.gz" for name in modalities}
    )
    assert compute_dice(labels.array > 0, read_image(directory / "label.nii.gz").array > 0) > 0.5


@pytest.mark.parametrize("absent_modality", ["", "t1c"])
def test_tumour_model_locates_right_frontal_tumour_in_raw_study(
    real_data_directory, tmp_path, absent_modality
):
    scans = {name: real_data_directory / f"tumour-raw/{name}.nii.gz" for name in ("t1", "t1c", "t2", "flair")}
    scans.pop(absent_modality, None)
    row, labels = segment_scans("tumour", tmp_path, **scans)
    x_mm, y_mm, _ = labels.grid.index_to_world(np.argwhere(labels.array)).mean(axis=0) - labels.grid.centre
    assert row["status"] == "ok" and row["whole_ml"] > 10 and x_mm < -10 and y_mm < -10
    assert (row["enhancing_ml"] is None) == bool(absent_modality)
