import nibabel
import numpy as np
import pytest
import zarr

from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid
from chunkseg.io import open_scan
from tests.io.scan_files import RAS_TO_LPS, VOXELS, assert_scan_equal, create_oblique_grid, get_ras_affine


def write_ome_zarr(path, version, orientations=()):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    for axis, value in zip(axes, orientations, strict=False):
        axis["orientation"] = {"type": "anatomical", "value": value}
    transformations = [
        {"type": "scale", "scale": [1, 3000, 2000, 1000]},
        {"type": "translation", "translation": [0, 30000, 20000, 10000]},
    ]
    image = {
        "axes": [{"name": "c", "type": "channel"}, *axes],
        "datasets": [{"path": "s0", "coordinateTransformations": transformations}],
    }
    attributes = {"multiscales": [image]} if version == 2 else {"ome": {"multiscales": [image]}}
    group = zarr.create_group(path, zarr_format=version, attributes=attributes)
    group.create_array("s0", data=VOXELS[None], chunks=(1, 4, 5, 6))
    return path


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_requires_orientation_or_axis_codes(tmp_path, version):
    lps_grid = Grid.from_spacing(VOXELS.shape, (3, 2, 1), (10, 20, 30))
    unoriented = write_ome_zarr(tmp_path / "unoriented.zarr", version)
    with pytest.raises(SubjectError, match=r"left and right in doubt.*#LPS"):
        open_scan(unoriented)
    assert_scan_equal(f"{unoriented}#LPS", lps_grid)
    orientations = ["inferior-to-superior", "posterior-to-anterior", "left-to-right"]
    assert_scan_equal(
        write_ome_zarr(tmp_path / "orientations", version, orientations),
        Grid(lps_grid.shape, RAS_TO_LPS @ lps_grid.affine),
    )


def test_own_store_keeps_full_geometry_and_detects_missing_chunk(tmp_path):
    attributes = {"chunkseg": {"format": 1, "kind": "intensity", "levels": [create_oblique_grid().to_json()]}}
    zarr.create_group(tmp_path / "a.zarr", attributes=attributes).create_array("0", data=VOXELS)
    assert_scan_equal(tmp_path / "a.zarr", create_oblique_grid())
    (tmp_path / "a.zarr/0/c/0/0/0").unlink()
    with pytest.raises(SubjectError, match="chunks are missing"):
        open_scan(tmp_path / "a.zarr")


@pytest.mark.servers
@pytest.mark.parametrize("library", ["nibabel", "itk"])
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, 1), (-1, -1, 1), (1, 1, -1)])
@pytest.mark.parametrize("axis_order", [[0, 1, 2], [2, 0, 1]])
def test_ngff_zarr_conversion_keeps_geometry(tmp_path, library, signs, axis_order):
    ngff_zarr, itkwasm = pytest.importorskip("ngff_zarr"), pytest.importorskip("itkwasm")
    affine_xyz = nibabel.affines.from_matvec(np.diag(signs)[:, axis_order] * [1.0, 2, 3], [90, -126, -72])
    grid = Grid(VOXELS.shape, affine_xyz[:, [2, 1, 0, 3]])
    if library == "nibabel":
        image = ngff_zarr.nibabel_image_to_ngff_image(nibabel.Nifti1Image(VOXELS.T, get_ras_affine(grid)))
    else:
        itk_image = itkwasm.Image(
            imageType=itkwasm.ImageType(dimension=3, componentType="int16"),
            origin=grid.origin.tolist(),
            spacing=grid.spacing[::-1].tolist(),
            direction=grid.direction[:, ::-1],
            size=list(VOXELS.shape[::-1]),
            data=VOXELS,
        )
        image = ngff_zarr.itk_image_to_ngff_image(itk_image)
    ngff_zarr.to_ngff_zarr(str(tmp_path / "a.zarr"), ngff_zarr.to_multiscales(image, scale_factors=[]))
    assert_scan_equal(tmp_path / "a.zarr", grid)


def test_ome_zarr_of_ngff_zarr_has_string_orientations_and_world_origin(tmp_path):
    group = zarr.open_group(path := write_ome_zarr(tmp_path / "a.zarr", 3))
    (multiscale,) = group.attrs["ome"]["multiscales"]
    orientations = ["inferior-to-superior", "posterior-to-anterior", "right-to-left"]
    for axis, orientation in zip(multiscale["axes"][1:], orientations, strict=True):
        axis["orientation"] = orientation
    group.attrs["ome"] = {"multiscales": [multiscale | {"@type": "ngff:Image"}]}
    expected = Grid(VOXELS.shape, [[0, 0, 1, -10], [0, -2, 0, -20], [3, 0, 0, 30], [0, 0, 0, 1]])
    assert_scan_equal(path, expected)
    assert_scan_equal(f"{path}#LAS", expected)
