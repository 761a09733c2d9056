import argparse
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import chunkseg
from chunkseg.cli import MODALITIES, build_parser, main
from chunkseg.execution.context import ExecutionOptions
from chunkseg.io import read_image

ROOT = Path(__file__).parents[1]
(COMMAND_PARSERS,) = (
    action.choices for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)
)


@pytest.fixture
def study_directory(tmp_path, monkeypatch, held_out_cohorts, skull_model):
    """The working directory, with a model, a phantom and some tables."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(skull_model, "model")
    shutil.copytree(held_out_cohorts["skull"].parent / "head-4", "a")
    texts = {
        "good.csv": "subject,t1,ct\na,a/t1.nii.gz,a/ct.nii.gz",
        "partly.csv": "subject,t1,ct\na,a/t1.nii.gz,a/ct.nii.gz\nb,b/t1.nii.gz,b/ct.nii.gz",
        "twice.csv": "subject,t1\na,a/t1.nii.gz\na,a/t1.nii.gz",
        "t2.csv": "subject,t2\na,a/t2.nii.gz",
        "t1.csv": "subject,t1\na,a/t1.nii.gz",
        "misspelt.toml": 'extends = "skull-svm"\n[alignment]\nmodle = "rigid"',
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    return tmp_path


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_load_no_other_package(option):
    command = [sys.executable, "-X", "importtime", "-m", "chunkseg", option]
    process = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported_modules = re.findall(r"\| +([\w.]+)$", process.stderr.partition("| site\n")[2], re.MULTILINE)
    assert "chunkseg.cli" in imported_modules
    assert {name.partition(".")[0] for name in imported_modules} - sys.stdlib_module_names == {
        "chunkseg",
        "lazy_loader",
    }
    assert ("segment" if option == "--help" else version("chunkseg")) in process.stdout


@pytest.mark.parametrize("command", COMMAND_PARSERS)
def test_command_has_arguments_of_its_function(command):
    option_names = {action.dest for action in COMMAND_PARSERS[command]._actions} - {"help", *MODALITIES}
    parameters = set(inspect.signature(getattr(chunkseg, command)).parameters)
    assert option_names == (parameters - {"options"}) | (
        set(ExecutionOptions.__optional_keys__) if "options" in parameters else set()
    )


def test_every_documented_command_parses():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(re.findall(r"```sh\n(.*?)```", "".join(p.read_text("utf-8") for p in pages), re.DOTALL))
    commands = re.findall(r"^chunkseg (.*)", text.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        assert build_parser().parse_args(shlex.split(command.rstrip("& "), comments=True)).command


def test_single_subject_command_equals_cohort_call(study_directory, skull_results, capsys):
    assert main(shlex.split("segment --t1 a/t1.nii.gz --model model -o out")) == 0
    assert capsys.readouterr().out == "1 ok. See out\n"
    actual, expected = (
        read_image(path / "labels.nii.gz") for path in (study_directory / "out/t1", skull_results / "head-4")
    )
    assert actual.array.any() and (actual.array == expected.array).all()


@pytest.mark.parametrize(("table", "status"), [("good.csv", 0), ("partly.csv", 1)])
def test_exit_status_reports_failed_subject(study_directory, capsys, table, status):
    for command in (f"ingest {table}", f"segment {table} --model model -o out", f"evaluate out {table}"):
        assert main([*shlex.split(command), "--scheduler", "threads"]) == status
        assert (
            bool(re.search("^b: .*b/t1.nii.gz does not exist", capsys.readouterr().err, re.MULTILINE))
            == status
        )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("segment gone.csv --model model -o out", "gone.csv cannot be read"),
        ("segment twice.csv --model model -o out", "'a' twice (lines 2 and 3)"),
        ("segment t2.csv --model model -o out", "column 't1'"),
        ("segment a/t1.nii.gz --model model -o out", "is a scan"),
        ("segment --t2 a/t2.nii.gz --model model -o out", "t1"),
        ("segment --model model -o out", "Give either a cohort"),
        ("segment good.csv --t1 a/t1.nii.gz --model model -o out", "Give either a cohort"),
        ("segment good.csv --subject a --model model -o out", "--subject"),
        ("segment --t1 a/t1.nii.gz --subject ' ' --model model -o out", "--subject"),
        ("segment good.csv --model a -o out", "is no model"),
        ("segment good.csv --model model -o a", "holds files that are not chunkseg's"),
        ("segment good.csv --model model -o good.csv", "is a file"),
        ("segment good.csv --model model -o out --workspace a", "holds other files"),
        ("segment good.csv --model model -o out --chunk 0", "--chunk"),
        ("segment good.csv --model model -o out --workers 0", "--workers"),
        ("train t1.csv --recipe skull-svm -o out", "column 'label'"),
        ("train good.csv --recipe tumour-svm -o out", "'t1c' or 't2'"),
        ("train good.csv --recipe misspelt.toml -o out", "Did you mean 'model'?"),
        ("train good.csv --recipe skul -o out", "There is no recipe skul"),
        ("train good.csv --recipe skull-svm -o a", "holds files that are not chunkseg's"),
        ("ingest good.csv --labels brats", "no label scheme 'brats'"),
        ("evaluate a good.csv", "holds no results"),
    ],
)
def test_usage_error_names_cause_and_writes_nothing(study_directory, monkeypatch, capsys, command, cause):
    monkeypatch.delenv("CHUNKSEG_WORKSPACE")
    initial_paths = sorted(study_directory.rglob("*"))
    assert main(shlex.split(command)) == 2
    assert cause in capsys.readouterr().err
    assert sorted(study_directory.rglob("*")) == initial_paths


def test_segment_rejects_newer_model_format(study_directory, capsys):
    manifest = json.loads(Path("model/model.json").read_text())
    Path("model/model.json").write_text(json.dumps(manifest | {"format": manifest["format"] + 1}))
    assert main(shlex.split("segment good.csv --model model -o out")) == 2
    assert "Upgrade chunkseg" in capsys.readouterr().err


def test_segment_reports_scan_that_model_does_not_read(study_directory, capsys):
    assert (
        main(shlex.split("segment --t1 a/t1.nii.gz --t2 a/t2.nii.gz --subject p1 --model model -o out")) == 0
    )
    assert re.search("Ignoring t2: the model .* reads only t1", capsys.readouterr().err)
    assert Path("out/p1/labels.nii.gz").is_file()
