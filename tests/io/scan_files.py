"""Small scans with known voxels and geometry, written by other libraries."""

import gzip

import nibabel
import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from chunkseg.geometry import Grid
from chunkseg.io import read_image

RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
VOXELS = np.random.default_rng(0).integers(0, 100, (9, 10, 11)).astype(np.int16)
ITK_FILE_NAMES = ["a.nii", "a.nii.gz", "a.hdr", "a.nrrd", "a.nhdr", "a.mha", "a.mhd"]


def create_oblique_grid(seed=0, shape=VOXELS.shape):
    """Create a grid at any angle, of either handedness."""
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.4, 5, 3) * rng.choice([-1, 1], 3)
    affine[:3, 3] = rng.uniform(-300, 300, 3)
    return Grid(shape, affine)


def get_ras_affine(grid):
    return RAS_TO_LPS @ grid.affine[:, [2, 1, 0, 3]]


def write_with_itk(path, grid, voxels=VOXELS, compressed=False):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetOrigin(grid.origin.tolist())
    image.SetDirection(grid.direction[:, ::-1].ravel().tolist())
    sitk.WriteImage(image, path, compressed)
    return path


def write_with_nibabel(path, voxels=VOXELS, image_class=nibabel.Nifti1Image, **fields):
    """Write a file on `create_oblique_grid()`, and overwrite its header with `fields`."""
    block = image_class(voxels.T, get_ras_affine(create_oblique_grid()), dtype=voxels.dtype).to_bytes()
    header = image_class.header_class(block[: image_class.header_class.sizeof_hdr])
    for name, value in fields.items():
        header[name] = value
    block = header.binaryblock + block[header.sizeof_hdr :]
    path.write_bytes(gzip.compress(block) if path.suffix == ".gz" else block)
    return path


def assert_scan_equal(source, grid, voxels=VOXELS):
    image = read_image(source)
    assert image.grid.matches(grid)
    assert np.array_equal(image.array, voxels) and image.array.dtype.isnative
