"""The cohorts of real scans, and the subjects that the held-out models do not train on."""

from dataclasses import replace
from pathlib import Path

import chunkseg

# Every eighth patient of each centre.
HELD_OUT_HEADS = """
    1BA032 1BA100 1BA159 1BA227 1BA292 1BA368 1BB008 1BB039 1BB066
    1BB091 1BB151 1BB200 1BC009 1BC027 1BC047 1BC063 1BC076 1BC090
""".split()  # noqa: SIM905
HELD_OUT_GLIOMA_SITES = ("BraTS-Africa", "BraTS-TCGA")
SITE_BY_NAME_PART = {"-SSA-": "BraTS-Africa", "_TCIA": "BraTS-TCGA"}
MODEL_LABELLED_SITE = "model-labelled"
# These pairs of cases may be one patient each.
PATIENT_BY_SUBJECT = {
    "BraTS-SSA-00121-000": "BraTS-SSA-00115-000",
    "BraTS-GLI-01746-000": "BraTS-GLI-01729-000",
}


def read_head_pairs(corpus_directory: Path) -> chunkseg.Cohort:
    """Return the T1 and CT pairs, each with its mask and its centre as the site."""
    return chunkseg.read_cohort(corpus_directory / "pairs")


def read_gliomas(
    data_directory: Path, corpus_directory: Path, include_model_labelled: bool = False
) -> chunkseg.Cohort:
    """Return the gliomas that raters labelled, by site. Never score the model-labelled ones."""
    site_by_directory = {data_directory / "tumour": "BraTS-2021", corpus_directory / "gliomas": "BraTS-2021"}
    if include_model_labelled:
        site_by_directory[corpus_directory / "gliomas-model-labelled"] = MODEL_LABELLED_SITE
    subjects = []
    for directory, default_site in site_by_directory.items():
        for subject in chunkseg.read_cohort(directory):
            site = next(
                (site for part, site in SITE_BY_NAME_PART.items() if part in subject.name), default_site
            )
            subjects.append(
                replace(subject, site=site, patient=PATIENT_BY_SUBJECT.get(subject.name, subject.name))
            )
    return chunkseg.Cohort(tuple(subjects), labels="brats2021")


def is_held_out_head(subject: chunkseg.Subject) -> bool:
    return subject.name in HELD_OUT_HEADS


def is_held_out_glioma(subject: chunkseg.Subject) -> bool:
    return subject.site in HELD_OUT_GLIOMA_SITES
