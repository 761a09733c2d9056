"""Print one table of all benchmarks, or of those named."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import BenchmarkRow, print_table

EXCLUDED_MODULES = ("gpu",)


def list_benchmarks() -> list[str]:
    """List the modules that define `measure_rows`, by their text. Importing one would require its peers."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    names = [path.stem for path in paths if "\ndef measure_rows(" in path.read_text("utf-8")]
    return [name for name in names if name not in EXCLUDED_MODULES]


def main() -> int:
    benchmark_names = list_benchmarks()
    choices = ", ".join(benchmark_names)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of real scans")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {choices}")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(benchmark_names):
        parser.error(f"unknown benchmark {unknown_names.pop()!r}. Choose from {choices}.")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a directory.")
    errors = []

    def measure_rows() -> Iterator[BenchmarkRow]:
        for name in arguments.names or benchmark_names:
            try:
                module = importlib.import_module(f"benchmarks.{name}")
                yield from module.measure_rows(arguments.data.resolve())
            except ModuleNotFoundError as error:
                errors.append(f"{name} requires the module {error.name}. Install it, and run {name} again.")

    print_table(measure_rows())
    for message in errors:
        print(message, file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    raise SystemExit(main())
