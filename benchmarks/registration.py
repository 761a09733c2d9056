"""Registration against elastix, ANTs and greedy, on a real head moved by known transforms.

Every tool gets the same 2 mm images in memory, one thread, and mutual information for the linear models.
The error is the mean distance from the true transform over the head.
Requires itk-elastix, antspyx and picsl-greedy.
"""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from scipy.spatial.transform import Rotation
from threadpoolctl import threadpool_limits

from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.geometry import IDENTITY, Grid, Image, Transform
from chunkseg.geometry.resample import downsample_image, resample_to_array
from chunkseg.registration import register_deformable, register_linear

STIFFNESS = 0.05
"""A head and its own warped copy need far less regularisation than the heads of two people."""


@dataclass(frozen=True)
class RegistrationCase:
    """Two images on one standard grid, and the true transform between them."""

    model: str
    fixed: Image
    moving: Image
    true_transform: Transform

    def compute_error_mm(self, transform: Transform) -> float:
        head_indices = np.argwhere(self.fixed.array > self.fixed.array.mean())
        points = self.fixed.grid.index_to_world(head_indices[::17])
        return float(np.linalg.norm(transform(points) - self.true_transform(points), axis=1).mean())

    def convert_field(self, displacements_mm: np.ndarray) -> Transform:
        """Convert a peer's displacement field, which has x, y and z along its last axis."""
        return Transform(warp=self.fixed.with_array(np.moveaxis(np.array(displacements_mm), -1, 0)))


def _load_image(path: Path) -> Image:
    """Load an image at 2 mm, with the standard axes and an origin of zero."""
    image = nibabel.as_closest_canonical(nibabel.load(path))
    array = np.asarray(image.dataobj, np.float32).T[:, ::-1, ::-1]
    downsampled = downsample_image(Image(array, Grid.from_spacing(array.shape)), 2.0)
    return Image(downsampled.array, Grid.from_spacing(downsampled.grid.shape, 2.0))


def _create_cases(data_directory: Path) -> list[RegistrationCase]:
    rng = np.random.default_rng(0)

    def create_case(model: str, source: Image, moving: Image, true_transform: Transform) -> RegistrationCase:
        def add_noise(array: np.ndarray) -> Image:
            noise = rng.normal(0, 0.02 * np.quantile(array, 0.99), array.shape)
            return moving.with_array(np.abs(array + noise).astype(np.float32))

        bias = np.linspace(0.9, 1.1, source.grid.shape[1])[:, None]
        fixed = add_noise(resample_to_array(source, moving.grid, true_transform) * bias)
        return RegistrationCase(model, fixed, add_noise(moving.array), true_transform)

    def create_centred_transform(linear: np.ndarray) -> Transform:
        matrix = np.eye(4)
        matrix[:3, :3] = linear
        matrix[:3, 3] = head.grid.centre - linear @ head.grid.centre + (4, -6, 5)
        return Transform(matrix)

    head = _load_image(data_directory / "heads" / "colin27.nii.gz")
    # A second contrast made from the same voxels, because two real scans have no exact alignment.
    second_contrast = head.with_array(
        np.interp(head.array / np.quantile(head.array, 0.99), (0, 0.2, 0.7, 1), (0, 1, 0.3, 0.6))
    )
    rotation = Rotation.from_euler("xyz", (10, -5, 7), degrees=True).as_matrix()
    stretch = np.array([[1.08, 0.02, 0], [0.02, 1.02, -0.03], [0, -0.03, 1.1]])
    control_grid = head.grid.with_spacing(4.0)
    displacements = np.stack(
        [apply_gaussian_filter(rng.normal(size=np.add(control_grid.shape, 30)), 5) for _ in range(3)]
    )
    displacements = displacements[:, 15:-15, 15:-15, 15:-15]
    return [
        create_case("rigid", second_contrast, head, create_centred_transform(rotation)),
        create_case("affine", second_contrast, head, create_centred_transform(stretch @ rotation)),
        create_case(
            "deformable",
            head,
            head,
            Transform(warp=Image(2 * displacements / displacements.std(), control_grid)),
        ),
    ]


def _register_with_chunkseg(case: RegistrationCase) -> Transform:
    if case.model == "deformable":
        return register_deformable(case.fixed, case.moving, IDENTITY, stiffness=STIFFNESS).transform
    return register_linear(case.fixed, case.moving, "rigid" if case.model == "rigid" else "affine").transform


def _time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _register_with_elastix(case: RegistrationCase, directory: str) -> tuple[float, Transform]:
    import itk

    fixed, moving = (itk.image_from_array(image.array) for image in (case.fixed, case.moving))
    fixed.SetSpacing(2.0)
    moving.SetSpacing(2.0)
    parameters = itk.ParameterObject.New()
    parameter_map = parameters.GetDefaultParameterMap(
        "bspline" if case.model == "deformable" else case.model, 3
    )
    parameter_map["WriteResultImage"] = ["false"]
    parameters.AddParameterMap(parameter_map)
    method = itk.ElastixRegistrationMethod.New(
        fixed, moving, parameter_object=parameters, number_of_threads=1
    )
    elapsed_s, _ = _time_call(method.Update)
    field = itk.transformix_deformation_field(
        moving, method.GetTransformParameterObject(), output_directory=directory
    )
    return elapsed_s, case.convert_field(itk.array_from_image(field))


def _register_with_ants(case: RegistrationCase, directory: str) -> tuple[float, Transform]:
    import ants

    fixed, moving = (
        ants.from_numpy(image.array.T, spacing=(2.0,) * 3) for image in (case.fixed, case.moving)
    )
    kind = {"rigid": "Rigid", "affine": "Affine", "deformable": "SyNOnly"}[case.model]
    start = "Identity" if case.model == "deformable" else None
    levels = {
        "aff_shrink_factors": (4, 2, 1),
        "aff_smoothing_sigmas": (2, 1, 0),
        "aff_iterations": (200, 100, 10),
    }
    elapsed_s, result = _time_call(
        lambda: ants.registration(fixed, moving, kind, start, outprefix=f"{directory}/", **levels)
    )
    path = ants.apply_transforms(fixed, moving, result["fwdtransforms"], compose=f"{directory}/")
    return elapsed_s, case.convert_field(ants.image_read(path).numpy().transpose(2, 1, 0, 3))


def _register_with_greedy(case: RegistrationCase, directory: str) -> tuple[float, Transform]:
    import SimpleITK as sitk
    from picsl_greedy import Greedy3D

    images = {"f": sitk.GetImageFromArray(case.fixed.array), "m": sitk.GetImageFromArray(case.moving.array)}
    for image in images.values():
        image.SetSpacing((2.0,) * 3)
    linear_options = f"-a -dof {6 if case.model == 'rigid' else 12} -m NMI -ia-image-centers"
    model_options = "-m NCC 2x2x2" if case.model == "deformable" else linear_options
    command = f"-threads 1 -V 0 -i f m -n 100x50x10 {model_options}"
    greedy = Greedy3D()
    with Path(directory, "log").open("w") as log:
        elapsed_s, _ = _time_call(
            lambda: greedy.execute(f"{command} -o result", result=None, out=log, **images)
        )
    if case.model == "deformable":
        return elapsed_s, case.convert_field(sitk.GetArrayFromImage(greedy["result"]))
    lps_to_ras = np.diag([-1.0, -1, 1, 1])
    return elapsed_s, Transform(lps_to_ras @ greedy["result"] @ lps_to_ras)


def measure_rows(data_directory: Path) -> list[BenchmarkRow]:
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    peers = (
        ("elastix", _register_with_elastix, 5.0),
        ("ANTs", _register_with_ants, 2.0),
        ("greedy", _register_with_greedy, 2.0),
    )
    rows = []
    with threadpool_limits(1):
        for case in _create_cases(data_directory):
            error_mm = case.compute_error_mm(_register_with_chunkseg(case))
            chunkseg_s = measure_seconds(lambda case=case: _register_with_chunkseg(case))  # type: ignore[misc]
            for name, register_with_peer, target_ratio in peers:
                with tempfile.TemporaryDirectory() as directory:
                    peer_s, transform = register_with_peer(case, directory)
                note = f"error {error_mm:.2f} mm against {case.compute_error_mm(transform):.2f} mm"
                if case.model == "deformable":
                    note += f", at stiffness {STIFFNESS}"
                task = f"{case.model.capitalize()} registration"
                rows.append(BenchmarkRow(task, name, chunkseg_s, peer_s, target_ratio, note))
    return rows


if __name__ == "__main__":
    run_benchmark(measure_rows)
