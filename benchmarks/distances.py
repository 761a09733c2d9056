"""Distance metrics on real masks, on one thread.

The peers get the masks' common box and need only two distance transforms, as chunkseg does. They compute only
the distances, while chunkseg's time includes all its other metrics.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.metrics import compute_metrics

SPACING_MM = (1.0, 1.0, 1.0)
# Maps a mask to its surface, and to every voxel's distance from that surface.
DistanceTransform = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def measure_rows(data_directory: Path) -> list[BenchmarkRow]:
    rows = []
    for task, predicted_mask, true_mask in iterate_mask_pairs(data_directory):
        metrics = compute_metrics(predicted_mask, true_mask, SPACING_MM)
        chunkseg_s = measure_seconds(partial(compute_metrics, predicted_mask, true_mask, SPACING_MM), 5)
        for name, transform in ("SciPy", transform_with_scipy), ("SimpleITK", transform_with_simpleitk):
            run_peer = partial(compute_peer_metrics, predicted_mask, true_mask, transform)
            expected = [metrics[key] for key in ("rms_mm", "within_3mm", "hd95_mm")]
            np.testing.assert_allclose(run_peer(), expected, rtol=1e-5)
            note = f"Dice {metrics['dice']:.2f}, HD95 {metrics['hd95_mm']:.1f} mm"
            rows.append(
                BenchmarkRow(f"Distances, {task}", name, chunkseg_s, measure_seconds(run_peer, 2), 3, note)
            )
    return rows


def iterate_mask_pairs(data_directory: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    tumours = [read_mask(path) for path in sorted(data_directory.glob("tumour/*/*_seg.nii.gz"))[:2]]
    skull = read_mask(min(data_directory.glob("skulls/*.nii.gz")))
    yield "a tumour and a shifted copy", np.roll(tumours[0], (2, 3, 1), (0, 1, 2)), tumours[0]
    yield "two patients' tumours", tumours[1], tumours[0]
    yield "a skull and a shifted copy", np.roll(skull, (2, 3, 1), (0, 1, 2)), skull


def read_mask(path: Path) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(nibabel.load(path).dataobj).T > 0)


def compute_peer_metrics(
    predicted_mask: np.ndarray, true_mask: np.ndarray, transform: DistanceTransform
) -> list[float]:
    box = ndimage.find_objects((predicted_mask | true_mask).view(np.uint8))[0]
    predicted_mask, true_mask = np.pad(predicted_mask[box], 1), np.pad(true_mask[box], 1)
    predicted_surface, to_prediction_mm = transform(predicted_mask)
    true_surface, to_truth_mm = transform(true_mask)
    false_positive_mm = to_truth_mm[predicted_mask & ~true_mask]
    false_negative_mm = to_prediction_mm[true_mask & ~predicted_mask]
    mean_squares = (
        np.square(false_positive_mm).sum() / predicted_mask.sum(),
        np.square(false_negative_mm).sum() / true_mask.sum(),
    )
    return [
        np.sqrt(np.mean(mean_squares)),
        1 - np.count_nonzero(false_negative_mm >= 3) / true_mask.sum(),
        max(
            np.percentile(to_truth_mm[predicted_surface], 95),
            np.percentile(to_prediction_mm[true_surface], 95),
        ),
    ]


def transform_with_scipy(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    surface = mask ^ ndimage.binary_erosion(mask)
    return surface, ndimage.distance_transform_edt(~surface, SPACING_MM)


def transform_with_simpleitk(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    contour_filter = sitk.BinaryContourImageFilter()
    distance_filter = sitk.SignedMaurerDistanceMapImageFilter()
    for image_filter in contour_filter, distance_filter:
        image_filter.SetNumberOfThreads(1)
        image_filter.SetNumberOfWorkUnits(1)
    distance_filter.SquaredDistanceOff()
    surface = contour_filter.Execute(sitk.GetImageFromArray(mask.view(np.uint8)))
    distances = sitk.GetArrayFromImage(distance_filter.Execute(surface))
    return sitk.GetArrayFromImage(surface).view(bool), np.maximum(distances, 0)


if __name__ == "__main__":
    run_benchmark(measure_rows)
