"""The two stages in which both pretrained networks are trained."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import chunkseg
from chunkseg.models.model import PRETRAINED_DIRECTORY
from chunkseg.training.training_recipe import replace_schedule


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of real scans")
    parser.add_argument("corpus", type=Path, help="the directory of the training corpus")
    parser.add_argument("work", type=Path, help="the directory for the workspace and the held-out model")
    parser.add_argument("--gpu", action="store_true", help="train on this host's NVIDIA GPU")
    return parser.parse_args()


def train_pretrained_model(
    name: str,
    cohort: chunkseg.Cohort,
    is_held_out: Callable[[chunkseg.Subject], bool],
    final_step_count: int,
    arguments: argparse.Namespace,
) -> None:
    """Train WORK/<name>-held-out without some subjects, then continue on all, and install the result.

    The held-out model is the one whose accuracy is reported. A repeated call resumes.
    """
    recipe = chunkseg.read_recipe(f"{name}-unet")
    options = {"workspace": arguments.work / "workspace", "scheduler": "threads", "gpu": arguments.gpu}
    held_out_directory, final_directory = (
        arguments.work / f"{name}-held-out",
        arguments.work / f"{name}-final",
    )
    training_cohort = cohort.subset(subject for subject in cohort if not is_held_out(subject))
    first_recipe = replace_schedule(recipe, "training", validation_fraction=0)
    print(
        chunkseg.train(
            training_cohort, first_recipe, held_out_directory, atlas=arguments.data / "icbm152", **options
        )
    )

    schedule = first_recipe.network_pass.network.training
    changes = vars(schedule) | {"steps": final_step_count, "learning_rate": schedule.learning_rate / 2}
    final_recipe = replace_schedule(recipe, "fine_tuning", **changes)
    print(chunkseg.train(cohort, final_recipe, final_directory, init=held_out_directory, **options))
    replace(chunkseg.Model.load(final_directory), recipe=recipe).save(PRETRAINED_DIRECTORY / name)
