"""Generated DICOM series with known voxel values."""

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(
        pixels, codecformat="j2k", reversible=True
    ),
}
PATIENT_TAGS = {"PatientName": "Doe^Jane", "PatientID": "MRN4711", "StudyDate": "19991231"}


def evaluate_ramp(points):
    """Evaluate a linear function, which interpolates exactly and changes by at least 1 per 0.1 mm."""
    return 2000 + points @ [10.0, 12.0, 14.0]


def create_series(
    depths_mm=range(0, 24, 2), *, tilt_degrees=0, shape=(10, 12), series_number=2, modality="CT", **tags
):
    """Create a dataset per slice, whose pixels hold `evaluate_ramp`."""
    tilt = np.radians(tilt_degrees)
    row_direction, column_direction = np.array([1.0, 0, 0]), np.array([0, np.cos(tilt), np.sin(tilt)])
    rows, columns = np.indices(shape)
    series_uid = uid.generate_uid()
    datasets = []
    for index, depth in enumerate(depths_mm):
        position = np.array([-9.0, -7.0, depth])
        points = (
            position + 1.5 * columns[..., None] * row_direction + 2.0 * rows[..., None] * column_direction
        )
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.set_pixel_data(np.rint(evaluate_ramp(points) + 1024).astype(np.uint16), "MONOCHROME2", 16)
        dataset.update(
            {
                **PATIENT_TAGS,
                "SOPClassUID": uid.CTImageStorage if modality == "CT" else uid.MRImageStorage,
                "StudyInstanceUID": "1.2.3",
                "SeriesInstanceUID": series_uid,
                "SeriesNumber": series_number,
                "InstanceNumber": index + 1,
                "Modality": modality,
                "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
                "ImagePositionPatient": [f"{value:.4f}" for value in position],
                "ImageOrientationPatient": [f"{value:.7f}" for value in (*row_direction, *column_direction)],
                "PixelSpacing": [2.0, 1.5],
                "SliceThickness": 2,
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
                **tags,
            }
        )
        datasets.append(dataset)
    return datasets


def convert_to_multi_frame(datasets):
    """Convert the slices to one enhanced multi-frame dataset."""

    def create_functional_groups(dataset, **sequences):
        functional_groups = pydicom.Dataset()
        for sequence, keywords in sequences.items():
            item = pydicom.Dataset()
            item.update({keyword: dataset[keyword].value for keyword in keywords})
            setattr(functional_groups, sequence, [item])
        return functional_groups

    per_frame_keywords = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    shared_keywords = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing"],
    }
    first = datasets[0]
    first.PerFrameFunctionalGroupsSequence = [
        create_functional_groups(dataset, **per_frame_keywords) for dataset in datasets
    ]
    first.SharedFunctionalGroupsSequence = [create_functional_groups(first, **shared_keywords)]
    first.set_pixel_data(np.stack([dataset.pixel_array for dataset in datasets]), "MONOCHROME2", 16)
    first.SOPClassUID = uid.EnhancedCTImageStorage
    for keywords in (per_frame_keywords | shared_keywords).values():
        for keyword in keywords:
            del first[keyword]
    return [first]


def save_series(directory, datasets, syntax=uid.ExplicitVRLittleEndian):
    """Save the datasets as files without a suffix, whose names do not follow the slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    existing_file_count = len(list(directory.iterdir()))
    for dataset, file_index in zip(
        datasets, np.random.default_rng(0).permutation(len(datasets)), strict=True
    ):
        if syntax in ENCODERS:
            frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns).view(np.uint16)
            dataset.PixelData = encapsulate([bytes(ENCODERS[syntax](frame)) for frame in frames])
            dataset["PixelData"].VR = "OB"
        elif syntax == uid.RLELossless:
            dataset.compress(syntax, encoding_plugin="pydicom")
        elif syntax == uid.ExplicitVRBigEndian:
            dataset.PixelData = dataset.pixel_array.byteswap().tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
        paths.append(directory / f"IM{existing_file_count + file_index:04}")
        pydicom.dcmwrite(paths[-1], dataset, enforce_file_format=True)
    return paths
