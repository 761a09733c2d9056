"""Nothing that users pass on holds a source path or a header's text, except DICOM exports."""

import gzip
import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import nibabel
import pytest

import chunkseg
from chunkseg.cli import EXPORTS, main
from chunkseg.io import read_image, write_image
from chunkseg.io.csv_tables import read_table, write_table
from tests.api.test_segment import write_dicom_series
from tests.kept.build_archive import ROOT_PLACEHOLDER

THREADS = {"scheduler": "threads"}
NAME = "Zebedee Quillfeather"
HEADER_SECRETS = ("MRN4711", "19991231", "Mercy General", "1.2.826.0.77")  # the first two are the series' own
HEADER_PATTERN = re.compile("|".join(rf"(?<![\w.]){re.escape(text)}\b" for text in HEADER_SECRETS).encode())
NAME_PATTERN = re.compile(b"Zebedee|Quillfeather", re.IGNORECASE)


def read_searchable_bytes(path):
    """Return the content of `path`, decompressed."""
    if path.suffix.endswith("gz"):
        return gzip.decompress(path.read_bytes())
    if path.suffix == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # NumPy stores text as UTF-32.
            return b"".join(map(archive.read, archive.namelist())).replace(b"\0", b"")
    return path.read_bytes()


def find_leaking_files(root):
    contents = {
        path: bytes(path.relative_to(root)) + b" " + read_searchable_bytes(path)
        for path in root.rglob("*")
        if path.is_file()
    }
    return {
        path for path, text in contents.items() if NAME_PATTERN.search(text) or HEADER_PATTERN.search(text)
    }


def write_identifiable_cohort(phantom_table, directory):
    """Write three valid subjects and five that fail, with the name in every path and header."""
    tags = {
        "PatientName": NAME,
        "SeriesDescription": f"t1 of {NAME}",
        "FrameOfReferenceUID": "1.2.3.4",
        "InstitutionName": HEADER_SECRETS[2],
        "StudyInstanceUID": HEADER_SECRETS[3],
    }
    directory.mkdir()
    rows = []
    for index, subject in enumerate(chunkseg.read_cohort(phantom_table).subjects[:3]):
        ct, ct_path = nibabel.load(subject.scans["ct"]), directory / f"{NAME} {index}.nii"
        ct.header["descrip"] = f"{NAME} MRN4711 19991231"
        ct.header["aux_file"] = NAME
        ct.to_filename(ct_path)
        series = write_dicom_series(read_image(subject.scans["t1"]), directory / f"{NAME} {index}", **tags)
        for path in list(series.iterdir()):
            path.rename(series / f"{NAME} {path.name}")
        rows.append({"subject": f"valid{index}", "t1": series, "ct": ct_path})
    truncated_series = shutil.copytree(series, directory / f"{NAME} truncated")
    truncated_slice = min(truncated_series.iterdir())
    truncated_slice.write_bytes(truncated_slice.read_bytes()[:-100])
    truncated_ct = directory / f"{NAME} truncated.nii"
    truncated_ct.write_bytes(ct_path.read_bytes()[:5000])
    header_path = directory / "detached.nhdr"
    header_path.write_text(
        "NRRD0004\ntype: short\ndimension: 3\nspace: LPS\nsizes: 9 9 9\nendian: little\nencoding: raw\n"
        f"space directions: (1,0,0) (0,1,0) (0,0,1)\nspace origin: (0,0,0)\ndata file: {NAME} lost.raw\n"
    )
    failing_scans = {
        "absent": (directory / NAME / f"{NAME}.nii.gz", directory / f"{NAME} absent.nii"),
        "truncated": (truncated_series, truncated_ct),
        "selector": (f"{series}#99", truncated_ct),
        "detached": (header_path, header_path),
        "badct": (series, truncated_ct),
    }
    rows += [{"subject": name, "t1": t1, "ct": ct} for name, (t1, ct) in failing_scans.items()]
    write_table(directory / "cohort.csv", rows)
    return directory / "cohort.csv"


def test_only_dicom_exports_hold_name_after_every_command(
    training_cohorts, coarse_recipes, tmp_path, monkeypatch, capfd
):
    cohort, recipe = (
        write_identifiable_cohort(training_cohorts["skull"], tmp_path / NAME),
        coarse_recipes["skull"],
    )
    root = tmp_path / "outputs"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("CHUNKSEG_WORKSPACE", "workspace")

    def run_command(*arguments):
        return main([*map(str, arguments), "--scheduler", "threads"])

    assert run_command("ingest", cohort) == 1
    assert run_command("atlas", cohort, "-o", "atlas", "--spacing", 4) == 1
    assert run_command("train", cohort, "--recipe", recipe, "-o", "model") == 1
    assert run_command("crossval", cohort, "--recipe", recipe, "-o", "crossval", "--folds", "loo") == 1
    assert run_command("plan", cohort, "--model", "model") == 0
    assert run_command("segment", cohort, "--model", "model", "-o", "out") == 1
    assert run_command("evaluate", "out", cohort) == 1
    assert main(["status", "out"]) == 1
    assert len(list(root.glob("workspace/**/*.npz"))) > 10 and not find_leaking_files(root)

    assert main(["clean"]) == 0
    (cohort.parent / "valid0").mkdir()  # the other subjects lack a reference
    write_image(cohort.parent / "valid0" / f"{NAME}.nii", read_image(cohort.parent / f"{NAME} 0"))
    options = {
        "pseudo-ct": ["--dicom"],
        "mu-map": ["--reference", cohort.parent / "{subject}" / f"{NAME}.nii"],
    }
    for kind in EXPORTS:
        assert (
            run_command(
                "export", "out", "--to", kind, "-o", kind, "--include-flagged", *options.get(kind, ())
            )
            == 1
        )

    assert [kind for kind in EXPORTS if not list(root.glob(f"{kind}/*valid*"))] == []
    dicom_paths = set(root.rglob("*.dcm"))
    assert {path.relative_to(root).parts[0] for path in dicom_paths} == {"pseudo-ct", "rtstruct", "dicom-seg"}
    assert find_leaking_files(root) == dicom_paths
    # The check for training subjects needs no name in the model.
    assert {row["status"] for row in read_table("out/scores.csv")[:3]} == {"check"}
    console_output = "".join(capfd.readouterr()).encode()
    assert NAME_PATTERN.search(console_output) and not HEADER_PATTERN.search(console_output)
    assert b"t1 of " not in console_output


def test_export_on_another_machine_needs_cohort_once(skull_results, held_out_cohorts, tmp_path, monkeypatch):
    monkeypatch.setenv("CHUNKSEG_STATE", str(tmp_path / "state"))
    cohort = shutil.copytree(held_out_cohorts["skull"].parent, tmp_path / "moved") / "skull.csv"
    shutil.copy(cohort.parent / "head-4/t1.nii.gz", cohort.parent / "head-5")

    def export(**options):
        results = chunkseg.export(
            skull_results, "pseudo-ct", tmp_path / "ct", include_flagged=True, **THREADS, **options
        )
        return {row["subject"]: row["reason"] for row in results.failed}

    assert ["--cohort" in reason for reason in export().values()] == [True, True]
    ((name, reason),) = export(cohort=cohort).items()
    assert name == "head-5" and "no longer those that were segmented" in reason
    assert list(export()) == ["head-5"]


def test_unwritable_state_directory_does_not_stop_segment(
    held_out_cohorts, skull_model, tmp_path, monkeypatch, capsys
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CHUNKSEG_STATE", str(tmp_path / "file"))
    assert not chunkseg.segment(held_out_cohorts["skull"], skull_model, tmp_path / "out", **THREADS).failed
    assert capsys.readouterr().err.count("Set CHUNKSEG_STATE") == 1


@pytest.mark.parametrize("is_table_edited", [False, True])
@pytest.mark.parametrize("command", ["segment", "export"])
def test_migration_removes_paths_from_format_1_results(tmp_path, command, is_table_edited):
    root = tmp_path / NAME
    with tarfile.open(Path(__file__).parent / "kept/format-1.tar.xz") as archive:
        archive.extractall(root, filter="data")
    results = root / "results/skull"
    old_reason = json.loads((results / "journal.log").read_text().splitlines()[2])["row"]["reason"]
    assert "no t1 scan" in old_reason
    for path in (results / "results.json", results / "journal.log", results / "results.csv"):
        text = path.read_bytes().decode().replace(ROOT_PLACEHOLDER, str(root))
        path.write_bytes(text.replace(old_reason, f"{root}/{NAME}.nii is truncated.").encode())
    for name in ("scores.csv", "scores.html"):
        shutil.copy(results / "results.csv", results / name)
    if is_table_edited:
        write_table(
            results / "results.csv", [row | {"note": "seen"} for row in read_table(results / "results.csv")]
        )
    assert len(find_leaking_files(results)) == 5

    if command == "export":
        chunkseg.export(results, "mesh", tmp_path / "mesh", **THREADS)
        assert not find_leaking_files(results) | find_leaking_files(tmp_path / "mesh")
    rows = chunkseg.segment(root / "inputs/skull.csv", root / "models/skull", results, **THREADS).rows

    assert not find_leaking_files(results)
    assert len(list(results.glob("changed-*"))) == is_table_edited
    assert {row.get("note") for row in rows} == {"seen" if is_table_edited else None}
