"""Reading a head in each format, against the fastest library that reads it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import SimpleITK as sitk
import zarr

from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.geometry import Image
from chunkseg.io import read_image, write_image

TARGET_RATIO = round(1 / 1.5, 2)


def read_with_nibabel(path: Path) -> np.ndarray:
    return np.asarray(nibabel.load(path, mmap=False).dataobj)  # type: ignore[attr-defined]


def read_with_itk(path: Path) -> sitk.Image:
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    return sitk.ReadImage(files, imageIO="GDCMImageIO" if path.is_dir() else "")


def read_with_pydicom(directory: Path) -> np.ndarray:
    datasets = sorted(
        map(pydicom.dcmread, directory.iterdir()), key=lambda dataset: dataset.ImagePositionPatient[2]
    )
    return np.stack([pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset) for dataset in datasets])


def read_with_zarr(path: Path) -> object:
    return zarr.open_array(path / "0", mode="r")[...]


READER_BY_PEER: dict[str, Callable[[Path], object]] = {
    "nibabel": read_with_nibabel,
    "SimpleITK": read_with_itk,
    "pydicom": read_with_pydicom,
    "zarr": read_with_zarr,
}


def compare_readers(task: str, path: Path, *peers: str) -> BenchmarkRow:
    durations_s = {peer: measure_seconds(partial(READER_BY_PEER[peer], path), 5) for peer in peers}
    fastest_peer = min(durations_s, key=durations_s.__getitem__)
    return BenchmarkRow(
        task,
        fastest_peer,
        measure_seconds(partial(read_image, path), 5),
        durations_s[fastest_peer],
        TARGET_RATIO,
    )


def write_ct_series(directory: Path, source_directory: Path, slice_count: int, compressor: str = "") -> Path:
    """Write `slice_count` evenly spaced slices, cycling through those in `source_directory`."""
    directory.mkdir()
    source_paths = sorted(source_directory.iterdir())
    for z in range(slice_count):
        dataset = pydicom.dcmread(source_paths[z % len(source_paths)])
        if compressor:
            sitk.WriteImage(
                sitk.ReadImage(str(dataset.filename)), directory / "a.dcm", True, compressor=compressor
            )
            compressed = pydicom.dcmread(directory / "a.dcm")
            dataset["PixelData"], dataset.file_meta = compressed["PixelData"], compressed.file_meta
            (directory / "a.dcm").unlink()
        dataset.ImagePositionPatient[2], dataset.InstanceNumber = z, z + 1
        dataset.save_as(directory / f"{z:03}.dcm")
    return directory


def measure_rows(data: Path) -> Iterator[BenchmarkRow]:
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    head = read_image(data / "heads" / "mne-ecog.nii.gz")
    head = Image(np.rint(head.array).astype(np.int16), head.grid)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_image(directory / "a.nii", head)
        image, itk_image = nibabel.load(directory / "a.nii"), sitk.ReadImage(directory / "a.nii")
        yield compare_readers("NIfTI, 256³", directory / "a.nii", "nibabel", "SimpleITK")
        nibabel.save(image, directory / "b.nii.gz")
        yield compare_readers("NIfTI, gzip", directory / "b.nii.gz", "nibabel", "SimpleITK")
        nibabel.save(image, directory / "a.mgz")
        yield compare_readers("MGZ", directory / "a.mgz", "nibabel")
        for task, suffix in [("NRRD", "nrrd"), ("MetaImage", "mha")]:
            for compressed in (False, True):
                sitk.WriteImage(itk_image, directory / f"a.{suffix}", compressed)
                yield compare_readers(
                    task + ", compressed" * compressed, directory / f"a.{suffix}", "SimpleITK"
                )
        sitk.WriteImage(itk_image, directory / "a.mnc")
        yield compare_readers("MINC 2", directory / "a.mnc", "nibabel", "SimpleITK")
        group = zarr.create_group(
            directory / "a.zarr", attributes={"chunkseg": {"levels": [head.grid.to_json()]}}
        )
        group.create_array("0", data=head.array, chunks=(128,) * 3, config={"write_empty_chunks": True})
        yield compare_readers("OME-Zarr", directory / "a.zarr", "zarr")
        shutil.unpack_archive(data / "formats" / "dicom_tilt_uneven.tar.xz", directory, filter="data")
        source_directory = directory / "dicom_tilt_uneven"
        yield compare_readers(
            "DICOM, 140 × 512²",
            write_ct_series(directory / "plain", source_directory, 140),
            "SimpleITK",
            "pydicom",
        )
        for codec in ("JPEG", "JPEG2000"):
            yield compare_readers(
                f"DICOM, 28 × 512², lossless {codec}",
                write_ct_series(directory / codec, source_directory, 28, codec),
                "SimpleITK",
            )
        chunkseg_s = measure_seconds(partial(write_image, directory / "b.nii.gz", head))
        yield BenchmarkRow(
            "Writing NIfTI, gzip",
            "nibabel",
            chunkseg_s,
            measure_seconds(partial(nibabel.save, image, directory / "b.nii.gz")),
        )


if __name__ == "__main__":
    run_benchmark(measure_rows)
