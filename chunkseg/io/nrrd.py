"""NRRD: one .nrrd file, or an .nhdr header with a data file."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from chunkseg.io.itk_header import ItkHeader, parse_header, read_header_lines, resolve_data_file
from chunkseg.io.raw import ByteStream, Compression, open_raw_scan
from chunkseg.io.scan import (
    ImageFormatError,
    Scan,
    create_orientation_error,
    create_pixel_type_error,
    get_mm_per_unit,
    select_volume,
)
from chunkseg.io.slicer_layers import MAX_LAYER_COUNT, check_segment_values, merge_layers

ANATOMICAL_SPACES = (
    *("lps", "ras", "las"),
    *("left-posterior-superior", "right-anterior-superior", "left-anterior-superior"),
)
BYTE_ORDER_BY_ENDIAN: dict[str, Literal["<", ">"]] = {"little": "<", "big": ">"}
COMPRESSION_BY_ENCODING: dict[str, Compression] = {
    "raw": "none",
    "gz": "gzip",
    "gzip": "gzip",
    "bz2": "bzip2",
    "bzip2": "bzip2",
}


@dataclass(frozen=True)
class _Header:
    """`fields` has lower-case keys without spaces. `annotations` are the ``key:=value`` pairs."""

    fields: dict[str, str]
    annotations: dict[str, str]
    data_path: Path
    data_offset: int


def list_files(path: Path) -> list[Path]:
    """List `path`, followed by its data file if it has one."""
    return list(dict.fromkeys([path, _read_header(path).data_path]))


def read_scan(path: Path, selector: str | None) -> Scan:
    """Open the volume of `path` whose index is `selector`, or merge a 3D Slicer segmentation's layers."""
    header = _read_header(path)
    fields = header.fields
    sizes = [int(size) for size in fields["sizes"].split()]
    directions = re.findall(r"\([^)]*\)|none", fields.get("spacedirections", "").lower())
    spatial_axes = [axis for axis, direction in enumerate(directions) if direction != "none"]
    if fields.get("space", "").lower() not in ANATOMICAL_SPACES or len(spatial_axes) not in (2, 3):
        raise create_orientation_error("it gives no directions in an anatomical space (LPS, RAS or LAS)")
    itk_header = _parse_spatial_header(
        fields, [sizes[axis] for axis in spatial_axes], [directions[axis] for axis in spatial_axes]
    )

    if re.search("color|complex", fields.get("kinds", ""), re.IGNORECASE):
        raise create_pixel_type_error()
    interleaved_count = math.prod(sizes[: spatial_axes[0]])
    volume_count = interleaved_count * math.prod(sizes[spatial_axes[-1] + 1 :])
    if math.prod(sizes) != volume_count * math.prod(itk_header.grid.shape):
        raise ImageFormatError("has a non-spatial axis between its spatial ones. Export one volume.")
    dtype = itk_header.dtype
    if dtype.itemsize > 1:
        dtype = dtype.newbyteorder(BYTE_ORDER_BY_ENDIAN[fields["endian"].lower()])
    stream = _locate_data(header)
    offset = stream.resolve_data_offset(int(fields.get("byteskip", 0)), volume_count * itk_header.byte_count)

    def open_volume(volume_index: int) -> Scan:
        return open_raw_scan(
            stream,
            itk_header.grid,
            dtype,
            offset=offset,
            volume_index=volume_index,
            volume_count=volume_count,
            interleaved_count=interleaved_count,
        )

    is_segmentation = ".seg." in path.name.lower() or "Segment0_ID" in header.annotations
    if is_segmentation and selector is None and 1 < volume_count <= MAX_LAYER_COUNT:
        check_segment_values(header.annotations)
        return merge_layers([open_volume(index) for index in range(volume_count)])
    return open_volume(select_volume(volume_count, selector))


def _read_header(path: Path) -> _Header:
    lines, header_byte_count = read_header_lines(path, is_last_line=lambda line: not line)
    if not lines or not lines[0].startswith("NRRD"):
        raise ImageFormatError("is not a NRRD file, despite its name. Copy or export it again.")
    fields: dict[str, str] = {}
    annotations: dict[str, str] = {}
    for line in lines:
        if match := re.fullmatch(r"(?P<key>[^#:][^:]*):(?P<separator>[ =])(?P<value>.*)", line):
            if match["separator"] == "=":
                annotations[match["key"]] = match["value"]
            else:
                fields[match["key"].lower().replace(" ", "")] = match["value"].strip()
    if "datafile" in fields:
        return _Header(fields, annotations, resolve_data_file(path, fields["datafile"]), 0)
    return _Header(fields, annotations, path, header_byte_count)


def _parse_spatial_header(fields: dict[str, str], sizes: list[int], directions: list[str]) -> ItkHeader:
    """Parse the pixel type, and the geometry of the spatial axes with these `sizes` and `directions`."""
    if len(sizes) == 2:  # ITK refuses a slice in a three-dimensional space
        first, second = (np.array(direction.strip("()").split(","), float) for direction in directions)
        normal = np.cross(first, second)
        normal /= np.linalg.norm(normal) or 1
        sizes, directions = [*sizes, 1], [*directions, "({},{},{})".format(*normal)]
    lines = [
        "NRRD0005",
        f"type: {fields['type']}",
        "dimension: 3",
        f"space: {fields['space']}",
        f"sizes: {' '.join(map(str, sizes))}",
        f"space directions: {' '.join(directions)}",
        f"space origin: {fields.get('spaceorigin', '(0,0,0)')}",
        "endian: little",
        "encoding: raw",
    ]
    units = re.findall(r'"([^"]*)"', fields.get("spaceunits", "")) or ["mm"]
    return parse_header(lines, ".nrrd", np.array([get_mm_per_unit(unit) for unit in units]))


def _locate_data(header: _Header) -> ByteStream:
    compression = COMPRESSION_BY_ENCODING.get(header.fields["encoding"].lower())
    if compression is None:
        raise ImageFormatError("holds its voxels as text. Save it with the encoding raw or gzip.")
    with header.data_path.open("rb") as file:
        file.seek(header.data_offset)
        for _ in range(int(header.fields.get("lineskip", 0))):
            if not file.readline():
                raise EOFError
        return ByteStream(header.data_path, compression, file.tell())
