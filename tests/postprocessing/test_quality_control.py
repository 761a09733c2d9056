from dataclasses import replace

import pytest

import chunkseg
from chunkseg.execution.context import open_context
from chunkseg.pipeline import preprocess_subject
from chunkseg.postprocessing.quality_control import find_quality_warnings


@pytest.mark.parametrize(
    ("metric", "accepted_value", "flagged_value", "expected_warning"),
    [
        ("alignment", 0.76, 0.74, "template poorly"),
        ("coverage", 0.51, 0.49, "covers only"),
        ("plausibility", 0.46, 0.44, "unlike the atlas"),
        ("uncertainty", 0.29, 0.31, "unsure"),
    ],
)
def test_metric_beyond_documented_limit_gives_warning(
    skull_model, held_out_cohorts, metric, accepted_value, flagged_value, expected_warning
):
    model, subject = (
        chunkseg.Model.load(skull_model),
        chunkseg.read_cohort(held_out_cohorts["skull"]).subjects[0],
    )
    with open_context(1) as context:
        registered = preprocess_subject(context, subject, model.recipe, model.atlas)

    def get_warnings(value):
        metrics = {"alignment": 1, "coverage": 1, "plausibility": 1, "uncertainty": 0} | {metric: value}
        alignment = metrics["alignment"] * model.training_statistics["alignment"][0]
        modified = replace(registered, registration=replace(registered.registration, alignment=alignment))
        return "; ".join(find_quality_warnings(modified, model, metrics, has_foreground=True))

    assert not get_warnings(accepted_value)
    assert expected_warning in get_warnings(flagged_value)
