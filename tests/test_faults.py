"""After any fault, repeating the command gives the files of a run without faults."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import dask
import psutil
import pytest
import zarr
from distributed import Client, LocalCluster

import chunkseg
from chunkseg import Cohort, Subject, UsageError
from chunkseg.io.csv_tables import read_table
from chunkseg.outputs.results_directory import ResultsDirectory

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
COMMAND_WITH_SIGNAL = """
import os, signal, sys
from chunkseg.cli import main
from chunkseg.outputs.results_directory import ResultsDirectory

def publish(results, *arguments, publish=ResultsDirectory.publish_result):
    publish(results, *arguments)
    if len(results.entries) == 1:
        os.killpg(0, int(sys.argv[1]))

ResultsDirectory.publish_result = publish
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
sys.exit(main(sys.argv[2:]))
"""


def read_files(output_directory):
    return {
        str(path.relative_to(output_directory)): path.read_bytes()
        for path in output_directory.rglob("*")
        if path.is_file()
    }


def get_modification_times(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("*/labels.nii.gz")}


@pytest.fixture(scope="module")
def cohort(training_cohorts):
    return training_cohorts["skull"]


@pytest.fixture(scope="module")
def reference_run(get_cached_directory, cohort, skull_model):
    def run_segment(output_directory):
        options = {"workspace": output_directory / "workspace", "scheduler": "threads"}
        chunkseg.segment(cohort, skull_model, output_directory / "out", **options)

    return get_cached_directory("reference-run", run_segment)


@pytest.fixture
def expected(reference_run):
    return read_files(reference_run / "out")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def segment(cohort, skull_model, tmp_path, out):
    def run_segment(subjects=cohort, model=skull_model, output_directory=out, **options):
        options = {"scheduler": "threads", "workspace": tmp_path / "workspace"} | options
        return chunkseg.segment(subjects, model, output_directory, **options)

    return run_segment


@pytest.fixture
def workspace(reference_run, tmp_path):
    """A copy of the reference run's workspace."""
    return shutil.copytree(reference_run / "workspace", tmp_path / "workspace")


@pytest.fixture
def finished_run(reference_run, workspace, out):
    shutil.copytree(reference_run / "out", out)


@pytest.fixture
def after_first_subject(monkeypatch):
    def register_fault(fault):
        faults, original = [fault], ResultsDirectory.publish_result

        def publish(*arguments):
            original(*arguments)
            with suppress(IndexError):
                faults.pop()()

        monkeypatch.setattr(ResultsDirectory, "publish_result", publish)

    return register_fault


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 1, "scheduler_kwargs": {"allowed_failures": 0}}
    with LocalCluster(**options, **LOOPBACK) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def get_worker_pid(client):
    client.wait_for_workers(1, timeout=120)
    [pid] = client.run(os.getpid).values()
    return pid


def test_killed_worker_does_not_change_results(segment, client, after_first_subject, out, expected):
    killed_pid = get_worker_pid(client)
    after_first_subject(lambda: os.kill(killed_pid, signal.SIGKILL))
    segment(scheduler=client)
    assert get_worker_pid(client) != killed_pid
    assert read_files(out) == expected


def test_expired_worker_does_not_change_results(segment, client, after_first_subject, out, expected):
    def expire_worker(dask_worker):
        dask_worker.loop.add_callback(dask_worker.close_gracefully, restart=True)  # as --lifetime does

    first = get_worker_pid(client)
    after_first_subject(lambda: client.run(expire_worker))
    segment(scheduler=client)
    assert get_worker_pid(client) != first
    assert read_files(out) == expected


def test_subject_that_crashes_its_worker_fails_alone(segment, client, monkeypatch, out, expected):
    from chunkseg.api import segment as module

    def write_subject(context, subject, *arguments, original=module.write_subject_results):
        if subject.name == "head-1":
            context.run_task("crash", os._exit, 1)
        return original(context, subject, *arguments)

    monkeypatch.setattr(module, "write_subject_results", write_subject)
    [failed] = segment(scheduler=client).failed
    assert failed["subject"] == "head-1"
    assert "crashed its worker" in failed["reason"]
    monkeypatch.undo()
    other_times = get_modification_times(out)
    segment()
    assert len(other_times) == 3
    assert other_times.items() < get_modification_times(out).items()
    assert read_files(out) == expected


@pytest.mark.parametrize(
    ("signal_number", "scheduler_arguments", "status"),
    [(signal.SIGKILL, ["--scheduler", "threads"], -signal.SIGKILL), (signal.SIGINT, [], 130)],
    ids=["killed", "Ctrl-C"],
)
def test_interrupted_command_resumes(
    signal_number, scheduler_arguments, status, segment, cohort, skull_model, tmp_path, out, expected
):
    arguments = ["segment", cohort, "--model", skull_model, "-o", out, "--workspace", tmp_path / "workspace"]
    stopped = subprocess.run(
        [
            sys.executable,
            "-c",
            COMMAND_WITH_SIGNAL,
            str(int(signal_number)),
            *arguments,
            "--workers",
            "1",
            *scheduler_arguments,
        ],
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert stopped.returncode == status
    assert "Traceback" not in stopped.stderr
    state, finished_times = chunkseg.status(out), get_modification_times(out)
    assert state.done
    assert state.left
    assert not state.failed
    assert not state.running
    segment()
    assert finished_times.items() < get_modification_times(out).items()
    assert read_files(out) == expected


def test_killed_scheduler_stops_run_and_fails_no_subject(
    segment, after_first_subject, tmp_path, out, expected
):
    script = (
        "import sys; from distributed import LocalCluster;"
        f"cluster = LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **{LOOPBACK});"
        "print(cluster.scheduler_address, flush=True); sys.stdin.read()"
    )
    with psutil.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True) as scheduler:
        after_first_subject(scheduler.kill)
        with pytest.raises(UsageError, match="scheduler has gone"):
            segment(scheduler=scheduler.stdout.readline().strip())
    finished_times = get_modification_times(out)
    assert finished_times
    assert not chunkseg.status(out).failed
    segment()
    assert finished_times.items() < get_modification_times(out).items()
    assert read_files(out) == expected


def test_cluster_without_workers_times_out(segment, monkeypatch):
    monkeypatch.setattr("chunkseg.execution.cluster.POLL_INTERVAL_S", 0.05)
    with (
        dask.config.set({"chunkseg.worker-timeout": "200ms"}),
        LocalCluster(n_workers=0, **LOOPBACK) as cluster,
        pytest.raises(UsageError, match="no workers"),
    ):
        segment(scheduler=cluster.scheduler_address)


def test_full_disk_stops_run_which_then_resumes(segment, after_first_subject, out, expected):
    async def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        after_first_subject(lambda: patch.setattr(zarr.storage.LocalStore, "set", raise_disk_full))
        with pytest.raises(UsageError, match="disk is full"):
            segment(workers=1)
    finished_times = get_modification_times(out)
    segment()
    assert finished_times
    assert finished_times.items() < get_modification_times(out).items()
    assert read_files(out) == expected


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("corrupt_file", [Path.unlink, flip_bit])
def test_corrupt_chunks_are_rebuilt(corrupt_file, segment, workspace, out, expected):
    chunks = [path for path in workspace.glob("volumes/**/*") if path.is_file() and path.name != "zarr.json"]
    assert len({chunk.relative_to(workspace).parts[1] for chunk in chunks}) >= 4
    for chunk in chunks:
        corrupt_file(chunk)
    segment()
    assert read_files(out) == expected


def test_corrupt_records_are_rebuilt(segment, workspace, out, expected):
    for record_path in workspace.glob("receipts/*/*"):
        flip_bit(record_path)
    segment()
    assert read_files(out) == expected


def test_concurrent_runs_share_workspace(segment, tmp_path, expected):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda name: segment(output_directory=tmp_path / name), "ab"))
    assert [read_files(run.path) for run in runs] == [expected, expected]


def test_finished_run_needs_neither_workspace_nor_cluster(
    finished_run, segment, workspace, monkeypatch, out, expected
):
    monkeypatch.setattr(
        "chunkseg.execution.connection.open_client", lambda *_: pytest.fail("a cluster started")
    )
    before = get_modification_times(out)
    assert chunkseg.clean(workspace).files > 0
    segment(scheduler=None)
    assert get_modification_times(out) == before
    assert read_files(out) == expected
    assert chunkseg.clean(workspace).files == 0


def test_workspace_keeps_only_first_subjects_of_large_cohort(segment, monkeypatch, tmp_path, out, expected):
    monkeypatch.setattr("chunkseg.api.segment.MAX_CACHED_SUBJECTS", 1)
    segment()
    assert read_files(out) == expected
    assert len(list(tmp_path.glob("workspace/**/scan-*/*.zarr"))) == 1


def test_changed_scan_is_segmented_again(finished_run, segment, cohort, tmp_path, out, expected):
    subjects = chunkseg.read_cohort(cohort).subjects
    scan = Path(shutil.copy2(subjects[0].scans["t1"], tmp_path))
    moved = Cohort((Subject("head-0", {"t1": str(scan)}),))
    segment(moved)
    assert read_files(out)["head-0/labels.nii.gz"] == expected["head-0/labels.nii.gz"]
    before = scan.stat()
    shutil.copyfile(subjects[1].scans["t1"], scan)
    os.utime(scan, ns=(before.st_atime_ns, before.st_mtime_ns))
    segment(moved)
    assert read_files(out)["head-0/labels.nii.gz"] == expected["head-1/labels.nii.gz"]


def test_other_model_requires_overwrite(finished_run, segment, skull_model, tmp_path, out, expected):
    model = chunkseg.Model.load(skull_model)
    cleanup = model.recipe.cleanup.model_copy(update={"median_passes": 3})
    changed = replace(model, recipe=model.recipe.replace(cleanup=cleanup))
    with pytest.raises(UsageError, match="4 results of another model"):
        segment(model=changed)
    assert read_files(out) == expected
    segment(model=changed, overwrite=True)
    assert read_files(out)["head-0/labels.nii.gz"] != expected["head-0/labels.nii.gz"]
    segment(overwrite=True)
    assert read_files(out) == expected


def test_only_subject_with_changed_scan_loses_its_mask(finished_run, segment, cohort, tmp_path, out):
    (broken := tmp_path / "Jane Doe.nii.gz").write_bytes(b"no scan")
    (notes := out / "head-3" / "notes.txt").write_text("mine")
    subjects = (
        chunkseg.read_cohort(cohort).subjects[0],
        Subject("head-1", {"t1": str(broken)}),
        Subject("head-2", {"t1": str(tmp_path / "John Doe" / "t1.nii.gz")}),
    )
    assert len(segment(Cohort(subjects)).failed) == 2
    assert sorted(path.parent.name for path in get_modification_times(out)) == ["head-0", "head-2", "head-3"]
    assert [row["labels"] for row in read_table(out / "results.csv")] == ["head-0/labels.nii.gz", "", ""]
    assert "head-3" not in (out / "results.csv").read_text()
    assert notes.read_text() == "mine"
    assert "Doe" not in (out / "report.html").read_text()
    assert str(chunkseg.status(out)).startswith("1 done, 2 failed, 0 left.\nhead-")


def test_unreadable_labels_are_backed_up_and_recomputed(finished_run, segment, out, expected):
    (out / "head-0" / "labels.nii.gz").write_bytes(b"drawn by hand")
    (out / "head-1" / "labels.nii.gz").unlink()
    segment()
    [backup_path] = out.glob("*/changed-*")
    assert read_files(out) == expected | {f"head-0/{backup_path.name}": b"drawn by hand"}


def test_concurrent_run_into_same_directory_is_refused(
    workspace, segment, after_first_subject, out, expected
):
    running_states = []

    def start_second_run():
        running_states.append(chunkseg.status(out).running)
        with pytest.raises(UsageError, match="Another run"):
            segment()

    after_first_subject(start_second_run)
    segment()
    assert running_states == [True]
    assert read_files(out) == expected


def test_directory_of_other_files_is_refused(segment, tmp_path):
    (user_directory := tmp_path / "mine").mkdir()
    (user_directory / "results.csv").write_text("mine")
    for command in (
        lambda: segment(output_directory=user_directory),
        lambda: segment(workspace=user_directory),
        lambda: chunkseg.clean(user_directory),
    ):
        with pytest.raises(UsageError, match="mine"):
            command()
    assert read_files(user_directory) == {"results.csv": b"mine"}
