"""The export formats: the requirements of each, and the module that writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.exporters.subject import ExportOptions, ExportSubject
from chunkseg.models.recipe import TargetConfig
from chunkseg.outputs.export_manifest import FileContents

MIN_KVP, MAX_KVP = 20, 200
MAX_STATION_NAME_BYTES = 16  # DICOM's value representation SH


@dataclass(frozen=True)
class ExporterSpec:
    """An export format.

    Attributes
    ----------
    module : str
        A module below `chunkseg.exporters`. Its ``write_files(directory, export, *inputs)`` runs on a worker.
        If it defines ``collect_inputs(context, export)``, that runs in the client and returns ``inputs``.
    options : tuple of str
        The fields of `ExportOptions` that apply.
    requires_skull : bool
        Whether the recipe's ``target.anatomy`` must be ``"skull"``.
    reads_scan : bool
        Whether the source scan must be available and unchanged.
    required_package : str
        The import name of a package from the extra ``export``, if one is needed.
    """

    module: str
    options: tuple[str, ...] = ()
    requires_skull: bool = False
    reads_scan: bool = True
    required_package: str = ""


EXPORTER_SPECS = {
    "pseudo-ct": ExporterSpec("pseudo_ct", ("dicom", "kvp", "station"), requires_skull=True),
    "mu-map": ExporterSpec("mu_map", ("reference",), requires_skull=True),
    "bem": ExporterSpec("bem.writer", requires_skull=True),
    "rtstruct": ExporterSpec("dicom.rtstruct"),
    "dicom-seg": ExporterSpec("dicom.segmentation"),
    "mesh": ExporterSpec("mesh", reads_scan=False, required_package="skimage"),
    "bids": ExporterSpec("bids", reads_scan=False),
}


def resolve_exporter(name: str, options: ExportOptions, target: TargetConfig) -> ExporterSpec:
    """Look up an export format, and check that it can run.

    Parameters
    ----------
    name : str
        A key of `EXPORTER_SPECS`.
    options : ExportOptions
        The user's options.
    target : TargetConfig
        The target of the recipe that produced the results.

    Returns
    -------
    ExporterSpec

    Raises
    ------
    UsageError
        If `name` is unknown, `options` or `target` do not suit the format, or a package is missing.
    """
    spec = EXPORTER_SPECS.get(name)
    if spec is None:
        raise UsageError(f"Unknown export format {name!r} (--to). Choose from {', '.join(EXPORTER_SPECS)}.")
    for option, value in vars(options).items():
        is_set = value is not None and value is not False
        if is_set and option not in spec.options:
            owner = next(other for other in EXPORTER_SPECS if option in EXPORTER_SPECS[other].options)
            raise UsageError(f"--{option} is an option of {owner}, not of {name}. Remove it.")
    _validate_dicom_options(options)
    if spec.requires_skull and target.anatomy != "skull":
        raise UsageError(
            f"{name} requires a skull segmentation, but the recipe of these results has target.anatomy = "
            f'"{target.anatomy}" (classes: {", ".join(target.classes)}). Segment the scans with '
            '--model skull, or with a model whose recipe sets target.anatomy = "skull".'
        )
    if spec.required_package and find_spec(spec.required_package) is None:
        raise UsageError(
            f"{name} requires the package {spec.required_package}. "
            'In a clone of chunkseg, run: pip install ".[export]"'
        )
    return spec


def export_subject(context: ExecutionContext, spec: ExporterSpec, export: ExportSubject) -> FileContents:
    """Run the exporter `spec` for one subject, on a worker of `context`.

    Returns
    -------
    FileContents
        The files' contents, by their paths relative to ``export.output_directory``. Nothing is written there.
    """
    module = import_module(f"chunkseg.exporters.{spec.module}")
    inputs = module.collect_inputs(context, export) if hasattr(module, "collect_inputs") else ()
    return context.run_task("export", _capture_files, module.write_files, export, *inputs)


def _capture_files(write_files: Callable[..., None], export: ExportSubject, *inputs: Any) -> FileContents:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_files(directory, export, *inputs)
        paths = sorted(path for path in directory.rglob("*") if path.is_file())
        return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _validate_dicom_options(options: ExportOptions) -> None:
    kvp, station = options.kvp, options.station
    if not options.dicom and (kvp is not None or station is not None):
        raise UsageError("--kvp and --station apply only to DICOM output. Add --dicom.")
    if kvp is not None and not MIN_KVP <= kvp <= MAX_KVP:
        raise UsageError(f"kvp (--kvp) must be a tube voltage from {MIN_KVP} to {MAX_KVP} kV, got {kvp:g}.")
    if station and (
        len(station.encode()) > MAX_STATION_NAME_BYTES or "\\" in station or not station.isprintable()
    ):
        raise UsageError(
            f"station (--station) must be at most {MAX_STATION_NAME_BYTES} bytes of printable text with no "
            f"backslash, got {station!r}."
        )
