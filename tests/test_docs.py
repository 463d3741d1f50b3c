"""The examples in the manual: files load, commands parse, and the quick ones run."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.io.documents import parse_yaml
from realplan.planner.search import search
from realplan.planner.search.mcmc.chains import SearchBudget
from realplan.planner.spec.framework import Framework
from tests.planner.frameworks.configs import VERL_SMALL
from tests.planner.spec import samples

ROOT = Path(__file__).parents[1]
PATHS = {"README.md": ROOT / "README.md"} | {
    str(path.relative_to(ROOT / "docs")): path for path in sorted(ROOT.glob("docs/**/*.md"))
}
PAGES = {page: path.read_text(encoding="utf-8") for page, path in PATHS.items()}
COMMANDS = typer.main.get_command(app).commands
# Every example on these pages is quick, and needs only the clone.
RUN_PAGES = ("api.md", "commands.md", "inspecting.md", "sweeps.md")


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands_in(page):
    lines = "".join(examples(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"(\S*/)?realplan [a-z]", line)]


def links_in(page):
    """Return the file and the anchor of each link within the repository."""
    targets = (target.partition("#") for target in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", PAGES[page]))
    return [((PATHS[page].parent / file).resolve() if file else PATHS[page], anchor) for file, _, anchor in targets]


def anchors_in(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "plans", tmp_path / "plans")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "yaml")])
def test_example_files_load(page, clone):
    """A part of a job is tried within a whole one, and a plan with the job that was shown before it."""
    job = whole = samples.job(cluster={"device": "h100", "nodes": 16, "devices_per_node": 8})
    for text in examples(page, "yaml"):
        document = parse_yaml(text, page)
        if "calls" in document:
            samples.write(clone / "job.yaml", job)
            realplan.load_plan({"job": "job.yaml", **document})
        else:
            job = whole | document | {"models": whole["models"] | document.get("models", {})}
            realplan.load_job(job)


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)])
def test_example_commands_parse(page):
    for name, *words in commands_in(page):
        COMMANDS[name].make_context(name, words[: words.index(">")] if ">" in words else words)


@pytest.mark.parametrize("proposals", [20, None], ids=["cut short", "in full"])
@pytest.mark.parametrize("page", RUN_PAGES)
@pytest.mark.slow_except("(api|commands).md-cut short")
def test_quick_examples_run(page, proposals, clone, monkeypatch):
    if proposals:
        monkeypatch.setattr(search, "SearchBudget", lambda seed, *_: SearchBudget(seed, proposals))
    for words in commands_in(page):
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert (result.exit_code, bool(result.stdout)) == (0, True), words
    for code in examples(page, "python"):
        exec(code, {})


@pytest.mark.parametrize("page", ["frameworks.md", "frameworks/export.md"])
@pytest.mark.slow_except("frameworks.md")
def test_the_examples_on_a_launch_script_run(page, clone):
    (clone / "run.sh").write_text(VERL_SMALL)
    exec("".join(examples(page, "python")), {"realplan": realplan})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    links = links_in(page)
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors_in(path)] == []


def test_the_readme_links_every_page():
    assert set(PATHS.values()) - {path for path, _ in links_in("README.md")} == {PATHS["README.md"]}


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_the_table_of_frameworks_has_the_supported_versions(dialect):
    first, *_, last = (release for release in dialect.releases if release.is_supported)
    row = f"(frameworks/{dialect.name}.md) | {first.name} to {last.name} ({last.commit}) |"
    assert row in PAGES["frameworks.md"]


def test_every_key_of_a_verdict_and_of_the_framework_section_is_described(clone):
    (clone / "run.sh").write_text(VERL_SMALL)
    verdict = realplan.check("run.sh", device="h100")
    keys = {*verdict.to_dict().keys() - verdict.plan.predict().to_dict().keys(), *Framework.model_fields}
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", PAGES["frameworks.md"], re.MULTILINE))
    assert keys - set(re.findall(r"`(\w+)`", first_cells)) == set()


def test_the_example_rows_of_keys_are_in_the_table():
    (rows,) = examples("architecture.md", "csv")
    table = (ROOT / "planner/frameworks/dialects/keys/verl.csv").read_text(encoding="utf-8")
    assert set(rows.splitlines()) <= set(table.splitlines())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_table_of_commands_has_exactly_the_options(name):
    (usage,) = re.findall(rf"^\| `realplan {name} (.*?)`", PAGES["commands.md"], re.MULTILINE)
    options = {option for parameter in COMMANDS[name].params for option in parameter.opts if option.startswith("--")}
    assert set(re.findall(r"--[a-z-]+", usage)) == options - {"--set", "--json"}


def test_the_files_that_the_architecture_names_exist():
    named = set(re.findall(r"`([\w/]+\.py|[\w/]+/|(?:planner|runtime|tests)/\w+)`", PAGES["architecture.md"]))
    folders = ("planner", "runtime", "profiler", "realplan", "plans", "benchmarks", "tests")
    present = [
        f"/{path.relative_to(ROOT)}/" for folder in folders for path in (ROOT / folder, *(ROOT / folder).rglob("*"))
    ]
    assert len(named) > 50
    assert [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}/") for path in present)] == []
