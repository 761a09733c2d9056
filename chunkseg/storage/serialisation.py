"""Serialisation of small results without pickle, and the hashes under which they are stored."""

import dataclasses
import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from chunkseg.geometry import Grid, Image, Transform


@dataclasses.dataclass(frozen=True)
class _RecordFormat:
    record_type: type
    tag: str
    stored_names: Mapping[str, str]
    """The stored name of each field, in the order in which the fields are written and hashed."""


_FORMAT_BY_TYPE: dict[type, _RecordFormat] = {}
_READABLE_FORMAT_BY_TAG: dict[str, _RecordFormat] = {}


def register_write_only_record[T: type](tag: str, /, **stored_names: str) -> Callable[[T], T]:
    """Like `register_record`, for a dataclass that `deserialise_record` must never construct."""

    def register(record_type: T) -> T:
        field_names = {field.name for field in dataclasses.fields(record_type)}
        if field_names != stored_names.keys() or len(set(stored_names.values())) != len(stored_names):
            raise TypeError(
                f"{record_type.__name__} needs a distinct stored name for each of its fields "
                f"{sorted(field_names)}, got {stored_names}"
            )
        for other in _FORMAT_BY_TYPE.values():
            if other.tag == tag and other.record_type.__qualname__ != record_type.__qualname__:
                raise TypeError(f"tag {tag!r} already belongs to {other.record_type.__name__}")
        _FORMAT_BY_TYPE[record_type] = _RecordFormat(record_type, tag, stored_names)
        return record_type

    return register


def register_record[T: type](tag: str, /, **stored_names: str) -> Callable[[T], T]:
    """Return a class decorator that lets a dataclass be hashed, serialised and deserialised.

    The arguments are the stored format, and enter every hash. Keep `tag`, the values of `stored_names` and
    their order when the class or a field is renamed.

    Parameters
    ----------
    tag
        The type name that is stored for the class.
    **stored_names
        For every field of the dataclass, the name under which it is stored.
    """

    def register(record_type: T) -> T:
        register_write_only_record(tag, **stored_names)(record_type)
        _READABLE_FORMAT_BY_TAG[tag] = _FORMAT_BY_TYPE[record_type]
        return record_type

    return register


register_record("Grid", shape="shape", affine="affine")(Grid)
register_record("Image", array="array", grid="grid")(Image)
register_record("Transform", matrix="matrix", warp="warp")(Transform)


def compute_hash(*parts: Any) -> str:
    """Return 32 hexadecimal digits that identify `parts`: plain values, arrays and registered records."""

    def hash_array(array: np.ndarray) -> list[Any]:
        return [array.dtype.str, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()]

    return hashlib.sha256(_encode_json(parts, hash_array).encode()).hexdigest()[:32]


def serialise_record(value: Any) -> bytes:
    """Return `value` as an npz archive, whose checksums reveal corruption. Tuples become lists."""
    arrays: dict[str, Any] = {}

    def add_array(array: np.ndarray) -> dict[str, str]:
        arrays[name := str(len(arrays))] = array
        return {"$array": name}

    text = _encode_json(value, add_array)
    np.savez(buffer := io.BytesIO(), json=np.frombuffer(text.encode(), np.uint8), **arrays)
    return buffer.getvalue()


def deserialise_record(data: bytes, **replacements: Any) -> Any:
    """Invert `serialise_record`. `replacements` substitutes records by tag, so a workspace can be moved."""

    def read_array(name: str) -> np.ndarray:
        # Reading the whole member verifies its checksum.
        return np.load(io.BytesIO(archive.read(f"{name}.npy")))

    def decode_object(fields: dict[str, Any]) -> Any:
        if "$array" in fields:
            return read_array(fields["$array"])
        if "$bytes" in fields:
            return fields["$bytes"].tobytes()
        if (tag := fields.pop("$type", None)) is None:
            return fields
        if tag in replacements:
            return replacements[tag]
        record_format = _READABLE_FORMAT_BY_TAG[tag]
        field_names = {stored_name: name for name, stored_name in record_format.stored_names.items()}
        return record_format.record_type(**{field_names[name]: value for name, value in fields.items()})

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return json.loads(read_array("json").tobytes(), object_hook=decode_object)


def _encode_json(value: Any, encode_array: Callable[[np.ndarray], Any]) -> str:
    def encode_object(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return encode_array(item)
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, bytes):
            return {"$bytes": np.frombuffer(item, np.uint8)}
        if isinstance(item, Mapping):
            return dict(item)
        if (record_format := _FORMAT_BY_TYPE.get(type(item))) is None:
            raise TypeError(f"{type(item).__name__} has no stored format. Decorate it with register_record.")
        fields = {stored: getattr(item, name) for name, stored in record_format.stored_names.items()}
        return {"$type": record_format.tag, **fields}

    return json.dumps(value, default=encode_object)
