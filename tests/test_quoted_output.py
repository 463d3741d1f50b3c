"""What the README, the concepts page and the guides quote is what the product prints today."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.cost.step.rounding import rough_gib, rough_seconds
from realplan.planner.report.analysis.traffic import traffic_of
from realplan.planner.units import GIB

ROOT = Path(__file__).parents[1]
CONCEPTS, GUIDES = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("concepts.md", "guides.md"))


def unwrapped(text):
    return " ".join(text.replace("─", " ").split())


def output_of(command):
    try:
        return CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).output
    except realplan.DoesNotFitError as error:
        return f"error: {error}"


def assert_quotes_are_printed(page, count):
    """Run each block of commands that a block of output follows. In the output, `...` stands for lines left out."""
    quotes = re.findall(r"```sh\n([^`]*)```\n\n```text\n([^`]*)```", page)
    assert len(quotes) == count
    for commands, quote in quotes:
        printed = unwrapped(" ".join(map(output_of, commands.splitlines())))
        assert [part for part in map(unwrapped, quote.split("...\n")) if part not in printed] == [], printed


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "plans").symlink_to(ROOT / "plans")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def plan():
    return realplan.load_plan(ROOT / "plans/searched/ppo-70b-128.yaml")


def test_the_worked_plan_and_its_program_are_as_printed(clone):
    assert re.search(r"```yaml\n(.*?)```", CONCEPTS, re.DOTALL)[1] in (ROOT / "plans/ppo-70b-128.yaml").read_text()
    assert_quotes_are_printed(CONCEPTS, count=2)


def test_the_swapped_layouts_are_as_predicted(plan):
    def cells(variant):
        prediction = variant.predict()
        generation = rough_seconds(prediction.calls["actor_generate"].time_s)
        step = rough_seconds(prediction.step_s) if prediction.fits else "does not fit"
        return f"| {generation} | {step} | {rough_gib(prediction.peak_memory_gib)} GiB |"

    as_trainer = plan.with_call("actor_generate", devices="16-127", tp=2, pp=28, kv_cache_gib=None)
    as_generator = plan.with_call("actor_train", devices="0-127", tp=4, pp=1)
    assert as_trainer.calls["actor_generate"].layout == plan.calls["actor_train"].layout
    assert as_generator.calls["actor_train"].layout == plan.calls["actor_generate"].layout
    assert f"as planned {cells(plan)}" in CONCEPTS
    assert f"`pp` 28 {cells(as_trainer)}" in CONCEPTS
    assert f"`pp` 1 {cells(as_generator)}" in CONCEPTS


def test_the_reallocation_moves_what_is_said(plan):
    source, target = (plan.calls[name].layout for name in ("actor_train", "actor_generate"))
    traffic = traffic_of(plan.job.shapes["actor"], source, target, domain_devices=8)
    received = [count for (_, receiver), count in traffic.items() if receiver == 0]
    size, time = rough_gib(2 * sum(received) / GIB), rough_seconds(plan.predict().calls["actor_generate"].start_s)
    assert f"its {size} GiB straight from the {len(received)} stages, in {time}," in unwrapped(CONCEPTS)


@pytest.mark.slow
def test_the_guides_quote_what_is_printed(clone):
    (clone / "run.sh").write_text(re.search(r"```bash\n(.*?)```", GUIDES, re.DOTALL)[1])
    assert_quotes_are_printed(GUIDES, count=6)


@pytest.mark.slow
def test_the_readme_quotes_what_its_search_prints(clone):
    assert_quotes_are_printed((ROOT / "README.md").read_text(encoding="utf-8"), count=1)
