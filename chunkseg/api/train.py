"""The command `chunkseg train`."""

from pathlib import Path
from typing import Unpack

from chunkseg.api.results import CohortLike, Results, resolve_cohort
from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionOptions, open_context
from chunkseg.io.manifest import check_output_directory
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import Model
from chunkseg.models.recipe import Recipe
from chunkseg.outputs.result_rows import create_status_row
from chunkseg.preprocessing.ground_truth import read_label_mapping, require_ground_truth
from chunkseg.training.trainer import Trainer
from chunkseg.training.training_recipe import resolve_training_recipe


def train(
    cohort: CohortLike,
    recipe: str | Path | Recipe | None = None,
    out: str | Path | None = None,
    *,
    init: str | Path | Model | None = None,
    minutes: float | None = None,
    gpu: bool = False,
    atlas: str | Path | None = None,
    labels: str | None = None,
    **options: Unpack[ExecutionOptions],
) -> Results:
    """Train a model on a cohort with ground truth.

    Parameters
    ----------
    cohort
        A cohort table, a directory in a known layout, or a `Cohort`.
    recipe
        The name of a built-in recipe, a TOML file, or a `Recipe`. With `init`, it may change only the
        schedule `fine_tuning`, the augmentation and the postprocessing of that model's recipe.
    out
        The directory of the model. It is required.
    init
        A model with a network to fine-tune: the name of a pretrained model, a directory, or a `Model`.
    minutes
        A time budget for the network's training, in place of the recipe's.
    gpu
        Whether to train the network on this host's NVIDIA GPU.
    atlas
        An atlas directory or a T1 template. The volumes that it lacks are built from the cohort.
    labels
        The tumour label scheme, for a recipe with ``target.tumour_labels``.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`. None of them changes the model.

    Returns
    -------
    Results
        The `subject`, `status` and `reason` of each subject. Training continues without those that fail.

    Raises
    ------
    UsageError
        If an argument is invalid, or no subject can be used.
    """
    if out is None:
        raise TypeError("train() missing required argument: 'out'")
    if init is not None and atlas:
        raise UsageError("A fine-tuned model keeps the atlas of --init. Leave out --atlas.")
    initial_model = None if init is None else Model.load(init)
    recipe = resolve_training_recipe(recipe, initial_model, minutes)
    cohort, output_directory = resolve_cohort(cohort, labels), Path(out)
    cohort.require_columns(recipe.required_modalities, f"the recipe {recipe.name}")
    require_ground_truth(cohort, recipe.target)
    check_output_directory(output_directory, "model")
    input_atlas = Atlas.load(atlas) if atlas else None
    with open_context(len(cohort), use_gpu=gpu, **options) as context:
        trainer = Trainer(
            context, recipe, read_label_mapping(context, cohort, recipe.target), cohort.subjects
        )
        if initial_model:
            model = trainer.fine_tune_model(initial_model)
        else:
            model = trainer.train_model(input_atlas, fallback_modalities=recipe.optional)
        model.save(output_directory)
    rows = [create_status_row(subject.name, trainer.failures.get(subject.name, "")) for subject in cohort]
    return Results(rows, output_directory)
