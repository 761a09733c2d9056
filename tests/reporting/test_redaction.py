import pytest

from chunkseg import Subject
from chunkseg.reporting.redaction import redact_paths


@pytest.mark.parametrize(
    ("source", "path", "expected"),
    [
        ("/data/Jane Doe/t1.nii.gz", "/data/Jane Doe/t1.nii.gz", "its t1"),
        ("/data/Doe.hdr", "/data/Doe.img", "its t1"),
        ("/data/Doe#3", "/data/Doe/Jane/1.dcm", "its t1"),
        ("/data/Doe#3", "/data/Doe#3", "its t1"),
        ("/data/a", "/data/a/Doe, Jane van 1.dcm", "its t1"),
        ("Jane Doe/t1.nii", "Jane Doe/t1.nii", "its t1"),
        ("/data/a.nhdr", "/data/Jane Doe.raw", "a file"),
        ("/data/a.nii", "/pet/Doe, Jane/pet.nii.gz", "a file"),
        ("/data/a.nii", r"C:\scans\Jane Doe\pet.nii", "a file"),
        ("/data/Jane Doe.nii", "Jane Doe.nii", "a file"),
    ],
)
@pytest.mark.parametrize(
    "template",
    ["{} is truncated. Export it again.", "OSError: I/O error: '{}'", "cannot read {}. See docs/exports.md."],
)
def test_redact_paths_replaces_whole_path(source, path, expected, template):
    assert redact_paths(template.format(path), Subject("a", {"t1": source})) == template.format(expected)


@pytest.mark.parametrize("template", ["{path} is truncated.", "{directory} has a truncated file: {name}."])
def test_redact_paths_removes_names_of_files_in_scan_directory(tmp_path, template):
    path = tmp_path / "Jane Doe 0001"
    path.touch()
    message = template.format(path=path, directory=tmp_path, name=path.name)
    expected = template.format(path="its t1", directory="its t1", name="a file")
    assert redact_paths(message, Subject("a", {"t1": str(tmp_path)})) == expected


def test_redact_paths_names_each_scan():
    subject = Subject("a", {"t1": "/Doe/t1", "t1c": "/Doe/t1c"})
    assert redact_paths("/Doe/t1 equals /Doe/t1c.", subject) == "its t1 equals its t1c."


def test_redact_paths_keeps_message_without_paths():
    message = "t1 and/or flair cover 0.45 / 1 of the brain (2 mm/voxel). Correct labels.nii.gz."
    assert redact_paths(message, Subject("a", {"t1": "/data/t1", "flair": "/data/flair.nii"})) == message
