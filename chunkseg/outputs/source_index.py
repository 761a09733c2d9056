"""Where each subject's scans were last found.

Source paths often hold a patient's name, so they are kept in the user's state directory and not in the
results. The key is the subject's name and the hash of the scans, so results can be moved or copied.
"""

import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from chunkseg.console import log_message
from chunkseg.storage.serialisation import compute_hash

Sources = dict[str, str]
"""The absolute source of each modality."""

_APPEND_LOCK = threading.Lock()


def get_state_directory() -> Path:
    """Return $CHUNKSEG_STATE, or else `chunkseg` in $XDG_STATE_HOME, which defaults to ~/.local/state."""
    state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return Path(os.environ.get("CHUNKSEG_STATE") or state_home / "chunkseg")


def find_sources(subject_name: str, scans_hash: str) -> list[Sources]:
    """Return each location recorded for the scans of `subject_name` with `scans_hash`, the latest first."""
    key, locations = compute_hash(subject_name, scans_hash), []
    with suppress(OSError), _get_shard_path(key).open("rb") as lines:
        for line in lines:
            if key.encode() in line:
                with suppress(ValueError, KeyError):  # a truncated line
                    locations.append(json.loads(line)[key])
    return locations[::-1]


def is_source_recorded(subject_name: str, scans_hash: str, sources: Mapping[str, str]) -> bool:
    """Return whether `sources` is among the locations of `find_sources`."""
    return _make_absolute(sources) in find_sources(subject_name, scans_hash)


def record_sources(subject_name: str, scans_hash: str, sources: Mapping[str, str]) -> None:
    """Make `sources` the first location of `find_sources`. If that is impossible, log a message."""
    key, location = compute_hash(subject_name, scans_hash), _make_absolute(sources)
    path = _get_shard_path(key)
    line = "\n" + json.dumps({key: location})  # the newline comes first, to end a truncated line
    with _APPEND_LOCK:
        if find_sources(subject_name, scans_hash)[:1] == [location]:
            return
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(line.encode())
        except OSError as error:
            _log_unwritable_directory(path.parent, error.strerror)


def _make_absolute(sources: Mapping[str, str]) -> Sources:
    return {modality: str(Path(source).absolute()) for modality, source in sources.items()}


def _get_shard_path(key: str) -> Path:
    """There are at most 256 files, as a home directory often has a quota on their number."""
    return get_state_directory() / "sources" / f"{key[:2]}.jsonl"


@cache  # log once
def _log_unwritable_directory(directory: Path, cause: str | None) -> None:
    log_message(
        f"The scans' locations cannot be recorded in {directory} ({cause}). "
        "Set CHUNKSEG_STATE to a writable directory, or give `export` the cohort with --cohort."
    )
