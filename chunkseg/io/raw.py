"""Streaming of contiguous voxels from a plain or compressed file, with checksum verification."""

import bz2
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from isal import igzip, isal_zlib

from chunkseg.geometry import Grid
from chunkseg.io.scan import (
    MAX_SLICE_VOXELS,
    ImageFormatError,
    Scan,
    apply_rescaling,
    compute_slab_ranges,
    create_truncation_error,
)

Compression = Literal["none", "gzip", "zlib", "bzip2"]

GZIP_MAGIC = b"\x1f\x8b"
MAX_DEFLATE_RATIO = 1032
BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class ByteStream:
    """The decompressed bytes of the file `path`, from the file offset `start`."""

    path: Path
    compression: Compression = "none"
    start: int = 0

    @classmethod
    def from_path(cls, path: Path) -> ByteStream:
        """Create the stream of a whole file. Renaming often adds or drops `.gz`, so the content decides."""
        with path.open("rb") as file:
            return cls(path, "gzip" if file.read(2) == GZIP_MAGIC else "none")

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open the stream as a binary file."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            if self.compression == "none":
                yield file
            else:
                openers: Any = {"gzip": igzip.open, "zlib": _ZlibFile, "bzip2": bz2.open}
                with openers[self.compression](file) as stream:
                    yield stream

    def read_prefix(self, byte_count: int) -> bytes:
        """Read the first `byte_count` bytes, or fewer if the stream is shorter."""
        with self.open() as stream:
            return stream.read(byte_count)

    def verify_checksum(self) -> None:
        """Read a compressed stream to its end, which raises if it is truncated or corrupt."""
        if self.compression != "none":
            with self.open() as stream:
                _read_to_end(stream)

    def check_capacity(self, byte_count: int) -> None:
        """Raise `ImageFormatError` if the file is too small to hold `byte_count` decompressed bytes."""
        stored_byte_count = self.path.stat().st_size - self.start
        claim = f"its header claims {byte_count:,} bytes"
        if self.compression == "none" and stored_byte_count < byte_count:
            raise create_truncation_error(f"{claim}, and there are {stored_byte_count:,}")
        if self.compression in ("gzip", "zlib") and stored_byte_count * MAX_DEFLATE_RATIO < byte_count:
            raise create_truncation_error(f"{claim}, more than {stored_byte_count:,} can hold compressed")

    def resolve_data_offset(self, stated_offset: int, byte_count: int) -> int:
        """Return the offset of `byte_count` bytes of voxels. A `stated_offset` of -1 means the file's end."""
        if stated_offset >= 0:
            return stated_offset
        return max(self.path.stat().st_size - self.start - byte_count, 0)


def open_raw_scan(
    stream: ByteStream,
    grid: Grid,
    stored_dtype: np.dtype,
    *,
    offset: int = 0,
    volume_index: int = 0,
    volume_count: int = 1,
    interleaved_count: int = 1,
    slope: float = 1,
    intercept: float = 0,
) -> Scan:
    """Open one of the volumes in `stream`.

    Parameters
    ----------
    stream : ByteStream
        The file's decompressed bytes.
    grid : Grid
        The grid of each volume.
    stored_dtype : numpy.dtype
        The type and byte order of the stored values.
    offset : int, optional
        The number of bytes before the first volume.
    volume_index, volume_count : int, optional
        The volume to read, and the number of volumes.
    interleaved_count : int, optional
        The number of volumes whose values alternate voxel by voxel. It divides `volume_count`.
    slope, intercept : float, optional
        The header's linear rescaling.

    Returns
    -------
    Scan
    """
    volume_bytes = math.prod(grid.shape) * stored_dtype.itemsize
    stream.check_capacity(offset + volume_count * volume_bytes)
    if interleaved_count * math.prod(grid.shape[1:]) > MAX_SLICE_VOXELS:
        raise ImageFormatError(
            f"has {interleaved_count} values per voxel, and the limit is 8192² in a slice."
        )
    component = volume_index % interleaved_count
    preceding_count = volume_index - component
    following_count = volume_count - preceding_count - interleaved_count

    def read_slabs() -> Iterator[np.ndarray]:
        with stream.open() as file:
            _skip_bytes(file, offset + preceding_count * volume_bytes)
            for z_range in compute_slab_ranges((*grid.shape[:2], grid.shape[2] * interleaved_count)):
                slab = np.empty((len(z_range), *grid.shape[1:], interleaved_count), stored_dtype)
                _fill_buffer(file, slab.reshape(-1).view(np.uint8).data)
                if z_range.stop == grid.shape[0] and stream.compression != "none":
                    # Verify the checksum before the last yield: the caller may not resume the generator.
                    _skip_bytes(file, following_count * volume_bytes)
                    _read_to_end(file)
                yield slab[..., component]

    return apply_rescaling(grid, stored_dtype, read_slabs, slope, intercept)


def _fill_buffer(file: Any, buffer: memoryview) -> None:
    while len(buffer):
        byte_count = file.readinto(buffer[:BLOCK_BYTES])
        if not byte_count:
            raise create_truncation_error("it holds fewer voxels than its header claims")
        buffer = buffer[byte_count:]


def _read_to_end(file: Any) -> None:
    while file.read(BLOCK_BYTES):
        pass


def _skip_bytes(file: Any, byte_count: int) -> None:
    buffer = memoryview(bytearray(min(byte_count, BLOCK_BYTES)))
    for position in range(0, byte_count, BLOCK_BYTES):
        _fill_buffer(file, buffer[: byte_count - position])


class _ZlibFile(io.RawIOBase):
    """A zlib stream as a file, which the standard library offers only for gzip."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._decompressor = isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS)  # a zlib or a gzip header

    def readinto(self, buffer: Any) -> int:
        while not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._file.read(BLOCK_BYTES // 8)
            if block := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(block)] = block
                return len(block)
            if not compressed and not self._decompressor.eof:
                raise create_truncation_error("its compressed voxels stop before their end")
        return 0
