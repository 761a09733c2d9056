from chunkseg.cohorts import Cohort, Subject
from chunkseg.cohorts.choices import MAX_REPORTED_SUBJECT_COUNT, rank_candidates, report_choices


def test_rank_candidates_names_deciding_criterion():
    criteria = [("even", lambda value: value % 2 == 0), ("small", lambda value: value < 5), ("any", bool)]
    assert rank_candidates([1, 2, 4, 6], criteria) == ([2, 4], "small")


def test_report_choices_never_omits_unconfirmed_subject_for_clear_one(capsys):
    subjects = [Subject(f"s{index}", {"t1": "a"}, choices=("clear",)) for index in range(30)]
    report_choices(Cohort((*subjects, Subject("last", {"t1": "a#?"}, choices=("ambiguous",)))))
    output = capsys.readouterr().err
    assert output.startswith("last:\n  ambiguous") and output.count("clear") == MAX_REPORTED_SUBJECT_COUNT - 1
    assert "11 more subjects" in output and "1 of 31 subjects" in output
