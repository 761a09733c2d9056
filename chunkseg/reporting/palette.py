"""Colours that remain distinguishable under colour blindness, after Okabe and Ito."""

TRUE_POSITIVE = "#009e73"
FALSE_POSITIVE = "#ff6a13"
FALSE_NEGATIVE = "#3d8bff"
OUTLINE = "#f0e442"

SERIES_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
LABEL_COLOURS = ("#f0328c", "#648fff", "#ff9d00", "#2ee6d6", "#b9a5ff", "#ffffff")


def get_label_colour(label: int) -> str:
    """Return the colour of `label`, counted from 1, as ``#rrggbb``. The colours repeat cyclically."""
    return LABEL_COLOURS[(label - 1) % len(LABEL_COLOURS)]
