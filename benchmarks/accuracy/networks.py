"""Accuracy of a skull or tumour model on the real patients that it was not trained on.

python -m benchmarks.accuracy.networks DATA CORPUS WORK MODEL [--sequences t1,t1c,t2 ...]
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import chunkseg
from benchmarks.cohorts import read_gliomas, read_head_pairs
from chunkseg.io import read_image

COLUMNS = {
    "skull": ("dice", "mcc", "within_3mm", "error_hu"),
    "tumour": ("dice", "dice_core", "dice_enhancing", "jaccard"),
}


def compute_hounsfield_error(subject: chunkseg.Subject, export_directory: Path) -> float:
    """Return the mean absolute difference between the exported pseudo-CT and the CT, inside the mask."""
    ct, mask = (read_image(subject.scans[column]).array for column in ("ct", "mask"))
    pseudo_ct = read_image(export_directory / subject.directory_name / "pseudo-ct.nii.gz").array
    return float(np.abs(pseudo_ct - ct.astype(np.float32))[mask > 0].mean())


def score_cohort(
    cohort: chunkseg.Cohort, model: chunkseg.Model, directory: Path, workspace: Path
) -> list[dict]:
    options = {"workspace": workspace, "scheduler": "threads"}
    results = chunkseg.segment(cohort, model, directory, **options)
    rows = list(chunkseg.evaluate(results, cohort, **options))
    if model.recipe.target.anatomy == "skull":
        export = chunkseg.export(
            results, "pseudo-ct", f"{directory}-pseudo-ct", include_flagged=True, **options
        )
        for row, subject in zip(rows, cohort, strict=True):
            row["error_hu"] = compute_hounsfield_error(subject, export.path)
    return rows


def print_means(title: str, rows: Sequence[dict], columns: Sequence[str]) -> None:
    print(f"\n{title}\n{'site':14}{'n':>4}{'ok':>4}" + "".join(f"{column:>16}" for column in columns))
    for site in ["all", *sorted({row["site"] for row in rows})]:
        site_rows = [row for row in rows if site in ("all", row["site"])]
        means = np.array([[row.get(column) for column in columns] for row in site_rows], float).mean(axis=0)
        ok_count = sum(row["status"] == "ok" for row in site_rows)
        print(f"{site:14}{len(site_rows):4}{ok_count:4}" + "".join(f"{mean:16.3f}" for mean in means))
    worst_rows = sorted(rows, key=lambda row: row["dice"])[:3]
    print("worst:", ", ".join(f"{row['subject']} {row['dice']:.2f} {row['status']}" for row in worst_rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "corpus", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("model")
    parser.add_argument("--sequences", nargs="+", default=["t1,t1c,t2,flair"], help="the subsets to score")
    arguments = parser.parse_args()
    model = chunkseg.Model.load(arguments.model)
    anatomy = model.recipe.target.anatomy
    cohort = (
        read_head_pairs(arguments.corpus)
        if anatomy == "skull"
        else read_gliomas(arguments.data, arguments.corpus)
    )
    seen_names = model.find_training_subjects([subject.name for subject in cohort])
    if not (unseen := [subject for subject in cohort if subject.name not in seen_names]):
        parser.error("the model was trained on every patient. Give a held-out model from scripts/.")
    for sequences in arguments.sequences:
        columns = {*sequences.split(","), "label", "ct", "mask"}
        subjects = [
            replace(
                subject, scans={name: source for name, source in subject.scans.items() if name in columns}
            )
            for subject in unseen
        ]
        directory = arguments.work / f"{anatomy}-{model.key[:8]}-{sequences.replace(',', '-')}"
        rows = score_cohort(cohort.subset(subjects), model, directory, arguments.work / "workspace")
        print_means(", ".join(sorted(columns & set(model.recipe.modalities))), rows, COLUMNS[anatomy])


if __name__ == "__main__":
    main()
