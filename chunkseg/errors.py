"""Errors that the user can fix. Each message gives the cause, then the remedy."""


class ChunksegError(Exception):
    """An error with a known cause, which the command line shows without a traceback."""


class UsageError(ChunksegError):
    """An invalid argument, or an unusable table, recipe, atlas or model. Nothing can run (exit status 2)."""


class SubjectError(ChunksegError):
    """One subject cannot be processed, and the others continue (exit status 1).

    The scheduler prefixes the message with the subject's name.
    """


class CorruptCacheError(ChunksegError):
    """A workspace entry is incomplete or corrupt, and must be recomputed."""

    @property
    def key(self) -> str:
        """The cache key of the entry."""
        return str(self.args[0])

    def __str__(self) -> str:
        return f"the workspace entry {self.key} is corrupt after every rebuild. Check the workspace's disk."


def check_format_version(stored_version: int, max_version: int, location: object) -> None:
    """Raise `UsageError` if the data at `location` has a `stored_version` above `max_version`."""
    if stored_version > max_version:
        raise UsageError(
            f"{location} has format {stored_version}, and this chunkseg reads up to {max_version}. "
            "Upgrade chunkseg."
        )
