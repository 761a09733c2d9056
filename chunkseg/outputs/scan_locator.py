"""Finding the scans from which a stored result was made."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from chunkseg.cohorts import Subject
from chunkseg.errors import SubjectError
from chunkseg.outputs.journal import JournalEntry, compute_scans_hash
from chunkseg.outputs.source_index import Sources, find_sources, record_sources


class ScanLocator:
    """Looks for each subject's scans in a cohort, and then in the source index.

    Parameters
    ----------
    manifest : mapping
        The content of results.json.
    entries : mapping of str to JournalEntry
        The journal.
    cohort : iterable of Subject, optional
        Where the user says that the scans are.
    """

    def __init__(
        self, manifest: Mapping[str, Any], entries: Mapping[str, JournalEntry], cohort: Iterable[Subject] = ()
    ) -> None:
        self._entries = entries
        # Only read-only results of format 1 still have sources of their own.
        self._sources_by_name: dict[str, Sources] = dict(manifest.get("sources", {}))
        for subject in cohort:
            modalities = (modality for modality in manifest["modalities"] if modality in subject.scans)
            self._sources_by_name[subject.name] = {
                modality: subject.scans[modality] for modality in modalities
            }

    def list_locations(self, name: str) -> list[Sources]:
        """Return where the scans of the subject `name` may be, the likeliest first. No scan is read."""
        entry = self._entries.get(name)
        recorded = find_sources(name, entry.scans_hash) if entry and entry.scans_hash else []
        return [sources for sources in (self._sources_by_name.get(name), *recorded) if sources]

    def create_subject(self, name: str) -> Subject:
        """Return the subject `name` with its likeliest location, or without scans if none is known."""
        return Subject(name, next(iter(self.list_locations(name)), {}))

    def locate_scans(self, name: str, hash_source: Callable[[str], str]) -> Sources:
        """Return the first location that can be read, given the function that hashes a source's content.

        Raises
        ------
        SubjectError
            If there is none, or its scans are not those that were segmented.
        """
        expected_hash = self._entries.get(name, JournalEntry({})).scans_hash
        read_errors = []
        for sources in self.list_locations(name):
            try:
                source_hashes = {modality: hash_source(source) for modality, source in sources.items()}
            except (SubjectError, OSError) as error:
                read_errors.append(str(error))
                continue
            if compute_scans_hash(source_hashes) != expected_hash:
                raise SubjectError(
                    "its scans are no longer those that were segmented. Run `chunkseg segment` again."
                )
            record_sources(name, expected_hash, sources)
            return sources
        cause = read_errors[0] if read_errors else "this machine has no record of where its scans are."
        raise SubjectError(
            f"{cause} If the scans are elsewhere, give the cohort to `export` or `review` with --cohort."
        )
