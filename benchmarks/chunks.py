"""Chunked features against SciPy and dask-image, and the overhead of chunking against one whole array.

Requires dask-image.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from scipy import ndimage

import chunkseg
from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.execution.chunking import ChunkBounds, ChunkPlan, map_chunks
from chunkseg.execution.context import open_context
from chunkseg.execution.tasks import TaskSpec
from chunkseg.features import FEATURE_TYPES, Block, Voxels
from chunkseg.features.base import compute_features, compute_halo_voxels
from chunkseg.geometry import Box
from chunkseg.inference.channels import compute_channels
from chunkseg.inference.pass_plan import CHUNK_VOXELS, PassInputs, PassPlan
from chunkseg.inference.passes import create_predictor
from chunkseg.io import read_image
from chunkseg.pipeline import predict_passes, preprocess_subject

SIGMAS_MM = (1.0, 2.0, 4.0)
FEATURES = [FEATURE_TYPES[kind](("t1",), SIGMAS_MM) for kind in ("values", "deviation")]  # type: ignore[call-arg]


def measure_features(data_directory: Path, directory: str) -> BenchmarkRow:
    """Time the local mean and standard deviation at three scales, at the voxels of a head."""
    from dask_image import ndfilters

    image = read_image(data_directory / "heads/mne-ecog.nii.gz")
    array = image.array.astype(np.float32)
    head_mask = array > array.mean()

    def read_block(box: Box) -> np.ndarray:
        return array[box][None]

    def compute_block_features(block: np.ndarray, bounds: ChunkBounds) -> np.ndarray:
        mask = np.zeros(block.shape[1:], bool)
        mask[bounds.local_core_box] = head_mask[bounds.core_box]
        return compute_features(FEATURES, Block({"t1": block[0]}, 1.0), Voxels.from_mask(mask))

    def filter_with_scipy(sigma: float) -> list[np.ndarray]:
        mean, mean_square = (
            ndimage.gaussian_filter(values, sigma, truncate=3)[head_mask] for values in (array, array**2)
        )
        return [mean, np.sqrt(np.maximum(mean_square - mean**2, 0))]

    def filter_with_dask_image() -> None:
        dask_array = da.from_array(array, CHUNK_VOXELS, name=False)
        dask.compute(
            *(
                ndfilters.gaussian_filter(values, sigma, truncate=3)
                for values in (dask_array, dask_array**2)
                for sigma in SIGMAS_MM
            )
        )

    plan = ChunkPlan.from_grid(image.grid, CHUNK_VOXELS, compute_halo_voxels(FEATURES, 1.0))
    with (
        open_context(1, workspace=f"{directory}/features") as context,
        ThreadPoolExecutor(context.executor.get_thread_count()) as pool,
    ):
        chunkseg_s = measure_seconds(
            lambda: context.executor.compute(
                map_chunks(plan, TaskSpec("read", read_block), TaskSpec("features", compute_block_features))
            )
        )
        seconds_by_peer = {
            "SciPy on threads": measure_seconds(lambda: list(pool.map(filter_with_scipy, SIGMAS_MM[::-1])), 2)
        }
    seconds_by_peer["dask-image"] = measure_seconds(filter_with_dask_image, 2)
    fastest_peer = min(seconds_by_peer, key=seconds_by_peer.__getitem__)
    return BenchmarkRow(
        "Features over chunks, 256³", fastest_peer, chunkseg_s, seconds_by_peer[fastest_peer], 3
    )


def measure_chunking_overhead(data_directory: Path, directory: str) -> BenchmarkRow:
    """Time both passes of the skull model on one thread. Chunking includes halos, Dask and Zarr writes."""
    model = chunkseg.Model.load("skull")
    subject = chunkseg.Subject("a", {"t1": str(data_directory / "heads/niivue.nii.gz")})
    predictors = [create_predictor(model.recipe, *entry) for entry in enumerate(model.classifiers)]
    durations_s = []
    for attempt in range(2):
        with open_context(1, workspace=f"{directory}/{attempt}", workers=1) as context:
            registered = preprocess_subject(context, subject, model.recipe, model.atlas)
            predict = partial(predict_passes, context, registered, model.recipe, model.atlas)
            durations_s.append(measure_seconds(partial(predict, predictors), 1))
            first_probabilities = predict(predictors[:1])

    def predict_unchunked() -> None:
        for predictor, previous in zip(predictors, (None, first_probabilities), strict=True):
            inputs = PassInputs(registered, model.recipe, predictor.pass_config, previous)
            plan = PassPlan.create(inputs, predictor.block_spec, model.atlas, None)
            box = plan.grid.full_box
            block = compute_channels(box, plan, model.atlas)
            candidate_mask = plan.compute_candidate_mask(block, box)
            predictor.predict_probabilities(
                block[: len(plan.block_spec.channels)], ChunkBounds(box, box), candidate_mask, plan.grid
            )

    return BenchmarkRow(
        "Two passes in chunks",
        "our kernels on one array",
        min(durations_s),
        measure_seconds(predict_unchunked, 2),
        0.8,
    )


def measure_rows(data_directory: Path) -> Iterator[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as directory:
        yield measure_features(data_directory, directory)
        yield measure_chunking_overhead(data_directory, directory)


if __name__ == "__main__":
    run_benchmark(measure_rows)
