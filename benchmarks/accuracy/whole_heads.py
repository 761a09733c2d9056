"""The pretrained skull model in 3D: python -m benchmarks.accuracy.whole_heads DATA WORK

Scores it against two label images that were drawn from MRI, and against itself on rigidly transformed heads.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import chunkseg
from chunkseg.geometry import Image, Transform
from chunkseg.geometry.resample import resample_to_array, resample_to_image
from chunkseg.io import read_image, write_image
from chunkseg.metrics import compute_dice

FORAMEN_MAGNUM_MM = -60  # in the MNI space of both label images
LABELS_BY_SCAN = {
    "heads/colin27.nii.gz": ("heads/colin27_skull.nii.gz", lambda labels: labels > 0),
    "icbm152/t1.nii.gz": ("heads/icbm152_tissues.nii.gz", lambda labels: np.rint(labels) == 4),
}
HEADS = ("colin27", "gamma-knife", "mne-ecog", "niivue", "rire")


def compute_mask_dice(predicted_mask: np.ndarray, true_mask: np.ndarray) -> float:
    true_positives = (predicted_mask & true_mask).sum()
    false_positives, false_negatives = predicted_mask.sum() - true_positives, true_mask.sum() - true_positives
    return float(compute_dice(true_positives, false_positives, false_negatives))


def segment_skull(path: Path, work_directory: Path) -> Image:
    output_directory = work_directory / path.name.split(".")[0]
    (row,) = chunkseg.segment({"t1": path}, "skull", output_directory)
    print({name: round(value, 2) if isinstance(value, float) else value for name, value in row.items()})
    return read_image(output_directory / row["labels"])


def score_against_labels(data_directory: Path, work_directory: Path) -> None:
    for scan, (labels_path, is_bone) in LABELS_BY_SCAN.items():
        prediction = segment_skull(data_directory / scan, work_directory)
        grid = prediction.grid.to_canonical()
        predicted_mask = resample_to_array(prediction, grid, order=0) > 0
        true_mask = is_bone(resample_to_array(read_image(data_directory / labels_path), grid, order=0))
        z_mm = grid.origin[2] + grid.spacing[0] * np.arange(len(predicted_mask))
        vertex_mm = z_mm[true_mask.sum(axis=(1, 2)) > 50].max()
        scores = [
            compute_mask_dice(predicted_mask[z_mm > min_z_mm], true_mask[z_mm > min_z_mm])
            for min_z_mm in (FORAMEN_MAGNUM_MM, vertex_mm - 80)
        ]
        print(f"{scan}: Dice {scores[0]:.3f} above the foramen magnum, {scores[1]:.3f} in the top 80 mm")


def score_pose_invariance(data_directory: Path, work_directory: Path) -> None:
    """Compare each head with a copy at 35° of pitch, 8° of yaw and a distant origin, resampled to 1 mm."""
    for name in HEADS:
        head = read_image(path := data_directory / "heads" / f"{name}.nii.gz")
        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_euler("xz", [35, 8], degrees=True).as_matrix()
        grid = head.grid.from_spacing((256, 256, 256), 1.0, (300, -500, 900))
        matrix[:3, 3] = head.grid.centre - matrix[:3, :3] @ grid.centre
        write_image(work_directory / "copy.nii", resample_to_image(head, grid, Transform(matrix)))
        prediction = segment_skull(path, work_directory)
        copy_prediction = segment_skull(work_directory / "copy.nii", work_directory)
        resampled_prediction = resample_to_array(
            copy_prediction, prediction.grid, Transform(matrix).inverse()
        )
        dice = compute_mask_dice(prediction.array > 0, resampled_prediction > 0.5)
        print(f"{name}: Dice {dice:.3f} with its transformed copy")


if __name__ == "__main__":
    score_against_labels(*map(Path, sys.argv[1:]))
    score_pose_invariance(*map(Path, sys.argv[1:]))
