"""plans/tour.ipynb, in a kernel that has only the base install."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
# None in sys.modules makes a package look absent.
BASE_INSTALL = "import sys; sys.modules.update(dict.fromkeys(['torch', 'megatron', 'transformers', 'pandas', 'scipy']))"


@pytest.mark.slow
def test_the_tour_runs_and_shows_its_results(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "plans/tour.ipynb", as_version=4)
    nbformat.validate(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(BASE_INSTALL))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT / "plans"}}).execute()

    outputs = [(cell.source, output) for cell in notebook.cells for output in cell.get("outputs", ())]
    results = {source: output.data for source, output in outputs if "data" in output}
    assert [source for source, data in results.items() if ".figure(" in source and "image/png" not in data] == []
    plan, comparison, sweep, deadline, tail, diagnosis = (
        data["text/html"] for data in results.values() if "text/html" in data
    )
    assert "Predicted run of 200 steps" in plan
    assert "costing" in plan
    assert "Why this plan" in plan
    assert "full recompute" in comparison
    assert "and no longer at" in sweep
    assert "cheapest" in deadline
    assert "stale tokens" in tail
    assert "drafts accepted" in tail
    assert "enforce_eager=False" in diagnosis
    assert all("<img" in page for page in (plan, comparison, sweep, deadline, tail))
