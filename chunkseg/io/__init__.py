"""Readers of scan formats, and the NIfTI writer. A reader and its library are imported on first use."""

from chunkseg.io.nifti_writer import write_image, write_nifti
from chunkseg.io.registry import get_reader_version, list_source_files, open_scan, read_image, split_source
from chunkseg.io.scan import Scan

__all__ = [
    "Scan",
    "get_reader_version",
    "list_source_files",
    "open_scan",
    "read_image",
    "split_source",
    "write_image",
    "write_nifti",
]
