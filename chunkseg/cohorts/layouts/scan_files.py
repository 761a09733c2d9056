"""Listing of scan files, and the choice among files whose names give them the same column."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from chunkseg.cohorts.choices import Choice
from chunkseg.io.registry import get_scan_suffix


def list_scans(directory: Path) -> dict[str, list[Path]]:
    """List the scan files in `directory`, other than DICOM, by their names without the suffix.

    A NIfTI pair is listed once. Of ``x.nii`` and ``x.nii.gz``, the second comes last.
    """
    paths_by_stem = defaultdict(list)
    for path in sorted(directory.iterdir()) if directory.is_dir() else []:
        suffix = get_scan_suffix(path.name)
        if suffix.lower() not in ("", ".dcm") and not path.name.startswith("."):
            paths_by_stem[path.name.removesuffix(suffix)].append(path)
    return {stem: _drop_pair_headers(paths) for stem, paths in paths_by_stem.items()}


def list_subdirectories(directory: Path) -> list[Path]:
    """List the subdirectories of `directory` in sorted order, except hidden ones."""
    return sorted(
        path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX")) and path.is_dir()
    )


def choose_files(paths_by_column: dict[str, list[Path]]) -> tuple[dict[str, str], list[str]]:
    """Return the source of each column, and a report for each column that had alternatives."""
    choices = {column: _choose_file(paths) for column, paths in paths_by_column.items()}
    reports = [choice.format_report(column) for column, choice in choices.items() if choice.alternatives]
    return {column: choice.cell for column, choice in choices.items()}, reports


def _choose_file(paths: Sequence[Path]) -> Choice:
    """Choose among `paths`. This is ambiguous unless they are a compressed file and its unpacked copy."""
    *others, chosen = sorted(paths)
    alternatives = [path.name for path in others]
    if all(f"{name}.gz" == chosen.name for name in alternatives):
        return Choice(str(chosen), chosen.name, alternatives, reason="it is the compressed original")
    return Choice(str(chosen), chosen.name, alternatives, ambiguity="several files have a name for it")


def _drop_pair_headers(paths: list[Path]) -> list[Path]:
    suffixes = [get_scan_suffix(path.name).lower() for path in paths]
    return [
        path
        for path, suffix in zip(paths, suffixes, strict=True)
        if not (suffix.startswith(".hdr") and suffix.replace("hdr", "img") in suffixes)
    ]
