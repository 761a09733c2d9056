"""Surfaces for MNE's boundary-element model, in the layout and the coordinates of a FreeSurfer subject."""

from pathlib import Path

import nibabel
import numpy as np
from isal import igzip
from nibabel.freesurfer import write_geometry
from nibabel.freesurfer.mghformat import MGHHeader, MGHImage

from chunkseg.errors import SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.exporters.bem.surfaces import find_bem_surfaces
from chunkseg.exporters.skull_atlas import load_skull_model, register_to_skull_atlas
from chunkseg.exporters.subject import ExportSubject
from chunkseg.geometry import Grid
from chunkseg.geometry.grid import apply_matrix
from chunkseg.geometry.resample import downsample_image, resample_to_array
from chunkseg.io import read_image
from chunkseg.io.scan import RAS_TO_LPS
from chunkseg.preprocessing.alignment import RegisteredSubject
from chunkseg.preprocessing.contrast_descriptors import compute_template_correlation

T1_PATH = Path("mri", "T1.mgz")
# FreeSurfer's conformed grid has 256 voxels of 1 mm along axes that run left, inferior and anterior.
CONFORMED_SHAPE = (256, 256, 256)
CONFORMED_DIRECTIONS_RAS = np.array([[-1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
CONFORMED_INTENSITY_SCALE = 90  # maps the normalised white matter to about 110, as in FreeSurfer
CHECK_SPACING_MM = 4.0
HEAD_INTENSITY_THRESHOLD = 0.2
MIN_T1_CORRELATION = 0.5


def collect_inputs(context: ExecutionContext, export: ExportSubject) -> tuple[RegisteredSubject]:
    """Register the T1 of `export`, for `write_files`."""
    return (register_to_skull_atlas(context, export),)


def write_files(directory: Path, export: ExportSubject, registered: RegisteredSubject) -> None:
    """Write ``<subject>/bem/*.surf`` below `directory`, and ``mri/T1.mgz`` unless the export has one."""
    grid = registered.preprocessed.grid
    if len(grid.axes) < 3:
        raise SubjectError(f"the t1 is one slice (shape {grid.shape}). Use a T1 of the whole head.")
    surfaces = find_bem_surfaces(registered, load_skull_model().atlas, export.read_probability(grid))

    subject_directory = directory / export.subject.directory_name
    existing_t1_path = export.output_directory / export.subject.directory_name / T1_PATH
    if existing_t1_path.exists():
        _check_t1_alignment(existing_t1_path, registered)
        header = MGHImage.from_filename(existing_t1_path).header
    else:
        header = _write_conformed_t1(subject_directory / T1_PATH, registered)

    lps_to_surface_ras = header.get_vox2ras_tkr() @ header.get_ras2vox() @ RAS_TO_LPS
    (subject_directory / "bem").mkdir(parents=True)
    for name, vertices in surfaces.vertices.items():
        write_geometry(
            subject_directory / "bem" / f"{name}.surf",
            apply_matrix(lps_to_surface_ras, vertices),
            surfaces.triangles,
            create_stamp="chunkseg",  # the default contains the user's login name
            volume_info=_create_volume_info(header),
        )


def _create_volume_info(header: MGHHeader) -> dict[str, object]:
    """Create a surface file's footer, from which FreeView and nilearn recover scanner coordinates."""
    x_direction, y_direction, z_direction = header["Mdc"]
    return {
        "head": [2, 0, 20],  # FreeSurfer's tags for "not in scanner RAS", then "a volume geometry follows"
        "valid": "1  # volume info valid",
        "filename": f"../{T1_PATH.as_posix()}",
        "volume": header["dims"][:3],
        "voxelsize": header["delta"],
        "xras": x_direction,
        "yras": y_direction,
        "zras": z_direction,
        "cras": header["Pxyz_c"],
    }


def _write_conformed_t1(path: Path, registered: RegisteredSubject) -> MGHHeader:
    """Write the T1 on FreeSurfer's conformed grid, so that the surfaces also fit a later ``recon-all``."""
    scan_grid = registered.preprocessed.grid
    centre_ras = apply_matrix(RAS_TO_LPS, scan_grid.index_to_world(np.divide(scan_grid.shape, 2)))
    origin_ras = centre_ras - CONFORMED_DIRECTIONS_RAS @ np.divide(CONFORMED_SHAPE, 2)
    affine_ras = nibabel.affines.from_matvec(CONFORMED_DIRECTIONS_RAS, origin_ras)
    conformed_grid = Grid(CONFORMED_SHAPE, RAS_TO_LPS @ affine_ras[:, [2, 1, 0, 3]])

    intensities = registered.preprocessed.reference_scan.resample_to_grid(conformed_grid, fill_value=0)
    intensities *= CONFORMED_INTENSITY_SCALE * registered.registration.normalisations["t1"].scale
    np.clip(intensities, 0, 255, out=intensities)
    image = MGHImage(intensities.astype(np.uint8).T, affine_ras)
    path.parent.mkdir(parents=True)
    path.write_bytes(igzip.compress(image.to_bytes(), 1, mtime=0))
    return image.header


def _check_t1_alignment(path: Path, registered: RegisteredSubject) -> None:
    """Raise `SubjectError` unless the image at `path` shows the head where the segmented scan does."""
    segmented = downsample_image(registered.preprocessed.reference_scan.load_coarse_image(), CHECK_SPACING_MM)
    existing = downsample_image(read_image(path), CHECK_SPACING_MM)
    intensities = resample_to_array(existing, segmented.grid, fill_value=np.nan)
    head_mask = segmented.array > HEAD_INTENSITY_THRESHOLD
    intensities /= max(float(np.median(np.nan_to_num(intensities[head_mask]))), 1e-6)
    correlation = compute_template_correlation(intensities, segmented.array, HEAD_INTENSITY_THRESHOLD)
    if correlation < MIN_T1_CORRELATION:
        raise SubjectError(
            f"the subject's existing {T1_PATH.as_posix()} is not aligned with the segmented t1 (correlation "
            f"{correlation:.2f}, minimum {MIN_T1_CORRELATION}). Segment that file instead."
        )
