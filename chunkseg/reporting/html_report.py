"""A self-contained HTML report of a cohort, with the worst subjects first."""

import base64
import hashlib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from os import PathLike
from pathlib import Path

import jinja2
import numpy as np

from chunkseg.reporting import palette, strip_plots
from chunkseg.reporting.table import STATUSES, ReportTable, Row

CaptionedImage = tuple[str, bytes]
"""A caption, and a WebP, PNG or JPEG image."""

MEDIA_TYPE_BY_SIGNATURE = {b"RI": "image/webp", b"\x89P": "image/png", b"\xff\xd8": "image/jpeg"}
# A wide table scrolls horizontally, so the most important columns come first.
COLUMN_RANKS = {"subject": -5, "recipe": -4, "site": -4, "status": -3, "reason": -2, "estimated_dice": -1}
COLUMN_RANKS |= dict.fromkeys(("tp", "fp", "fn", "tn", "labels"), 1)


def write_report(
    path: str | PathLike[str],
    *,
    title: str,
    rows: Sequence[Row],
    thumbnails: Mapping[str, Sequence[CaptionedImage]],
    key_columns: Sequence[str] = ("subject",),
    figures: Sequence[CaptionedImage] = (),
    tables: Mapping[str, Sequence[Row]] = {},
    recipe: str = "",
    versions: Mapping[str, str] = {},
    label_names: Mapping[int, str] = {},
) -> None:
    """Write a table of results or scores as one HTML file, which loads nothing from the network.

    Parameters
    ----------
    path : path-like
        The file to write.
    title : str
        The page's heading.
    rows : sequence of Row
        One per subject, or per recipe and subject.
    thumbnails : mapping of str to sequence of CaptionedImage
        The images of each row, by its key.
    key_columns : sequence of str
        A row's key is its values in these columns, joined by ``/``.
    figures : sequence of CaptionedImage
        Images of the whole cohort.
    tables : mapping of str to sequence of Row
        Summary tables, by heading.
    recipe : str
        The recipe's text.
    versions : mapping of str to str
        Package versions, for the footer.
    label_names : mapping of int to str
        The class name of each label, for the legend.
    """
    table = ReportTable.from_rows(rows).sort_columns(COLUMN_RANKS)
    row_keys = ["/".join(cells) for cells in zip(*map(table.get_column, key_columns), strict=True)]
    script = (files(__package__) / "templates" / "report.js").read_text("utf-8")
    status_counts = Counter(table.get_column("status"))
    html = _load_template("report.html").render(
        title=title,
        table=table,
        subject_count=len(table.group_rows("subject")),
        recipe_count=len(table.group_rows("recipe")),
        status_counts={status: status_counts[status] for status in STATUSES if "status" in table.text},
        strip_plots=strip_plots.create_strip_plots(table),
        metric_descriptions=strip_plots.METRIC_DESCRIPTIONS,
        strip_size=(strip_plots.STRIP_WIDTH, strip_plots.STRIP_HEIGHT),
        palette=palette,
        label_names=label_names,
        figures=_encode_data_urls(figures),
        summary_tables={heading: ReportTable.from_rows(summary) for heading, summary in tables.items()},
        recipe=recipe,
        versions=versions,
        has_thumbnails=any(thumbnails.values()),
        table_data=_serialise_table(table, [thumbnails.get(key, ()) for key in row_keys]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    Path(path).write_text(html, "utf-8", errors="replace")


def render_table_html(rows: Sequence[Row], max_rows: int = 20) -> str:
    """Render the first `max_rows` of `rows` as an HTML table without scripts, for a notebook."""
    table = ReportTable.from_rows(rows[:max_rows])
    return _load_template("table.html").render(table=table, omitted_row_count=len(rows) - table.row_count)


def _serialise_table(table: ReportTable, thumbnails: Sequence[Sequence[CaptionedImage]]) -> dict[str, object]:
    """Create the JSON data of report.js: each row's formatted cells, numeric sort keys and thumbnails."""
    row_cells = table.get_row_cells()
    sort_keys = [
        _convert_to_json_numbers(table.numbers[column])
        if column in table.numbers
        else [None] * table.row_count
        for column in table.text
    ]
    return {
        "columns": [{"name": column, "isNumeric": column in table.numbers} for column in table.text],
        "rows": [
            {
                "cells": row_cells[row_index],
                "numbers": [column_keys[row_index] for column_keys in sort_keys],
                "thumbnails": _encode_data_urls(thumbnails[row_index]),
            }
            for row_index in table.order_worst_first()
        ],
    }


def _convert_to_json_numbers(values: np.ndarray) -> list[float | None]:
    """Replace NaN by None, and infinities by the extreme finite floats. JSON has neither."""
    finite_values = values.clip(-sys.float_info.max, sys.float_info.max)
    return [None if np.isnan(value) else float(value) for value in finite_values]


def _encode_data_urls(images: Sequence[CaptionedImage]) -> list[tuple[str, str]]:
    return [
        (caption, f"data:{MEDIA_TYPE_BY_SIGNATURE[content[:2]]};base64,{base64.b64encode(content).decode()}")
        for caption, content in images
    ]


@cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)
