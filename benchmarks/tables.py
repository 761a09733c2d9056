"""All 32 feature sets of the tumour paper's Table 1, against its largest set alone.

Each is a whole leave-one-out run from the scan files, in an empty workspace, on one thread. The target is
that the table takes at most five times as long as the set.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import chunkseg
from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark


def measure_rows(data_directory: Path) -> list[BenchmarkRow]:
    cohort = chunkseg.read_cohort(data_directory / "tumour" / "cohort.csv")
    run_cross_validation(
        cohort.subset(cohort.subjects[:2]), "tumour-svm", data_directory
    )  # imports and compiles
    single_set_s, table_s = (
        measure_seconds(partial(run_cross_validation, cohort, name, data_directory), 1)
        for name in ("tumour-svm", "tumour-table-1")
    )
    note = f"{table_s / single_set_s:.2f} times one set, {len(cohort)} patients"
    return [
        BenchmarkRow("Table 1, leave-one-out", "its largest set alone", table_s, single_set_s, 1 / 5, note)
    ]


def run_cross_validation(cohort: chunkseg.Cohort, recipe: str, data_directory: Path) -> None:
    with TemporaryDirectory() as directory:
        results = chunkseg.crossval(
            cohort,
            recipe,
            Path(directory, "out"),
            folds="loo",
            atlas=data_directory / "icbm152",
            workspace=Path(directory, "workspace"),
            scheduler="threads",
            workers=1,
        )
    assert not results.failed


if __name__ == "__main__":
    run_benchmark(measure_rows)
