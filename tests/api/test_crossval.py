import json
from dataclasses import replace

import pytest

import chunkseg
from chunkseg import Cohort, Subject, UsageError, read_cohort, read_recipe
from chunkseg.cli import main
from chunkseg.evaluation.shared_features import THUMBNAIL_COUNT
from chunkseg.features import Moments, Neighbours, Values
from chunkseg.io import write_image
from chunkseg.io.csv_tables import read_table
from chunkseg.phantoms import create_phantom

PRIOR = Values(("atlas.bone",))


@pytest.fixture(scope="module")
def slices(tmp_path_factory):
    """Axial slices of five phantoms with their skull masks. The last is used only as a substitute."""
    directory, subjects = tmp_path_factory.mktemp("slices"), []
    for seed in range(5):
        phantom = create_phantom(seed, 3.0, tumour=False, random_pose=False)
        scans = {column: str(directory / f"{seed}-{column}.nii.gz") for column in ("t1", "label")}
        for path, image in zip(scans.values(), (phantom.scans["t1"], phantom.skull), strict=True):
            write_image(path, image.crop((slice(48, 49), *image.grid.full_box[1:])))
        subjects.append(Subject(f"head-{seed}", scans, "AB"[seed % 2]))
    return subjects


def create_recipe(name, features, cleanup=None, seed=0, **classifier_settings):
    base = read_recipe("skull-svm")
    pass_config = base.passes[0].replace(
        features=features, classifier={"kind": "linear-svm", "threshold": "mcc"} | classifier_settings
    )
    return base.replace(name=name, passes=[pass_config], cleanup=cleanup or {}, seed=seed)


def run_crossval(subjects, recipes, output_directory, **options):
    return chunkseg.crossval(
        Cohort(tuple(subjects)),
        recipes,
        output_directory,
        **{"folds": "site", "scheduler": "threads"} | options,
    )


def get_scores(results, subject=None):
    return [
        {column: cell for column, cell in row.items() if column not in ("status", "reason")}
        for row in results
        if subject in (None, row["subject"])
    ]


def test_training_never_uses_test_subject(slices, tmp_path):
    """Subjects 0 and 2 share a test fold. If training used them, replacing 2 would change 0's score."""
    features = [PRIOR, Neighbours(("t1",)), Moments(("t1",))]
    tuned = {"select": 0.01, "search": {"C": [0.01, 1]}}
    recipes = [
        create_recipe("shared", features, **tuned),
        create_recipe("other", [PRIOR]),
        create_recipe("alone", features, seed=1, **tuned),
    ]
    recipes += ["skull-best-prior", "skull-morphology"]
    before = run_crossval(slices[:4], recipes, tmp_path / "before")
    swapped = [*slices[:2], replace(slices[2], scans=slices[4].scans), slices[3]]
    after = run_crossval(swapped, recipes, tmp_path / "after")
    assert not before.failed and not after.failed
    assert get_scores(before, "head-0") == get_scores(after, "head-0")
    assert before.choices[0] == after.choices[0]
    # The positive control: the models that score subject 1 were trained on subject 2.
    assert all(
        old != new
        for old, new in zip(get_scores(before, "head-1")[:4], get_scores(after, "head-1"), strict=False)
    )
    assert before.mean("mcc", recipe="skull-best-prior") > before.mean("mcc", recipe="other") > 0.6
    assert before.mean("mcc", recipe="skull-morphology") > 0.4


def test_shared_features_give_same_scores_as_separate_runs(slices, tmp_path):
    neighbours, moments = Neighbours(("t1",), (3.0,)), Moments(("t1",), 3.0)
    recipes = [
        create_recipe("median", [moments, PRIOR], {"median_passes": 2, "largest_only": True}),
        create_recipe("markov", [PRIOR, neighbours], {"markov_beta": 1}),
        create_recipe("selected", [neighbours, moments, PRIOR], select=0.01),
        create_recipe("rbf", [neighbours, PRIOR], kind="rbf-svm"),
    ]
    shared_results = run_crossval(
        slices[:4], recipes, tmp_path / "out", workspace=tmp_path / "workspace", chunk=100
    )
    separate_results = [run_crossval(slices[:4], recipe, tmp_path / "out") for recipe in recipes]
    assert get_scores(shared_results) == [row for results in separate_results for row in get_scores(results)]
    assert len({row["dice"] for row in shared_results}) == 16
    assert not list((tmp_path / "workspace").glob("**/volumes/shared-evaluation-*/*"))
    assert len(list((tmp_path / "workspace").glob("**/volumes/labels-*/*"))) == THUMBNAIL_COUNT * 4


def test_command_writes_scores_summaries_plots_and_renderings(
    training_cohorts, coarse_recipes, tmp_path, capsys
):
    (tmp_path / "set.toml").write_text(
        f"extends = {json.dumps(str(coarse_recipes['skull']))}\n"
        'features.prior = { kind = "values", channels = ["atlas.bone"] }\n'
        'features.t1 = { kind = "neighbours", channels = ["t1"], distances_mm = [4] }\n'
        'feature_sets = { prior = ["prior"], both = ["prior", "t1"] }'
    )
    output_directory = tmp_path / "out"
    command = [
        "crossval",
        training_cohorts["skull"],
        "--recipe",
        tmp_path / "set.toml",
        "-o",
        output_directory,
    ]
    assert main([*map(str, command), "--folds", "2", "--workers", "1"]) == 0
    assert "both   Dice 0." in capsys.readouterr().out
    rows = read_table(output_directory / "scores.csv")
    assert list(rows[0])[:4] == ["recipe", "subject", "site", "dice"]
    assert [(row["recipe"], row["subject"]) for row in rows] == [
        (name, f"head-{seed}") for name in ("prior", "both") for seed in range(4)
    ]
    assert [row["site"] for row in read_table(output_directory / "summary.csv")] == [
        "(all)",
        "(all)",
        "A",
        "A",
        "B",
        "B",
    ]
    assert float(read_table(output_directory / "pairs.csv")[0]["difference"]) < 0
    assert {row["trained_on"] for row in read_table(output_directory / "folds.csv")} == {"2"}
    assert sorted(path.stem for path in output_directory.glob("*.png")) == [
        "dice",
        "distances",
        "jaccard",
        "mcc",
    ]
    assert "both at its worst" in (output_directory / "report.html").read_text()


@pytest.mark.parametrize("recipe_count", [1, 2])
def test_failed_subject_is_isolated_and_never_raises_mean(slices, tmp_path, recipe_count):
    no_scan = Subject("no-scan", slices[4].scans | {"t1": str(tmp_path / "missing.nii")}, "A")
    no_truth = Subject("no-truth", {"t1": slices[4].scans["t1"]}, "B")
    recipes = [create_recipe(name, [PRIOR]) for name in "ab"[:recipe_count]]
    results = run_crossval([*slices[:4], no_scan, no_truth], recipes, tmp_path / "out")
    assert {row["subject"]: row["dice"] for row in results.failed} == {"no-scan": 0, "no-truth": None}
    assert (results.overall[0]["patients"], results.overall[0]["failed"]) == (5, 2)
    assert {row["left_out"].split(":")[0] for row in results.choices} == {"no-scan", "no-truth"}
    assert {row["trained_on"] for row in results.choices} == {2}, results.choices


def test_split_summarises_only_test_patients(slices, tmp_path):
    results = run_crossval(slices[:4], create_recipe("prior", [PRIOR]), tmp_path, folds="split")
    assert sorted(row["fold"] for row in results) == ["test", "validation"]
    assert results.overall[0]["dice"] == results.mean("dice", fold="test")


def test_atlas_built_from_test_subject_is_rejected(training_cohorts, skull_model, slices, tmp_path):
    chunkseg.atlas(Cohort(tuple(slices[:2])), tmp_path / "atlas", scheduler="threads")
    for cohort, atlas in (
        (slices, tmp_path / "atlas"),
        (read_cohort(training_cohorts["skull"]), skull_model / "atlas"),
    ):
        with pytest.raises(UsageError, match="The atlas was built from"):
            run_crossval(cohort, "skull-svm", tmp_path / "out", atlas=atlas)


def test_directory_with_other_files_is_rejected(slices, tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(UsageError, match="not chunkseg's"):
        run_crossval(slices, "skull-svm", tmp_path)


def test_merged_classes_get_no_score(training_cohorts, tmp_path):
    recipe = read_recipe("tumour")
    pass_config = recipe.passes[0].replace(
        spacing_mm=4, features=[Values(("t1", "t1c", "t2", "flair"))], classifier={"kind": "boosted-trees"}
    )
    recipe = recipe.replace(passes=[pass_config], optional=["t1c"], copies=0)
    first, *others = read_cohort(training_cohorts["tumour"])
    without_t1c = replace(
        first, scans={column: path for column, path in first.scans.items() if column != "t1c"}
    )

    results = run_crossval([without_t1c, *others], recipe, tmp_path, folds="site", labels="chunkseg")

    row, *other_rows = results
    assert (row["dice_enhancing"], row["dice_necrosis"], row["hd95_mm_enhancing"]) == (None, None, None)
    assert row["dice_core"] is not None and row["dice"] > 0.5
    expected_mean = sum(row["dice_enhancing"] for row in other_rows) / len(other_rows)
    assert results.overall[0]["dice_enhancing"] == pytest.approx(expected_mean)
