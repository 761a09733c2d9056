"""Two workers against one: the whole `atlas` command on 75 CTs of clinical size, from an empty workspace."""

import tempfile
from pathlib import Path

from benchmarks.clinical import write_clinical_cts
from benchmarks.processes import ResourceUsage, measure_command
from benchmarks.timing import BenchmarkRow, run_benchmark

CT_COUNT = 75


def measure_rows(data_directory: Path) -> list[BenchmarkRow]:
    def build_atlas(cohort: Path, worker_count: int) -> ResourceUsage:
        with tempfile.TemporaryDirectory() as directory:
            path_options = ("-o", f"{directory}/atlas", "--workspace", f"{directory}/workspace")
            return measure_command("atlas", cohort, *path_options, "--workers", worker_count)

    with tempfile.TemporaryDirectory() as scan_directory:
        build_atlas(
            write_clinical_cts(data_directory, Path(scan_directory), range(2)), 1
        )  # compiles the kernels
        cohort = write_clinical_cts(data_directory, Path(scan_directory), range(CT_COUNT))
        one_worker, two_workers = build_atlas(cohort, 1), build_atlas(cohort, 2)
    note = f"one: {one_worker}; two: {two_workers}"
    return [
        BenchmarkRow(
            f"Atlas of {CT_COUNT} CTs, two workers",
            "one worker",
            two_workers.wall_s,
            one_worker.wall_s,
            1.8,
            note,
        )
    ]


if __name__ == "__main__":
    run_benchmark(measure_rows)
