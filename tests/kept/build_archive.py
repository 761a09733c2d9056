"""Build the archive of what a release stores: models, atlases, results, exports and a workspace.

Run this once for each release that changes a format, with that release installed, and never rebuild the file:

    python tests/kept/build_archive.py tests/kept/format-N.tar.xz

The archive also holds the inputs, which are phantoms, and under `expected/` the release's outputs for them.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

import chunkseg

ROOT_PLACEHOLDER = "@ARCHIVE_ROOT@"
RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
VOLUME_ATLAS_ARCHIVE = Path(__file__).parent / "0.1.0.zip"
MODALITIES = ("t1", "t1c", "t2", "flair")
INTENSITY_LEVELS = 32

# Each model segments the cohort of this name.
MODEL_COHORTS = {
    "skull": "skull-single",
    "skull-svm": "skull-single",
    "skull-foreign": "skull-single",
    "tumour": "tumour",
    "tumour-svm": "tumour-single",
}
COHORT_TABLES = {
    # In order: `ok`, `ok` but a training subject of the models, `check`, `failed`.
    "skull": """subject,site,t1,ct
        unseen,A,t1.nii,ct.nii
        head-0,B,t1.nii,ct.nii
        cropped,A,t1-cropped.nii,ct.nii
        no-t1,B,,ct.nii""",
    "skull-single": """subject,site,t1,ct
        unseen,A,t1.nii,ct.nii""",
    "tumour": """subject,t1,t1c,t2,flair,label,label_scheme
        unseen,t1.nii,t1c.nii,t2.nii,flair.nii,label.nii,chunkseg
        no-t1c,t1.nii,,t2.nii,flair.nii,label.nii,chunkseg
        no-flair,t1.nii,t1c.nii,t2.nii,,label.nii,chunkseg""",
    "tumour-single": """subject,t1,t1c,t2
        unseen,t1.nii,t1c.nii,t2.nii""",
    "slice": """subject,t1
        unseen,t1-slice.nii""",
    "noise": """subject,t1
        noise,noise-slice.nii""",
    "stripped": """subject,t1
        unseen,t1-stripped.nii""",
    "ingested": """subject,t1,t2,label
        gradient,gradient-int16.nii,gradient-float32.nii,gradient-labels.nii""",
}
# Each atlas is extended with the cohort of this name.
ATLAS_COHORTS = {"volume": "skull-single", "slice": "slice", "template": "stripped"}
# Each results directory is from the model and the cohort of its name.
RESULTS_NAMES = ("skull", "tumour")


def downsample_phantom(source_path, target_path):
    """Halve the resolution, to 4 mm, and quantise the intensities so that the file compresses well."""
    image = nibabel.load(source_path)
    array = np.asarray(image.dataobj)
    blocks = array.reshape(*(size for length in array.shape for size in (length // 2, 2)))
    means = blocks.mean(axis=(1, 3, 5))
    if source_path.name == "label.nii.gz":
        array = array[::2, ::2, ::2]
    elif source_path.name == "ct.nii.gz":
        array = (np.rint(means / 200) * 200).astype(np.int16)
    else:
        levels = np.rint(means * INTENSITY_LEVELS / means.max())
        array = np.where(levels > 2, levels * 7, 0).astype(np.uint8)
    affine = image.affine @ nibabel.affines.from_matvec(2 * np.eye(3), [0.5, 0.5, 0.5])
    target_path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, affine), target_path)


def extract_axial_slice(image):
    index = image.shape[2] * 5 // 8
    return image.slicer[:, :, index : index + 1]


def write_training_cohorts(demo_directory, directory):
    """Write 4 mm phantoms and the tables `skull.csv`, `tumour.csv`, `t1.csv` and `slice.csv`."""
    for path in demo_directory.glob("training/*/*.nii.gz"):
        downsample_phantom(path, directory / path.parent.name / path.name)
    for path in demo_directory.glob("training/*.csv"):
        shutil.copy(path, directory)
    names = sorted(path.name for path in directory.glob("head-*"))
    for name in names:
        t1_slice = extract_axial_slice(nibabel.load(directory / name / "t1.nii.gz"))
        nibabel.save(t1_slice, directory / name / "slice.nii.gz")
    for stem in ("t1", "slice"):
        rows = "".join(f"{name},{name}/{stem}.nii.gz\n" for name in names)
        (directory / f"{stem}.csv").write_text(f"subject,t1\n{rows}")


def write_inputs(demo_directory, directory):
    """Write the scans and tables of `COHORT_TABLES`."""
    for path in demo_directory.glob("unseen/head-4/*.nii.gz"):
        downsample_phantom(path, directory / path.stem)  # xz compresses .nii better than gzip does
    t1 = nibabel.load(directory / "t1.nii")
    t1_array, t1_slice = np.asarray(t1.dataobj), extract_axial_slice(t1)
    noise = np.random.default_rng(0).integers(1, 8, t1_slice.shape, np.uint8) * 28
    # Eroding the bright tissue detaches the brain, which is the largest component, from the scalp.
    components, _ = ndimage.label(ndimage.binary_erosion(t1_array > 0.3 * t1_array.max(), iterations=2))
    largest = np.bincount(components[components > 0]).argmax()
    brain_mask = ndimage.binary_fill_holes(ndimage.binary_dilation(components == largest, iterations=2))
    # An oblique 1 mm grid, whose store has two pyramid levels.
    gradient = np.arange(6 * 8 * 10, dtype=np.int16).reshape(6, 8, 10)
    oblique_affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.2, 0.3), [5, -7, 11])
    images = {
        "t1-cropped": t1.slicer[:, :, t1.shape[2] * 5 // 8 : t1.shape[2] * 6 // 8],
        "t1-slice": t1_slice,
        "t1-stripped": nibabel.Nifti1Image(t1_array * brain_mask, t1.affine),
        "noise-slice": nibabel.Nifti1Image(noise, t1_slice.affine),
        "gradient-int16": nibabel.Nifti1Image(gradient, oblique_affine),
        "gradient-float32": nibabel.Nifti1Image(gradient / np.float32(7), oblique_affine),
        "gradient-labels": nibabel.Nifti1Image((gradient % 3).astype(np.uint8), oblique_affine),
    }
    for stem, image in images.items():
        nibabel.save(image, directory / f"{stem}.nii")
    for name, table in COHORT_TABLES.items():
        (directory / f"{name}.csv").write_text("\n".join(table.split()) + "\n")


def copy_volumes(source_directory, target_directory):
    for path in source_directory.rglob("*.nii.gz"):
        target_path = target_directory / path.relative_to(source_directory)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target_path)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, default=float))


def build_models(root, scratch, options):
    """Train each model, and record its labels and probabilities for its cohort."""
    for anatomy in ("skull", "tumour"):
        cohort = scratch / "training" / f"{anatomy}.csv"
        chunkseg.atlas(cohort, scratch / f"{anatomy}-atlas", spacing_mm=10, **options)
    for name, cohort_name in MODEL_COHORTS.items():
        anatomy = name.partition("-")[0]
        model, results = root / "models" / name, scratch / "model-outputs" / name
        training_cohort, atlas = scratch / "training" / f"{anatomy}.csv", scratch / f"{anatomy}-atlas"
        chunkseg.train(training_cohort, RECIPE_DIRECTORY / f"{name}.toml", model, atlas=atlas, **options)
        chunkseg.segment(root / "inputs" / f"{cohort_name}.csv", model, results, **options)
        copy_volumes(results, root / "expected/models" / name)


def build_results(root, scratch, options):
    """Segment and export a cohort of each anatomy, and record the scores of a copy of the results."""
    for name in RESULTS_NAMES:
        cohort, results = root / "inputs" / f"{name}.csv", root / "results" / name
        chunkseg.segment(cohort, root / "models" / name, results, **options)
        chunkseg.export(results, "bids", root / "exports" / name, **options)
        scores = chunkseg.evaluate(shutil.copytree(results, scratch / "scored" / name), cohort, **options)
        write_json(root / "expected/scores" / f"{name}.json", scores.rows)
        manifest = results / "results.json"
        manifest.write_text(manifest.read_text().replace(str(root), ROOT_PLACEHOLDER))


def build_atlases(root, scratch, options):
    """Build an atlas of slices and one in a template's space, and record each atlas's extension.

    An atlas of volumes in its own space takes 2 MB, so all archives share the one in `VOLUME_ATLAS_ARCHIVE`.
    """
    chunkseg.atlas(scratch / "training/slice.csv", root / "atlases/slice", spacing_mm=8, **options)
    template = scratch / "template"
    template.mkdir()
    for role in ("t1", "brain_mask"):
        shutil.copy(scratch / "skull-atlas" / f"{role}.nii.gz", template)
    chunkseg.atlas(scratch / "training/t1.csv", root / "atlases/template", template=template, **options)

    extended = shutil.copytree(root / "atlases", scratch / "extended")
    shutil.unpack_archive(VOLUME_ATLAS_ARCHIVE, scratch / "0.1.0")
    shutil.copytree(scratch / "0.1.0/atlas", extended / "volume")
    for name, cohort_name in ATLAS_COHORTS.items():
        cohort = root / "inputs" / f"{cohort_name}.csv"
        results = chunkseg.atlas(cohort, extended / name, extend=True, **options)
        copy_volumes(extended / name, root / "expected/atlases" / name)
        write_json(root / "expected/atlases" / f"{name}.json", results.rows)


def build_workspace(root):
    """Ingest small scans of each kind and one phantom, and record the path of each store."""
    workspace, stores = root / "workspace", {}
    for cohort_name in ("ingested", "stripped"):
        cohort = root / "inputs" / f"{cohort_name}.csv"
        (row,) = chunkseg.ingest(cohort, workspace=workspace, scheduler="threads")
        stores[cohort_name] = {
            column: Path(row[column]).relative_to(workspace).as_posix()
            for column in (*MODALITIES, "label")
            if column in row
        }
    write_json(root / "expected/stores.json", stores)
    # A record names the workspace that wrote it. Readers ignore that path, so tests leave the placeholder.
    for record_path in workspace.rglob("*.npz"):
        arrays = dict(np.load(record_path))
        text = arrays["json"].tobytes().replace(bytes(root), ROOT_PLACEHOLDER.encode())
        np.savez(record_path, **arrays | {"json": np.frombuffer(text, np.uint8)})


def write_archive(root, scratch, archive_path):
    """Write the files below `root`, without owners or times. Refuse any file that names `scratch`."""
    # Sorting by file name puts duplicates next to each other, where xz finds them.
    paths = sorted((path for path in root.rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    if leaking_paths := [path for path in paths if str(scratch).encode() in path.read_bytes()]:
        raise RuntimeError(f"{leaking_paths[0]} contains the absolute path {scratch}")
    with tarfile.open(archive_path, "x:xz", preset=9) as archive:
        for path in paths:
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def build_archive(archive_path):
    with tempfile.TemporaryDirectory() as temporary_name:
        scratch = Path(temporary_name).resolve()
        root = scratch / "archive"
        options = {"workspace": scratch / "workspace", "scheduler": "threads"}
        chunkseg.demo(scratch / "demo")  # the only public source of phantoms
        write_training_cohorts(scratch / "demo", scratch / "training")
        write_inputs(scratch / "demo", root / "inputs")
        build_models(root, scratch, options)
        build_results(root, scratch, options)
        build_atlases(root, scratch, options)
        build_workspace(root)
        write_archive(root, scratch, archive_path)


if __name__ == "__main__":
    build_archive(Path(sys.argv[1]))
