"""Removal of file paths, which often hold a patient's name, from messages that are stored."""

import re
from pathlib import Path

from chunkseg.cohorts import Subject
from chunkseg.io import split_source

_PATH_START = r"""(?<![^\s("'])(?:/|[A-Za-z]:[\\/]|\\\\)(?=\S)"""
_WORD_REST = r"""(?:\S*[^\s.,:;)"'])?"""
_PATH_LIKE_WORD = r"""[^\s(]*(?:\w[/\\]\w|\w\.[A-Za-z]\w)"""
# A path may hold spaces, so it extends to the last word of its clause that has a separator or a suffix.
_PATH_REST = re.compile(rf"(?:(?:(?![.:;] | \(|\n|{_PATH_START}).)* {_PATH_LIKE_WORD})?{_WORD_REST}")
MAX_PATH_LENGTH = 4096


def redact_paths(message: str, subject: Subject) -> str:
    """Remove absolute paths, and the file names of a subject's scans, from a message.

    Parameters
    ----------
    message : str
        The reason for a failure or a warning.
    subject : Subject
        The subject that the message is about.

    Returns
    -------
    str
        The message with "its t1" and so on for the files of a scan, and "a file" for other paths.
    """
    if not message:
        return message
    paths = {column: split_source(source)[0] for column, source in subject.scans.items() if source}
    columns = sorted(paths, key=lambda column: -len(str(paths[column])))
    for column in columns:
        path_pattern = rf"(?<![\w/]){re.escape(str(paths[column]))}(?!\w)"
        message = _replace_paths(message, path_pattern, f"its {column}")
    for column in columns:
        # The data file of a detached header has the same stem.
        stem = paths[column].parent / paths[column].name.split(".")[0]
        message = _replace_paths(message, rf"(?<![\w/]){re.escape(str(stem))}(?=\.\w)", f"its {column}")
    message = _replace_paths(message, _PATH_START, "a file")
    for path in paths.values():
        for name in _list_file_names(path):
            if name in message and name not in paths and not name.isdigit():
                message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "a file", message)
    return message


def _replace_paths(message: str, start_pattern: str, replacement: str) -> str:
    """Replace each path that begins with a match of `start_pattern`."""
    pattern, position = re.compile(start_pattern), 0
    while match := pattern.search(message, position):
        end = _find_path_end(message, match.start(), match.end())
        message = message[: match.start()] + replacement + message[end:]
        position = match.start() + len(replacement)
    return message


def _find_path_end(message: str, start: int, min_end: int) -> int:
    """Return the end of the path that covers at least `message[start:min_end]`."""
    word_ends = (match.end() for match in re.finditer(r"\w\b", message[: start + MAX_PATH_LENGTH]))
    # Only the file system can tell where a name with spaces and no suffix ends.
    existing_ends = (end for end in word_ends if end > min_end and Path(message[start:end]).exists())
    end = max(existing_ends, default=min_end)
    if Path(message[start:end]).is_file() or message[end : end + 1] == " ":
        rest = re.compile(_WORD_REST).match(message, end)
    else:
        rest = _PATH_REST.match(message, end)
    return rest.end() if rest else end


def _list_file_names(path: Path) -> list[str]:
    """Return the names of the files of a scan, longest first."""
    if not path.is_dir():
        return [path.name] if path.suffix else []
    names = {name for _, _, file_names in path.walk() for name in file_names}
    return sorted(names, key=len, reverse=True)
