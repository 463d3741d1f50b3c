"""docs/files.md against the code that reads the files."""

import re
from pathlib import Path

from realplan import load_job, load_plan
from realplan.planner.models.catalog import SHAPES
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.devices import DATASHEETS
from realplan.planner.spec.environment import Environment
from realplan.planner.spec.job import Batch, Job, Sampling
from realplan.planner.spec.lengths import Lengths
from realplan.planner.spec.plan_file import PlanFile
from realplan.planner.spec.training import Training
from tests.planner.spec.samples import write

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "files.md").read_text(encoding="utf-8")


def test_the_examples_load(tmp_path):
    job, plan = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert load_job(write(tmp_path / "job.yaml", job)) == load_plan(write(tmp_path / "plan.yaml", plan)).job


def test_every_key_is_on_the_page():
    kinds = Job, Cluster, Batch, Lengths, Environment, Sampling, Training, PlanFile, CallEntry
    keys = [key for kind in kinds for key in kind.file_keys()]
    assert [name for name in keys if f"`{name}`" not in PAGE] == []


def test_every_gpu_has_a_row_among_the_presets():
    table = (DOCS / "hardware.md").read_text(encoding="utf-8").partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| ([^|]*)", table, re.MULTILINE))
    assert set(re.findall(r"`(.+?)`", first_cells)) == set(DATASHEETS) - {"cpu"}


def test_the_page_lists_exactly_the_built_in_models():
    rows = re.findall(r"^\| `([a-z0-9.-]+-)`[^|]*\|(.*)\|$", PAGE, re.MULTILINE)
    assert {family + size for family, sizes in rows for size in re.findall(r"`(.+?)`", sizes)} == set(SHAPES)
