"""The DICOM series that was segmented, to whose frames a derived object refers."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydicom import Dataset

from chunkseg.errors import SubjectError
from chunkseg.exporters.dicom.datasets import create_dataset
from chunkseg.exporters.subject import ExportSubject
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import list_source_files, split_source
from chunkseg.io.dicom import read_source_datasets
from chunkseg.io.dicom.frames import Frame, read_frames
from chunkseg.io.dicom.stacks import compute_frame_normal, group_frames, select_stack
from chunkseg.io.dicom.volume import assemble_volume
from chunkseg.io.registry import is_dicom

REQUIRED_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")


@dataclass(frozen=True, repr=False)
class SourceSeries:
    """A source series and its labels. It has no `repr`, because the headers identify the patient.

    Attributes
    ----------
    frames : tuple of Frame
        In ascending order along their normal.
    headers : list of Dataset
        For each frame, the header of its file.
    frame_labels : ndarray of uint8, shape (frame_count, row_count, column_count)
        The label map, resampled to each frame.
    labels : Image
        The label map, on the grid that was segmented.
    """

    frames: tuple[Frame, ...]
    headers: list[Dataset]
    frame_labels: np.ndarray
    labels: Image

    @classmethod
    def from_subject(cls, export: ExportSubject) -> Self:
        """Read the headers of the source scan of `export`, and its label map.

        Raises
        ------
        SubjectError
            If the scan is not DICOM, lacks a UID, or is not on the label map's grid.
        """
        if not is_dicom(export.source):
            raise SubjectError(
                f"the {export.modality} is not DICOM, so there is no series to refer to. "
                "Segment the DICOM series itself."
            )
        _, selector = split_source(export.source)
        stack = select_stack(group_frames(read_frames(list_source_files(export.source)).frames), selector)
        paths = dict.fromkeys(frame.pixels.path for frame in stack.frames)
        header_by_path = dict(zip(paths, read_source_headers(export), strict=True))
        headers = [header_by_path[frame.pixels.path] for frame in stack.frames]
        for keyword in REQUIRED_UID_KEYWORDS:
            if not all(header.get(keyword) for header in headers):
                raise SubjectError(
                    f"the {export.modality} has no {keyword}. Export the series again with its UIDs."
                )
        labels = export.read_labels(expected_grid=assemble_volume(stack).grid)
        # Unevenly spaced frames were segmented on an even grid.
        planes = [resample_to_array(labels, get_frame_grid(frame), order=0) for frame in stack.frames]
        return cls(stack.frames, headers, np.concatenate(planes, dtype=np.uint8, casting="unsafe"), labels)

    def create_instance_references(self) -> list[Dataset]:
        """Create a reference to each file of the series."""
        header_by_uid = {header.SOPInstanceUID: header for header in self.headers}
        return [_create_instance_reference(header) for header in header_by_uid.values()]

    def create_frame_reference(self, frame_index: int) -> Dataset:
        """Create a reference to ``frames[frame_index]``, with its frame number if its file has several."""
        frame, reference = self.frames[frame_index], _create_instance_reference(self.headers[frame_index])
        if frame.pixels.frame_count > 1:
            reference.ReferencedFrameNumber = frame.index + 1
        return reference


def read_source_headers(export: ExportSubject) -> list[Dataset]:
    """Read the header of each file of the source scan of `export`, in slice order."""
    # pydicom's warnings quote malformed identifiers. The filter stays: catch_warnings is not thread-safe.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")
    return read_source_datasets(export.source)


def get_frame_grid(frame: Frame) -> Grid:
    """Return the grid of the pixels of `frame`, with the shape (1, row_count, column_count)."""
    row_direction, column_direction = np.reshape(frame.orientation, (2, 3))
    row_spacing_mm, column_spacing_mm = frame.spacing_mm
    affine = np.eye(4)
    affine[:3, 0] = compute_frame_normal(frame)
    affine[:3, 1] = column_direction * row_spacing_mm
    affine[:3, 2] = row_direction * column_spacing_mm
    affine[:3, 3] = frame.position_mm
    return Grid((1, *frame.pixels.shape), affine)


def _create_instance_reference(header: Dataset) -> Dataset:
    return create_dataset(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )
