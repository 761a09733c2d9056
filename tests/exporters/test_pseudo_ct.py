import numpy as np

from chunkseg.filters.distance import dilate_mask, erode_mask
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image


def test_pseudo_ct_has_air_soft_tissue_and_graded_bone_on_t1_grid(
    pseudo_ct_directory, dicom_results, phantom_images
):
    ct = read_image(pseudo_ct_directory / "pseudo-ct.nii.gz")
    assert ct.grid.matches(read_image(dicom_results.parent / "series").grid) and ct.array.dtype == np.int16
    true_hu, spacing = resample_to_array(phantom_images["ct"], ct.grid, fill_value=-1000), ct.grid.spacing
    assert np.quantile(ct.array[~dilate_mask(true_hu > -500, spacing, 15)], 0.99) == -1000
    brain = ct.array[erode_mask(resample_to_array(phantom_images["brain"], ct.grid) > 0.5, spacing, 6)]
    assert 0 < np.quantile(brain, 0.05) < np.quantile(brain, 0.95) < 60
    bone = ct.array[true_hu > 500]
    assert np.median(bone) > 400 and bone.std() > 100
