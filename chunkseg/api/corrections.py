"""`chunkseg.adopt_correction`."""

from os import PathLike
from pathlib import Path

from chunkseg.api.results import Results
from chunkseg.errors import SubjectError, UsageError
from chunkseg.io import read_image
from chunkseg.outputs.cohort_results import write_results_report
from chunkseg.outputs.corrections import adopt_labels
from chunkseg.outputs.decisions import track_decisions
from chunkseg.outputs.results_directory import open_results_directory, read_results_manifest
from chunkseg.outputs.source_index import find_sources


def adopt_correction(
    out: str | PathLike[str], subject: str, labels: str | PathLike[str] | None = None
) -> Results:
    """Make manually corrected labels a subject's result, without the cohort or the model.

    The subject's volumes and thumbnail follow the labels, and results.csv marks it as `corrected` and `ok`.
    `segment` does the same for every labels.nii.gz that was edited in place.

    Parameters
    ----------
    out : str or path-like
        A directory that `segment` wrote.
    subject : str
        The name of a subject that has a result.
    labels : str or path-like, optional
        A label image in any supported format. The default is the subject's own labels.nii.gz.

    Returns
    -------
    Results
        The subject's new row of results.csv.

    Raises
    ------
    UsageError
        If the subject has no result, or the labels do not fit its grid or the model's classes.
    """
    results_directory = Path(out)
    listed_names = read_results_manifest(results_directory)["subjects"]
    with open_results_directory(results_directory) as results:
        entry = results.entries.get(subject)
        if subject not in listed_names or entry is None or not entry.model_key:
            raise UsageError(
                f"{results_directory} has no result for {subject!r}. Give a name in results.csv."
            )
        sources = next(iter(find_sources(subject, entry.scans_hash)), {})
        results.rewrite_journal()  # an entry must not be appended to a truncated line
        try:
            with track_decisions(results.path, results.entries, listed_names):
                adopt_labels(results, subject, sources, None if labels is None else read_image(Path(labels)))
        except SubjectError as error:
            raise UsageError(f"{subject}: {error}") from error
        rows = results.write_table({})
        write_results_report(results, rows)
    return Results([row for row in rows if row["subject"] == subject], results_directory)
