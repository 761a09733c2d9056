"""The slices in DICOM files, read from their headers alone."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import pydicom

from chunkseg.io.dicom.pixels import PixelData, locate_pixels
from chunkseg.io.dicom.tags import TagReader, list_group_items
from chunkseg.io.sequences import Acquisition, ContrastAgent, parse_agent_name

# The image storage classes of CT and MR: classic, enhanced and legacy-converted.
IMAGE_STORAGE_PATTERN = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(2|2\.1|2\.2|4|4\.1|4\.4)")
VOLUME_MODALITIES = ("CT", "MR", "PT", "OT")
PREAMBLE_BYTES = 128
FIRST_GROUPS = (b"\x02\0", b"\x08\0")  # with which a file without a preamble starts
COMPONENT_BY_TERM = {
    **dict.fromkeys(["P", "PHASE"], "phase"),
    **dict.fromkeys(["R", "REAL"], "real"),
    **dict.fromkeys(["I", "IMAGINARY"], "imaginary"),
    "FIELD_MAP": "field map",
}
SCANNING_SEQUENCE_BY_ECHO_TYPE = {"SPIN": ("SE",), "GRADIENT": ("GR",), "BOTH": ("SE", "GR")}


@dataclass(frozen=True, repr=False)
class Series:
    """The attributes that group slices. The text fields can identify the patient and must never be shown."""

    uid: str
    number: int
    modality: str
    body_part: str
    study_date: str
    study_uid: str
    patient_id: str


@dataclass(frozen=True, repr=False, eq=False)
class Frame:
    """One slice.

    Attributes
    ----------
    series : Series
    pixels : PixelData
    index : int
        The frame's index in its file.
    instance_uid : str
    instance_number : int
    position_mm : tuple of float
        The centre of the first pixel, in LPS.
    orientation : tuple of float
        The unit vectors along a row and down a column, in LPS.
    spacing_mm : tuple of float
        The distance between rows, then between columns.
    thickness_mm, slope, intercept : float
    image_component : str
        "phase", "real", "imaginary" or "field map"; empty for a magnitude image.
    acquisition : Acquisition
    contrast_agent : ContrastAgent
        What the header's attributes state, without the description.
    time_s : float or None
        The start of the acquisition, in seconds after midnight.
    """

    series: Series
    pixels: PixelData
    index: int
    instance_uid: str
    instance_number: int
    position_mm: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    thickness_mm: float
    slope: float
    intercept: float
    image_component: str
    acquisition: Acquisition
    contrast_agent: ContrastAgent
    time_s: float | None


@dataclass(frozen=True)
class FrameListing:
    """`damaged_files` holds each unreadable file, with its series UID if that could be read."""

    frames: list[Frame] = field(default_factory=list)
    damaged_files: list[tuple[Path, str]] = field(default_factory=list)


def read_frames(paths: Iterable[Path]) -> FrameListing:
    """Read the headers of DICOM files.

    Parameters
    ----------
    paths : iterable of Path
        Files that are not DICOM, or hold no slice (reports, screenshots, doses), are skipped.

    Returns
    -------
    FrameListing
    """
    listing = FrameListing()
    for path in paths:
        with path.open("rb") as file:
            prefix = file.read(PREAMBLE_BYTES + 4)
            has_preamble = prefix[PREAMBLE_BYTES:] == b"DICM"
            if not has_preamble and not prefix.startswith(FIRST_GROUPS):
                if path.suffix.lower() in (".dcm", ".ima"):
                    listing.damaged_files.append((path, ""))
                continue
            file.seek(0)
            series_uid = ""
            try:
                dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
                if "SeriesNumber" in dataset:  # it follows the UID, which is therefore not truncated
                    series_uid = TagReader([dataset]).get_text("SeriesInstanceUID")
                listing.frames.extend(list(_iterate_frames(path, file, dataset)))
            except Exception:  # pydicom raises many types on corrupt input
                if has_preamble:
                    listing.damaged_files.append((path, series_uid))
    return listing


def _iterate_frames(path: Path, file: BinaryIO, dataset: pydicom.FileDataset) -> Iterator[Frame]:
    if not len(dataset):
        raise EOFError
    file_tags = TagReader([dataset])
    storage_class = str(dataset.file_meta.get("MediaStorageSOPClassUID") or file_tags.get_text("SOPClassUID"))
    per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence")
    has_position = bool(per_frame_groups or file_tags.get_text("ImagePositionPatient"))
    is_volume_slice = has_position and file_tags.get_text("Modality") in VOLUME_MODALITIES
    if not IMAGE_STORAGE_PATTERN.fullmatch(storage_class) and not is_volume_slice:
        return
    pixels = locate_pixels(path, file, dataset)
    if not has_position or pixels is None:
        return
    if pixels.frame_count != len(per_frame_groups or [dataset]):
        raise ValueError("not every frame has a position")

    series = _read_series(file_tags)
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or []
    shared_items = [item for groups in shared_groups for item in list_group_items(groups)]
    has_agent_sequence = bool(dataset.get("ContrastBolusAgentSequence"))
    time_s = _parse_time(
        file_tags.get_text("AcquisitionTime") or file_tags.get_text("AcquisitionDateTime")[8:]
    )
    for index in range(pixels.frame_count):
        tags = file_tags
        if per_frame_groups:
            tags = TagReader([*list_group_items(per_frame_groups[index]), *shared_items, dataset])
        acquisition = _read_acquisition(tags)
        component_terms = (*acquisition.image_type[2:], *tags.get_terms("ComplexImageComponent"))
        frame = Frame(
            series=series,
            pixels=pixels,
            index=index,
            instance_uid=file_tags.get_text("SOPInstanceUID"),
            instance_number=index if per_frame_groups else int(tags.get_number("InstanceNumber")),
            position_mm=tags.get_numbers("ImagePositionPatient"),
            orientation=tags.get_numbers("ImageOrientationPatient"),
            spacing_mm=tags.get_numbers("PixelSpacing"),
            thickness_mm=tags.get_number("SliceThickness"),
            slope=tags.get_number("RescaleSlope") or 1,
            intercept=tags.get_number("RescaleIntercept"),
            image_component=next(filter(None, map(COMPONENT_BY_TERM.get, component_terms)), ""),
            acquisition=acquisition,
            contrast_agent=_read_contrast_agent(tags, has_agent_sequence, time_s),
            time_s=time_s,
        )
        geometry = (frame.position_mm, frame.orientation, frame.spacing_mm)
        if tuple(map(len, geometry)) == (3, 6, 2) and math.isfinite(sum(map(sum, geometry))):
            yield frame


def _read_series(tags: TagReader) -> Series:
    return Series(
        uid=tags.get_text("SeriesInstanceUID"),
        number=int(tags.get_number("SeriesNumber")),
        modality=tags.get_text("Modality"),
        body_part=tags.get_text("BodyPartExamined"),
        study_date=tags.get_text("StudyDate"),
        study_uid=tags.get_text("StudyInstanceUID"),
        patient_id=tags.get_text("PatientID"),
    )


def _read_acquisition(tags: TagReader) -> Acquisition:
    """Read the parameters of a classic file, or their equivalents in an enhanced one."""
    scanning_sequence = set(tags.get_terms("ScanningSequence"))
    if not scanning_sequence:
        scanning_sequence.update(SCANNING_SEQUENCE_BY_ECHO_TYPE.get(tags.get_text("EchoPulseSequence"), ()))
        if tags.get_text("EchoPlanarPulseSequence") == "YES":
            scanning_sequence.add("EP")
        if tags.get_text("InversionRecovery") == "YES":
            scanning_sequence.add("IR")
    return Acquisition(
        description=tags.get_text("SeriesDescription") or tags.get_text("ProtocolName"),
        image_type=tags.get_terms("FrameType") or tags.get_terms("ImageType"),
        scanning_sequence=frozenset(scanning_sequence),
        acquisition_contrast=tags.get_text("AcquisitionContrast"),
        echo_ms=tags.get_binary_number("EffectiveEchoTime") or tags.get_number("EchoTime"),
        repetition_ms=tags.get_number("RepetitionTime"),
        inversion_ms=tags.get_binary_number("InversionTimes") or tags.get_number("InversionTime"),
        flip_degrees=_parse_optional_number(tags.get_text("FlipAngle")),
    )


def _read_contrast_agent(tags: TagReader, has_agent_sequence: bool, time_s: float | None) -> ContrastAgent:
    is_administered = tags.get_text("ContrastBolusAgentAdministered")
    if is_administered in ("YES", "NO"):
        return ContrastAgent.PRESENT if is_administered == "YES" else ContrastAgent.ABSENT
    agent = (
        ContrastAgent.PRESENT if has_agent_sequence else parse_agent_name(tags.get_text("ContrastBolusAgent"))
    )
    if agent is ContrastAgent.PRESENT and time_s is not None:
        # Some scanners name the agent in every series of the study.
        injection_time_s = _parse_time(tags.get_text("ContrastBolusStartTime"))
        if injection_time_s is not None and 60 < injection_time_s - time_s < 3 * 3600:
            return ContrastAgent.ABSENT
    return agent


def _parse_time(text: str) -> float | None:
    """Convert a DICOM time to seconds after midnight. Anonymisers leave it empty, zero or malformed."""
    match = re.match(r"(\d\d):?(\d\d):?(\d\d)?", text)
    if match is None:
        return None
    hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return 3600 * hours + 60 * minutes + seconds or None


def _parse_optional_number(text: str) -> float:
    return float(text) if re.fullmatch(r"\d+(\.\d*)?", text) else 0
