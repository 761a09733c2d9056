"""Hashes of the code of plug-in features and classifiers, for cache keys and models."""

import inspect
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from chunkseg.classifiers.sklearn_adapter import import_classifier_class
from chunkseg.features import FEATURE_TYPES, Feature
from chunkseg.models.pass_config import ClassifierConfig, FeaturePassConfig, get_feature_kind
from chunkseg.storage.serialisation import compute_hash

LIBRARY_DIRECTORIES = {
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    Path(__file__).parents[1],
}


def hash_feature_code(features: Iterable[Feature]) -> dict[str, str]:
    """Return the code hash of each plug-in class among `features`, by kind."""
    return {
        get_feature_kind(feature): hash_class_code(type(feature))
        for feature in features
        if type(feature) not in FEATURE_TYPES.values()
    }


def hash_classifier_code(config: ClassifierConfig) -> dict[str, str]:
    """Return the code hash of each classifier class of `config` that is not in an installed library."""
    classes = {kind: import_classifier_class(kind) for kind in config.plug_in_kinds}
    return {kind: hash_class_code(value) for kind, value in classes.items() if not _is_library_code(value)}


def hash_plug_in_code(passes: Iterable[FeaturePassConfig]) -> dict[str, str]:
    """Return the code hash of each plug-in feature and classifier of `passes`, by kind."""
    hashes: dict[str, str] = {}
    for pass_config in passes:
        hashes |= hash_feature_code(pass_config.features) | hash_classifier_code(pass_config.classifier)
    return hashes


def hash_class_code(root_class: type) -> str:
    """Hash the methods of `root_class`, and the classes, functions and constants that they use.

    References are followed into the package of `root_class` and into any code that is not installed. Blank
    lines, comment lines and unrelated definitions in the same file do not count.
    """
    root_package = root_class.__module__.partition(".")[0]
    parts: list[Any] = []
    visited: set[object] = set()

    def is_followed(value: Any) -> bool:
        module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        return module_name.partition(".")[0] == root_package or not _is_library_code(value)

    def visit(name: str, value: Any, attribute_names: Iterable[str] = ()) -> None:
        value = _unwrap_function(value)
        if not isinstance(value, type | FunctionType | ModuleType):
            # Other mutable values may be caches, which change as the code runs.
            if name.isupper() or isinstance(value, int | float | str | tuple):
                with suppress(TypeError, ValueError):  # it is no plain data
                    parts.append([name, compute_hash(value)])
            return
        if not is_followed(value):
            return
        if isinstance(value, ModuleType):
            attributes = [attribute for attribute in attribute_names if attribute in vars(value)]
            for attribute in attributes:
                visit(attribute, vars(value)[attribute], set(attribute_names) - {attribute})
        elif value not in visited:
            visited.add(value)
            for reference in _iterate_references(value):
                visit(*reference)
            if isinstance(value, FunctionType):
                parts.append(_read_source_lines(value.__code__))

    visit(root_class.__name__, root_class)
    return compute_hash(sorted(map(compute_hash, parts)))


def _iterate_references(value: type | FunctionType) -> Iterator[tuple[str, Any, list[str]]]:
    """Yield the name and value of what `value` refers to, with the attribute names that it may read."""
    if isinstance(value, type):
        yield from ((base.__name__, base, []) for base in value.__bases__)
        for name, member in vars(value).items():
            if not name.startswith("__") or name in ("__init__", "__post_init__", "__call__"):
                yield name, member, []
        return
    names = list(_iterate_code_names(value.__code__))
    yield from ((name, value.__globals__[name], names) for name in names if name in value.__globals__)


def _iterate_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_names(constant)


def _unwrap_function(value: Any) -> Any:
    """Return the function behind a property, a static or class method, or a decorator such as Numba's."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, type | ModuleType):
        return value
    return inspect.unwrap(getattr(value, "func", getattr(value, "__func__", value)))


@cache  # by the value of the code object, so that editing a file without importing it again changes nothing
def _read_source_lines(code: CodeType) -> list[str]:
    try:
        lines = inspect.getsource(code).splitlines()
    except OSError:  # generated code, such as the __init__ of a dataclass
        return []
    return [line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def _is_library_code(value: type | FunctionType | ModuleType) -> bool:
    module = inspect.getmodule(value)
    if module is not None and module.__name__ == "__main__":
        return False
    path = getattr(module, "__file__", None)
    return path is None or not LIBRARY_DIRECTORIES.isdisjoint(Path(path).parents)
