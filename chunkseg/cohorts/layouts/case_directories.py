"""A directory per case: BraTS of any year, FeTS, HD-GLIO, SynthRAD, or files named `t1`, `ct` and so on."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from chunkseg.cohorts.cohort import Cohort, Subject
from chunkseg.cohorts.column_names import resolve_column_name
from chunkseg.cohorts.label_schemes import UNKNOWN_SCHEME
from chunkseg.cohorts.layouts.scan_files import choose_files, list_scans, list_subdirectories
from chunkseg.console import log_message
from chunkseg.io.registry import get_scan_suffix

MAX_CASE_DEPTH = 3  # as in a download's BraTS19/Training/HGG/<case>

BRATS_2015_FILE_PATTERN = re.compile(r"VSD\..*\.(?:MR_(?P<modality>\w+)|OT)\.\d+")
BRATS_2023_CASE_PATTERN = re.compile(r"(?P<patient>BraTS-[A-Za-z]+-\d+)-(?P<visit>\d+)")
FIRST_BRATS_2024_VISIT = 100
SYNTHRAD_CASE_PATTERN = re.compile(r"[12](?P<region>B|P|HN|TH|AB)(?P<centre>[A-E])\d{3}")
SYNTHRAD_BODY_REGIONS = ("P", "TH", "AB")  # pelvis, thorax, abdomen

# `<case>_<modality>`, where FeTS puts `brain` before a scan's modality. The case may be absent.
SCAN_STEM_PATTERN = re.compile(
    r"(?:(?P<case>.+?)[-_])??(?:brain[-_])?(?P<modality>t1w?[-_](?:ce?|ga?d|post|pre)|t2[-_]flair|[^-_]+)",
    re.IGNORECASE,
)
# FeTS's `final_seg`, UCSF-PDGM's `tumor_segmentation`, Slicer's `.seg`. A `brain_seg` is no tumour label.
LABEL_STEM_PATTERN = re.compile(
    r"(?:(?P<case>.+?)[-_.])??(?:(?P<qualifier>final|tumou?r|brain)[-_])?(?:label|seg|segm|segmentation)(?:\.seg)?",
    re.IGNORECASE,
)


def read_layout(root: Path) -> Cohort | None:
    """Read the cases in and below `root`, or return None if there are none."""
    subjects = list(_find_cases(root, MAX_CASE_DEPTH))
    if not subjects:
        return None
    head_subjects = [subject for subject in subjects if not _is_synthrad_body_case(subject.name)]
    if 0 < len(head_subjects) < len(subjects):
        body_case_count = len(subjects) - len(head_subjects)
        log_message(f"Passed over {body_case_count} SynthRAD cases of the pelvis, thorax or abdomen.")
        subjects = head_subjects

    schemes = {_infer_label_scheme(subject) for subject in subjects if "label" in subject.scans}
    if schemes == {"brats2023", "brats2024"}:  # the later one only adds a label
        schemes = {"brats2024"}
    if len(schemes) < 2:
        return Cohort(tuple(subjects), root, next(iter(schemes), None))
    subjects = [replace(subject, label_scheme=_infer_label_scheme(subject)) for subject in subjects]
    return Cohort(tuple(subjects), root, UNKNOWN_SCHEME)


def _find_cases(directory: Path, remaining_depth: int) -> Iterator[Subject]:
    subdirectories = [path for path in list_subdirectories(directory) if not get_scan_suffix(path.name)]
    scan_directories = [path for path in subdirectories if BRATS_2015_FILE_PATTERN.fullmatch(path.name)]
    paths_by_stem = list_scans(directory)
    for scan_directory in scan_directories:
        paths_by_stem |= list_scans(scan_directory)
    subjects = _create_subjects(directory, paths_by_stem)

    # An image beside the root's subdirectories is usually a template, and one below a case a derived copy.
    if remaining_depth and (not subjects or remaining_depth == MAX_CASE_DEPTH):
        nested_subjects = [
            subject
            for path in subdirectories
            if path not in scan_directories
            for subject in _find_cases(path, remaining_depth - 1)
        ]
        has_only_single_images = all(len(subject.scans) == 1 for subject in subjects)
        if len(nested_subjects) > len(subjects) or (nested_subjects and has_only_single_images):
            subjects = nested_subjects
    yield from subjects


def _create_subjects(directory: Path, paths_by_stem: dict[str, list[Path]]) -> list[Subject]:
    cases: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    ignored_paths = []
    # Elsewhere than in SynthRAD, a file named `mask` could be any mask.
    is_synthrad = SYNTHRAD_CASE_PATTERN.fullmatch(directory.name) or {"mr", "ct"} <= set(paths_by_stem)
    for stem, paths in paths_by_stem.items():
        case, column = ("", "mask") if is_synthrad and stem == "mask" else _parse_stem(stem)
        if column:
            cases[case or directory.name][column] += paths
        else:
            ignored_paths += paths

    # Beside one case's scans, a label image under another name is not a case of its own.
    label_only_names = [name for name, paths_by_column in cases.items() if set(paths_by_column) == {"label"}]
    if len(cases) - len(label_only_names) == 1:
        for name in label_only_names:
            ignored_paths += cases.pop(name)["label"]

    subjects = []
    for name, paths_by_column in cases.items():
        scans, reports = choose_files(paths_by_column)
        ignored_names = [path.name for path in ignored_paths if len(cases) == 1 or path.name.startswith(name)]
        if ignored_names:
            reports.append(f"Ignored, because the name matches no column: {', '.join(ignored_names)}.")
        synthrad_match, brats_match = (
            SYNTHRAD_CASE_PATTERN.fullmatch(name),
            BRATS_2023_CASE_PATTERN.fullmatch(name),
        )
        site = synthrad_match["centre"] if synthrad_match else ""
        patient = brats_match["patient"] if brats_match else ""
        subjects.append(Subject(name, scans, site, patient, choices=tuple(reports)))
    return subjects


def _parse_stem(stem: str) -> tuple[str, str | None]:
    """Return the case and the column that a file name gives. An empty case means the directory's name."""
    if match := BRATS_2015_FILE_PATTERN.fullmatch(stem):
        return "", resolve_column_name(match["modality"] or "label")
    if column := "t1" if stem.lower() == "mr" else resolve_column_name(stem):
        return "", column
    if match := LABEL_STEM_PATTERN.fullmatch(stem):
        return match["case"] or "", None if (match["qualifier"] or "").lower() == "brain" else "label"
    if match := SCAN_STEM_PATTERN.fullmatch(stem):
        return match["case"] or "", resolve_column_name(match["modality"])
    return "", None


def _is_synthrad_body_case(name: str) -> bool:
    match = SYNTHRAD_CASE_PATTERN.fullmatch(name)
    return match is not None and match["region"] in SYNTHRAD_BODY_REGIONS


def _infer_label_scheme(subject: Subject) -> str | None:
    file_names = " ".join(Path(source).name for source in subject.scans.values())
    if "VSD." in file_names:
        return "brats2015"
    if "BraTS-PED" in subject.name:  # its label values changed in 2024, and its file names did not
        return UNKNOWN_SCHEME
    if re.search(r"-(t1n|t2w|t2f)\.", file_names):
        match = BRATS_2023_CASE_PATTERN.fullmatch(subject.name)
        return "brats2024" if match and int(match["visit"]) >= FIRST_BRATS_2024_VISIT else "brats2023"
    return "brats2021" if "_t1ce." in file_names else None
