"""FreeSurfer's MGH and MGZ."""

import math
from pathlib import Path

from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, header_dtype

from chunkseg.io.raw import ByteStream, open_raw_scan
from chunkseg.io.scan import (
    RAS_TO_LPS,
    Scan,
    create_grid_from_header,
    create_orientation_error,
    create_truncation_error,
    select_volume,
)

GOOD_RAS_FLAG = slice(28, 30)


def list_files(path: Path) -> list[Path]:
    """Return `path`, the format's only file."""
    return [path]


def read_scan(path: Path, selector: str | None) -> Scan:
    """Open the volume of `path` whose index is `selector`."""
    stream = ByteStream.from_path(path)
    block = stream.read_prefix(header_dtype.itemsize)
    if len(block) < header_dtype.itemsize:
        raise create_truncation_error(f"it ends after {len(block)} bytes, within the header")
    if int.from_bytes(block[GOOD_RAS_FLAG], signed=True) <= 0:  # nibabel would assume a default
        raise create_orientation_error("its header marks its orientation as unknown")
    header = MGHHeader(block, check=False)
    shape = [int(length) for length in header.get_data_shape()]
    grid = create_grid_from_header(shape[:3], RAS_TO_LPS @ header.get_affine())
    volume_count = math.prod(shape[3:])
    return open_raw_scan(
        stream,
        grid,
        header.get_data_dtype(),
        offset=DATA_OFFSET,
        volume_index=select_volume(volume_count, selector),
        volume_count=volume_count,
    )
