import re

import numpy as np
import pytest
import SimpleITK as sitk

from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid
from chunkseg.io import read_image
from tests.io.scan_files import VOXELS, assert_scan_equal, create_oblique_grid, write_with_itk


def test_metaimage_ignores_field_without_value(tmp_path):
    path = write_with_itk(tmp_path / "a.mha", create_oblique_grid())
    path.write_bytes(path.read_bytes().replace(b"TransformMatrix", b"Comment =\nTransformMatrix", 1))
    assert_scan_equal(path, create_oblique_grid())


def test_metaimage_applies_header_rescaling(tmp_path):
    path = write_with_itk(tmp_path / "a.mha", create_oblique_grid())
    fields = b"ElementToIntensityFunctionSlope = 0.5\nElementToIntensityFunctionOffset = -3\nElementType"
    path.write_bytes(path.read_bytes().replace(b"ElementType", fields, 1))
    assert_scan_equal(path, create_oblique_grid(), VOXELS * 0.5 - 3)


@pytest.mark.parametrize("is_vector", [False, True])
def test_metaimage_selects_volume_or_channel(tmp_path, is_vector):
    volumes = np.stack([VOXELS + 1, VOXELS], -1 if is_vector else 0)
    sitk.WriteImage(sitk.GetImageFromArray(volumes, isVector=is_vector), path := tmp_path / "a.mha")
    with pytest.raises(SubjectError, match="2 volumes"):
        read_image(path)
    assert_scan_equal(f"{path}#1", Grid.from_spacing(VOXELS.shape))


def test_metaimage_refuses_compressed_data_shorter_than_header_states(tmp_path):
    path = write_with_itk(tmp_path / "a.mha", create_oblique_grid(), compressed=True)
    path.write_bytes(path.read_bytes().replace(b"11 10 9", b"11 10 12", 1))
    with pytest.raises(SubjectError, match="cut short"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.mha", "a.mhd"])
def test_metaimage_reads_compressed_data_without_stated_size(tmp_path, name):
    path = write_with_itk(tmp_path / name, create_oblique_grid(), compressed=True)
    path.write_bytes(re.sub(rb"CompressedDataSize = \d+\n", b"", path.read_bytes(), count=1))
    assert_scan_equal(path, create_oblique_grid())


@pytest.mark.parametrize("value", [b"1 2", b"1 2 nan", b"1,5 2 3"])
def test_metaimage_refuses_malformed_vector(tmp_path, value):
    path = write_with_itk(tmp_path / "a.mha", create_oblique_grid())
    path.write_bytes(re.sub(rb"Offset = .*", b"Offset = " + value, path.read_bytes(), count=1))
    with pytest.raises(SubjectError, match=r"Offset|damaged"):
        read_image(path)
