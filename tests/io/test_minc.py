import h5py
import nibabel
import numpy as np

from chunkseg.geometry import Grid
from chunkseg.io import read_image
from tests.io.scan_files import VOXELS


def test_minc_keeps_axis_order_and_per_slice_rescaling(tmp_path):
    with h5py.File(tmp_path / "a.mnc", "w") as file:
        for name, size, step in zip(["xspace", "zspace", "yspace"], VOXELS.shape, [-2, 3, 4], strict=True):
            dimension = file.create_dataset(f"minc-2.0/dimensions/{name}", data=0)
            dimension.attrs.update(length=size, step=step, start=5, spacing=np.bytes_("regular__"))
        group = file.create_group("minc-2.0/image/0")
        group["image"], group["image-min"], group["image-max"] = VOXELS, -np.arange(9.0), np.arange(9.0) + 7
        group["image"].attrs.update(dimorder=np.bytes_("xspace,zspace,yspace"), valid_range=[-5, 200])
        for name in ("image-min", "image-max"):
            group[name].attrs["dimorder"] = np.bytes_("xspace")
    image = read_image(tmp_path / "a.mnc")
    assert image.grid.matches(Grid(VOXELS.shape, [[2, 0, 0, -5], [0, 0, -4, -5], [0, 3, 0, 5], [0, 0, 0, 1]]))
    assert np.allclose(image.array, nibabel.load(tmp_path / "a.mnc").get_fdata(), atol=1e-5)
