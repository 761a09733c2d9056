import importlib
import sys

import pytest

from chunkseg.models.pass_config import ClassifierConfig
from chunkseg.models.plug_ins import hash_class_code, hash_classifier_code

FILES = {
    "plug_in": """
from dataclasses import dataclass

import numpy as np

import chunkseg
import plug_in_kernels

GAINS = {"t1": 2.0}
cache = {}


def scale(values):
    return values * 3


def unrelated():
    return 4


@dataclass(frozen=True)
class Base(chunkseg.Feature):
    def columns(self, dimensions):
        return ["base"]


@dataclass(frozen=True)
class Scaled(Base):
    OFFSET = 5

    @property
    def exponent(self):
        return 6

    def compute(self, block, voxels):
        # A comment.
        yield from (np.abs(scale(plug_in_kernels.shift(cache))) * GAINS[name] + 1 for name in self.channels)
""",
    "plug_in_kernels": "def shift(values):\n    return values + 7\n",
}


@pytest.fixture
def hash_edited_class(tmp_path, monkeypatch):
    def hash_class(old="", new=""):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        directory.mkdir()
        for name, text in FILES.items():
            (directory / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(directory)
        try:
            return hash_class_code(importlib.import_module("plug_in").Scaled)
        finally:
            for name in FILES:
                del sys.modules[name]

    return hash_class


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 1", "+ 9"),
        ("2.0", "9.0"),
        ("* 3", "* 9"),
        ("= 5", "= 9"),
        (" 6", " 9"),
        ("+ 7", "+ 9"),
        ("base", "x"),
    ],
    ids=["method", "constant", "function", "class attribute", "property", "other module", "base class"],
)
def test_hash_changes_with_code_that_class_uses(hash_edited_class, old, new):
    assert hash_edited_class(old, new) != hash_edited_class()


@pytest.mark.parametrize(
    ("old", "new"),
    [("return 4", "return 9"), ("A comment.", "Another.\n"), ("cache = {}", "cache = {1: 2}")],
    ids=["unrelated function", "comment", "mutable state"],
)
def test_hash_ignores_code_that_has_no_effect(hash_edited_class, old, new):
    assert hash_edited_class(old, new) == hash_edited_class()


def test_library_classifier_is_not_hashed():
    assert hash_classifier_code(ClassifierConfig(kind="sklearn.ensemble:ExtraTreesClassifier")) == {}
