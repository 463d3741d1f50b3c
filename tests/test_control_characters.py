"""No text from a user's files steers the terminal, or becomes markup on a page."""

import json
import subprocess
from pathlib import Path

import pytest

from realplan.planner.io.quoting import command_line
from realplan.planner.report.blocks import Row, Table
from realplan.planner.report.terminal import as_text
from tests.planner.diagnosis import logs
from tests.planner.frameworks.configs import VERL_SMALL, A
from tests.planner.spec import samples
from tests.planner.spec.samples import write
from tests.test_cli import command, folder  # noqa: F401

# It sets a window's title, begins an escape in one character, and is markup for rich and for a browser.
ODD = "odd\x1b]0;t\x07\x9b[/x]<x>"
NAME = "odd\x1b\x07\x9b<x>"


@pytest.fixture
def files(folder):  # noqa: F811
    write(Path(NAME, "config.json"), json.dumps(samples.CONFIG))
    job = samples.job(models={"actor": f"./{NAME}", "reward": f"{NAME}.py:score"}, sampling={"stop": ODD})
    source = {"config": ODD, "unmodelled": [ODD], "not_carried": [ODD]}
    write(Path("job.yaml"), job)
    write(Path("plan.yaml"), samples.plan(job="job.yaml"))
    write(Path("verl.yaml"), job | {"framework": {"name": "verl", "source": source}})
    write(Path("other.yaml"), job | {"data": NAME})
    write(Path("unknown.yaml"), job | {ODD: 1})
    write(Path("run.sh"), f"{VERL_SMALL.strip()} '{ODD}' '{A}.model.path=/{NAME}/Qwen2.5-0.5B' '+{NAME}=1'")
    write(Path("run.log"), logs.verl_dump({f"{A}.model.path": f"/{NAME}/Qwen2.5-7B"}) + logs.verl_steps())
    samples.profile_of("job.yaml", hardware=ODD).save("odd.json")


@pytest.mark.parametrize(
    "lines",
    [
        ["show --profile odd.json --html page.html", "show --program"],
        ["search unknown.yaml"],
        [f"init --out {NAME}.yaml", f"show --trace {NAME}.json"],
        [f"search --proposals 50 --out {NAME}.yaml", f"update {NAME}.yaml --job other.yaml"],
        ["search verl.yaml --proposals 1", "export plan.yaml --to verl", "show --html page.html"],
        ["export plan.yaml --to openrlhf --set algorithm=rloo --set batch.samples_per_prompt=2"],
        ["check run.sh --device h100 --out plan.yaml", "export plan.yaml --to verl --against run.sh"],
        [f"diagnose run.log --device h100 --out {NAME}.json"],
        [f"sweep job.yaml batch.prompts=8,16 --minutes 0.01 --out {NAME}.svg"],
    ],
    ids=lambda lines: "+".join(line.split()[0] for line in lines),
)
def test_commands_spell_out_control_characters(command, files, lines):  # noqa: F811
    outcomes = [command(line) for line in lines]
    pages = "".join(page.read_text() for page in Path().glob("*.html"))
    printed = "".join(outcome.out + outcome.err for outcome in outcomes)
    assert [outcome.status == 2 for outcome in outcomes] == ["unknown" in line for line in lines], printed
    assert "odd" in printed
    assert not set(printed + pages) & set("\x1b\x07\x9b")
    assert "<x>" not in pages


def test_a_note_under_a_table_is_spelled_out():
    assert r"odd\x1b]0;t\x07\x9b[/x]<x>" in as_text(Table(["call"], [Row(["a"], note=ODD)]).in_terminal())


def test_a_printed_command_gives_a_shell_its_words():
    words = [ODD, "it's\n\\n", "a\N{NO-BREAK SPACE}b é", "$HOME *", ""]
    line = command_line(["printf", r"%s\0", *words])
    assert line.isprintable()
    assert subprocess.run(["bash", "-c", line], capture_output=True).stdout.decode().split("\0")[:-1] == words
