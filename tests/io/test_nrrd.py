import bz2
import gzip

import numpy as np
import pytest

from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid
from chunkseg.io import open_scan, read_image
from tests.io.scan_files import (
    VOXELS,
    assert_scan_equal,
)


def test_nrrd_converts_space_unit_byte_order_and_bzip2(tmp_path):
    header = (
        "NRRD0004\ntype: unsigned short int\ndimension: 4\nspace: right-anterior-superior\nsizes: 1 11 10 9\n"
        'space directions: none (0.1,0,0) (0, 0.2, 0) (0,0.1,0.3)\nspace units: "cm" "cm" "cm"\n'
        "space origin: (1,2,3)\nendian: big\nencoding: bzip2\n\n"
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bz2.compress(VOXELS.astype(">u2").tobytes()))
    affine = [[0, 0, -1, -10], [-1, -2, 0, -20], [3, 0, 0, 30], [0, 0, 0, 1]]
    assert_scan_equal(tmp_path / "a.nrrd", Grid(VOXELS.shape, affine))


GRID = Grid.from_spacing(VOXELS.shape)
LIST_AXIS_FIELDS = {
    "dimension": "4",
    "sizes": "2 11 10 9",
    "space directions": "none (1,0,0) (0,1,0) (0,0,1)",
    "kinds": "list domain domain domain",
}


def write_nrrd(path, data, fields=None, annotations=""):
    fields = {
        "type": "short",
        "dimension": "3",
        "space": "left-posterior-superior",
        "sizes": "11 10 9",
        "space directions": "(1,0,0) (0,1,0) (0,0,1)",
        "endian": "little",
        "encoding": "raw",
    } | (fields or {})
    lines = "".join(f"{key}: {value}\n" for key, value in fields.items() if value)
    path.write_bytes(f"NRRD0004\n{lines}{annotations}\n".encode() + data)
    return path


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ({"endian": "BIG"}, VOXELS.astype(">i2").tobytes()),
        ({"encoding": "RAW", "space": "LPS"}, VOXELS.tobytes()),
        ({"encoding": "GZ", "line skip": "1"}, b"skipped\n" + gzip.compress(VOXELS.tobytes())),
        ({"byte skip": "-1"}, bytes(7) + VOXELS.tobytes()),
    ],
    ids=["endian", "encoding", "line skip", "byte skip"],
)
def test_nrrd_reads_header_variants(tmp_path, fields, data):
    assert_scan_equal(write_nrrd(tmp_path / "a.nrrd", data, fields), GRID)


@pytest.mark.parametrize("has_kinds", [True, False])
@pytest.mark.parametrize("list_axis", [0, 3])
def test_nrrd_selects_volume_along_list_axis(tmp_path, has_kinds, list_axis):
    fields = {"dimension": "4"}
    for key in ("sizes", "space directions", "kinds"):
        list_value, *values = LIST_AXIS_FIELDS[key].split()
        values.insert(list_axis, list_value)
        fields[key] = " ".join(values) if has_kinds or key != "kinds" else ""
    path = write_nrrd(tmp_path / "a.nrrd", np.stack([VOXELS + 1, VOXELS], 3 - list_axis).tobytes(), fields)
    with pytest.raises(SubjectError, match="2 volumes"):
        open_scan(path)
    assert_scan_equal(f"{path}#0", GRID, VOXELS + 1)
    assert_scan_equal(f"{path}#1", GRID)


def test_nrrd_reads_slice_in_three_dimensional_space(tmp_path):
    fields = {"dimension": "2", "sizes": "11 10", "space directions": "(1,0,0) (0,1,0)"}
    path = write_nrrd(tmp_path / "a.nrrd", VOXELS[0].tobytes(), fields)
    assert_scan_equal(path, Grid.from_spacing((1, 10, 11)), VOXELS[:1])


@pytest.mark.parametrize("fields", [{"space": "scanner-xyz"}, {"space directions": ""}])
def test_nrrd_refuses_unknown_orientation(tmp_path, fields):
    with pytest.raises(SubjectError, match="left and right in doubt"):
        open_scan(write_nrrd(tmp_path / "a.nrrd", VOXELS.tobytes(), fields))


@pytest.mark.parametrize("layer_order", [1, -1])
def test_slicer_layers_are_merged_with_inner_segments_on_top(tmp_path, layer_order):
    expected = np.zeros_like(VOXELS)
    expected[1:8, 1:8, 1:8], expected[2:6, 2:6, 2:6], expected[3:5, 3:5, 3:5] = 2, 4, 1
    layers = [np.where(expected > 0, 2, expected), np.where(expected == 2, 0, expected)][::layer_order]
    path = write_nrrd(tmp_path / "a.seg.nrrd", np.stack(layers, -1).tobytes(), LIST_AXIS_FIELDS)
    assert_scan_equal(path, GRID, expected)
    assert_scan_equal(f"{path}#1", GRID, layers[1])


@pytest.mark.parametrize(
    ("name", "annotations"),
    [("a.seg.nrrd", ""), ("a.nrrd", "Segment0_ID:=a\nSegment0_LabelValue:=1\nSegment1_LabelValue:=1\n")],
)
def test_slicer_layers_that_share_label_value_are_refused(tmp_path, name, annotations):
    layers = np.stack([VOXELS > 20, VOXELS > 80], -1).astype(np.int16)
    with pytest.raises(SubjectError, match="same label value"):
        read_image(write_nrrd(tmp_path / name, layers.tobytes(), LIST_AXIS_FIELDS, annotations))
