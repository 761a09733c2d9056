"""The columns of a cohort table, and the names that collections and tools give them."""

import re

STANDARD_SCAN_COLUMNS = ("t1", "t1c", "t2", "flair", "ct", "label", "mask")
RESERVED_COLUMNS = ("subject", "site", "patient", "label_scheme", "choices")

ALIASES_BY_COLUMN = {
    "t1": ("t1", "t1w", "t1n", "t1pre"),
    "t1c": ("t1c", "t1ce", "t1gd", "t1gad", "t1post", "t1+c", "t1wce", "t1wc", "ct1", "cet1"),
    "t2": ("t2", "t2w"),
    "flair": ("flair", "t2f", "t2flair"),
    "ct": ("ct",),
    "label": ("label", "seg"),
}
COLUMN_BY_ALIAS = {alias: column for column, aliases in ALIASES_BY_COLUMN.items() for alias in aliases}


def resolve_column_name(name: str) -> str | None:
    """Return the standard column for which `name` is an alias, ignoring case and separators, or None."""
    return COLUMN_BY_ALIAS.get(re.sub(r"[-_ ]", "", name.lower()))
