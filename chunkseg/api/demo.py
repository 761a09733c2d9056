"""`chunkseg demo`."""

from pathlib import Path

from chunkseg.api.evaluate import evaluate
from chunkseg.api.results import Results
from chunkseg.api.segment import segment
from chunkseg.api.train import train
from chunkseg.cohorts import read_cohort
from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionOptions
from chunkseg.io import read_image
from chunkseg.io.ownership import is_directory_available
from chunkseg.outputs.result_rows import Row
from chunkseg.phantoms.cohort import write_phantom_cohort
from chunkseg.reporting.canvas import stack_strips
from chunkseg.reporting.overlays import find_foreground_centre, render_overlay

TRAINING_SEEDS, TEST_SEEDS = range(4), range(4, 6)
SPACING_MM = 2.0
DISPLAYED_MODALITY_BY_ANATOMY = {"skull": "t1", "tumour": "t1c"}

MARKER_FILE = "about-this-demo.txt"
MARKER_TEXT = """`chunkseg demo` wrote this directory. Its heads are phantoms, so its scores are no evidence.

training/, unseen/   the phantoms, listed in skull.csv and tumour.csv
skull-model/         chunkseg train training/skull.csv --recipe skull-svm -o skull-model
skull/report.html    chunkseg segment unseen/skull.csv --model skull-model -o skull
skull/scores.html    chunkseg evaluate skull unseen/skull.csv
tumour-model/, tumour/   likewise
demo.png             the labels of the first unseen phantom
workspace/           the cache
"""


def demo(folder: str | Path = "chunkseg-demo") -> Results:
    """Train the two published methods on phantoms, and score them on other phantoms.

    Parameters
    ----------
    folder : str or Path
        The directory to write: new, empty or from an earlier `demo`.

    Returns
    -------
    Results
        The scores of both methods. `path` is an image of the labels.
    """
    directory = Path(folder)
    if directory.is_file() or not is_directory_available(
        [path.name for path in directory.glob("*")], MARKER_FILE
    ):
        raise UsageError(f"{directory} holds files that are not the demo's. Give a new or empty directory.")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MARKER_FILE).write_text(MARKER_TEXT, "utf-8")

    log_message(f"Generating {len(TRAINING_SEEDS)} phantoms to train on, and {len(TEST_SEEDS)} to test on.")
    training_tables = write_phantom_cohort(directory / "training", TRAINING_SEEDS, SPACING_MM)
    test_tables = write_phantom_cohort(directory / "unseen", TEST_SEEDS, SPACING_MM)
    # On a cluster each worker would compile the kernels, which is most of a first run.
    options = ExecutionOptions(workspace=directory / "workspace", scheduler="threads")
    rows: list[Row] = []
    strips = []
    for anatomy, modality in DISPLAYED_MODALITY_BY_ANATOMY.items():
        log_message(f"\nThe {anatomy}, with the recipe {anatomy}-svm")
        model_directory, results_directory = directory / f"{anatomy}-model", directory / anatomy
        train(training_tables[anatomy], f"{anatomy}-svm", model_directory, **options)
        results = segment(test_tables[anatomy], model_directory, results_directory, overwrite=True, **options)
        scores = evaluate(results_directory, test_tables[anatomy], **options)
        rows += scores
        if labels_path := results.rows[0]["labels"]:
            scan = read_image(read_cohort(test_tables[anatomy]).subjects[0].scans[modality])
            labels = read_image(results_directory / labels_path)
            overlay = render_overlay(scan, prediction=labels, display_centre=find_foreground_centre(labels))
            strips.append((f"The {anatomy} in a phantom. Dice {scores.rows[0]['dice']:.2f}", overlay))
    if not strips:
        return Results(rows, directory)
    (directory / "demo.png").write_bytes(stack_strips(strips))
    log_message("")
    return Results(rows, directory / "demo.png")
