"""MetaImage: one .mha file, or an .mhd header with a data file."""

import math
from dataclasses import dataclass
from pathlib import Path

from chunkseg.io.itk_header import parse_header, read_header_lines, resolve_data_file
from chunkseg.io.raw import ByteStream, open_raw_scan
from chunkseg.io.scan import ImageFormatError, Scan, create_orientation_error, select_volume

DATA_FILE_KEY = "ElementDataFile"  # the header's last field
MAX_DIMENSION_COUNT = 5
DIRECTION_KEYS = ("TransformMatrix", "Orientation", "Rotation")
VECTOR_KEYS = ("DimSize", "ElementSpacing", "ElementSize", "Offset", "Position", "Origin")
ITK_KEYS = ("NDims", "ElementType", "ElementNumberOfChannels", *VECTOR_KEYS, *DIRECTION_KEYS)


@dataclass(frozen=True)
class _Header:
    """The header's fields as text, and the file and offset at which the data start."""

    fields: dict[str, str]
    data_path: Path
    data_offset: int

    def get_flag(self, key: str, default: str = "false") -> bool:
        return self.fields.get(key, default).lower() in ("true", "1")


def list_files(path: Path) -> list[Path]:
    """List `path`, followed by its data file if it has one."""
    return list(dict.fromkeys([path, _read_header(path).data_path]))


def read_scan(path: Path, selector: str | None) -> Scan:
    """Open the volume or channel of `path` whose index is `selector`."""
    header = _read_header(path)
    fields = header.fields
    _validate_geometry_fields(fields)
    if not header.get_flag("BinaryData", default="true"):
        raise ImageFormatError("holds its voxels as text. Save it as binary.")
    lines = [f"{key} = {fields[key]}" for key in ITK_KEYS if key in fields]
    itk_header = parse_header([*lines, f"{DATA_FILE_KEY} = LOCAL"], ".mha")

    is_big_endian = header.get_flag("BinaryDataByteOrderMSB") or header.get_flag("ElementByteOrderMSB")
    stream = ByteStream(
        header.data_path, "zlib" if header.get_flag("CompressedData") else "none", header.data_offset
    )
    return open_raw_scan(
        stream,
        itk_header.grid,
        itk_header.dtype.newbyteorder(">" if is_big_endian else "<"),
        offset=stream.resolve_data_offset(int(fields.get("HeaderSize", 0)), itk_header.byte_count),
        volume_index=select_volume(itk_header.volume_count, selector),
        volume_count=itk_header.volume_count,
        interleaved_count=int(fields.get("ElementNumberOfChannels", 1)),
        slope=float(fields.get("ElementToIntensityFunctionSlope", 1)),
        intercept=float(fields.get("ElementToIntensityFunctionOffset", 0)),
    )


def _read_header(path: Path) -> _Header:
    lines, header_byte_count = read_header_lines(
        path, is_last_line=lambda line: line.startswith(DATA_FILE_KEY)
    )
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines) if value
    }
    if DATA_FILE_KEY not in fields:
        raise ImageFormatError("has no complete MetaImage header. Copy or export it again.")
    if fields[DATA_FILE_KEY].upper() == "LOCAL":
        return _Header(fields, path, header_byte_count)
    return _Header(fields, resolve_data_file(path, fields[DATA_FILE_KEY]), 0)


def _validate_geometry_fields(fields: dict[str, str]) -> None:
    """ITK silently assumes a default for a field that is missing or malformed, and for those after it."""
    dimension_count = int(fields["NDims"])
    if dimension_count < 3 or not any(key in fields for key in DIRECTION_KEYS):
        raise create_orientation_error("it has no TransformMatrix in three dimensions")
    if dimension_count > MAX_DIMENSION_COUNT:
        raise ImageFormatError(f"has more than {MAX_DIMENSION_COUNT} dimensions. Export one volume.")
    for key in (key for key in (*VECTOR_KEYS, *DIRECTION_KEYS) if key in fields):
        values = [float(value) for value in fields[key].split()]
        expected_count = dimension_count**2 if key in DIRECTION_KEYS else dimension_count
        if len(values) != expected_count or not all(map(math.isfinite, values)):
            raise ImageFormatError(f"does not have {expected_count} numbers in its {key}. Export it again.")
