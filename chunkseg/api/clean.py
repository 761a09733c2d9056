"""`chunkseg clean`."""

from dataclasses import dataclass
from pathlib import Path

from dask.utils import format_bytes

from chunkseg.storage.workspace import Workspace


@dataclass(frozen=True)
class CleanResult:
    """The total size and the number of the files that `clean` deleted."""

    size_bytes: int
    files: int

    def __str__(self) -> str:
        return f"Freed {format_bytes(self.size_bytes)} in {self.files:,} files."


def clean(workspace: str | Path | None = None) -> CleanResult:
    """Delete chunkseg's cache from a workspace. Results, models and atlases do not depend on it.

    Parameters
    ----------
    workspace : str or Path, optional
        A directory or URL. The default is $CHUNKSEG_WORKSPACE, or else ./chunkseg-workspace.

    Returns
    -------
    CleanResult
    """
    return CleanResult(*Workspace.open(workspace, create=False).clear())
