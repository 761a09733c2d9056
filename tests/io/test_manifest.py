import json

import pytest

from chunkseg import UsageError
from chunkseg.io.manifest import read_manifest, replace_directory_contents


def write_output(directory, contents):
    with replace_directory_contents(directory, "atlas", {}) as staging_directory:
        for name, text in contents.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != "atlas.json")
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_replacement_deletes_owned_files_and_keeps_user_files(tmp_path):
    write_output(tmp_path, {"a": "1", "counts/b": "1", "edited": "1"})
    (tmp_path / "notes").write_text("added")
    (tmp_path / "edited").write_text("correction")

    write_output(tmp_path, {"a": "2", "edited": "2"})

    (backup_path,) = tmp_path.glob("changed/changed-*-edited")
    expected = {"a": "2", "edited": "2", "notes": "added", f"changed/{backup_path.name}": "correction"}
    assert read_files(tmp_path) == expected


def test_replacement_refuses_to_overwrite_added_file(tmp_path):
    write_output(tmp_path, {"a": "1"})
    (tmp_path / "b").write_text("added")
    with pytest.raises(UsageError, match="not made by chunkseg"):
        write_output(tmp_path, {"a": "2", "b": "2"})
    assert read_files(tmp_path) == {"a": "1", "b": "added"}


def test_format_1_manifest_owns_listed_files_within_its_directory(tmp_path):
    directory = tmp_path / "atlas"
    directory.mkdir()
    for path in (directory / "old", tmp_path / "outside"):
        path.write_text("1")
    names = ["old", "../outside", str(tmp_path / "outside")]
    (directory / "atlas.json").write_text(json.dumps({"format": 1, "files": names}))

    write_output(directory, {"new": "2"})

    assert read_files(tmp_path) == {"atlas/new": "2", "outside": "1"}
    assert read_manifest(directory, "atlas")["files"] == ["new"]
