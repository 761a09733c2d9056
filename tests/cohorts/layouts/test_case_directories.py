import pytest

from chunkseg.cohorts import read_cohort
from chunkseg.errors import UsageError
from tests.cohorts.cohort_files import create_empty_files, get_file_names

COLUMNS = ("t1", "t1c", "t2", "flair", "label")
BRATS_2021_SUFFIXES = ("t1", "t1ce", "t2", "flair", "seg")
BRATS_2023_SUFFIXES = ("t1n", "t1c", "t2w", "t2f", "seg")


@pytest.mark.parametrize(
    ("case", "separator", "suffixes", "scheme", "patient"),
    [
        ("Brats18_TCIA01_201_1", "_", BRATS_2021_SUFFIXES, "brats2021", "Brats18_TCIA01_201_1"),
        ("BraTS-GLI-00005-001", "-", BRATS_2023_SUFFIXES, "brats2023", "BraTS-GLI-00005"),
        ("BraTS-GLI-00005-100", "-", BRATS_2023_SUFFIXES, "brats2024", "BraTS-GLI-00005"),
        ("BraTS-PED-00002-000", "-", BRATS_2023_SUFFIXES, "unknown", "BraTS-PED-00002"),
    ],
)
def test_brats_declares_label_scheme_of_its_year(tmp_path, case, separator, suffixes, scheme, patient):
    names = [f"{case}{separator}{suffix}.nii.gz" for suffix in suffixes]
    create_empty_files(
        tmp_path, [f"HGG/{case}/{name}" for name in [*names, f"._{names[0]}"]] + ["survival.csv"]
    )
    for root in (tmp_path, tmp_path / "HGG" / case):
        cohort = read_cohort(root)
        assert get_file_names(cohort) == {case: dict(zip(COLUMNS, names, strict=True))}
        assert (cohort.labels, cohort.subjects[0].patient) == (scheme, patient)


def test_brats_2015_reads_directory_per_image(tmp_path):
    stems = [
        f"VSD.Brain.XX.O.{modality}.54{index}"
        for index, modality in enumerate(["MR_T1", "MR_T1c", "MR_T2", "MR_Flair", "OT"])
    ]
    cohort = read_cohort(create_empty_files(tmp_path, [f"HGG/pat1/{stem}/{stem}.mha" for stem in stems]))
    assert get_file_names(cohort) == {
        "pat1": {column: f"{stem}.mha" for column, stem in zip(COLUMNS, stems, strict=True)}
    }
    assert cohort.labels == "brats2015"


def test_synthrad_gives_site_and_mask(tmp_path):
    names = [f"brain/{case}/{name}.mha" for case in ("1BA005", "1BC047") for name in ("mr", "ct", "mask")]
    cohort = read_cohort(
        create_empty_files(tmp_path, [*names, "brain/overview/1BA005_train.png", "template_t1.nii"])
    )
    scans = {"t1": "mr.mha", "ct": "ct.mha", "mask": "mask.mha"}
    assert get_file_names(cohort) == {"1BA005": scans, "1BC047": scans}
    assert [subject.site for subject in cohort] == ["A", "C"]


@pytest.mark.parametrize("root", [".", "Task1", "Task1/brain"])
def test_synthrad_download_gives_only_heads(tmp_path, root):
    cases = ["brain/1BA001", "brain/1BB002", "pelvis/1PA001"]
    names = [f"Task1/{case}/{name}.nii.gz" for case in cases for name in ("mr", "ct", "mask")]
    create_empty_files(
        tmp_path, [*names, "Task1/brain/overview/1BA001_train.png", "Task1/brain/overview/1_brain.xlsx"]
    )
    assert [(subject.name, subject.site) for subject in read_cohort(tmp_path / root)] == [
        ("1BA001", "A"),
        ("1BB002", "B"),
    ]


def test_unknown_layout_asks_for_table(tmp_path):
    with pytest.raises(UsageError, match="List its scans in a table"):
        read_cohort(create_empty_files(tmp_path, ["a/notes.txt", "head.nii.gz"]))


@pytest.mark.parametrize(
    "stems",
    [
        ("T1", "CT1", "T2", "FLAIR", "segmentation"),
        ("p1_brain_t1", "p1_brain_t1ce", "p1_brain_t2", "p1_brain_flair", "p1_final_seg"),
        ("brain_t1n", "brain_t1c", "brain_t2w", "brain_t2f", "tumor_seg"),
        ("p1_T1", "p1_T1GD", "p1_T2", "p1_FLAIR", "p1_tumor_segmentation"),
        ("p1_t1_pre", "p1_t1_post", "p1_t2", "p1_t2_flair", "Segmentation.seg"),
    ],
    ids=["HD-GLIO", "FeTS", "FeTS 2", "UCSF-PDGM", "Slicer"],
)
def test_other_tools_file_names_give_one_complete_subject(tmp_path, stems):
    names = [f"{stem}.nii.gz" for stem in stems]
    cohort = read_cohort(create_empty_files(tmp_path, [f"p1/{name}" for name in names]))
    assert get_file_names(cohort) == {"p1": dict(zip(COLUMNS, names, strict=True))}


def test_unrecognised_files_are_reported(tmp_path, capsys):
    ignored = ["mask.nii", "p1_brain_seg.nii", "p1_t1_bias.nii", "p1_wm_seg.nii"]
    cohort = read_cohort(create_empty_files(tmp_path, [f"p1/{name}" for name in ["p1_t1.nii", *ignored]]))
    assert get_file_names(cohort) == {"p1": {"t1": "p1_t1.nii"}}
    output = capsys.readouterr().err
    assert all(name in output for name in ignored)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["t1.nii", "t1.nii.gz"], "t1.nii.gz"),
        (["t1.hdr", "t1.img"], "t1.img"),
        (["t1.nii", "t1.nrrd"], "t1.nrrd#?"),
        (["T1w.nii", "t1.nii"], "t1.nii#?"),
    ],
)
def test_different_files_for_one_column_need_confirmation(tmp_path, names, expected):
    cohort = read_cohort(create_empty_files(tmp_path, ["b/t1.nii", *(f"a/{name}" for name in names)]))
    assert get_file_names(cohort) == {"a": {"t1": expected}, "b": {"t1": "t1.nii"}}


def test_mixed_brats_years_keep_their_own_schemes(tmp_path):
    names = [f"a/a_{suffix}.nii" for suffix in BRATS_2021_SUFFIXES]
    names += [f"b/b-{suffix}.nii" for suffix in BRATS_2023_SUFFIXES]
    cohort = read_cohort(create_empty_files(tmp_path, names))
    assert list(map(cohort.get_label_scheme, cohort)) == ["brats2021", "brats2023"]
