import io
import shutil
import subprocess
import sys

import PIL.Image
import pytest

from chunkseg.reporting.html_report import render_table_html, write_report

SPECIAL_STRINGS = [
    "<b>",
    "</script><script>document.title='ran'</script>",
    "<!--",
    "../x",
    "=1+1",
    "007",
    "{{ 1 }} é",
]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


def create_thumbnail(width=30):
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (width, 10)).save(buffer, "WEBP")
    return buffer.getvalue()


def create_rows(row_count):
    return [
        {
            "subject": f"s{index}",
            "site": "AB"[index % 2],
            "status": {5: "check", 7: "failed"}.get(index, "ok"),
            "reason": {5: "poor alignment", 7: "unreadable"}.get(index, ""),
            "skull_ml": None if index == 7 else 5.0 + index,
            "uncertainty": None if index == 7 else index / row_count,
        }
        for index in range(row_count)
    ]


def create_report_with_special_strings():
    rows = [{"subject": name, "site": name, "reason": name, f"{name}_ml": 1.5} for name in SPECIAL_STRINGS]
    return {
        "title": SPECIAL_STRINGS[1],
        "rows": rows,
        "thumbnails": {name: [(name, create_thumbnail())] for name in SPECIAL_STRINGS},
        "figures": [('"><b>', create_thumbnail())],
        "tables": {"<b>": rows},
        "recipe": "</pre><b>",
        "versions": {"<b>": "<b>"},
        "label_names": {1: "<b>"},
    }


def test_write_report_escapes_user_text(tmp_path):
    write_report(tmp_path / "report.html", **create_report_with_special_strings())
    html = (tmp_path / "report.html").read_text("utf-8")
    assert html.count("<script") == html.count("</script>") == 2
    assert html.count("<b>") == html.count("</b>")
    assert "<!--" not in html


def test_render_table_html_escapes_and_truncates_rows():
    html = render_table_html([{"subject": name} for name in ("<b>", "007", "third")], max_rows=2)
    assert all(text in html for text in ("&lt;b&gt;", ">007<", "1 more"))
    assert "third" not in html


def test_report_import_loads_no_slow_library():
    code = "import sys, chunkseg.reporting.html_report, chunkseg.evaluation.plots; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"matplotlib", "scipy", "pandas", "dask"} & set(modules.split())


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """Write a report and open it. At teardown, assert that the page raised no error and fetched nothing."""
    page, path, events = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("pageerror", lambda error: events.append(error))
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: events.append(request.url))

    def write_and_open(title="Results", thumbnails=None, **report):
        write_report(path, title=title, thumbnails=thumbnails or {}, **report)
        page.goto(path.as_uri())
        return page

    yield write_and_open
    page.close()
    assert events == [path.as_uri()]


def get_column_text(page, name="subject"):
    return page.locator(f"#subjects [data-column={name}]").all_text_contents()


@pytest.mark.servers
def test_report_paginates_subjects_worst_first(open_report):
    thumbnails = {
        f"s{index}": [("overlay", create_thumbnail(index + 1))] for index in range(1000) if index != 7
    }
    page = open_report(rows=create_rows(1000), thumbnails=thumbnails)
    assert page.locator(".counts span").all_text_contents() == [
        "1000 subjects",
        "1 failed",
        "1 check",
        "998 ok",
    ]
    assert get_column_text(page)[:4] == ["s7", "s5", "s999", "s998"]
    widths = page.locator("#subjects img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert widths == [6, *range(1000, 977, -1)]
    page.get_by_text("Next").click()
    assert get_column_text(page)[0] == "s976"
    page.locator("#subjects img").first.click()
    assert page.locator("dialog[open] p").text_content() == "s976: overlay"


@pytest.mark.servers
def test_report_sorts_numerically_with_empty_cells_last(open_report):
    page = open_report(rows=create_rows(12))
    heading = page.get_by_role("button", name="skull_ml")
    heading.click()
    assert get_column_text(page, "skull_ml") == [
        *(str(volume_ml) for volume_ml in range(5, 17) if volume_ml != 12),
        "",
    ]
    heading.click()
    assert get_column_text(page)[::11] == ["s11", "s7"]
    page.get_by_role("button", name="subject").click()
    assert get_column_text(page) == [f"s{index}" for index in range(12)]
    page.get_by_text("Worst first").click()
    assert get_column_text(page)[0] == "s7"


@pytest.mark.servers
def test_report_combines_filters_and_search(open_report):
    page = open_report(rows=create_rows(12))
    page.select_option("#site", "B")
    page.select_option("#status", "ok")
    assert get_column_text(page) == ["s11", "s9", "s3", "s1"]
    page.fill("#search", "ALIGN")
    assert get_column_text(page) == []
    page.select_option("#status", index=0)
    assert get_column_text(page) == ["s5"]


@pytest.mark.servers
def test_report_matches_thumbnails_by_key_columns(open_report):
    rows = [{"recipe": recipe, "subject": "s", "dice": dice} for recipe, dice in (("a", 0.9), ("b", 0.5))]
    thumbnails = {f"{recipe}/s": [(f"by {recipe}", create_thumbnail())] for recipe in "ab"}
    page = open_report(rows=rows, key_columns=("recipe", "subject"), thumbnails=thumbnails)
    assert page.locator("#subjects figcaption").all_text_contents() == ["by b", "by a"]


@pytest.mark.servers
def test_report_orders_status_and_reason_before_metrics(open_report):
    page = open_report(rows=[{"subject": "s", "tp": 4, "dice": 0.5, "status": "check", "reason": "tilted"}])
    assert page.locator("#subjects th").all_text_contents() == ["subject", "status", "reason", "dice", "tp"]


@pytest.mark.servers
def test_report_displays_special_strings_literally(open_report):
    page = open_report(**create_report_with_special_strings())
    assert page.title() == SPECIAL_STRINGS[1]
    assert (
        get_column_text(page) == page.locator("#subjects figcaption").all_text_contents() == SPECIAL_STRINGS
    )
    assert page.locator("b").all_text_contents() == [str(len(SPECIAL_STRINGS))]


@pytest.mark.servers
def test_empty_report_opens(open_report):
    assert open_report(rows=[]).locator("output").text_content() == "No match"
