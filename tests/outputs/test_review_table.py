import pytest
from hypothesis import given
from hypothesis import strategies as st

from chunkseg import UsageError
from chunkseg.outputs.review_table import ReviewTable


@pytest.mark.parametrize(
    "text",
    [
        "subject,decision,comment\n007,rejected,too thin\nAb,accepted,\n",
        "\ufeffMy review\r\n\r\nComments;Decision;Subject\r\ntoo thin; REJECT ;7\r\n;;\r\n;Accepted;ab\r\n",
        "subject\tdecision\tcomment\n007\t\ttoo thin\n007\trejected\nAb\taccept\nTotal\t2\n",
    ],
)
def test_read_accepts_forms_of_spreadsheets(tmp_path, text):
    (path := tmp_path / "review.csv").write_bytes(text.encode())
    table = ReviewTable.read(path, ["007", "Ab", "other"])
    assert [table.get_decision(name) for name in ("007", "Ab", "other")] == ["rejected", "accepted", ""]
    assert table.get_comment("007") == "too thin"


def test_ambiguous_name_matches_no_subject(tmp_path):
    (path := tmp_path / "review.csv").write_text("subject,decision\n7,rejected\n")
    assert [row.line for row in ReviewTable.read(path, ["007", "07"]).unmatched_rows] == [2]


def test_table_without_decision_column_is_refused(tmp_path):
    (path := tmp_path / "review.csv").write_text("subject,verdict\na,rejected\n")
    with pytest.raises(UsageError, match="no column `decision`"):
        ReviewTable.read(path, ["a"])


def test_write_backs_up_text_that_it_drops(tmp_path):
    (path := tmp_path / "review.csv").write_text(text := "Second rater\nsubject,decision\na,rejected\n")
    ReviewTable.read(path, ["a"]).write()
    assert [backup.read_text() for backup in tmp_path.glob("changed-*")] == [text]


@given(st.text("=+-@'\",;\n a1é<", max_size=12).map(str.strip))
def test_comment_survives_round_trip(tmp_path_factory, comment):
    table = ReviewTable(tmp_path_factory.mktemp("review") / "review.csv")
    table.set_cell("=a", "comment", comment)
    table.write()
    assert ReviewTable.read(table.path, ["=a"]).get_comment("=a") == comment
