import pytest

from chunkseg.cohorts import read_cohort
from chunkseg.errors import SubjectError, UsageError
from chunkseg.io import open_scan
from tests.cohorts.cohort_files import get_file_names
from tests.io.dicom_files import create_series, save_series


def create_mr_series(number, description="", slice_count=3, **tags):
    return create_series(
        range(slice_count), series_number=number, modality="MR", SeriesDescription=description, **tags
    )


def test_export_is_grouped_by_patient_study_and_sequence(tmp_path):
    for datasets in [
        create_mr_series(1, "t1_localizer", slice_count=5),
        create_mr_series(2, "AX T1 FLAIR"),
        create_mr_series(3, "t1_mprage_post"),
        create_mr_series(4, "t2_tirm_dark-fluid"),
        create_mr_series(5, EchoTime=100, RepetitionTime=4000),
        create_mr_series(6, "T1 reformat", slice_count=5, ImageType=["DERIVED", "SECONDARY"]),
    ]:
        save_series(tmp_path / "a" / "mr", datasets)
    save_series(tmp_path / "a" / "ct", create_series(StudyInstanceUID="1.2.4"))
    save_series(
        tmp_path / "b" / "late", create_mr_series(1, "T1", StudyInstanceUID="1.2.5", StudyDate="20200102")
    )
    save_series(
        tmp_path / "b" / "early", create_mr_series(1, "T1", StudyInstanceUID="1.2.6", StudyDate="20200101")
    )
    cohort = read_cohort(tmp_path)
    assert get_file_names(cohort) == {
        "a": {"t1": "mr#2", "t1c": "mr#3", "flair": "mr#4", "t2": "mr#5", "ct": "ct"},
        "b_1": {"t1": "early"},
        "b_2": {"t1": "late"},
    }
    assert [subject.patient for subject in cohort] == ["a", "b", "b"]
    assert open_scan(cohort.subjects[0].scans["flair"]).grid.shape[0] == 3


def test_series_directories_of_one_patient_form_one_subject(tmp_path):
    save_series(tmp_path / "a" / "1", create_mr_series(1, "T1"))
    truncated = save_series(tmp_path / "a" / "2", create_mr_series(2, "T2"))[-1]
    truncated.write_bytes(truncated.read_bytes()[:-9])
    cohort = read_cohort(tmp_path / "a")
    assert get_file_names(cohort) == {"a": {"t1": "1", "t2": "2"}}
    with pytest.raises(SubjectError, match="cut short"):
        open_scan(cohort.subjects[0].scans["t2"])


def test_directory_with_several_patients_is_refused(tmp_path):
    save_series(tmp_path, create_mr_series(1, "T1") + create_mr_series(2, "T2", PatientID="another"))
    with pytest.raises(UsageError, match="several patients"):
        read_cohort(tmp_path)


SPIN_ECHO = {"ScanningSequence": "SE", "RepetitionTime": 5000, "EchoTime": 100}
GRADIENT_ECHO = {"ScanningSequence": "GR", "RepetitionTime": 700, "EchoTime": 20}
AGENT = {"ContrastBolusAgent": "gadobutrol"}


def save_study(directory, series):
    """Save each (description, tags) in a subdirectory named after its series number, counted from 1."""
    for number, (description, tags) in enumerate(series, 1):
        save_series(directory / str(number), create_mr_series(number, description, **tags))


def create_time_tags(time):
    return {"AcquisitionTime": time}


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([("t2", SPIN_ECHO), ("t2", GRADIENT_ECHO | {"slice_count": 5})], {"t2": "1"}),
        (
            [("t1_mp2rage_UNI", {"ImageType": ["DERIVED", "PRIMARY", "M", "UNI"]}), ("t1_mp2rage_INV2", {})],
            {"t1": "1"},
        ),
        ([("t1", {"BodyPartExamined": "BRAIN"}), ("t1", {"BodyPartExamined": "CSPINE"})], {"t1": "1"}),
        ([("T1 no contrast", {}), ("T1 with contrast", AGENT)], {"t1": "1", "t1c": "2"}),
        ([("T1 post-op", {}), ("T1 post-op +C", {})], {"t1": "1", "t1c": "2"}),
        ([("T1 pre-op", {}), ("T1 pre-op", AGENT)], {"t1": "1", "t1c": "2"}),
        ([("T1 pre", AGENT), ("T1 post", AGENT)], {"t1": "1", "t1c": "2"}),
        (
            [
                ("T1", AGENT | create_time_tags(time) | {"ContrastBolusStartTime": "101000"})
                for time in ("100000", "101500")
            ],
            {"t1": "1", "t1c": "2"},
        ),
        (
            [
                ("T1", create_time_tags("1000")),
                ("T1 +C", create_time_tags("1010")),
                ("T1", create_time_tags("1020") | {"slice_count": 5}),
            ],
            {"t1": "1", "t1c": "2"},
        ),
        (
            [("T1", {"ImageType": ["DERIVED", "PRIMARY", code]}) for code in ("W", "IP", "OP", "F")],
            {"t1": "2"},
        ),
        ([("T2", {"PixelSpacing": [20, 20], "SliceThickness": 99}), ("T2", {"slice_count": 9})], {"t2": "1"}),
        ([("T2", {}), ("T2", {})], {"t2": "2"}),
        ([("T1", create_time_tags("1000")), ("T1", create_time_tags("1006"))], {"t1": "2"}),
        # These are ambiguous.
        ([("T1", create_time_tags("1000")), ("T1", create_time_tags("1030"))], {"t1": "1#?"}),
        ([("T1", {}), ("T1", {})], {"t1": "1#?"}),
        ([("T1 pre", AGENT)], {"t1": "1#?"}),
        ([("T1 +C", create_time_tags("1000")), ("T1", create_time_tags("1010"))], {"t1c": "1", "t1": "2#?"}),
    ],
)
def test_series_is_chosen_or_needs_confirmation(tmp_path, capsys, series, expected):
    save_study(tmp_path / "a", series)
    assert get_file_names(read_cohort(tmp_path)) == {"a": expected}
    output = capsys.readouterr().err
    assert all(f"a/{number} (" in output for number in range(1, len(series) + 1))


def test_choices_contain_no_header_text(tmp_path, capsys):
    tags = {"BodyPartExamined": "DOE", "ContrastBolusAgent": "Doe", "AcquisitionTime": "123456"}
    save_study(tmp_path / "export/a", [("T1 Doe", tags), ("T1 Doe", tags), ("Doe", tags)])
    read_cohort(tmp_path / "export").write(tmp_path / "table.csv")
    for text in (capsys.readouterr().err, (tmp_path / "table.csv").read_text()):
        assert "t1c is a/2" in text and "Passed over: a/1" in text
        assert not any(identifier in text.lower() for identifier in ("doe", "mrn4711", "19991231", "123456"))


def test_ambiguous_series_is_confirmed_by_editing_table(tmp_path):
    save_study(tmp_path / "a", [("T1", {}), ("T1", {})])
    read_cohort(tmp_path).write(table := tmp_path / "cohort.csv")
    (subject,) = read_cohort(table)
    with pytest.raises(SubjectError, match="needs confirmation"):
        open_scan(subject.scans["t1"])
    table.write_text(table.read_text().replace("?", ""))
    (subject,) = read_cohort(table)
    assert open_scan(subject.scans["t1"]).grid.shape[0] == 3 and not subject.metadata


def test_series_in_parts_fails_instead_of_losing_slices(tmp_path):
    datasets = create_mr_series(1, "T1", slice_count=16)
    for dataset in datasets[12:]:
        dataset.PixelSpacing = [2.2, 1.5]
    save_series(tmp_path / "a", datasets)
    (subject,) = read_cohort(tmp_path)
    with pytest.raises(SubjectError, match="only a part"):
        open_scan(subject.scans["t1"])


@pytest.mark.parametrize(
    ("second_date", "expected"),
    [
        ("20200103", {"a": {"t1": "1", "flair": "2"}}),
        ("20210101", {"a_1": {"t1": "1"}, "a_2": {"flair": "2"}}),
    ],
)
def test_mr_studies_are_merged_only_if_close_in_time(tmp_path, second_date, expected):
    second_study = {"StudyDate": second_date, "StudyInstanceUID": "1.2.4"}
    save_study(tmp_path / "a", [("T1", {"StudyDate": "20200101"}), ("FLAIR", second_study)])
    assert get_file_names(read_cohort(tmp_path)) == expected
