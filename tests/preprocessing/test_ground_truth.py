import numpy as np
import pytest

import chunkseg
from chunkseg.errors import SubjectError
from chunkseg.execution.context import open_context
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.grid import create_box
from chunkseg.io import write_image
from chunkseg.models.recipe import TargetConfig
from chunkseg.preprocessing.ground_truth import build_label_mapping, load_ground_truth, read_label_mapping
from chunkseg.storage.volume import Pyramid


@pytest.mark.parametrize("recipe_name", ["skull", "skull-svm"])
def test_ct_ground_truth_is_above_300_hu(tmp_path, recipe_name):
    grid = Grid.from_spacing((8, 8, 256), 1.0)
    ramp = np.broadcast_to(np.arange(256, dtype=np.int16), grid.shape)
    hu = np.where(ramp > 50, ramp + 150, np.int16(-1000))
    write_image(tmp_path / "ct.nii", Image(hu, grid))
    subject = chunkseg.Subject("a", {"ct": str(tmp_path / "ct.nii")})
    label_mapping = build_label_mapping(chunkseg.read_recipe(recipe_name).target, None, [])
    with open_context(1) as context:
        ground_truth = load_ground_truth(context, subject, label_mapping, None)
    assert np.array_equal(ground_truth.resample_to_grid(grid), hu > 300)


@pytest.mark.parametrize(
    ("tumour_labels", "label_scheme", "expected_classes"),
    [(False, "decathlon", [0, 1, 0, 0]), (False, "unknown", [0, 1, 0, 0]), (True, "decathlon", [0, 0, 1, 0])],
)
def test_label_scheme_applies_only_with_tumour_labels(tumour_labels, label_scheme, expected_classes):
    target = TargetConfig(classes={"lesion": [1]}, tumour_labels=tumour_labels)
    label_mapping = build_label_mapping(target, label_scheme, [Pyramid([], label_values=[1, 2, 3])])
    assert label_mapping.class_by_label[:4] == expected_classes


def create_tumour_classes():
    classes = np.zeros((12, 14, 16), np.uint8)
    classes[2:9, 3:10, 4:11], classes[3:7, 4:8, 5:9], classes[4:6, 5:7, 6:8] = 2, 3, 1
    return Image(classes, Grid.from_spacing(classes.shape, (3, 2, 1), (5, 6, 7)))


def read_ground_truths(directory, label_images, schemes):
    """Return the classes of each of `label_images` on the grid of `create_tumour_classes`."""
    scan = create_tumour_classes()
    write_image(directory / "t1.nii", scan)
    rows = ["subject,t1,label,label_scheme"]
    for index, (image, scheme) in enumerate(zip(label_images, schemes, strict=True)):
        write_image(directory / f"{index}.nii", image)
        rows.append(f"s{index},t1.nii,{index}.nii,{scheme}")
    (directory / "cohort.csv").write_text("\n".join(rows))
    cohort = chunkseg.read_cohort(directory)
    target = TargetConfig(classes={"necrosis": [1], "oedema": [2], "enhancing": [3]}, tumour_labels=True)
    with open_context(1, scheduler="threads") as context:
        label_mapping = read_label_mapping(context, cohort, target)
        ground_truths = [load_ground_truth(context, subject, label_mapping, "t1") for subject in cohort]
    return [ground_truth.resample_to_grid(scan.grid) for ground_truth in ground_truths]


@pytest.mark.parametrize("step", [1, -1])
def test_cropped_label_image_is_padded_with_background(tmp_path, step):
    expected = create_tumour_classes()
    cropped = expected.crop(create_box((2, 3, 4), (9, 10, 11)))
    grid = cropped.grid.derive_grid((7, 7, 7), (0, 0, 0 if step == 1 else 6), (1, 1, step))
    (actual,) = read_ground_truths(tmp_path, [Image(cropped.array[..., ::step], grid)], ["chunkseg"])
    assert np.array_equal(actual, expected.array)


@pytest.mark.parametrize(("shape", "start"), [((7, 7, 7), 0.5), ((7, 7, 7), 8), ((1, 14, 16), (4, 0, 0))])
def test_label_image_off_lattice_outside_scan_or_of_one_slice_is_refused(tmp_path, shape, start):
    image = Image(np.ones(shape, np.uint8), create_tumour_classes().grid.derive_grid(shape, start))
    with pytest.raises(SubjectError, match="another grid"):
        read_ground_truths(tmp_path, [image], ["chunkseg"])


def test_each_subject_is_mapped_by_its_own_label_scheme(tmp_path):
    expected = create_tumour_classes()
    images = [
        expected.with_array(np.uint8(values)[expected.array]) for values in ([0, 1, 2, 4], [0, 2, 1, 3])
    ]
    for actual in read_ground_truths(tmp_path, images, ["brats2021", "decathlon"]):
        assert np.array_equal(actual, expected.array)
    with pytest.raises(chunkseg.UsageError, match="s2 has none"):
        read_ground_truths(tmp_path, [*images, expected], ["brats2021", "decathlon", ""])
