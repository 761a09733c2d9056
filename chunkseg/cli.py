"""The command line. Each command's arguments are those of the Python function of the same name."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import chunkseg
from chunkseg.errors import ChunksegError, UsageError

# These are repeated here so that --help imports no library.
MODALITIES = {"t1": "T1", "t1c": "T1 with contrast", "t2": "T2", "flair": "FLAIR"}
EXPORTS = ("pseudo-ct", "mu-map", "bem", "rtstruct", "dicom-seg", "mesh", "bids")

COHORT_HELP = "CSV table of subjects, or directory in a known layout (BIDS, BraTS, nnU-Net, DICOM, ...)"
MODEL_HELP = "pretrained model (skull or tumour), or directory from `train`"
RECIPE_HELP = "built-in recipe (skull, tumour, skull-svm, tumour-svm, ...), or TOML file"
RESULTS_HELP = "results directory from `segment`"
WORKSPACE_HELP = "cache of Zarr stores (default: $CHUNKSEG_WORKSPACE, or ./chunkseg-workspace)"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments, without the program's name. The default is `sys.argv[1:]`.

    Returns
    -------
    int
        The exit status: 0 if every subject has a result, 1 if some failed, 2 if nothing could run, and 130
        after Ctrl-C.
    """
    arguments = vars(build_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        if command == "segment":
            _merge_scan_arguments(arguments)
        results = getattr(chunkseg, command)(**arguments)
    except (ChunksegError, OSError) as error:
        print(f"chunkseg: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nchunkseg: stopped. The same command continues from here.", file=sys.stderr)
        return 130
    print(results)
    return 1 if getattr(results, "failed", None) else 0


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="chunkseg",
        description="Segment the skull or a brain tumour in MRI, for one subject or a cohort.",
    )
    parser.add_argument("--version", action="version", version=f"chunkseg {chunkseg.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("demo", "run the whole pipeline on phantoms", _add_demo_arguments),
        ("segment", "segment one subject or a cohort", _add_segment_arguments),
        ("evaluate", "score results against the ground truth", _add_evaluate_arguments),
        ("export", "write results for planning, PET/MR, EEG and MEG, or 3D printing", _add_export_arguments),
        ("ingest", "convert a cohort to Zarr, and check it", _add_ingest_arguments),
        ("atlas", "build an atlas from CTs, skull masks or MRI", _add_atlas_arguments),
        ("train", "train a model on subjects with ground truth", _add_train_arguments),
        ("crossval", "compare recipes by cross-validation", _add_crossval_arguments),
        ("plan", "estimate the time, memory and disk space that `segment` needs", _add_plan_arguments),
        ("status", "list the subjects that are done, failed and left", _add_status_arguments),
        ("clean", "delete the cache in a workspace", _add_clean_arguments),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        add_arguments(subparsers.add_parser(name, help=summary, description=description))
    return parser


def _merge_scan_arguments(arguments: dict[str, Any]) -> None:
    """Replace `t1`, `t1c` and so on with the mapping that `segment` takes as its `cohort`."""
    paths = {modality: arguments.pop(modality) for modality in MODALITIES}
    scans = {modality: path for modality, path in paths.items() if path}
    if bool(scans) == bool(arguments["cohort"]):
        raise UsageError("Give either a cohort, or one subject's scans with --t1 and so on.")
    arguments["cohort"] = arguments["cohort"] or scans


def _add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        default="chunkseg-demo",
        metavar="DIR",
        help="output directory (default: %(default)s)",
    )


def _add_segment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cohort", nargs="?", metavar="COHORT", help=COHORT_HELP)
    parser.add_argument("--model", required=True, metavar="NAME|DIR", help=MODEL_HELP)
    _add_output_option(parser, "OUT")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace results of another model, or under the same default name",
    )
    parser.add_argument("--gpu", action="store_true", help="classify on each worker's NVIDIA GPU")
    group = parser.add_argument_group("one subject, instead of COHORT")
    for modality, description in MODALITIES.items():
        group.add_argument(f"--{modality}", metavar="FILE", help=description)
    group.add_argument(
        "--subject", metavar="NAME", help="name in the results (default: the first file's name)"
    )
    _add_execution_options(parser)


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help=RESULTS_HELP)
    parser.add_argument("cohort", metavar="COHORT", help=COHORT_HELP)
    _add_labels_option(parser)
    _add_execution_options(parser)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help=RESULTS_HELP)
    parser.add_argument("--to", required=True, metavar="KIND", help=", ".join(EXPORTS))
    _add_output_option(parser, "DIR", destination="folder")
    parser.add_argument(
        "--cohort",
        metavar="COHORT",
        help="where the scans are, if they have moved or were segmented elsewhere",
    )
    parser.add_argument("--include-flagged", action="store_true", help="also export subjects marked `check`")
    group = parser.add_argument_group("pseudo-ct")
    group.add_argument("--dicom", action="store_true", help="also write a DICOM series")
    group.add_argument("--kvp", type=float, metavar="KV", help="tube voltage of the series (default: 120)")
    group.add_argument("--station", metavar="NAME", help="station name of the series (default: chunkseg)")
    group = parser.add_argument_group("mu-map")
    group.add_argument(
        "--reference", metavar="FILE", help="image that defines the grid; {subject} stands for each name"
    )
    _add_execution_options(parser)


def _add_ingest_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cohort", metavar="COHORT", help=COHORT_HELP)
    parser.add_argument("--table", metavar="FILE", help="write the subjects and their scans as a CSV table")
    _add_labels_option(parser)
    _add_execution_options(parser)


def _add_atlas_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cohort", metavar="COHORT", help=COHORT_HELP)
    _add_output_option(parser, "ATLAS")
    parser.add_argument("--template", metavar="T1|ATLAS", help="build the atlas in the space of this MR")
    parser.add_argument(
        "--extend", action="store_true", help="add the cohort's new subjects to the atlas in -o"
    )
    parser.add_argument(
        "--spacing",
        dest="spacing_mm",
        type=float,
        default=1.0,
        metavar="MM",
        help="voxel size, if there is no template (default: 1)",
    )
    _add_execution_options(parser)


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cohort", metavar="COHORT", help=COHORT_HELP)
    parser.add_argument("--recipe", metavar="NAME|FILE", help=RECIPE_HELP)
    parser.add_argument(
        "--init", metavar="MODEL", help="fine-tune the network of this model: skull, tumour or a directory"
    )
    _add_output_option(parser, "MODEL")
    parser.add_argument("--minutes", type=float, metavar="N", help="time budget for training a network")
    parser.add_argument("--gpu", action="store_true", help="train a network on this host's NVIDIA GPU")
    parser.add_argument(
        "--atlas", metavar="ATLAS", help="atlas to use; missing volumes are built from the cohort"
    )
    _add_labels_option(parser)
    _add_execution_options(parser)


def _add_crossval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cohort", metavar="COHORT", help=COHORT_HELP)
    parser.add_argument(
        "--recipe",
        dest="recipes",
        nargs="+",
        action="extend",
        required=True,
        metavar="NAME|FILE",
        help=RECIPE_HELP,
    )
    _add_output_option(parser, "OUT")
    parser.add_argument(
        "--folds", default="5", metavar="N|site|loo|split", help="how to split the patients (default: 5)"
    )
    parser.add_argument(
        "--atlas", metavar="ATLAS", help="atlas to use; missing volumes are built in each fold"
    )
    parser.add_argument("--gpu", action="store_true", help="train networks and predict on NVIDIA GPUs")
    _add_labels_option(parser)
    _add_execution_options(parser)


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cohort", metavar="COHORT", help=COHORT_HELP)
    parser.add_argument("--model", required=True, metavar="NAME|DIR", help=MODEL_HELP)
    _add_execution_options(parser)


def _add_status_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help=RESULTS_HELP)


def _add_clean_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workspace", metavar="DIR|URL", help=WORKSPACE_HELP)


def _add_output_option(parser: argparse.ArgumentParser, metavar: str, destination: str = "out") -> None:
    parser.add_argument(
        "-o", "--out", dest=destination, required=True, metavar=metavar, help="output directory"
    )


def _add_labels_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", metavar="SCHEME", help="label scheme of tumour masks, such as brats2023")


def _add_execution_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("execution")
    group.add_argument("--workspace", metavar="DIR|URL", help=WORKSPACE_HELP)
    group.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="size of the local cluster (default: one per core and 1.5 GB)",
    )
    group.add_argument("--scheduler", metavar="ADDRESS", help="Dask cluster to join, or 'threads' for none")
    group.add_argument(
        "--chunk", type=int, metavar="VOXELS", help="longest edge of a chunk (default: chosen for each stage)"
    )
