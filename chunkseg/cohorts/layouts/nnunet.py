"""nnU-Net and the Medical Segmentation Decathlon, whose `dataset.json` names the channels and the labels."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from chunkseg.cohorts import label_schemes
from chunkseg.cohorts.cohort import Cohort, Subject
from chunkseg.cohorts.column_names import resolve_column_name
from chunkseg.cohorts.layouts.scan_files import choose_files, list_scans
from chunkseg.errors import UsageError
from chunkseg.io.csv_tables import read_table_text
from chunkseg.io.registry import split_source

# The patterns apply to a label's name in lower case, with single spaces between its words.
NON_ENHANCING_PATTERN = re.compile(r"\b(non?|not|un) ?(contrast )?enhanc\w*")
NOT_TUMOUR_PATTERN = re.compile(r"background|cavity|resection|empty|^rc$")
OEDEMA_PATTERN = re.compile(r"edem|flair|\bt2\b|peritum|surrounding|^(ed|snfh)$")
WHOLE_TUMOUR_PATTERN = re.compile(r"whole|complete|^wt$")
ENHANCING_PATTERN = re.compile(r"enhanc|^(et|ce)$")
NECROSIS_PATTERN = re.compile(r"necro|cyst|^(ncr|net|ncr net|netc|cc)$")
CORE_PATTERN = re.compile(r"core|^tc$")


def read_layout(root: Path) -> Cohort | None:
    """Read the training cases of the dataset `root`, or the test cases if `root` is its `imagesTs`."""
    image_directory = root if root.name in ("imagesTr", "imagesTs") else root / "imagesTr"
    dataset_path = image_directory.parent / "dataset.json"
    if not dataset_path.exists():
        return None
    try:
        dataset = json.loads(read_table_text(dataset_path))
        channel_names = dataset.get("channel_names") or dataset["modality"]
        column_by_channel = {
            int(channel): resolve_column_name(name) or name.lower() for channel, name in channel_names.items()
        }
        scheme = _infer_label_scheme(dataset.get("labels", {}))
    except ValueError, LookupError, AttributeError, TypeError:
        raise UsageError(
            f"{dataset_path} must be JSON with `channel_names` or `modality`. Correct the file."
        ) from None
    if len(set(column_by_channel.values())) < len(column_by_channel):
        raise UsageError(f"{dataset_path} gives two channels one name. Name them T1, T1c, T2, FLAIR or CT.")
    label_directory = image_directory.with_name(image_directory.name.replace("images", "labels"))
    subjects = _create_subjects(list_scans(image_directory), list_scans(label_directory), column_by_channel)
    return Cohort(tuple(subjects), root, scheme) if subjects else None


def _create_subjects(
    images: dict[str, list[Path]], labels: dict[str, list[Path]], column_by_channel: dict[int, str]
) -> list[Subject]:
    """nnU-Net has a file per channel, `<case>_0000`. The Decathlon has one file with a fourth axis."""
    has_file_per_channel = all(
        re.fullmatch(r".+_\d{4}", stem) and int(stem[-4:]) in column_by_channel for stem in images
    )
    cases: dict[str, dict[str, list[Path]]] = defaultdict(dict)
    for stem, paths in images.items():
        if has_file_per_channel:
            case, _, channel_suffix = stem.rpartition("_")
            cases[case][column_by_channel[int(channel_suffix)]] = paths
        else:
            cases[stem] = dict.fromkeys(column_by_channel.values(), paths)

    subjects = []
    for case, paths_by_column in cases.items():
        scans, reports = choose_files(paths_by_column | ({"label": labels[case]} if case in labels else {}))
        if not has_file_per_channel and len(column_by_channel) > 1:
            for channel, column in column_by_channel.items():
                scans[column] = _add_volume_index(scans[column], channel)
        subjects.append(Subject(case, scans, choices=tuple(reports)))
    return subjects


def _add_volume_index(source: str, index: int) -> str:
    path, selector = split_source(source)  # the selector is None, or marks the source as unconfirmed
    return f"{path}#{index}{selector or ''}"


def _infer_label_scheme(labels: dict[str, Any]) -> str | None:
    """Infer the scheme from `labels`, which maps names to values or lists of values, or values to names."""
    values_by_name: list[tuple[str, list[int]]] = []
    for key, value in labels.items():
        name, values = (str(value), key) if key.isdecimal() else (key, value)
        words = " ".join(re.findall(r"[a-z0-9]+", name.lower()))
        values_by_name.append(
            (words, [int(item) for item in (values if isinstance(values, list) else [values])])
        )
    class_by_name = {name: _classify_label_name(name) for name, _ in values_by_name}
    if not any(class_by_name.values()):
        return None
    # Without an oedema label, "non-enhancing" means the FLAIR abnormality as often as the core.
    if label_schemes.OEDEMA not in class_by_name.values() and any(
        map(_is_merely_non_enhancing, class_by_name)
    ):
        return label_schemes.UNKNOWN_SCHEME

    scheme: dict[int, int] = {}
    for name, values in sorted(values_by_name, key=lambda item: -len(item[1])):  # inner regions overwrite
        tumour_class = class_by_name[name]
        if tumour_class is None:
            return label_schemes.UNKNOWN_SCHEME
        scheme |= {value: tumour_class for value in values if value}
    known_names = (name for name, known in label_schemes.LABEL_SCHEMES.items() if known == scheme)
    return next(known_names, label_schemes.format_label_scheme(scheme))


def _classify_label_name(name: str) -> int | None:
    """Return the class of a label or of a region's outer part, or None if `name` fits none or several."""
    if WHOLE_TUMOUR_PATTERN.search(name):
        return label_schemes.OEDEMA
    is_named = {
        label_schemes.NOT_TUMOUR: NOT_TUMOUR_PATTERN.search(name),
        label_schemes.OEDEMA: OEDEMA_PATTERN.search(name),
        label_schemes.ENHANCING: ENHANCING_PATTERN.search(NON_ENHANCING_PATTERN.sub("", name)),
        label_schemes.NECROSIS: NECROSIS_PATTERN.search(name),
    }
    classes = [tumour_class for tumour_class, match in is_named.items() if match]
    if not classes and (NON_ENHANCING_PATTERN.search(name) or CORE_PATTERN.search(name)):
        return label_schemes.NECROSIS
    return classes[0] if len(classes) == 1 else None


def _is_merely_non_enhancing(name: str) -> bool:
    names_core = CORE_PATTERN.search(name) or NECROSIS_PATTERN.search(name)
    return bool(NON_ENHANCING_PATTERN.search(name)) and not names_core
