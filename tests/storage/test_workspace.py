import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from chunkseg.errors import CorruptCacheError, UsageError
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.storage.serialisation import compute_hash, deserialise_record, serialise_record
from chunkseg.storage.volume import create_volume, save_volume
from chunkseg.storage.workspace import MARKER_FILE, Workspace

KEY = f"step-1/{compute_hash()}"
IMAGE = Image(np.arange(24, dtype=np.int16).reshape(2, 3, 4), Grid.from_spacing((2, 3, 4)))


@pytest.fixture
def workspace(tmp_path):
    return Workspace.open(tmp_path / "workspace")


def test_record_survives_round_trip():
    value = {"warp": Transform(np.eye(4) * 2, IMAGE), "bytes": b"\0\1", "number": 0.1}
    value["arrays"] = [IMAGE.array.T, np.array("text"), np.zeros((0, 3)), np.array([True, False])]
    assert compute_hash(deserialise_record(serialise_record(value))) == compute_hash(value)


def test_hash_distinguishes_values_shapes_and_dtypes():
    zeros = np.zeros(4, np.int32)
    arrays = [zeros, zeros + 1, zeros.reshape(2, 2), zeros.view(np.float32)]
    assert len(set(map(compute_hash, arrays))) == len(arrays)


def test_moved_workspace_is_readable(workspace, tmp_path):
    workspace.save_record(KEY, save_volume(workspace, KEY, IMAGE))
    moved = Workspace.open(shutil.move(workspace.url, tmp_path / "moved"))
    assert np.array_equal(moved.load_record(KEY).load().array, IMAGE.array)


def test_open_rejects_newer_format(workspace):
    workspace.write_file(MARKER_FILE, json.dumps({"format": 99}).encode())
    with pytest.raises(UsageError, match="Upgrade"):
        Workspace.open(workspace.url)


@pytest.fixture(params=["BatchedCodecPipeline", "FusedCodecPipeline"])
def codec_pipeline(request):
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{request.param}"}):
        yield


@pytest.mark.usefixtures("codec_pipeline")
@pytest.mark.parametrize("name", ["c.0.0.0", "zarr.json"])
@pytest.mark.parametrize("kept_fraction", [None, 0, 0.5], ids=["deleted", "empty", "truncated"])
def test_read_detects_corrupt_file(workspace, tmp_path, name, kept_fraction):
    workspace.save_record(KEY, save_volume(workspace, KEY, IMAGE))
    # A copy has another URL, so its metadata is not cached.
    volume = Workspace.open(shutil.copytree(workspace.url, tmp_path / "copy")).load_record(KEY)
    path = Path(volume.url, name)
    content = path.read_bytes()
    path.unlink()
    if kept_fraction is not None:
        path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(CorruptCacheError):
        volume.load()


def test_invalid_selection_is_not_reported_as_corruption(workspace):
    volume = save_volume(workspace, KEY, IMAGE)
    with pytest.raises(TypeError):
        volume.read((slice(0, 1.5), slice(0, 3), slice(0, 4)))


@pytest.mark.parametrize("name", ["study #2", "why?", "a::b", "[12]*", "50%20;x"])
def test_workspace_path_may_hold_url_and_glob_characters(tmp_path, name):
    workspace = Workspace.open(tmp_path / name)
    workspace.save_record(KEY, save_volume(workspace, KEY, IMAGE))
    assert np.array_equal(workspace.load_record(KEY).load().array, IMAGE.array)
    assert workspace.clear()[1] == 3
    assert sorted(tmp_path.rglob("*")) == [tmp_path / name, tmp_path / name / MARKER_FILE]


def test_open_accepts_empty_prefix_with_directory_marker(monkeypatch):
    """For a prefix from the AWS console, s3fs lists the marker object `<prefix>/`."""
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "ls", lambda _, path, detail: [f"{path}/"])
    Workspace.open("memory://study/workspace")
    assert list(fsspec.filesystem("memory").store) == [f"/study/workspace/{MARKER_FILE}"]


@pytest.mark.usefixtures("codec_pipeline")
def test_unwritten_chunk_is_not_read_as_zeros(workspace):
    volume = create_volume(workspace, KEY, IMAGE.grid, np.int16, (1, 3, 4))
    first_chunk_box = (slice(0, 1), slice(0, 3), slice(0, 4))
    volume.write(first_chunk_box, np.zeros((1, 3, 4), np.int16))
    assert not volume.read(first_chunk_box).any()
    with pytest.raises(CorruptCacheError):
        volume.load()


def test_write_rejects_partial_chunk(workspace):
    volume = create_volume(workspace, KEY, IMAGE.grid, np.int16, IMAGE.grid.shape)
    with pytest.raises(ValueError, match="whole chunks"):
        volume.write((slice(0, 1), slice(0, 3), slice(0, 4)), IMAGE.array[:1])


def test_inaccessible_workspace_raises_and_is_not_created(tmp_path):
    with pytest.raises(UsageError, match="cannot see the workspace"):
        save_volume(Workspace(str(tmp_path / "elsewhere")), KEY, IMAGE)
    assert not list(tmp_path.iterdir())


def test_clear_preserves_user_files(workspace, tmp_path):
    workspace.save_record(KEY, save_volume(workspace, KEY, IMAGE))
    user_files = ["notes.txt", "receipts/step-1/taxi.npz", "volumes/mine.zarr/zarr.json"]
    for name in user_files:
        workspace.write_file(name, b"user data")
    assert workspace.clear()[1] == 3
    root = tmp_path / "workspace"
    assert {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} == {
        MARKER_FILE,
        *user_files,
    }
    assert not (root / "volumes" / "step-1").exists()


def test_temporary_prefix_reads_existing_entries_and_leaves_none(workspace):
    workspace.save_record(KEY, 1)
    initial_usage = workspace.measure_usage()
    with workspace.use_temporary_prefix() as scratch:
        assert scratch.load_record(KEY) == 1
        scratch.save_record(KEY, save_volume(scratch, KEY, IMAGE))
        assert np.array_equal(scratch.load_record(KEY).load().array, IMAGE.array)
    assert (workspace.load_record(KEY), workspace.measure_usage()) == (1, initial_usage)
    assert not list(Path(workspace.url).glob("scratch/*"))
