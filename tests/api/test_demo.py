import re
import shlex
from pathlib import Path

import PIL.Image
import pytest

import chunkseg
from chunkseg.cli import main

GUIDE = (Path(__file__).parents[2] / "docs" / "getting-started.md").read_text("utf-8")


def test_demo_segments_both_anatomies_and_guide_runs_in_its_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("chunkseg.api.demo.SPACING_MM", 3.0)
    lines = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).splitlines()
    demo, *commands = (shlex.split(line)[1:] for line in lines if line.startswith("chunkseg"))
    assert main(demo) == 0
    output = capsys.readouterr().out
    scores = dict(re.findall(r"(\w+)-svm: Dice ([\d.]+)", output))
    assert float(scores["skull"]) > 0.85 and float(scores["tumour"]) > 0.85
    assert PIL.Image.open(output.split()[-1]).size == (768, 568)

    monkeypatch.chdir("chunkseg-demo")
    monkeypatch.setenv("CHUNKSEG_WORKSPACE", "workspace")  # reuses the demo's cache
    for command in commands:
        assert main([*command, "--scheduler", "threads"]) == 0, command
    (example,) = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    exec(example, namespace := {})
    assert namespace["scores"].mean("dice") == pytest.approx(float(scores["tumour"]), abs=1e-3)


def test_demo_refuses_directory_with_other_files(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(chunkseg.UsageError, match="not the demo's"):
        chunkseg.demo(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
