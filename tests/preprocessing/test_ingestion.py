import numpy as np
import pytest

import chunkseg
from chunkseg.errors import SubjectError
from chunkseg.execution.context import open_context
from chunkseg.geometry import Grid, Image
from chunkseg.io import write_image
from chunkseg.io.registry import READER_VERSIONS
from chunkseg.preprocessing.ingestion import hash_source_files, ingest_scan, ingest_source
from tests.io.scan_files import VOXELS, write_with_itk


def test_file_replaced_after_hashing_is_not_cached_under_old_hash(tmp_path):
    source, workspace = str(tmp_path / "t1.nii"), tmp_path / "workspace"
    original = Image(np.ones((4, 4, 4), np.int16), Grid.from_spacing((4, 4, 4)))
    write_image(source, original)
    with open_context(1, workspace=workspace) as context:
        hash_source_files(context, source)
        write_image(source, original.with_array(2 * original.array))
        with pytest.raises(SubjectError, match="changed while it was being read"):
            ingest_source(context, source, "intensity")

    write_image(source, original)
    with open_context(1, workspace=workspace) as context:
        assert np.array_equal(
            ingest_source(context, source, "intensity").levels[0].load().array, original.array
        )


def test_reader_version_invalidates_only_its_own_format(tmp_path, monkeypatch):
    grid = Grid.from_spacing(VOXELS.shape)
    scans = {
        "t1": str(write_with_itk(tmp_path / "a.nii", grid)),
        "t2": str(write_with_itk(tmp_path / "a.nrrd", grid)),
    }
    subject = chunkseg.Subject("a", scans)
    with open_context(1, scheduler="threads") as context:
        old_keys = [ingest_scan(context, subject, column).key for column in scans]
        monkeypatch.setitem(READER_VERSIONS, "nrrd", READER_VERSIONS["nrrd"] + 1)
        new_keys = [ingest_scan(context, subject, column).key for column in scans]
    assert new_keys[0] == old_keys[0] and new_keys[1] != old_keys[1]
