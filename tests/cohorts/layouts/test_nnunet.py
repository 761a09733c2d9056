import json

import pytest

from chunkseg.cohorts import read_cohort
from tests.cohorts.cohort_files import create_empty_files, get_file_names


@pytest.mark.parametrize(
    ("labels", "scheme"),
    [
        (
            {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]},
            "decathlon",
        ),
        ({"background": 0, "NCR": 1, "ED": 2, "ET": 3}, "brats2023"),
        ({"background": 0, "enhancing": 1, "oedema": 2}, "1=enhancing,2=oedema"),
        ({"background": 0, "edema": 1, "b": 2, "c": 4}, "unknown"),
        ({"background": 0, "skull": 1}, None),
    ],
)
def test_nnunet_matches_channels_and_labels_by_name(tmp_path, labels, scheme):
    names = ["imagesTr/a_1_0000.nrrd", "imagesTr/a_1_0001.nrrd", "labelsTr/a_1.nrrd", "imagesTs/b_0000.nrrd"]
    dataset = {"channel_names": {"0": "T1ce", "1": "T1"}, "labels": labels}
    (create_empty_files(tmp_path, names) / "dataset.json").write_text(json.dumps(dataset))
    cohort = read_cohort(tmp_path)
    assert get_file_names(cohort) == {
        "a_1": {"t1c": "a_1_0000.nrrd", "t1": "a_1_0001.nrrd", "label": "a_1.nrrd"}
    }
    assert cohort.labels == scheme
    assert get_file_names(read_cohort(tmp_path / "imagesTs")) == {"b": {"t1c": "b_0000.nrrd"}}


def test_decathlon_matches_channels_by_name(tmp_path):
    dataset = {
        "modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"},
        "labels": {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"},
    }
    create_empty_files(
        tmp_path, ["imagesTr/B_001.nii.gz", "imagesTr/._B_001.nii.gz", "labelsTr/B_001.nii.gz"]
    )
    (tmp_path / "dataset.json").write_text(json.dumps(dataset))
    cohort = read_cohort(tmp_path)
    channels = {column: f"B_001.nii.gz#{index}" for index, column in enumerate(["flair", "t1", "t1c", "t2"])}
    assert (
        get_file_names(cohort) == {"B_001": channels | {"label": "B_001.nii.gz"}}
        and cohort.labels == "decathlon"
    )


@pytest.mark.parametrize(
    ("names", "scheme"),
    [
        (
            [
                "non-enhancing tumor core",
                "surrounding non-enhancing FLAIR hyperintensity",
                "enhancing tissue",
                "resection cavity",
            ],
            "brats2024",
        ),
        (["necrotic core", "edema", "non-enhancing core", "enhancing core"], "brats2015"),
        (["necrotic and nonenhancing", "peritumoral edematous/invaded tissue", "Gd-enhancing"], "brats2023"),
        (["non_enhancing T2/FLAIR", "contrast-enhancing"], "1=oedema,2=enhancing"),
        (["non-enhancing", "enhancing"], "unknown"),
        (["edema", "enhancing and necrotic"], "unknown"),
    ],
)
def test_label_names_give_scheme_unless_ambiguous(tmp_path, names, scheme):
    labels = {name: value for value, name in enumerate(["background", *names])}
    create_empty_files(tmp_path, ["imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"])
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T1"}, "labels": labels}))
    assert read_cohort(tmp_path).labels == scheme
