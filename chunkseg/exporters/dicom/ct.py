"""A pseudo-CT as a series of axial slices with square pixels, which planning systems require."""

from pathlib import Path

import numpy as np
from pydicom import uid

from chunkseg.anatomy.head_mask import AIR_HU
from chunkseg.exporters.dicom.datasets import (
    MAX_LONG_STRING_LENGTH,
    RESEARCH_NOTICE,
    create_dataset,
    create_derived_dataset,
    generate_uid,
    save_dataset,
)
from chunkseg.exporters.dicom.source import read_source_headers
from chunkseg.exporters.subject import ExportSubject
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io.registry import is_dicom

INTERCEPT_HU = -1024
DEFAULT_KVP = 120
ROUNDING_TOLERANCE_VOXELS = 0.05


def create_axial_grid(grid: Grid) -> Grid:
    """Create an axial grid with square pixels that encloses `grid`. If `grid` is one, its voxels are kept."""
    slice_spacing_mm, *pixel_spacings_mm = grid.to_canonical().spacing.round(4)
    pixel_spacing_mm = min(pixel_spacings_mm)
    spacing_mm = np.array([slice_spacing_mm, pixel_spacing_mm, pixel_spacing_mm])
    corners = grid.compute_corners()
    extent_voxels = np.ptp(corners, axis=0)[::-1] / spacing_mm
    shape = np.ceil(extent_voxels - ROUNDING_TOLERANCE_VOXELS) + 1
    return Grid.from_spacing(shape, spacing_mm, corners.min(axis=0).round(4))


def write_series(directory: Path, export: ExportSubject, pseudo_ct: Image) -> None:
    """Write a pseudo-CT as a DICOM series.

    Parameters
    ----------
    directory : Path
        Receives one file per slice.
    export : ExportSubject
        If its source scan is DICOM, the series joins that study. Otherwise it starts a new study, with the
        subject's name as the patient's.
    pseudo_ct : Image
        Hounsfield units, on any grid.
    """
    if is_dicom(export.source):
        source_header = read_source_headers(export)[0]
    else:
        name = export.subject.directory_name.encode()[:MAX_LONG_STRING_LENGTH].decode(errors="ignore")
        source_header = create_dataset(PatientName=name, PatientID=name)
    grid, options = create_axial_grid(pseudo_ct.grid), export.options
    hu = resample_to_array(pseudo_ct, grid, fill_value=AIR_HU)
    stored_values = np.rint(hu - INTERCEPT_HU).astype("<u2")
    dataset = create_derived_dataset(source_header, uid.CTImageStorage, "CT", "Synthetic CT from MR")
    dataset.update(
        create_dataset(
            StudyInstanceUID=dataset.StudyInstanceUID or generate_uid(),
            ImageType=["DERIVED", "SECONDARY", "AXIAL"],
            DerivationDescription=f"Synthetic: estimated from an MR image, {RESEARCH_NOTICE}",
            BodyPartExamined="HEAD",
            PatientPosition=source_header.get("PatientPosition") or "HFS",
            KVP=f"{options.kvp or DEFAULT_KVP:g}",
            StationName=options.station or "chunkseg",
            AcquisitionNumber=None,
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[f"{value:.4f}" for value in grid.spacing[1:]],
            SliceThickness=f"{grid.spacing[0]:.4f}",
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            Rows=grid.shape[1],
            Columns=grid.shape[2],
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=0,
            RescaleIntercept=INTERCEPT_HU,
            RescaleSlope=1,
            RescaleType="HU",
            WindowCenter=400,
            WindowWidth=1800,
        )
    )
    for index, pixels in enumerate(stored_values):
        dataset.SOPInstanceUID, dataset.InstanceNumber = generate_uid(), index + 1
        dataset.ImagePositionPatient = [f"{value:.4f}" for value in grid.index_to_world((index, 0, 0))]
        dataset.add_new("PixelData", "OW", pixels.tobytes())
        save_dataset(directory / f"{dataset.InstanceNumber:04}.dcm", dataset)
