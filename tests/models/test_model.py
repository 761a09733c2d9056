import json
import shutil
from pathlib import Path

import pytest

import chunkseg
from chunkseg import Model, UsageError

TRAINING_NAMES = ["head-0", "head-1", "head-2", "head-3"]


@pytest.fixture
def model_directory(skull_model, tmp_path):
    return shutil.copytree(skull_model, tmp_path / "model")


def test_load_and_save_preserve_key_and_subjects(skull_model, tmp_path):
    model = Model.load(skull_model)
    model.save(tmp_path)
    saved = Model.load(tmp_path)
    assert saved.key == model.key
    for subjects in (saved.subjects, saved.atlas.subjects):
        assert len(subjects) == len(TRAINING_NAMES)
        assert all(name in subjects for name in TRAINING_NAMES)
    assert saved.find_training_subjects(["head-4", "head-3"]) == ["head-3"]


def test_model_files_contain_no_subject_name(skull_model):
    assert not [path for path in skull_model.rglob("*.*") if b"head-" in path.read_bytes()]


def test_format_1_names_are_recognised_and_hashed_on_saving(model_directory):
    manifest_path = model_directory / "model.json"
    names = {"format": 1, "subjects": ["Jane Doe"], "atlas_subjects": ["John Roe"]}
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | names))
    model = Model.load(model_directory)
    assert list(model.subjects) == ["Jane Doe"]

    model.save(model_directory)

    assert "Doe" not in manifest_path.read_text() and "Roe" not in manifest_path.read_text()
    for loaded in (model, Model.load(model_directory)):
        assert loaded.find_training_subjects(["Jane Doe", "John Roe", "head-0"]) == ["Jane Doe", "John Roe"]


def test_save_over_model_keeps_user_files(model_directory, tumour_model):
    (model_directory / "notes.txt").write_text("mine")
    Model.load(tumour_model).save(model_directory)
    assert Model.load(model_directory).key == Model.load(tumour_model).key
    assert (model_directory / "notes.txt").read_text() == "mine"
    assert not list(model_directory.rglob("bone*"))


@pytest.mark.parametrize("file_name", ["model.json", "recipe.toml", "pass-1.npz", "atlas/bone.nii.gz"])
@pytest.mark.parametrize("damage", ["deleted", "truncated", "emptied"])
def test_load_rejects_damaged_model(model_directory, file_name, damage):
    path = model_directory / file_name
    if damage == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 if damage == "truncated" else 0])
    with pytest.raises(UsageError):
        Model.load(model_directory)


def test_load_rejects_unfinished_model(model_directory):
    (model_directory / "model.json").write_text(json.dumps({"format": 1, "unfinished": True, "files": []}))
    with pytest.raises(UsageError, match="not written to the end"):
        Model.load(model_directory)


def test_load_rejects_name_of_both_pretrained_and_local_model(skull_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tumour").mkdir()  # a directory that is no model is not ambiguous
    assert Model.load("tumour").recipe.target.anatomy == "tumour"

    shutil.copytree(skull_model, "tumour", dirs_exist_ok=True)

    with pytest.raises(UsageError, match=r"both a pretrained model and .* \./tumour"):
        Model.load("tumour")
    assert Model.load("./tumour").key == Model.load(Path("tumour")).key == Model.load(skull_model).key


def test_feature_recipe_names_both_absent_modalities():
    with pytest.raises(chunkseg.ChunksegError, match="no t1c and no flair"):
        chunkseg.read_recipe("tumour").select_modalities(["t1", "t2"])
