import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
EXPECTED_OUTPUT_BY_NOTEBOOK = {"skull": "Distances", "tumour": "tumour-svm-mrf"}


def read_notebook(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)


@pytest.mark.parametrize("name", EXPECTED_OUTPUT_BY_NOTEBOOK)
def test_notebook_runs_on_phantoms(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = read_notebook(name)
    notebook.cells.append(nbformat.v4.new_code_cell("assert not results.failed, results.failed[0]"))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert EXPECTED_OUTPUT_BY_NOTEBOOK[name] in outputs
    assert "image/png" in outputs


@pytest.mark.parametrize("name", EXPECTED_OUTPUT_BY_NOTEBOOK)
def test_notebook_is_stored_without_outputs(name):
    """Outputs could show a patient."""
    assert not any(cell.get("outputs") for cell in read_notebook(name).cells)
