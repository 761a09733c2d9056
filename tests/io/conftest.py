import pytest

from chunkseg.io import scan


@pytest.fixture(autouse=True, scope="module")
def small_slabs():
    """Make even the tests' small scans span several slabs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "SLAB_VOXELS", 400)
        yield
