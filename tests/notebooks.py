"""Run the notebooks in full and store their outputs: `make notebooks`."""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"


def execute(path, *, quick=False):
    """With `quick`, a cell's `quick` metadata is run after it, to make the sizes small."""
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        if quick and "quick" in cell.metadata:
            cell.source += "\n" + cell.metadata["quick"]
    resources = {"metadata": {"path": str(path.parent)}}
    NotebookClient(
        notebook, timeout=600, record_timing=False, store_widget_state=False, resources=resources
    ).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # a finished progress line is an empty output
            cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(FOLDER.glob("*.ipynb")):
        start = time.monotonic()
        nbformat.write(execute(path), path)
        print(f"{path.name}: {time.monotonic() - start:.0f} s")
