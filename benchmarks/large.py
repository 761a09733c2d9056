"""Runs that are too long for the table: 753 CTs, a 1024³ volume, and 10,000 subjects."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from distributed import Client, LocalCluster

from benchmarks.clinical import write_clinical_cts
from benchmarks.processes import measure_command
from chunkseg import Cohort, Model, Subject, evaluate, status
from chunkseg.execution.context import open_context
from chunkseg.execution.scheduling import iterate_subjects
from chunkseg.geometry import Grid
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import open_scan, read_image, write_nifti
from chunkseg.io.scan import compute_slab_ranges
from chunkseg.phantoms.cohort import write_phantom_cohort

BATCHES = (range(75), range(75, 414), range(414, 753))
SUBJECT_COUNT = 10_000
RECIPE = """
extends = "skull-svm"
cleanup = { median_passes = 1, smallest_ml = 1 }
[[passes]]
features = [{ kind = "values", channels = ["atlas.bone"] }, { kind = "neighbours", channels = ["t1"] }]
sampling = { per_subject = 2000 }
classifier = { kind = "linear-svm", search = {} }
"""


def measure_atlas(data_directory: Path, directory: Path, worker_count: int) -> None:
    """Build an atlas in batches. Each batch's scans and workspace are deleted, to stay within 30 GB."""
    scans, workspace = directory / "scans", directory / "workspace"
    execution_options = ("--workspace", workspace, "--workers", worker_count)
    for batch in BATCHES:
        cohort = write_clinical_cts(data_directory, scans, batch, worker_count)
        template_options = (
            ("--extend",) if batch.start else ("--template", data_directory / "icbm152" / "t1.nii.gz")
        )
        usage = measure_command(
            "atlas", cohort, "-o", directory / "atlas", *template_options, *execution_options
        )
        print(f"CTs {batch.start + 1} to {batch.stop}: {usage}", flush=True)
        print(f"  scans {_format_disk_usage(scans)}, workspace {_format_disk_usage(workspace)}", flush=True)
        shutil.rmtree(scans)
        shutil.rmtree(workspace)


def measure_model(data_directory: Path, directory: Path, worker_count: int) -> None:
    """Train on four phantoms and segment two others, with the atlas if that has been built."""
    recipe = directory / "recipe.toml"
    recipe.write_text(RECIPE)
    training_cohort = write_phantom_cohort(directory / "training", range(4), 2)["skull"]
    test_cohort = write_phantom_cohort(directory / "unseen", range(4, 6), 2)["skull"]
    atlas_options = ("--atlas", directory / "atlas") if (directory / "atlas").exists() else ()
    execution_options = ("--workspace", directory / "workspace", "--workers", worker_count)
    model = directory / "model"
    usage = measure_command(
        "train", training_cohort, "--recipe", recipe, *atlas_options, "-o", model, *execution_options
    )
    print("train:", usage)
    usage = measure_command(
        "segment", test_cohort, "--model", model, "-o", directory / "out", *execution_options
    )
    print("segment:", usage)
    print(evaluate(directory / "out", test_cohort, workspace=directory / "workspace", scheduler="threads"))


def measure_large_volume(data_directory: Path, directory: Path, worker_count: int) -> None:
    """Segment a phantom at 0.25 mm, with inference, postprocessing and output all at that spacing."""
    head = read_image(directory / "unseen/head-4/t1.nii.gz")
    scan_path, output_directory = directory / "large.nii", directory / "large"
    grid = Grid.from_spacing((1024,) * 3, 0.25, head.grid.centre - 128)
    boxes = ((slice(z.start, z.stop), *grid.full_box[1:]) for z in compute_slab_ranges(grid.shape))
    write_nifti(scan_path, grid, np.int16, (resample_to_array(head, grid, box=box) for box in boxes))
    model = Model.load(directory / "model")
    passes = [pass_config.replace(spacing_mm=0.25) for pass_config in model.recipe.passes]
    replace(model, recipe=model.recipe.replace(passes=passes)).save(directory / "fine-model")
    with _start_cluster(worker_count) as cluster, Client(cluster) as client:
        pids = set(client.run(os.getpid).values())
        execution_options = ("--workspace", directory / "workspace", "--scheduler", cluster.scheduler_address)
        worker_processes = [psutil.Process(pid) for pid in pids]
        usage = measure_command(
            "segment",
            "--t1",
            scan_path,
            "--model",
            directory / "fine-model",
            "-o",
            output_directory,
            *execution_options,
            workers=worker_processes,
        )
        dead_pids = pids - set(client.run(os.getpid).values())
        cpu_s = sum(client.run(time.process_time).values())
        print(f"{usage}; {len(dead_pids)} workers died, and they used {cpu_s:.0f} CPU s")
    print("labels:", open_scan(output_directory / "large/labels.nii.gz").grid.shape)
    print((output_directory / "results.csv").read_text())
    scan_path.unlink()


def measure_large_cohort(data_directory: Path, directory: Path, worker_count: int) -> None:
    """Measure the start-up time of `segment`, and the scheduler's memory with an empty task per subject."""
    scans = {"t1": str(directory / "unseen/head-4/t1.nii.gz")}
    subjects = tuple(Subject(f"sub-{index}", scans) for index in range(SUBJECT_COUNT))
    table = directory / "many.csv"
    Cohort(subjects).write(table)
    output_directory, workspace, start = directory / "many", directory / "many-workspace", time.perf_counter()
    execution_options = ("--workspace", workspace, "--workers", worker_count)
    command = ("segment", table, "--model", directory / "model", "-o", output_directory, *execution_options)
    with subprocess.Popen([sys.executable, "-m", "chunkseg", *map(str, command)]) as process:
        while process.poll() is None and not (workspace / "volumes").exists():
            time.sleep(0.05)
        process_tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        cpu_s = sum(sum(member.cpu_times()[:2]) for member in process_tree)
        print(f"A worker stores the first scan after {time.perf_counter() - start:.1f} s, {cpu_s:.1f} CPU s")
        process.send_signal(signal.SIGINT)
    print(status(output_directory))
    with (
        _start_cluster(worker_count) as cluster,
        open_context(SUBJECT_COUNT, scheduler=cluster.scheduler_address, workspace=workspace) as context,
    ):
        results = iterate_subjects(context, "Empty tasks", subjects, lambda _: context.run_task("empty", int))
        for done_count, _ in enumerate(results, 1):
            if done_count % 2000 == 0:
                resident_mb = psutil.Process().memory_info().rss / 1e6
                print(f"{done_count} subjects: scheduler and client hold {resident_mb:.0f} MB")
    shutil.rmtree(workspace)


def _start_cluster(worker_count: int) -> LocalCluster:
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=worker_count, threads_per_worker=1, memory_limit="1GB", **loopback)


def _format_disk_usage(directory: Path) -> str:
    sizes = [path.stat().st_size for path in directory.rglob("*")]
    return f"{sum(sizes) / 1e9:.2f} GB in {len(sizes):,} files and directories"


if __name__ == "__main__":
    steps = {
        "atlas": measure_atlas,
        "model": measure_model,
        "volume": measure_large_volume,
        "cohort": measure_large_cohort,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.large", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of real scans")
    parser.add_argument("directory", type=Path, help="the working directory")
    parser.add_argument("steps", nargs="+", choices=steps, help="volume and cohort need model first")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    arguments.directory.mkdir(exist_ok=True)
    for name in arguments.steps:
        steps[name](arguments.data.resolve(), arguments.directory.resolve(), arguments.workers)
