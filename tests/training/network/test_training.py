"""Networks through the public functions: training, resuming, fine-tuning and cross-validation."""

import dataclasses
import itertools

import nibabel
import numpy as np
import pytest

import chunkseg
from chunkseg.inference import network_predictor
from chunkseg.training import network_fitting
from chunkseg.training.network.loop import TrainingLoop
from chunkseg.training.training_recipe import replace_schedule

THREADS = {"scheduler": "threads", "workers": 1}
TINY_NETWORK = """
extends = "{base}"
alignment = {{ finest_mm = 4 }}
[[passes]]
spacing_mm = 4
[passes.network]
architecture = {{ widths = [16, 16], encoder_blocks = [1, 1], decoder_blocks = [1] }}
training = {{ steps = 200, patch_voxels = 24, learning_rate = 0.04, validation_fraction = 0 }}
fine_tuning = {{ steps = 30, patch_voxels = 24, learning_rate = 0.01 }}
augmentation = {{ warp = 0, blur = 0, thick_slices = 0, craniotomy = 0, residual_scalp = 0 }}
"""


def write_recipe(directory, anatomy, extra=""):
    (path := directory / f"tiny-{anatomy}.toml").write_text(
        TINY_NETWORK.format(base=f"{anatomy}-unet") + extra
    )
    return chunkseg.read_recipe(path)


@pytest.fixture(scope="module")
def networks(tmp_path_factory, training_cohorts):
    directory = tmp_path_factory.mktemp("networks")
    for anatomy in ("skull", "tumour"):
        recipe = write_recipe(directory, anatomy)
        assert not chunkseg.train(training_cohorts[anatomy], recipe, directory / anatomy, **THREADS).failed
    return directory


def read_array(path):
    return np.asarray(nibabel.load(path).dataobj)


def select_scans(cohort_path, columns):
    cohort = chunkseg.read_cohort(cohort_path)
    subjects = [
        dataclasses.replace(subject, scans={column: subject.scans[column] for column in columns})
        for subject in cohort
    ]
    return dataclasses.replace(cohort, subjects=tuple(subjects))


def test_skull_network_predicts_bone_and_hounsfield_units(networks, held_out_cohorts, tmp_path):
    results = chunkseg.segment(held_out_cohorts["skull"], networks / "skull", tmp_path, **THREADS)
    assert chunkseg.evaluate(results, held_out_cohorts["skull"], **THREADS).mean("dice") > 0.6
    predicted = read_array(tmp_path / "head-4" / "hounsfield.nii.gz")
    is_bone = read_array(tmp_path / "head-4" / "labels.nii.gz") > 0
    assert predicted[0, 0, 0] == -1000 and np.median(predicted[is_bone]) > 300
    assert abs(np.median(predicted[predicted > -500])) < 100


@pytest.mark.parametrize("modalities", [("t1", "t1c", "t2", "flair"), ("t1c", "t2"), ("t2", "flair")])
def test_tumour_network_accepts_any_subset(networks, held_out_cohorts, tmp_path, modalities):
    cohort = select_scans(held_out_cohorts["tumour"], [*modalities, "label"])
    results = chunkseg.segment(cohort, networks / "tumour", tmp_path, **THREADS)
    assert chunkseg.evaluate(results, cohort, **THREADS).mean("dice") > 0.5
    assert all((row["enhancing_ml"] is None) == ("t1c" not in modalities) for row in results)


def test_labels_do_not_depend_on_storage_order(networks, held_out_cohorts, tmp_path):
    """A scan that is stored from right to left has its lesion on the same side of the patient."""
    scans = select_scans(held_out_cohorts["tumour"], ["t1", "flair"]).subjects[0].scans
    for modality, source in scans.items():
        nibabel.save(nibabel.load(source).slicer[::-1], tmp_path / f"{modality}.nii")
    reversed_scans = {modality: tmp_path / f"{modality}.nii" for modality in scans}
    masks = []
    for name, sources in (("original", scans), ("reversed", reversed_scans)):
        results = chunkseg.segment(sources, networks / "tumour", tmp_path / name, **THREADS)
        masks.append(read_array(tmp_path / name / results.rows[0]["labels"]) > 0)
    assert (masks[0] & masks[1][::-1]).sum() > 0.9 * masks[0].sum()
    assert (masks[0] & masks[1]).sum() < 0.5 * masks[0].sum()


def test_tiled_result_does_not_depend_on_chunk_or_workers(networks, held_out_cohorts, tmp_path, monkeypatch):
    def segment(name, **options):
        scans = select_scans(held_out_cohorts["skull"], ["t1"]).subjects[0].scans
        options = THREADS | options | {"workspace": tmp_path / f"{name}-workspace"}
        results = chunkseg.segment(scans, networks / "skull", tmp_path / name, **options)
        return read_array((tmp_path / name / results.rows[0]["labels"]).with_name("probability.nii.gz"))

    untiled = segment("untiled")
    monkeypatch.setattr(network_predictor, "MAX_TILE_VOXELS", 52**3)
    shapes, run_network = [], network_predictor.run_network

    def record_shape(network, inputs, **options):
        shapes.append(inputs.shape)
        return run_network(network, inputs, **options)

    monkeypatch.setattr(network_predictor, "run_network", record_shape)
    tiled = segment("small", chunk=16, workers=2)
    assert len(shapes) > 1
    np.testing.assert_array_equal(tiled, segment("large", chunk=200, workers=1))
    np.testing.assert_allclose(tiled, untiled, atol=0.01)  # the halo covers this network's receptive field


def test_interrupted_training_continues_to_same_network(training_cohorts, tmp_path, monkeypatch, capfd):
    recipe = replace_schedule(write_recipe(tmp_path, "skull"), "training", steps=20, validation_fraction=0.25)

    def train(name):
        options = THREADS | {"workspace": tmp_path / f"{name}-workspace"}
        chunkseg.train(training_cohorts["skull"], recipe, tmp_path / name, **options)
        return (tmp_path / name / "network.onnx").read_bytes()

    expected, run_step, call_counter = train("whole"), TrainingLoop.run_step, itertools.count(1)
    assert "validation Dice skull" in capfd.readouterr().err

    def run_step_or_interrupt(loop, volumes):
        if next(call_counter) == 12:
            raise KeyboardInterrupt
        return run_step(loop, volumes)

    monkeypatch.setattr(TrainingLoop, "run_step", run_step_or_interrupt)
    monkeypatch.setattr(network_fitting, "CHECKPOINT_INTERVAL_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train("resumed")
    assert train("resumed") == expected
    assert next(call_counter) == 22  # 20 steps and the interrupted one


def test_time_budget_ends_training(training_cohorts, tmp_path, capfd):
    recipe = replace_schedule(write_recipe(tmp_path, "skull"), "training", steps=10**7)
    chunkseg.train(training_cohorts["skull"], recipe, tmp_path / "model", minutes=0.01, **THREADS)
    assert "(100%," in capfd.readouterr().err


def test_fine_tuning_keeps_accuracy_and_records_subjects(
    networks, training_cohorts, held_out_cohorts, tmp_path
):
    chunkseg.train(held_out_cohorts["skull"], out=tmp_path / "tuned", init=networks / "skull", **THREADS)
    initial, tuned = chunkseg.Model.load(networks / "skull"), chunkseg.Model.load(tmp_path / "tuned")
    assert tuned.network.key != initial.network.key
    assert "head-0" in tuned.subjects and "head-4" in tuned.subjects and "head-4" not in initial.subjects

    def compute_dice(model, name):
        results = chunkseg.segment(training_cohorts["skull"], model, tmp_path / name, **THREADS)
        return chunkseg.evaluate(results, training_cohorts["skull"], **THREADS).mean("dice")

    assert compute_dice(tuned, "after") > compute_dice(initial, "before") - 0.03


def test_fine_tuning_refuses_model_without_network(skull_model, training_cohorts, tmp_path):
    with pytest.raises(chunkseg.UsageError, match="needs a model with a network"):
        chunkseg.train(training_cohorts["skull"], out=tmp_path, init=skull_model)


def test_fine_tuning_refuses_other_channels(networks, training_cohorts, tmp_path):
    recipe = write_recipe(tmp_path, "skull", 'channels = ["t1"]')
    with pytest.raises(chunkseg.UsageError, match="differs from that of --init"):
        chunkseg.train(training_cohorts["skull"], recipe, tmp_path / "model", init=networks / "skull")


def test_crossval_trains_network_after_feature_pass(coarse_recipes, training_cohorts, tmp_path):
    """The network reads the first pass, an atlas prior and a mirror image."""
    first = chunkseg.read_recipe(coarse_recipes["tumour"])
    network_pass = replace_schedule(write_recipe(tmp_path, "tumour"), "training", steps=60).network_pass
    network = network_pass.network.replace(channels=["t2", "mirror.t2", "atlas.wm", "score"])
    recipe = first.replace(passes=[*first.passes, network_pass.replace(network=network, weeding=None)])
    comparison = chunkseg.crossval(training_cohorts["tumour"], recipe, tmp_path / "out", folds=2, **THREADS)
    assert not comparison.failed and comparison.mean("dice") > 0.5


def test_network_refuses_one_slice(networks, held_out_cohorts, tmp_path):
    source = select_scans(held_out_cohorts["skull"], ["t1"]).subjects[0].scans["t1"]
    nibabel.save(nibabel.load(source).slicer[:, :, 30:31], tmp_path / "slice.nii")
    results = chunkseg.segment(
        {"t1": tmp_path / "slice.nii"}, networks / "skull", tmp_path / "out", **THREADS
    )
    assert "one slice" in results.failed[0]["reason"] and "--recipe skull" in results.failed[0]["reason"]
