import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster

from chunkseg import Subject
from chunkseg.errors import SubjectError
from chunkseg.execution import dashboard
from chunkseg.execution.context import open_context
from chunkseg.execution.scheduling import map_subjects

SUBJECTS = [Subject(f"sub-{index:02}", {"t1": "/scans/Jane Doe/t1.nii.gz"}) for index in range(30)]
OFFLINE_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def cluster():
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
        yield cluster


@pytest.fixture
def context(cluster):
    with Client(cluster, set_as_default=False) as client, open_context(2, scheduler=client) as context:
        yield context


def test_each_subject_is_span_of_named_stages(cluster, context):
    map_subjects(
        context, None, SUBJECTS[:9], lambda _: [context.run_task(stage, int) for stage in ("ingest", "align")]
    )
    spans = cluster.scheduler.extensions["spans"].root_spans
    stages = {span.name: sorted(group.prefix.name for group in span.groups) for span in spans}
    assert stages == {(subject.name,): ["align", "ingest"] for subject in SUBJECTS[:9]}


def test_plugin_evicts_old_spans(cluster, context, monkeypatch):
    monkeypatch.setattr(dashboard, "MAX_SPAN_COUNT", 5)
    monkeypatch.setattr(dashboard, "SPAN_EXPIRY_S", 0)
    monkeypatch.setattr("distributed.spans.SpansSchedulerExtension.heartbeat", lambda *_: None)
    for subjects in (SUBJECTS, SUBJECTS[:1]):  # the second pass needs the broadcast value too
        results = map_subjects(
            context,
            "Adding",
            subjects,
            lambda _: context.run_task("add", abs, context.broadcast_value("one", "one", -1)),
        )
        assert {result.value for result in results} == {1}
    scheduler = cluster.scheduler
    assert len(scheduler.extensions["spans"].spans) < 10
    assert sum(len(computation.groups) for computation in scheduler.computations) < 12


@pytest.mark.servers
def test_page_shows_progress_during_run(cluster, context, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    is_page_checked = threading.Event()

    def process_subject(subject):
        context.run_task("align", int)
        if subject.name == "sub-03":
            raise SubjectError(f"{subject.scans['t1']} is <b>cut short</b>. Copy or export it again.")
        if subject.name >= "sub-20":
            is_page_checked.wait(300)

    with sync_playwright() as playwright, ThreadPoolExecutor(1) as pool:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_CHROMIUM_FLAGS).new_page()
        expect.set_options(timeout=60_000)
        pool.submit(map_subjects, context, "Segmenting", SUBJECTS, process_subject)
        try:
            context.run_task("connect", int)
            page.goto(cluster.dashboard_link, wait_until="commit")
            page.get_by_role("link", name="chunkseg").click(timeout=60_000)
            expect(page.locator("dl")).to_contain_text("Done19 Failed1 Left10 Subjects a minute")
            expect(page.locator("dl")).to_contain_text("Time left")
            expect(page.locator("td")).to_contain_text(["sub-03", "its t1 is <b>cut short</b>."])
            page.screenshot(path=tmp_path / "dashboard.png")
        finally:
            is_page_checked.set()
        expect(page.locator("dl")).to_contain_text("Done29 Failed1 Left0")
