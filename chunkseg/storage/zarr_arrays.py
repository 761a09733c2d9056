"""The calls to Zarr. This module is imported only when voxels are read or written."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.errors import ChunkNotFoundError


class CorruptArrayError(Exception):
    """An array's metadata or one of its chunks is missing or corrupt."""


def create_group(url: str, attributes: dict[str, Any]) -> None:
    """Create a Zarr group with `attributes` at `url`."""
    zarr.create_group(_to_store(url), attributes=attributes)


def create_array(
    url: str, shape: Sequence[int], chunk_shape: Sequence[int], dtype: np.dtype, is_nested: bool
) -> None:
    """Create a compressed array whose chunks have checksums.

    Parameters
    ----------
    url : str
        A local path or a URL.
    shape, chunk_shape : sequence of int
        In the order (c, z, y, x) or (z, y, x).
    dtype : numpy.dtype
        The type of the voxels.
    is_nested : bool
        Whether chunks go into subdirectories, as OME-Zarr requires. Those count against file quotas.
    """
    zarr.create_array(
        _to_store(url),
        shape=tuple(shape),
        chunks=tuple(chunk_shape),
        dtype=dtype,
        compressors=[BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"), Crc32cCodec()],
        dimension_names=list("czyx"[-len(shape) :]),
        chunk_key_encoding={"name": "default", "separator": "/" if is_nested else "."},
    )


@lru_cache(maxsize=256)
def open_array(url: str) -> Any:
    """Open the array at `url`, so that it writes every chunk and never reads a missing one as zeros."""
    try:
        array = zarr.Array.open(_to_store(url))
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        # `url` is the only argument, so each of these comes from the stored metadata.
        raise CorruptArrayError(url) from error
    return array.with_config({"write_empty_chunks": True, "read_missing_chunks": False})


def read_array(array: Any, selection: tuple[Any, ...]) -> np.ndarray:
    """Return `array[selection]`, or raise `CorruptArrayError` if a chunk is missing or corrupt."""
    try:
        return np.asarray(array[selection])
    except ValueError as error:
        # Zarr has no exception class for a wrong checksum.
        if isinstance(error, ChunkNotFoundError) or "checksum" in str(error):
            raise CorruptArrayError(str(array.store_path)) from error
        raise


def _to_store(url: str) -> str | Path:
    """Zarr parses a string as a URL, and would truncate a local path at a `#` or `?`."""
    return url if "://" in url else Path(url)
