"""An RT Structure Set on the frames of the source series."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from chunkseg.exporters.dicom.contours import trace_keyhole_contours
from chunkseg.exporters.dicom.datasets import (
    MAX_LONG_STRING_LENGTH,
    RESEARCH_NOTICE,
    create_dataset,
    create_derived_dataset,
    save_dataset,
)
from chunkseg.exporters.dicom.source import SourceSeries, get_frame_grid
from chunkseg.exporters.subject import ExportSubject

STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"  # retired, but planning systems write and expect it
ROI_COLOURS = ([230, 159, 0], [0, 158, 115], [213, 94, 0], [86, 180, 233], [204, 121, 167])


def write_files(directory: Path, export: ExportSubject) -> None:
    """Write ``<subject>/rtstruct.dcm`` below `directory`, with an ROI for each structure of `export`."""
    source = SourceSeries.from_subject(export)
    dataset = _create_header(source)
    # Only a clinician can declare a tumour a target volume, so its type is left empty.
    interpreted_type = "ORGAN" if export.target.anatomy == "skull" else ""
    for roi_number, (name, labels) in enumerate(export.find_structures(source.labels).items(), 1):
        dataset.StructureSetROISequence.append(
            create_dataset(
                ROINumber=roi_number,
                ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                ROIName=name[:MAX_LONG_STRING_LENGTH],
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        dataset.ROIContourSequence.append(
            create_dataset(
                ReferencedROINumber=roi_number,
                ROIDisplayColor=ROI_COLOURS[(roi_number - 1) % len(ROI_COLOURS)],
                ContourSequence=_create_contours(source, np.isin(source.frame_labels, labels)),
            )
        )
        dataset.RTROIObservationsSequence.append(
            create_dataset(
                ObservationNumber=roi_number,
                ReferencedROINumber=roi_number,
                RTROIInterpretedType=interpreted_type,
                ROIInterpreter="",
            )
        )
    # With explicit value representations, a contour could be no longer than 64 kB.
    path = directory / export.subject.directory_name / "rtstruct.dcm"
    save_dataset(path, dataset, uid.ImplicitVRLittleEndian)


def _create_header(source: SourceSeries) -> Dataset:
    """Create a structure set that refers to `source` and has no ROI yet."""
    source_header = source.headers[0]
    series = create_dataset(
        SeriesInstanceUID=source_header.SeriesInstanceUID,
        ContourImageSequence=source.create_instance_references(),
    )
    study = create_dataset(
        ReferencedSOPClassUID=STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=source_header.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame_of_reference = create_dataset(
        FrameOfReferenceUID=source_header.FrameOfReferenceUID, RTReferencedStudySequence=[study]
    )
    dataset = create_derived_dataset(
        source_header, uid.RTStructureSetStorage, "RTSTRUCT", "Derived by chunkseg"
    )
    dataset.update(
        create_dataset(
            OperatorsName="",
            InstanceNumber=1,
            StructureSetLabel="chunkseg",
            StructureSetName=f"Derived by chunkseg, {RESEARCH_NOTICE}",
            StructureSetDate=dataset.SeriesDate,
            StructureSetTime=dataset.SeriesTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[frame_of_reference],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    return dataset


def _create_contours(source: SourceSeries, mask: np.ndarray) -> list[Dataset]:
    """Trace the contours of `mask`, which has one plane for each frame of `source`."""
    contours = []
    for frame_index in np.flatnonzero(mask.any(axis=(1, 2))).tolist():
        reference = source.create_frame_reference(frame_index)
        grid = get_frame_grid(source.frames[frame_index])
        for polygon in trace_keyhole_contours(mask[frame_index]):
            points = grid.index_to_world(np.column_stack([np.zeros(len(polygon)), polygon]))
            contour = create_dataset(
                ContourImageSequence=[reference],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            # pydicom writes bytes a hundred times faster than decimals, and the file does not record the VR.
            contour.add_new("ContourData", "OB", _encode_decimals(points))
            contours.append(contour)
    return contours


def _encode_decimals(values: np.ndarray) -> bytes:
    """Encode `values` as a multi-valued decimal string, padded to an even length."""
    template = "\\".join(["%.3f"] * values.size)
    text = template % tuple(values.ravel().tolist())
    return (text + " " * (len(text) % 2)).encode()
