"""Rows of the tables that list subjects."""

from collections.abc import Collection, Sequence
from typing import Any

from chunkseg.models.recipe import TargetConfig

Row = dict[str, Any]


def create_status_row(name: str, failure: str, warning: str = "") -> Row:
    """Return the columns `subject`, `status` and `reason`, with which every table of subjects starts.

    The status is `failed` if there is a `failure`, `check` if there is a `warning`, and otherwise `ok`.
    """
    if failure:
        return {"subject": name, "status": "failed", "reason": failure}
    return {"subject": name, "status": "check" if warning else "ok", "reason": warning}


def compute_volume_columns(
    voxel_counts: Sequence[int], voxel_ml: float, target: TargetConfig, merged_classes: Collection[str]
) -> Row:
    """Return the column `<name>_ml` of each region and class of a target.

    Parameters
    ----------
    voxel_counts : sequence of int
        The number of voxels of each class, in the order of `target.classes`.
    voxel_ml : float
        The volume of one voxel.
    target : TargetConfig
    merged_classes : collection of str
        The classes that the subject's scans cannot distinguish. Their volume is None.
    """
    class_ml = {name: count * voxel_ml for name, count in zip(target.classes, voxel_counts, strict=True)}
    region_ml = {
        name: sum(class_ml[member] for member in members) for name, members in target.regions.items()
    }
    return {
        f"{name}_ml": None if name in merged_classes else ml for name, ml in (region_ml | class_ml).items()
    }


def get_merged_classes(row: Row, target: TargetConfig) -> tuple[str, ...]:
    """Return the classes of `target` whose volume is empty in `row`, a row of results.csv."""
    return tuple(name for name in target.classes if row.get(f"{name}_ml", 0) in (None, ""))
