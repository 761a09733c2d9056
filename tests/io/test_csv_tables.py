import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from chunkseg.io.csv_tables import read_table, write_table


def test_write_table_rounds_floats_and_escapes_formulas(tmp_path):
    rows = [
        {"subject": "=1+1", "dice": np.float32(0.1), "error": -2 / 3},
        {"subject": "007", "dice": float("nan"), "error": None, "voxels": 12345678},
    ]
    write_table(tmp_path / "a.csv", rows)
    assert (tmp_path / "a.csv").read_text().splitlines() == [
        "subject,dice,error,voxels",
        "'=1+1,0.1,-0.666667,",
        "007,,,12345678",
    ]


@given(st.lists(st.text("'=+-@1a ,\"\n\r\té"), min_size=1))
def test_table_round_trips_any_text(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    rows = [{"subject": text} for text in [*texts, "'=1", "-1", "'-1", "-a"]]
    write_table(path, rows)
    assert read_table(path) == rows
