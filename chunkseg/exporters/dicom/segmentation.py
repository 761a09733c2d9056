"""A binary DICOM Segmentation (PS3.3, A.51) on the frames of the source series."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag

from chunkseg.exporters.dicom.datasets import (
    MAX_LONG_STRING_LENGTH,
    create_dataset,
    create_derived_dataset,
    generate_uid,
    save_dataset,
)
from chunkseg.exporters.dicom.source import SourceSeries
from chunkseg.exporters.subject import ExportSubject
from chunkseg.io.dicom.stacks import compute_frame_normal
from chunkseg.models.model import get_package_versions
from chunkseg.models.recipe import Anatomy


class Code(NamedTuple):
    """A coded concept."""

    value: str
    scheme: str
    meaning: str

    def to_sequence(self) -> list[Dataset]:
        """Encode this concept as a code sequence of one item."""
        item = create_dataset(
            CodeValue=self.value, CodingSchemeDesignator=self.scheme, CodeMeaning=self.meaning
        )
        return [item]


TISSUE = Code("85756007", "SCT", "Tissue")
CATEGORY_BY_ANATOMY = {
    "skull": Code("91723000", "SCT", "Anatomical Structure"),
    "tumour": Code("49755003", "SCT", "Morphologically Abnormal Structure"),
    "other": TISSUE,
}
DEFAULT_TYPE_BY_ANATOMY = {
    "skull": Code("89546000", "SCT", "Skull"),
    "tumour": Code("108369006", "SCT", "Neoplasm"),
    "other": TISSUE,
}
TYPE_BY_STRUCTURE = {
    ("tumour", "oedema"): Code("79654002", "SCT", "Edema"),
    ("tumour", "necrosis"): Code("6574001", "SCT", "Necrosis"),
}
ALGORITHM_FAMILY = Code("123110", "DCM", "Artificial Intelligence")
DERIVATION = Code("113076", "DCM", "Segmentation")
PURPOSE_OF_REFERENCE = Code("121322", "DCM", "Source image for image processing operation")
# Each dimension's attribute, and the functional group that holds it.
DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}
LOSSY_COMPRESSION_KEYWORDS = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
SPACING_TOLERANCE_MM = 0.1


def write_files(directory: Path, export: ExportSubject) -> None:
    """Write ``<subject>/seg.dcm`` below `directory`, with a segment for each structure of `export`."""
    source = SourceSeries.from_subject(export)
    structures = export.find_structures(source.labels)
    masks = [np.isin(source.frame_labels, labels) for labels in structures.values()]
    # One frame is stored for each pair of a segment and a source frame in which it is not empty.
    segment_indices, source_indices = np.argwhere([mask.any(axis=(1, 2)) for mask in masks]).T
    _, position_indices = np.unique(source_indices, return_inverse=True)

    dataset = _create_header(source)
    dataset.SegmentSequence = [
        _create_segment(segment_number, name, export.target.anatomy)
        for segment_number, name in enumerate(structures, 1)
    ]
    dataset.SegmentsOverlap = "YES" if np.sum(masks, axis=0, dtype=np.uint8).max() > 1 else "NO"
    dataset.NumberOfFrames = len(source_indices)
    dataset.PerFrameFunctionalGroupsSequence = [
        _create_frame_groups(source, int(source_index), int(segment_index) + 1, int(position_index) + 1)
        for segment_index, source_index, position_index in zip(
            segment_indices, source_indices, position_indices, strict=True
        )
    ]
    frames = [masks[segment][frame] for segment, frame in zip(segment_indices, source_indices, strict=True)]
    # Frames are packed without padding between them (PS3.5, 8.1.1). pydicom pads the end to an even length.
    dataset.add_new("PixelData", "OB", np.packbits(frames, bitorder="little").tobytes())
    save_dataset(directory / export.subject.directory_name / "seg.dcm", dataset)


def _create_header(source: SourceSeries) -> Dataset:
    """Create the attributes that do not depend on the segments."""
    source_header = source.headers[0]
    row_count, column_count = source.frame_labels.shape[1:]
    organisation_uid = generate_uid()
    dataset = create_derived_dataset(source_header, uid.SegmentationStorage, "SEG", "Derived by chunkseg")
    dataset.update(
        create_dataset(
            ImageType=["DERIVED", "PRIMARY"],
            InstanceNumber=1,
            ContentDate=dataset.SeriesDate,
            ContentTime=dataset.SeriesTime,
            ContentLabel="CHUNKSEG",
            ContentDescription="",
            ContentCreatorName="",
            DeviceSerialNumber="none",
            SegmentationType="BINARY",
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            Rows=row_count,
            Columns=column_count,
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            PixelRepresentation=0,
            LossyImageCompression="00",
            ReferencedSeriesSequence=[
                create_dataset(
                    SeriesInstanceUID=source_header.SeriesInstanceUID,
                    ReferencedInstanceSequence=source.create_instance_references(),
                )
            ],
            DimensionOrganizationSequence=[create_dataset(DimensionOrganizationUID=organisation_uid)],
            DimensionIndexSequence=[
                create_dataset(
                    DimensionOrganizationUID=organisation_uid,
                    DimensionIndexPointer=Tag(keyword),
                    FunctionalGroupPointer=Tag(group_keyword),
                    DimensionDescriptionLabel=keyword,
                )
                for keyword, group_keyword in DIMENSIONS.items()
            ],
            SharedFunctionalGroupsSequence=[_create_shared_groups(source)],
        )
    )
    if source_header.get("LossyImageCompression") == "01":  # a derived image inherits this (C.8.20.2.2)
        dataset.LossyImageCompression = "01"
        for keyword in LOSSY_COMPRESSION_KEYWORDS:
            if keyword in source_header:
                dataset.add(source_header[keyword])
    return dataset


def _create_segment(segment_number: int, name: str, anatomy: Anatomy) -> Dataset:
    property_type = TYPE_BY_STRUCTURE.get((anatomy, name), DEFAULT_TYPE_BY_ANATOMY[anatomy])
    algorithm = create_dataset(
        AlgorithmFamilyCodeSequence=ALGORITHM_FAMILY.to_sequence(),
        AlgorithmName="chunkseg",
        AlgorithmVersion=get_package_versions()["chunkseg"],
    )
    return create_dataset(
        SegmentNumber=segment_number,
        SegmentLabel=name[:MAX_LONG_STRING_LENGTH],
        SegmentedPropertyCategoryCodeSequence=CATEGORY_BY_ANATOMY[anatomy].to_sequence(),
        SegmentedPropertyTypeCodeSequence=property_type.to_sequence(),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName="chunkseg",
        SegmentationAlgorithmIdentificationSequence=[algorithm],
    )


def _create_shared_groups(source: SourceSeries) -> Dataset:
    first_frame = source.frames[0]
    depths_mm = np.array([frame.position_mm for frame in source.frames]) @ compute_frame_normal(first_frame)
    gaps_mm = np.diff(depths_mm)
    thickness_mm = abs(first_frame.thickness_mm) or source.labels.grid.spacing[0]
    pixel_measures = create_dataset(
        PixelSpacing=_format_decimals(first_frame.spacing_mm), SliceThickness=_format_decimals([thickness_mm])
    )
    if len(gaps_mm) and np.ptp(gaps_mm) < SPACING_TOLERANCE_MM:
        pixel_measures.SpacingBetweenSlices = _format_decimals([gaps_mm.mean()])
    orientation = create_dataset(ImageOrientationPatient=_format_decimals(first_frame.orientation))
    return create_dataset(PixelMeasuresSequence=[pixel_measures], PlaneOrientationSequence=[orientation])


def _create_frame_groups(
    source: SourceSeries, source_index: int, segment_number: int, position_number: int
) -> Dataset:
    """Create the functional groups of the frame that holds one segment on ``source.frames[source_index]``."""
    reference = source.create_frame_reference(source_index)
    reference.SpatialLocationsPreserved = "YES"
    reference.PurposeOfReferenceCodeSequence = PURPOSE_OF_REFERENCE.to_sequence()
    position = _format_decimals(source.frames[source_index].position_mm)
    return create_dataset(
        DerivationImageSequence=[
            create_dataset(SourceImageSequence=[reference], DerivationCodeSequence=DERIVATION.to_sequence())
        ],
        FrameContentSequence=[create_dataset(DimensionIndexValues=[segment_number, position_number])],
        PlanePositionSequence=[create_dataset(ImagePositionPatient=position)],
        SegmentIdentificationSequence=[create_dataset(ReferencedSegmentNumber=segment_number)],
    )


def _format_decimals(values: Iterable[float]) -> list[str]:
    """Format `values` within the 16 characters of a decimal string."""
    return [f"{value:.10g}" for value in values]
