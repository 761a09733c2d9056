"""Voxels outside a cohort's `mask` or outside the CT are neither scored, sampled nor averaged."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import matthews_corrcoef

import chunkseg
from chunkseg.errors import SubjectError
from chunkseg.evaluation.scoring import load_reference, score_label_map
from chunkseg.execution.context import open_context
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.grid import create_box
from chunkseg.io import read_image, write_image
from chunkseg.preprocessing.ground_truth import LabelMapping

LABEL_MAPPING = LabelMapping([0, 1], ct_above_hu=300)


def replace_scans(subject, directory, **images):
    directory.mkdir(exist_ok=True)
    paths = {column: str(directory / f"{subject.name}-{column}.nii") for column in images}
    for column, image in images.items():
        write_image(paths[column], image)
    return replace(subject, scans={**subject.scans, **paths})


def create_upper_mask(image):
    mask = np.ones(image.grid.shape, np.uint8)
    mask[: len(mask) // 2] = 0
    return image.with_array(mask)


def score_prediction(subject, prediction):
    with open_context(1) as context:
        reference = load_reference(context, subject, LABEL_MAPPING, chunkseg.read_recipe("skull-svm"))
    return score_label_map(prediction, reference, ()).metrics, reference.load_true_classes()


@pytest.fixture(scope="module")
def cohort(training_cohorts):
    return chunkseg.read_cohort(training_cohorts["skull"])


@pytest.mark.parametrize("cause", ["mask", "cropped ct"])
def test_scores_count_only_known_voxels(cohort, tmp_path, cause):
    t1, ct = (read_image(cohort.subjects[0].scans[column]) for column in ("t1", "ct"))
    cropped_ct = ct.crop(create_box((len(ct.array) // 3, 0, 0), ct.grid.shape))
    images = {"mask": create_upper_mask(t1)} if cause == "mask" else {"ct": cropped_ct}
    prediction = t1.with_array((t1.array < t1.array.mean()).astype(np.uint8))

    metrics, classes = score_prediction(replace_scans(cohort.subjects[0], tmp_path, **images), prediction)

    is_known = classes >= 0
    assert 0.2 < is_known.mean() < 0.8
    assert sum(metrics[name] for name in ("tp", "fp", "fn", "tn")) == is_known.sum()
    assert metrics["mcc"] == pytest.approx(matthews_corrcoef(classes[is_known], prediction.array[is_known]))


def test_mask_on_grid_of_ct_moves_with_ct(cohort, tmp_path):
    ct, classes_by_shift = read_image(cohort.subjects[0].scans["ct"]), {}
    for shift in (0.5, 12.5):
        shifted_ct = Image(ct.array, ct.grid.derive_grid(ct.grid.shape, (shift, 0, 0)))
        images = {"ct": shifted_ct, "mask": create_upper_mask(shifted_ct)}
        subject = replace_scans(cohort.subjects[0], tmp_path / str(shift), **images)
        _, classes_by_shift[shift] = score_prediction(subject, None)
    assert np.mean(classes_by_shift[0.5] == classes_by_shift[12.5]) > 0.97


@pytest.mark.parametrize(("value", "message"), [(0, "mask is empty"), (1, "no voxel of the scan")])
def test_subject_without_known_voxel_fails(cohort, tmp_path, value, message):
    distant_mask = Image(np.full((8, 8, 8), value, np.uint8), Grid.from_spacing((8, 8, 8), 4.0, (900, 0, 0)))
    with pytest.raises(SubjectError, match=message):
        score_prediction(replace_scans(cohort.subjects[0], tmp_path, mask=distant_mask), None)


def test_labels_outside_mask_do_not_change_model(cohort, skull_model, coarse_recipes, tmp_path):
    keys = []
    for outside_value in (0, 1):
        subjects = []
        for subject in cohort.subjects[:2]:
            t1 = read_image(subject.scans["t1"])
            mask, (_, classes) = create_upper_mask(t1), score_prediction(subject, None)
            label = t1.with_array(np.where(mask.array, classes > 0, outside_value).astype(np.uint8))
            subjects.append(replace_scans(subject, tmp_path / str(outside_value), label=label, mask=mask))
        directory = tmp_path / f"model-{outside_value}"
        options = {"atlas": skull_model / "atlas", "scheduler": "threads"}
        assert not chunkseg.train(
            cohort.subset(subjects), coarse_recipes["skull"], directory, **options
        ).failed
        keys.append(chunkseg.Model.load(directory).key)
    assert keys[0] == keys[1]


@pytest.mark.parametrize("columns", [["ct"], ["t1", "ct"]])
def test_atlas_averages_only_voxels_inside_mask(cohort, tmp_path, columns):
    subject = chunkseg.Subject("a", {column: cohort.subjects[0].scans[column] for column in columns})
    mask = create_upper_mask(read_image(subject.scans[columns[0]]))
    masked_subject = replace_scans(replace(subject, name="b"), tmp_path, mask=mask)
    output_directory = tmp_path / "atlas"

    results = chunkseg.atlas(
        chunkseg.Cohort((subject, masked_subject)), output_directory, spacing_mm=4, scheduler="threads"
    )

    assert not results.failed
    bone, counts = (
        read_image(output_directory / name).array for name in ("bone.nii.gz", "counts/bone.nii.gz")
    )
    assert 0.1 < np.mean(counts[bone > 0] == 1) < 0.9
    assert np.mean(bone[bone > 0] == 1) > 0.8  # masked bone would otherwise halve the prior
