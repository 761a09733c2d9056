import pytest

from chunkseg.cohorts import read_cohort
from chunkseg.errors import UsageError

PLAIN_TABLE = "subject,site,t1,ct\n007,Zürich,a/t1.nii,a/ct#3\nb,Lund,b/t1.nii,\n"


def read_table_from_text(directory, text, **options):
    (directory / "cohort.csv").write_bytes(text.encode())
    return read_cohort(directory / "cohort.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_TABLE,
        "\ufeff" + PLAIN_TABLE.replace("\n", "\r\n"),
        PLAIN_TABLE.replace("\n", "\r"),
        "sep=;\n" + PLAIN_TABLE.replace(",", ";"),
        PLAIN_TABLE.replace(",", "\t"),
        PLAIN_TABLE.replace(",", " , ").replace("subject", "Subject").replace("t1 ", "T1 "),
        "Subjects of 2024,,,\n,,,\n" + PLAIN_TABLE + ",,,\n\nTotal,,,\n",
        PLAIN_TABLE.replace("\n", ",,\n"),
        PLAIN_TABLE.replace("/", "\\"),
        PLAIN_TABLE.replace(",\n", ",N/A\n"),
        PLAIN_TABLE.replace(",\n", "\n"),
        PLAIN_TABLE.replace("b,Lund", "subject,site,t1,ct\nb,Lund"),
        'age,date,notes,subject,site,t1,ct\n45,01/02/2020,"moved,\nsee x.nii",007,Zürich,a/t1.nii,a/ct#3\n'
        "3,index/a,and/or,b,Lund,b/t1.nii,\n",
    ],
)
def test_read_cohort_gives_same_subjects_for_table_variants(tmp_path, text):
    assert [
        (subject.name, subject.site, subject.patient, subject.scans)
        for subject in read_table_from_text(tmp_path, text)
    ] == [
        ("007", "Zürich", "007", {"t1": f"{tmp_path}/a/t1.nii", "ct": f"{tmp_path}/a/ct#3"}),
        ("b", "Lund", "b", {"t1": f"{tmp_path}/b/t1.nii"}),
    ]


def test_non_standard_columns_are_scans_if_cells_name_scans(tmp_path):
    (tmp_path / "a" / "ute").mkdir(parents=True)
    cohort = read_table_from_text(tmp_path, "subject,PD,ute,id,t1\na,/data/pd.nii.gz#1,a/ute#4,a,t1.nii\n")
    assert cohort.columns == ("t1", "pd", "ute")
    assert cohort.subjects[0].scans["pd"] == "/data/pd.nii.gz#1"


def test_non_scan_columns_become_metadata_and_round_trip(tmp_path):
    cohort = read_table_from_text(
        tmp_path, "subject,Age,site,t1,mask,grade,\na,045,X,a.nii,m.nii,IV,\nb,,X,b.nii,,II,\n"
    )
    expected = [{"age": "045", "grade": "IV"}, {"age": "", "grade": "II"}]
    assert cohort.columns == ("t1", "mask")
    assert [subject.metadata for subject in cohort] == expected
    cohort.write(tmp_path / "copy.csv")
    assert [subject.metadata for subject in read_cohort(tmp_path / "copy.csv")] == expected


def test_patient_names_are_case_insensitive(tmp_path):
    cohort = read_table_from_text(tmp_path, "subject,patient,t1\na,P1,a.nii\n\nb,p1,b.nii\nc,,\n")
    assert [(subject.patient, subject.line) for subject in cohort] == [("P1", 2), ("P1", 4), ("c", 5)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no column `subject`"),
        ("id,t1\na,a.nii\n", "no column `subject`"),
        ("subject,t1\n", "no subjects"),
        ("subject,t1,T1\na,a.nii,b.nii\n", "two columns named 't1'"),
        ("subject,t1\na,a.nii\nb,b.nii\na,c.nii\n", r"'a' twice \(lines 2 and 4\)"),
        ("subject,t1\na,a.nii\nA,b.nii\n", "'A' twice, once as 'a'"),
        ("subject,t1\n,a.nii\n", "line 2, has scans but no subject"),
        ("subject,t1\nDoe, J,a.nii\n", "line 2, has more cells"),
        ('subject,t1\na,"a.nii\nb,b.nii\n', "line 2.*unclosed quote"),
    ],
)
def test_invalid_table_is_refused_with_cause(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        read_table_from_text(tmp_path, text)


def test_non_table_file_is_refused_with_remedy(tmp_path):
    (tmp_path / "old.csv").write_bytes(PLAIN_TABLE.encode("cp1252"))
    for name, cause in [
        ("old.csv", "CSV UTF-8"),
        ("a.xlsx", "workbook"),
        ("a.nii", "scan"),
        ("x", "No such"),
    ]:
        with pytest.raises(UsageError, match=cause):
            read_cohort(tmp_path / name)


def test_require_columns_needs_one_subject_with_column(tmp_path):
    cohort = read_table_from_text(tmp_path, PLAIN_TABLE)
    cohort.require_columns(["t1", "ct"], "training")
    with pytest.raises(UsageError, match=r"'ct', needed for training\. It has t1\."):
        cohort.subset(cohort.subjects[1:]).require_columns(["t1", "ct"], "training")


def test_labels_argument_is_validated_and_overrides_table(tmp_path):
    text = "subject,label,label_scheme\na,a.nii,decathlon\n"
    assert read_table_from_text(tmp_path, text, labels="brats2023").labels == "brats2023"
    with pytest.raises(UsageError, match="no label scheme 'brat'"):
        read_table_from_text(tmp_path, text, labels="brat")


def test_column_aliases_are_resolved(tmp_path):
    (table := tmp_path / "a.csv").write_text(
        "Subject,T1w,T1ce,T2w,T2-FLAIR,Seg\na,1.nii,2.nii,3.nii,4.nii,5.nii"
    )
    scans = read_cohort(table).subjects[0].scans
    assert [scans[column][-5] for column in ("t1", "t1c", "t2", "flair", "label")] == list("12345")


def test_label_scheme_may_differ_by_row(tmp_path):
    text = "subject,label,Label Scheme\na,a.nii,BraTS2021\nb,b.nii,decathlon\nc,c.nii,\n"
    cohort = read_table_from_text(tmp_path, text)
    cohort.write(tmp_path / "copy.csv")
    for actual in (cohort, read_cohort(tmp_path / "copy.csv")):
        assert list(map(actual.get_label_scheme, actual)) == ["brats2021", "decathlon", "unknown"]
    overridden = read_table_from_text(tmp_path, text, labels="brats2023")
    assert set(map(overridden.get_label_scheme, overridden)) == {"brats2023"}


def test_single_label_scheme_applies_to_all_rows(tmp_path):
    text = "subject,label,label_scheme\na,a.nii,BraTS2021\nb,b.nii,brats2021\nc,c.nii,N/A\n"
    assert read_table_from_text(tmp_path, text).labels == "brats2021"
