"""A pseudo-CT as NIfTI and optionally as DICOM, for dose calculation."""

from pathlib import Path

import numpy as np

from chunkseg.execution.context import ExecutionContext
from chunkseg.exporters.skull_atlas import load_skull_model, register_to_skull_atlas
from chunkseg.exporters.subject import ExportSubject
from chunkseg.geometry import IDENTITY, Image
from chunkseg.inference.passes import create_predictors
from chunkseg.io import read_image, write_image
from chunkseg.outputs.results_directory import HOUNSFIELD_FILE, LABELS_FILE
from chunkseg.pipeline import predict_passes
from chunkseg.postprocessing.hounsfield_map import read_hounsfield_slabs
from chunkseg.storage.volume import Volume

# Beyond these limits a CT value contradicts the label, and is replaced by the typical value.
MIN_BONE_HU, TYPICAL_BONE_HU = 150, 700
MAX_SOFT_TISSUE_HU, TYPICAL_SOFT_TISSUE_HU = 450, 30


def collect_inputs(context: ExecutionContext, export: ExportSubject) -> tuple[Volume | None]:
    """Predict CT values with the pretrained skull model, unless the results have their own."""
    if (export.results_directory / HOUNSFIELD_FILE).is_file():
        return (None,)
    model, registered = load_skull_model(), register_to_skull_atlas(context, export)
    predictors = create_predictors(context, model, model.recipe.modalities)
    return (predict_passes(context, registered, model.recipe, model.atlas, predictors).hounsfield,)


def compute_pseudo_ct(export: ExportSubject, predicted: Volume | None) -> Image:
    """Return the network's CT values, made to agree with the labels and so with any manual correction.

    Parameters
    ----------
    export : ExportSubject
        Provides the labels, and the CT values if `predicted` is None.
    predicted : Volume or None
        The result of `collect_inputs`.

    Returns
    -------
    Image of int16
        Hounsfield units on the T1's grid.
    """
    if predicted is None:
        pseudo_ct = read_image(export.results_directory / HOUNSFIELD_FILE)
        labels = export.read_labels(pseudo_ct.grid)
    else:
        labels = export.read_labels()
        slabs = read_hounsfield_slabs(predicted, labels.grid, IDENTITY)
        pseudo_ct = labels.with_array(np.concatenate(list(slabs)))
    is_bone, hounsfield = labels.array > 0, pseudo_ct.array
    hounsfield[is_bone & (hounsfield < MIN_BONE_HU)] = TYPICAL_BONE_HU
    hounsfield[~is_bone & (hounsfield > MAX_SOFT_TISSUE_HU)] = TYPICAL_SOFT_TISSUE_HU
    return pseudo_ct


def write_files(directory: Path, export: ExportSubject, predicted: Volume | None) -> None:
    """Write ``<subject>/pseudo-ct.nii.gz`` below `directory`, and a DICOM series if `export` requests one."""
    subject_directory = directory / export.subject.directory_name
    pseudo_ct = compute_pseudo_ct(export, predicted)
    write_image(
        subject_directory / "pseudo-ct.nii.gz", pseudo_ct, reference=export.results_directory / LABELS_FILE
    )
    if export.options.dicom:
        from chunkseg.exporters.dicom.ct import write_series

        write_series(subject_directory / "pseudo-ct", export, pseudo_ct)
