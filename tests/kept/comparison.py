"""Comparisons of stored files with expected ones."""

import nibabel
import numpy as np


def read_volume_difference(actual_path, expected_path):
    """Return the absolute difference of two NIfTI volumes, after asserting that their grids are equal."""
    actual, expected = nibabel.load(actual_path), nibabel.load(expected_path)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-4)
    return np.abs(actual.get_fdata() - expected.get_fdata())


def list_files(directory, pattern="*"):
    """Return the sorted paths, relative to `directory`, of the files below it that match `pattern`."""
    return sorted(path.relative_to(directory) for path in directory.rglob(pattern) if path.is_file())


def snapshot_files(directory, pattern="*"):
    """Return each file's content and modification time. The time reveals a rewrite with equal content."""
    return {
        path: ((directory / path).read_bytes(), (directory / path).stat().st_mtime_ns)
        for path in list_files(directory, pattern)
    }
