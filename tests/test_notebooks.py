import json
import os
import re

import manual
import pytest

notebooks = pytest.mark.parametrize(
    "path", sorted(manual.ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem
)


@notebooks
def test_a_notebook_keeps_its_outputs_with_their_hardware_and_no_local_path(path):
    cells = json.loads(path.read_bytes())["cells"]
    outputs = [cell["outputs"] for cell in cells if cell["cell_type"] == "code"]
    assert all(outputs) and re.search(r"cpu:0 .* cores", str(outputs[0]))
    pictures = [o.get("data", {}).pop("image/png", None) for found in outputs for o in found]
    assert any(pictures)
    assert not re.search(r"[\s\"'(>]/\w+/|stderr|\\x1b", str(outputs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Jupyter's own.
@notebooks
def test_a_notebook_runs(path, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(path, 4)
    env = os.environ | {"PYTHONPATH": str(manual.ROOT)}
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=str(tmp_path), env=env)
    assert all(cell.outputs for cell in notebook.cells[2:] if cell.cell_type == "code")
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert re.search(r"In\[\d+\]:\d", shown) and not re.search(r"\d\.py:", shown)
