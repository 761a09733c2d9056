"""Phantoms as NIfTI files, with the cohort tables that list them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from chunkseg.cohorts import Cohort, Subject
from chunkseg.io import write_image
from chunkseg.phantoms.head import SEQUENCES, create_phantom

TABLE_COLUMNS = {"skull": ("t1", "ct"), "tumour": (*SEQUENCES, "label")}
SITES = ("A", "B")


def write_phantom_cohort(directory: Path, seeds: Iterable[int], spacing_mm: float) -> dict[str, Path]:
    """Write one phantom per seed, and a cohort table for each segmentation target.

    Parameters
    ----------
    directory : Path
        Receives the tables, and the images as ``head-<seed>/<column>.nii.gz``.
    seeds : iterable of int
        Even seeds belong to site A, and odd seeds to site B.
    spacing_mm : float
        Isotropic voxel size.

    Returns
    -------
    dict of str to Path
        The tables ``"skull"`` (T1 and CT) and ``"tumour"`` (four MR sequences and a label map).
    """
    subject_directories = {seed: directory.absolute() / f"head-{seed}" for seed in seeds}
    for seed, subject_directory in subject_directories.items():
        phantom = create_phantom(seed, spacing_mm)
        for modality, scan in phantom.scans.items():
            rounded = scan.with_array(np.rint(scan.array).astype(np.int16))
            write_image(subject_directory / f"{modality}.nii.gz", rounded)
        write_image(subject_directory / "label.nii.gz", phantom.tumour)

    table_paths = {target: directory / f"{target}.csv" for target in TABLE_COLUMNS}
    for target, columns in TABLE_COLUMNS.items():
        subjects = []
        for seed, subject_directory in subject_directories.items():
            scans = {column: str(subject_directory / f"{column}.nii.gz") for column in columns}
            subjects.append(Subject(subject_directory.name, scans, SITES[seed % len(SITES)]))
        label_scheme = "chunkseg" if "label" in columns else None
        Cohort(tuple(subjects), labels=label_scheme).write(table_paths[target])
    return table_paths
