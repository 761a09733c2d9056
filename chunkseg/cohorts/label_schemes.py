"""Label schemes: the class that each value in a tumour label image stands for."""

from chunkseg.errors import UsageError

NOT_TUMOUR, NECROSIS, OEDEMA, ENHANCING = range(4)

# All of the core that does not enhance counts as necrosis, as it does in BraTS from 2017 on.
LABEL_SCHEMES = {
    "brats2021": {1: NECROSIS, 2: OEDEMA, 4: ENHANCING},
    "brats2023": {1: NECROSIS, 2: OEDEMA, 3: ENHANCING},
    "brats2024": {1: NECROSIS, 2: OEDEMA, 3: ENHANCING, 4: NOT_TUMOUR},
    "brats2024-paediatric": {1: ENHANCING, 2: NECROSIS, 3: NECROSIS, 4: OEDEMA},
    "brats2015": {1: NECROSIS, 2: OEDEMA, 3: NECROSIS, 4: ENHANCING},
    "decathlon": {1: OEDEMA, 2: NECROSIS, 3: ENHANCING},
}
UNKNOWN_SCHEME = "unknown"  # declared where even the values {1, 2, 4} do not imply a scheme
SCHEME_ALIASES = {"chunkseg": "brats2023", **{f"brats{year}": "brats2021" for year in range(2017, 2021)}}
CLASS_BY_NAME = {"background": NOT_TUMOUR, "necrosis": NECROSIS, "oedema": OEDEMA, "enhancing": ENHANCING}


def build_tumour_lookup(declared_scheme: str | None, values: set[int]) -> dict[int, int]:
    """Build the mapping from a label image's values to chunkseg's classes.

    Parameters
    ----------
    declared_scheme : str or None
        A name or a list that `parse_label_scheme` accepts. If None, `values` must be {1, 2, 4} or empty.
    values : set of int
        The values in all label images that share the scheme.

    Returns
    -------
    dict of int to int

    Raises
    ------
    UsageError
        If the scheme is unknown, or lacks one of `values`.
    """
    values = {int(value) for value in values} - {0}
    prefix = f"The tumour labels are {{{', '.join(map(str, sorted(values)))}}}"
    is_inferable = not values or values == set(LABEL_SCHEMES["brats2021"])
    if declared_scheme == UNKNOWN_SCHEME or (declared_scheme is None and not is_inferable):
        raise UsageError(f"{prefix}, which does not determine their classes. {_format_scheme_help()}")
    lookup = parse_label_scheme(declared_scheme or "brats2021")
    if undefined_values := values - set(lookup):
        raise UsageError(
            f"{prefix}, but the scheme {declared_scheme} has no {min(undefined_values)}. "
            f"{_format_scheme_help()}"
        )
    return {0: NOT_TUMOUR, **lookup}


def parse_label_scheme(name: str) -> dict[int, int]:
    """Parse `name`: a key of `LABEL_SCHEMES`, an alias, or a list such as ``1=oedema,2=enhancing``."""
    key = name.lower().replace(" ", "")
    if scheme := LABEL_SCHEMES.get(SCHEME_ALIASES.get(key, key)):
        return dict(scheme)
    pairs = [item.partition("=")[::2] for item in key.split(",")]
    if all(value.isdecimal() and class_name in CLASS_BY_NAME for value, class_name in pairs):
        scheme = {int(value): CLASS_BY_NAME[class_name] for value, class_name in pairs}
        if len(scheme) == len(pairs):
            return scheme
    raise UsageError(f"There is no label scheme {name!r}. {_format_scheme_help()}")


def format_label_scheme(scheme: dict[int, int]) -> str:
    """Format `scheme` as the list that `parse_label_scheme` accepts."""
    name_by_class = {tumour_class: name for name, tumour_class in CLASS_BY_NAME.items()}
    return ",".join(
        f"{value}={name_by_class[tumour_class]}" for value, tumour_class in sorted(scheme.items())
    )


def _format_scheme_help() -> str:
    lines = "".join(f"\n  {name:22}{format_label_scheme(scheme)}" for name, scheme in LABEL_SCHEMES.items())
    return f"Give --labels one of these names, or a list like theirs:{lines}"
