"""Later versions must open what released ones stored. `build_archive.py` describes the archives.

These tests use only public names and their own fixtures, so a refactoring never has to edit them.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests.kept.build_archive import ROOT_PLACEHOLDER, VOLUME_ATLAS_ARCHIVE

ARCHIVE_PATHS = sorted(Path(__file__).parent.glob("format-*.tar.xz"))


@pytest.fixture(params=ARCHIVE_PATHS, ids=lambda path: path.name.partition(".")[0])
def archive_root(request, tmp_path):
    """A new extraction of one archive, with the source paths in each results.json pointing into it."""
    root = tmp_path / "archive"
    with tarfile.open(request.param) as archive:
        archive.extractall(root, filter="data")
    for path in root.glob("results/*/results.json"):
        path.write_text(path.read_text("utf-8").replace(ROOT_PLACEHOLDER, root.as_posix()), "utf-8")
    return root


@pytest.fixture
def legacy_root(tmp_path):
    """A new extraction of 0.1.0.zip: an atlas of volumes, a model and a workspace of format 1."""
    shutil.unpack_archive(VOLUME_ATLAS_ARCHIVE, tmp_path / "0.1.0")
    return tmp_path / "0.1.0"


@pytest.fixture
def run_options(tmp_path):
    """Keyword arguments for a run on threads with an empty workspace."""
    return {"workspace": tmp_path / "workspace", "scheduler": "threads"}
