"""Location and decoding of the pixel data of a DICOM file."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import get_frame

from chunkseg.io.scan import ImageFormatError

PIXEL_DATA_TAG = (0x7FE0, 0x0010)
SEQUENCE_DELIMITER_TAG = (0xFFFE, 0xE0DD)
JPEG_END_MARKER = b"\xff\xd9"
NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
PYDICOM_DECODED_SYNTAXES = (uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian)
DECODER_BY_SYNTAX = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}


@dataclass(frozen=True)
class PixelData:
    """The position and encoding of a file's frames.

    Attributes
    ----------
    path : Path
    transfer_syntax : str
    offset : int
        The position of the pixel data in the file, in bytes.
    frame_count : int
    shape : tuple of int
        Rows and columns.
    dtype : numpy.dtype
    bits_stored : int
    padding_range : tuple of int, or None
        The lowest and the highest stored value that mark padding.
    """

    path: Path
    transfer_syntax: str
    offset: int
    frame_count: int
    shape: tuple[int, int]
    dtype: np.dtype
    bits_stored: int
    padding_range: tuple[int, int] | None

    def read_frame(self, index: int) -> np.ndarray:
        """Read the stored values of frame `index`, without rescaling."""
        stored = self._decode_frame(index).astype(self.dtype, copy=False).reshape(self.shape)
        if unused_bits := 8 * self.dtype.itemsize - self.bits_stored:
            stored <<= unused_bits  # drops overlays in the unused bits, and extends the sign
            stored >>= unused_bits
        return stored

    def _decode_frame(self, index: int) -> np.ndarray:
        syntax = uid.UID(self.transfer_syntax)
        if syntax in NATIVE_SYNTAXES:
            pixel_count = self.shape[0] * self.shape[1]
            offset = self.offset + index * pixel_count * self.dtype.itemsize
            return np.fromfile(self.path, self.dtype.newbyteorder("<"), pixel_count, offset=offset)
        if syntax in DECODER_BY_SYNTAX or syntax == uid.RLELossless:
            import imagecodecs

            with self.path.open("rb") as file:
                file.seek(self.offset)
                encoded = get_frame(file, index, number_of_frames=self.frame_count)
            if syntax == uid.RLELossless:
                return np.frombuffer(imagecodecs.dicomrle_decode(encoded, self.dtype), self.dtype).copy()
            if JPEG_END_MARKER not in encoded[-8:]:  # JPEG decoders fill a truncated frame without an error
                raise EOFError
            return getattr(imagecodecs, DECODER_BY_SYNTAX[syntax])(encoded)
        if syntax in PYDICOM_DECODED_SYNTAXES:
            return pydicom.pixels.pixel_array(pydicom.dcmread(self.path), index=index)
        raise ImageFormatError("has a transfer syntax that cannot be decoded. Export it uncompressed.")


def locate_pixels(path: Path, file: BinaryIO, dataset: pydicom.FileDataset) -> PixelData | None:
    """Locate the pixel data, and check that the file holds all of it.

    Parameters
    ----------
    path : Path
        The file's path.
    file : binary file
        Positioned at the pixel data element.
    dataset : pydicom.FileDataset
        The elements before the pixel data.

    Returns
    -------
    PixelData or None
        None for colour and binary images.

    Raises
    ------
    EOFError, struct.error
        If the file is truncated.
    """
    shape, bits_allocated = (dataset.Rows, dataset.Columns), dataset.BitsAllocated
    if dataset.get("SamplesPerPixel", 1) != 1 or bits_allocated < 8:
        return None
    is_implicit_vr = dataset.original_encoding[0]
    default_syntax = uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
    syntax = dataset.file_meta.get("TransferSyntaxUID") or default_syntax
    dtype = np.dtype(f"{'i' if dataset.PixelRepresentation else 'u'}{bits_allocated // 8}")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    offset = 0
    if syntax not in PYDICOM_DECODED_SYNTAXES:
        tag, length = _read_element_header(file)
        if not is_implicit_vr:  # those four bytes were the VR and its padding
            (length,) = struct.unpack("<I", file.read(4))
        offset = file.tell()
        if tag != PIXEL_DATA_TAG:
            raise EOFError
        if syntax in NATIVE_SYNTAXES:
            available_bytes = min(length, file.seek(0, os.SEEK_END) - offset)
            if available_bytes < frame_count * shape[0] * shape[1] * dtype.itemsize:
                raise EOFError
        else:
            _skip_fragments(file)
    bits_stored = dataset.get("BitsStored") or bits_allocated
    padding_range = _get_padding_range(dataset, dtype)
    return PixelData(path, syntax, offset, frame_count, shape, dtype, bits_stored, padding_range)


def _read_element_header(file: BinaryIO) -> tuple[tuple[int, int], int]:
    group, element, length = struct.unpack("<HHI", file.read(8))
    return (group, element), length


def _skip_fragments(file: BinaryIO) -> None:
    """Seek to the end of encapsulated pixel data, which raises unless the last fragment is complete."""
    tag, length = _read_element_header(file)
    while tag != SEQUENCE_DELIMITER_TAG:
        file.seek(length, os.SEEK_CUR)
        tag, length = _read_element_header(file)


def _get_padding_range(dataset: pydicom.Dataset, dtype: np.dtype) -> tuple[int, int] | None:
    limits = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Scanners often write a negative value as unsigned.
    values = np.array([limit for limit in limits if isinstance(limit, int)], int).astype(dtype)
    return (int(values.min()), int(values.max())) if len(values) else None
