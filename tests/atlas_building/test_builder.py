import gzip
from dataclasses import replace

import numpy as np
import pytest

import chunkseg
from chunkseg import Cohort, Subject, UsageError
from chunkseg.atlas_building import builder
from chunkseg.atlas_building.accumulator import AtlasAccumulator
from chunkseg.atlas_building.reference_space import ReferenceSpace
from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image, write_image
from chunkseg.io.csv_tables import read_table
from chunkseg.models.atlas import Atlas
from chunkseg.phantoms import create_phantom


def select_columns(table, *columns):
    cohort = chunkseg.read_cohort(table)
    return [
        Subject(subject.name, {column: subject.scans[column] for column in columns}) for subject in cohort
    ]


def build_atlas(subjects, directory, **options):
    return chunkseg.atlas(Cohort(tuple(subjects)), directory, spacing_mm=4, scheduler="threads", **options)


def write_ct_subject(directory, name, image):
    write_image(directory / f"{name}.nii.gz", image)
    return Subject(name, {"ct": str(directory / f"{name}.nii.gz")})


def compute_dice(first_mask, second_mask):
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def read_volume_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.nii.gz")}


@pytest.fixture(scope="module")
def ct_subjects(training_cohorts):
    return select_columns(training_cohorts["skull"], "ct")


@pytest.fixture(scope="module")
def template_phantom():
    return create_phantom(20, 4, tumour=False, random_pose=False)


@pytest.fixture(scope="module")
def template_path(template_phantom, tmp_path_factory):
    write_image(path := tmp_path_factory.mktemp("template") / "t1.nii.gz", template_phantom.scans["t1"])
    return path


@pytest.mark.parametrize("columns", [["ct"], ["t1", "ct"]])
def test_bone_prior_overlaps_skull_of_template(
    columns, training_cohorts, template_path, template_phantom, tmp_path
):
    build_atlas(select_columns(training_cohorts["skull"], *columns), tmp_path, template=template_path)
    bone = read_image(tmp_path / "bone.nii.gz")
    assert bone.grid.matches(template_phantom.skull.grid)
    assert compute_dice(bone.array >= 0.5, template_phantom.skull.array) > 0.65


def test_atlas_has_mean_size_of_cohort(ct_subjects, tmp_path):
    ct, subjects = read_image(ct_subjects[0].scans["ct"]), []
    for index, scale in enumerate([0.9, 0.9, 0.9, 1.1, 1.2]):  # the mean is 1, and the median is not
        grid = Grid(ct.grid.shape, np.diag([scale, scale, scale, 1]) @ ct.grid.affine)
        subjects.append(write_ct_subject(tmp_path, f"ct{index}", Image(ct.array, grid)))
    build_atlas(subjects, tmp_path / "atlas")

    def measure_radius(image, threshold):
        return np.linalg.norm(image.grid.index_to_world(np.argwhere(image.array > threshold)).std(axis=0))

    bone = read_image(tmp_path / "atlas" / "bone.nii.gz")
    assert measure_radius(bone, 0.5) == pytest.approx(measure_radius(ct, 300), rel=0.03)


def test_head_rest_and_unusable_subjects_are_excluded(ct_subjects, tmp_path):
    ct = read_image(ct_subjects[0].scans["ct"])
    with_head_rest, cuboid = np.pad(ct.array, ((0, 0), (0, 4), (0, 0)), "edge"), np.full_like(ct.array, -1000)
    with_head_rest[:, -3] = cuboid[15:35, 20:40, 15:35] = 1200
    subjects = [
        write_ct_subject(
            tmp_path, "head-0", Image(with_head_rest, ct.grid.derive_grid(with_head_rest.shape, 0))
        ),
        *ct_subjects[1:],
        write_ct_subject(tmp_path, "cuboid", ct.with_array(cuboid)),
        Subject("missing", {"ct": str(tmp_path / "Jane Doe.nii.gz")}),
    ]
    results = build_atlas(subjects, tmp_path / "atlas")
    assert [row["subject"] for row in results.failed] == ["cuboid", "missing"]
    assert "registration failed" in (tmp_path / "atlas" / "subjects.csv").read_text()
    assert "Doe" not in (tmp_path / "atlas" / "report.html").read_text()
    build_atlas(ct_subjects, tmp_path / "reference")
    actual, expected = (Atlas.load(tmp_path / name).volumes["bone"].sum() for name in ("atlas", "reference"))
    assert actual == pytest.approx(expected, rel=0.03)  # the head rest would add a tenth


def test_mr_atlas_is_symmetric_and_has_tissue_priors(training_cohorts, tmp_path):
    build_atlas(select_columns(training_cohorts["tumour"], "t1", "t2", "label"), tmp_path)
    atlas = Atlas.load(tmp_path)
    assert set(atlas.volumes) == {"t1", "t2", "brain_mask", "gm", "wm", "csf"}
    assert all(np.array_equal(volume, volume[..., ::-1]) for volume in atlas.volumes.values())
    assert 1000 < atlas.volumes["brain_mask"].sum() * atlas.grid.voxel_ml < 1900
    assert atlas.volumes["brain_mask"].max() == 1


def test_tumour_labels_never_become_bone_prior(training_cohorts, ct_subjects, tmp_path):
    subjects = select_columns(training_cohorts["tumour"], "t1", "label")[:2]
    build_atlas(subjects, tmp_path / "atlas")
    assert set(Atlas.load(tmp_path / "atlas").volumes) == {"t1", "brain_mask", "gm", "wm", "csf"}
    for scans in ({}, ct_subjects[0].scans):
        subject = Subject("a", {"label": subjects[0].scans["label"], **scans})
        with pytest.raises(UsageError, match="not shaped like skulls"):
            build_atlas([subject], tmp_path / "refused")


def test_extension_is_independent_of_batches_and_needs_no_old_scans(
    ct_subjects, held_out_cohorts, template_path, tmp_path
):
    new_subjects = select_columns(held_out_cohorts["skull"], "ct")
    old_subjects = [
        replace(subject, scans={"ct": str(tmp_path / "missing.nii.gz")}) for subject in ct_subjects
    ]
    batches_by_name = {
        "once": [old_subjects + new_subjects],
        "twice": [new_subjects[1:], new_subjects[:1], new_subjects],
    }
    for name, batches in batches_by_name.items():
        build_atlas(ct_subjects, tmp_path / name, template=template_path)
        for batch in batches:
            results = build_atlas(batch, tmp_path / name, extend=True)
        assert (len(results), results.failed) == (6, [])
    assert read_volume_files(tmp_path / "once") == read_volume_files(tmp_path / "twice")
    assert read_image(tmp_path / "once" / "counts" / "bone.nii.gz").array.max() == 6
    with pytest.raises(UsageError, match="same columns"):
        build_atlas(select_columns(held_out_cohorts["skull"], "t1"), tmp_path / "once", extend=True)


def test_atlas_files_contain_no_subject_name_or_source_path(ct_subjects, template_path, tmp_path, capsys):
    directory = tmp_path / "atlas"
    unusable = Subject("head-9", {"ct": str(tmp_path / "head-9" / "ct.nii.gz")})
    build_atlas([*ct_subjects[:2], unusable], directory, template=template_path)
    results = build_atlas([ct_subjects[0], ct_subjects[2], unusable], directory, extend=True)

    for path in directory.rglob("*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"head-" not in content and str(tmp_path.parent).encode() not in content, path
    hashes = [row["subject"] for row in read_table(directory / "subjects.csv")]
    assert [row["subject_hash"] for row in results] == hashes
    assert [row["subject"] for row in results] == ["head-0", hashes[1], "head-2", "head-9"]
    assert f"head-2 is {hashes[2]}" in capsys.readouterr().err
    subjects = Atlas.load(directory).subjects
    assert [index for index in range(10) if f"head-{index}" in subjects] == [0, 1, 2]


@pytest.mark.parametrize("template_name", ["atlas", "atlas/t1.nii.gz"])
def test_atlas_inherits_subjects_of_template(skull_model, held_out_cohorts, tmp_path, template_name):
    subjects = select_columns(held_out_cohorts["skull"], "t1", "ct")
    build_atlas(subjects[:1], tmp_path / "atlas", template=skull_model / "atlas")
    build_atlas(subjects[1:], tmp_path / "second", template=tmp_path / template_name)
    atlas_subjects = Atlas.load(tmp_path / "second").subjects
    assert [index for index in range(10) if f"head-{index}" in atlas_subjects] == [0, 1, 2, 3, 4, 5]


def test_interrupted_build_adds_only_remaining_subjects(ct_subjects, tmp_path, monkeypatch):
    build_atlas(ct_subjects, tmp_path / "reference")
    additions, task_names = [], []
    add_contributions, run_task = AtlasAccumulator.add_contributions, ExecutionContext.run_task

    def add_until_interrupted(*arguments):
        additions.append(add_contributions(*arguments))
        if len(additions) == len(ct_subjects) * builder.REFINEMENT_ROUND_COUNT + 3:
            raise KeyboardInterrupt

    def record_task(context, name, *arguments):
        task_names.append(name)
        return run_task(context, name, *arguments)

    monkeypatch.setattr(builder, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(AtlasAccumulator, "add_contributions", add_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        build_atlas(ct_subjects, tmp_path / "atlas", workspace=tmp_path / "workspace")
    monkeypatch.setattr(ExecutionContext, "run_task", record_task)
    build_atlas(ct_subjects, tmp_path / "atlas", workspace=tmp_path / "workspace")
    assert task_names == ["resample"] * 2
    assert read_volume_files(tmp_path / "atlas") == read_volume_files(tmp_path / "reference")


def test_stripped_template_is_rejected(ct_subjects, template_phantom, tmp_path):
    t1, brain = template_phantom.scans["t1"], template_phantom.brain
    write_image(tmp_path / "t1.nii.gz", t1.with_array(t1.array * brain.array))
    with pytest.raises(UsageError, match="no skull"):
        build_atlas(ct_subjects, tmp_path / "atlas", template=tmp_path / "t1.nii.gz")


def test_template_is_unknown_outside_field_of_view():
    grid = Grid.from_spacing((4, 4, 4), 2.0)
    field_of_view = np.ones(grid.shape, np.float32)
    field_of_view[0] = 0
    atlas = Atlas(grid, {"t1": np.ones(grid.shape, np.float32), "field_of_view": field_of_view})
    assert np.array_equal(np.isnan(ReferenceSpace.from_atlas(atlas, "t1").template.array), field_of_view == 0)


def test_real_skulls_overlap_skull_of_new_york_head(real_data_directory, tmp_path):
    """That skull was segmented on the same template. A linear registration reaches 0.69."""
    paths = sorted(real_data_directory.glob("skulls/*.nii.gz"))[:6]
    subjects = [Subject(path.name[:3], {"label": str(path)}) for path in paths]
    build_atlas(subjects, tmp_path, template=real_data_directory / "icbm152" / "t1.nii.gz")
    bone = read_image(tmp_path / "bone.nii.gz")
    tissues = read_image(real_data_directory / "heads" / "icbm152_tissues.nii.gz")
    assert compute_dice(bone.array >= 0.5, resample_to_array(tissues, bone.grid, order=0) == 4) > 0.72
