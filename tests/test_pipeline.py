import nibabel
import SimpleITK as sitk

import chunkseg


def test_outputs_overlay_scan_whose_qform_and_sform_differ(skull_model, held_out_cohorts, tmp_path):
    image = nibabel.load(chunkseg.read_cohort(held_out_cohorts["skull"]).subjects[0].scans["t1"])
    qform = image.affine.copy()
    qform[:3, 3] += 20
    image.header.set_qform(qform, "scanner")
    image.header.set_sform(image.affine, "aligned")
    image.to_filename(tmp_path / "t1.nii")
    chunkseg.segment({"t1": tmp_path / "t1.nii"}, skull_model, tmp_path / "out", scheduler="threads")
    chunkseg.export(tmp_path / "out", "bids", tmp_path / "bids", include_flagged=True, scheduler="threads")
    output_paths = [*tmp_path.glob("out/*/*.nii.gz"), *tmp_path.glob("bids/**/*.nii.gz")]
    assert len(output_paths) == 4
    for path in output_paths:
        assert sitk.ReadImage(path).GetOrigin() == sitk.ReadImage(tmp_path / "t1.nii").GetOrigin()
        assert (nibabel.load(path).affine == image.affine).all()
