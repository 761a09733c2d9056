"""The attributes that all derived DICOM objects share, and their encoding."""

from datetime import datetime
from pathlib import Path
from typing import Any

from pydicom import Dataset, FileMetaDataset, uid

from chunkseg.models.model import get_package_versions

RESEARCH_NOTICE = "research only"
MAX_LONG_STRING_LENGTH = 64  # DICOM's value representation LO
REQUIRED_IDENTITY_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
OPTIONAL_IDENTITY_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")


def create_dataset(**attributes: Any) -> Dataset:
    """Create a dataset from `attributes`, which are given by their DICOM keywords."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def create_derived_dataset(source: Dataset, sop_class: uid.UID, modality: str, description: str) -> Dataset:
    """Create the header of a new series in the study and the frame of reference of `source`.

    Parameters
    ----------
    source : Dataset
        A header of the source series.
    sop_class : UID
        The storage class of the new object.
    modality : str
        Its DICOM modality.
    description : str
        Its series description, to which `RESEARCH_NOTICE` is appended.

    Returns
    -------
    Dataset
    """
    now = datetime.now()
    date, time = now.strftime("%Y%m%d"), now.strftime("%H%M%S")
    return create_dataset(
        **_get_patient_identity(source),
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=generate_uid(),
        InstanceCreationDate=date,
        InstanceCreationTime=time,
        Modality=modality,
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=int(source.get("SeriesNumber") or 0) % 10_000 + 9000,  # sorts after acquired series
        SeriesDate=date,
        SeriesTime=time,
        SeriesDescription=f"{description}, {RESEARCH_NOTICE}",
        FrameOfReferenceUID=source.get("FrameOfReferenceUID") or generate_uid(),
        PositionReferenceIndicator=source.get("PositionReferenceIndicator"),
        Manufacturer="chunkseg",
        ManufacturerModelName="chunkseg",
        SoftwareVersions=get_package_versions()["chunkseg"],
    )


def generate_uid() -> uid.UID:
    """Generate a UID from a UUID, under the root 2.25, which requires no registration."""
    return uid.generate_uid(prefix=None)


def save_dataset(path: Path, dataset: Dataset, transfer_syntax: uid.UID = uid.ExplicitVRLittleEndian) -> None:
    """Write `dataset` to `path` as a DICOM file in `transfer_syntax`, creating the parent directories."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def _get_patient_identity(source: Dataset) -> dict[str, str]:
    """Return the patient and study attributes as text, so that they can be re-encoded as UTF-8."""
    optional_keywords = [keyword for keyword in OPTIONAL_IDENTITY_KEYWORDS if keyword in source]
    keywords = (*REQUIRED_IDENTITY_KEYWORDS, *optional_keywords)
    return {keyword: str(source.get(keyword) or "") for keyword in keywords}
