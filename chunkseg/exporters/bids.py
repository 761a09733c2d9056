"""A BIDS derivatives dataset."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.exporters.subject import ExportSubject
from chunkseg.io import write_image
from chunkseg.models.model import get_package_versions
from chunkseg.outputs.export_manifest import FileContents
from chunkseg.outputs.results_directory import LABELS_FILE, PROBABILITY_FILE

BIDS_VERSION = "1.10.1"  # the first that allows "+" in a label
LABEL_PATTERN = "[0-9A-Za-z+]+"
SESSION_PATTERN = re.compile(f"sub-{LABEL_PATTERN}(?:_ses-{LABEL_PATTERN})?")
ENTITY_PATTERN = re.compile(f"_([a-z]+)-({LABEL_PATTERN})")
# The entities of a source scan that BIDS also allows in a segmentation's name, in the order it prescribes.
INHERITED_ENTITIES = ("task", "acq", "ce", "rec", "run", "echo", "part", "space", "chunk")
# A subject's name, or the stem of a BIDS file, which is the default name of a single scan's subject.
NAME_PATTERN = re.compile(
    f"({SESSION_PATTERN.pattern})(?:_[a-z]+-{LABEL_PATTERN})*(?:_(?:T1w|UNIT1|MP2RAGE))?"
)
MAX_LABEL_LENGTH = 64


def create_bids_names(subject_names: Collection[str]) -> dict[str, str]:
    """Map subject names to distinct BIDS names.

    Parameters
    ----------
    subject_names : collection of str
        A name that begins as ``sub-<label>[_ses-<label>]`` keeps that and its `INHERITED_ENTITIES`. Any other
        is reduced to letters and digits. A changed name gets a hash if it is empty or equal to another,
        ignoring case.

    Returns
    -------
    dict of str to str
    """
    bids_names = {name: _convert_to_bids_name(name) for name in subject_names}
    counts = Counter(bids_name.lower() for bids_name in bids_names.values())
    for name, bids_name in bids_names.items():
        if bids_name != name and (bids_name == "sub-" or counts[bids_name.lower()] > 1):
            name_hash = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
            subject_entity, *other_entities = bids_name.split("_")
            bids_names[name] = "_".join([subject_entity + name_hash, *other_entities])
    return bids_names


def get_session_directory(bids_name: str) -> str:
    """Return ``sub-<label>[/ses-<label>]`` for a result of `create_bids_names`."""
    return "/".join(entity for entity in bids_name.split("_") if entity.startswith(("sub-", "ses-")))


def create_cohort_files(recipe_name: str, table_name: str) -> FileContents:
    """Create the dataset's description, and a ``.bidsignore`` for the status table `table_name`."""
    description = {
        "Name": f"Segmentations by chunkseg with the recipe {recipe_name}",
        "BIDSVersion": BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "chunkseg", "Version": get_package_versions()["chunkseg"]}],
    }
    return {"dataset_description.json": _encode_json(description), ".bidsignore": f"{table_name}\n".encode()}


def collect_inputs(context: ExecutionContext, export: ExportSubject) -> tuple[()]:
    """Check that the workspace of `context` lies outside the dataset, which is made to be shared."""
    workspace = Path(context.workspace.url)
    if workspace.is_relative_to(export.output_directory.resolve()):
        raise UsageError(
            f"The workspace {workspace} is inside the BIDS dataset, and would be shared with it, although it "
            "stores copies of scans. Move or delete it, and pass a --workspace outside the dataset."
        )
    return ()


def write_files(directory: Path, export: ExportSubject) -> None:
    """Write the ``dseg`` and ``probseg`` images of `export`, with their sidecars, below `directory`."""
    is_tumour = export.target.anatomy == "tumour"
    target_label = "tumor" if is_tumour else _sanitise_label("".join(export.target.classes))
    prefix = directory / get_session_directory(export.subject.name) / "anat" / _create_file_prefix(export)
    labels_stem = f"{prefix}_seg-{target_label}_dseg"
    probability_stem = f"{prefix}_label-{target_label}_probseg"

    write_image(
        f"{labels_stem}.nii.gz", export.read_labels(), reference=export.results_directory / LABELS_FILE
    )
    rows = "".join(f"{label}\t{name}\n" for label, name in export.class_names.items())
    Path(f"{labels_stem}.tsv").write_text(f"index\tname\n{rows}", "utf-8")
    Path(f"{probability_stem}.nii.gz").write_bytes((export.results_directory / PROBABILITY_FILE).read_bytes())
    # "Sources" is omitted, because a scan's path often contains the patient's name.
    for stem in (labels_stem, probability_stem):
        Path(f"{stem}.json").write_bytes(_encode_json({"SpatialReference": "orig"}))


def _create_file_prefix(export: ExportSubject) -> str:
    """Append the source scan's entities to the subject's name, if the scan is a BIDS file of that subject.

    The file name of any other scan is not used, because it may identify the patient.
    """
    name = export.subject.name
    source_name = Path(export.subject.scans.get(export.modality, "")).name
    entities = {"space": "orig"}
    session_name = get_session_directory(name).replace("/", "_")
    if (session := SESSION_PATTERN.match(source_name)) and session[0] == session_name:
        entities |= ENTITY_PATTERN.findall(source_name)
    entities |= ENTITY_PATTERN.findall(name)
    return session_name + _format_entities(entities)


def _format_entities(entities: dict[str, str]) -> str:
    return "".join(f"_{key}-{entities[key]}" for key in INHERITED_ENTITIES if key in entities)


def _convert_to_bids_name(name: str) -> str:
    if match := NAME_PATTERN.fullmatch(name):
        return match[1] + _format_entities(dict(ENTITY_PATTERN.findall(name)))
    return f"sub-{_sanitise_label(name.removeprefix('sub-'))}"


def _sanitise_label(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", "", text)[:MAX_LABEL_LENGTH]


def _encode_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
