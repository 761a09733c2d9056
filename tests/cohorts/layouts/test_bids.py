import json

import numpy as np
import pytest

from chunkseg.cohorts import read_cohort
from chunkseg.geometry import Grid, Image
from chunkseg.io import write_image
from tests.cohorts.cohort_files import create_empty_files, get_file_names


def test_bids_sessions_share_patient(tmp_path):
    session_names = ["T1w", "acq-fast_T1w", "ce-gad_T1w", "part-phase_T2w", "run-2_FLAIR", "run-1_FLAIR"]
    names = [f"sub-01/ses-a/anat/sub-01_ses-a_{name}.nii.gz" for name in session_names]
    names += ["sub-01/ses-b/anat/sub-01_ses-b_T1w.nii", "sub-02/anat/sub-02_T2w.nii.gz"]
    create_empty_files(
        tmp_path, [*names, "derivatives/x/sub-03/anat/sub-03_T1w.nii", "sub-02/anat/sub-02_T2w.json"]
    )
    (tmp_path / "participants.tsv").write_text("participant_id\tsite\nsub-01\tLund\nsub-02\tn/a\n")
    cohort = read_cohort(tmp_path)
    assert get_file_names(cohort) == {
        "sub-01_ses-a": {
            "t1": "sub-01_ses-a_T1w.nii.gz",
            "t1c": "sub-01_ses-a_ce-gad_T1w.nii.gz",
            "flair": "sub-01_ses-a_run-1_FLAIR.nii.gz",
        },
        "sub-01_ses-b": {"t1": "sub-01_ses-b_T1w.nii"},
        "sub-02": {"t2": "sub-02_T2w.nii.gz"},
    }
    assert [(subject.patient, subject.site) for subject in cohort] == [
        ("sub-01", "Lund"),
        ("sub-01", "Lund"),
        ("sub-02", ""),
    ]


def read_participant(root, stems, sidecars=None):
    """Return each column's file name, without `sub-1_` and `.nii`, for a participant with these images."""
    create_empty_files(root, [f"sub-1/anat/sub-1_{stem}.nii" for stem in stems])
    for name, content in (sidecars or {}).items():
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    file_names = get_file_names(read_cohort(root))["sub-1"]
    return {column: name.removeprefix("sub-1_").replace(".nii", "") for column, name in file_names.items()}


@pytest.mark.parametrize("sidecar_path", ["sub-1/anat/sub-1_acq-a_T1w.json", "acq-a_T1w.json"])
@pytest.mark.parametrize(
    "sidecar",
    [
        {"ContrastBolusIngredient": "GADOLINIUM"},
        {"ContrastBolusAgent": "Dotarem"},
        {"SeriesDescription": "T1 +C"},
    ],
)
def test_contrast_in_own_or_inherited_sidecar_gives_t1c(tmp_path, sidecar_path, sidecar):
    actual = read_participant(tmp_path, ["acq-a_T1w", "acq-b_T1w"], {sidecar_path: sidecar})
    assert actual == {"t1c": "acq-a_T1w", "t1": "acq-b_T1w"}


@pytest.mark.parametrize(
    ("stems", "expected"),
    [
        (["acq-cspine_T1w", "acq-mprage_T1w"], "acq-mprage_T1w"),
        (["acq-inv1_T1w", "acq-inv2_T1w", "acq-uni_T1w"], "acq-uni_T1w"),
        (["inv-1_MP2RAGE", "UNIT1"], "UNIT1"),
        (["UNIT1", "acq-mprage_T1w"], "acq-mprage_T1w"),
        (["acq-postop_T1w"], "acq-postop_T1w"),
        (["acq-a_T1w", "acq-b_T1w"], "acq-a_T1w#?"),
    ],
)
def test_t1_is_chosen_by_name_or_needs_confirmation(tmp_path, capsys, stems, expected):
    assert read_participant(tmp_path, stems) == {"t1": expected}
    candidates = [stem for stem in stems if "MP2RAGE" not in stem]
    output = capsys.readouterr().err
    assert len(candidates) == 1 or all(stem in output for stem in candidates)


@pytest.mark.parametrize("sidecar", ["{", {"ContrastBolusIngredient": "GADOLINIUM"}])
def test_t1_with_invalid_or_contradictory_sidecar_needs_confirmation(tmp_path, sidecar):
    assert read_participant(tmp_path, ["ce-none_T1w"], {"T1w.json": sidecar}) == {"t1": "ce-none_T1w#?"}


def test_header_decides_between_acquisitions(tmp_path):
    for label, spacing_mm in {"coarse": (30, 30, 30), "fine": (20, 20, 20), "slab": (2, 20, 20)}.items():
        image = Image(np.ones((8, 8, 8), np.uint8), Grid.from_spacing((8, 8, 8), spacing_mm))
        write_image(tmp_path / f"sub-1/anat/sub-1_acq-{label}_T2w.nii", image)
    assert read_participant(tmp_path, []) == {"t2": "acq-fine_T2w"}


def test_participants_table_gives_metadata(tmp_path):
    create_empty_files(tmp_path, ["sub-1/anat/sub-1_T1w.nii"])
    (tmp_path / "participants.tsv").write_text("participant_id\tAge\tsite\tsex\tT1\nsub-1\t45\tA\tn/a\tyes\n")
    (subject,) = read_cohort(tmp_path)
    assert (subject.site, subject.metadata) == ("A", {"age": "45", "sex": ""})
