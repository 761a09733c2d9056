"""What a repeated `segment` does with each result that an earlier run left."""

from collections.abc import Mapping
from enum import Enum, auto

from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.models.model import Model
from chunkseg.outputs.results_directory import LABELS_FILE, ResultsDirectory, get_subject_files
from chunkseg.outputs.source_index import is_source_recorded


class ResultState(Enum):
    CURRENT = auto()
    """It is from this model and these scans, and its files are intact."""
    EDITED = auto()
    """Like `CURRENT`, but the labels were edited since."""
    INCOMPLETE = auto()
    """It is from these scans, but from another model, or a file is missing or damaged."""
    OTHER_SCANS = auto()
    """The subject's scans have changed."""
    UNVERIFIABLE = auto()
    """The scans cannot be read, and the result is not known to be current. It stays, but is not listed."""


def check_same_model(results: ResultsDirectory, subject_names: list[str], model: Model) -> None:
    """Raise `UsageError` if a listed subject, or one in `subject_names`, has another model's result."""
    names = {*subject_names, *results.manifest.get("subjects", ())} & results.entries.keys()
    if other_count := sum(results.entries[name].model_key not in ("", model.key) for name in names):
        raise UsageError(
            f"{results.path} holds {other_count} results of another model. "
            "Give -o another directory, or add --overwrite to replace them."
        )


def classify_result(
    results: ResultsDirectory, name: str, model: Model, sources: Mapping[str, str], scans_hash: str | None
) -> ResultState:
    """Compare a subject's stored result with the current model and scans.

    Parameters
    ----------
    results : ResultsDirectory
    name : str
        A subject that has files in `results`.
    model : Model
    sources : mapping of str to str
        Where the cohort says that its scans are.
    scans_hash : str or None
        Their hash, or None if they cannot be read, as when their share is not mounted. They are then taken
        to be unchanged if the result was made from `sources`.

    Returns
    -------
    ResultState
    """
    entry = results.entries[name]
    if scans_hash not in (None, entry.scans_hash):
        return ResultState.OTHER_SCANS
    files = get_subject_files(results.path, entry)
    is_edited = files.is_modified(LABELS_FILE)
    is_intact = all(files.is_owned(file) or (file == LABELS_FILE and is_edited) for file in files.hashes)
    is_complete = is_intact and entry.model_key == model.key
    if scans_hash is None and not (is_complete and is_source_recorded(name, entry.scans_hash, sources)):
        return ResultState.UNVERIFIABLE
    if not is_complete:
        return ResultState.INCOMPLETE
    return ResultState.EDITED if is_edited else ResultState.CURRENT


def remove_stale_results(results: ResultsDirectory, states: Mapping[str, ResultState], model: Model) -> None:
    """Remove the results that must be computed again, given the `states` of subjects by name.

    This precedes all segmentation, so an interrupted run lists nothing stale. A manual correction outlives
    its result if the scans and the classes are the same.
    """
    previous_classes = list(results.manifest.get("target", {}).get("classes", ()))
    has_same_classes = previous_classes == list(model.recipe.target.classes)
    previous_names = set(results.manifest.get("subjects", ()))
    for name, state in states.items():
        if state is ResultState.OTHER_SCANS:
            log_message(f"{name}: the scans have changed, so the result is replaced.")
            results.remove_result(name)
        elif state is ResultState.INCOMPLETE:
            is_same_model = results.entries[name].model_key == model.key
            results.remove_result(name, is_same_model or (has_same_classes and name in previous_names))
