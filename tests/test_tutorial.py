"""The tutorial's commands run as they are written, and print what it shows.

A `text` block is the output of the block before it. In it, `...` stands for anything, and `^C` for a Ctrl-C.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
NUMBER = r"-?\d[\d,.]*(?:e[-+]\d+)?"
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
# The language and the code of each example, and the output that is shown for it.
EXAMPLES = re.findall(r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", TUTORIAL, re.DOTALL | re.MULTILINE)


def run_command(command, interrupt_at=None):
    """Return all that a command prints. It gets a Ctrl-C at the first line that starts with `interrupt_at`."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), "COLUMNS": "80"}
    lines = []
    with subprocess.Popen(
        ["sh", "-c", f"exec {command}"], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            lines.append(line)
            if interrupt_at and line.startswith(interrupt_at):
                process.send_signal(signal.SIGINT)
    assert process.returncode == (128 + signal.SIGINT if interrupt_at else 0), "".join(lines)
    return "".join(lines)


def run_example(language, code, shown):
    if language == "python":
        return run_command(shlex.join(["python", "-c", code]))
    output, step_before_ctrl_c = "", re.search(r"^(step \S+) .*\n\^C", shown, re.MULTILINE)
    for command in code.splitlines():
        if command.startswith("cd "):
            os.chdir(command.removeprefix("cd "))
        else:
            output += run_command(command, step_before_ctrl_c and step_before_ctrl_c[1])
    return output


def not_printed(shown, output, is_measured=False):
    """Return the shown lines that the output lacks, or has out of order. Measured numbers may be any numbers."""
    output, position, missing = " ".join(output.split()), 0, []
    for line in re.split(r"\n|\.\.\.|\^C", shown):
        text = " ".join(line.split())
        fixed = re.split(NUMBER, text) if is_measured or "plans tried in" in text else [text]
        if found := re.compile(NUMBER.join(map(re.escape, fixed))).search(output, position):
            position = found.end()
        else:
            missing.append(line)
    return missing


def test_only_measured_numbers_may_differ():
    assert not_printed("step 1  took 2.5 s\n...\ndone", "step 1 took\n2.5 s and is done") == []
    assert not_printed("took 2.5 s", "took 31 s") == ["took 2.5 s"]
    assert not_printed("took 2.5 s", "took 31 s", is_measured=True) == []
    assert not_printed("took 2.5 s", "lost 31 s", is_measured=True) == ["took 2.5 s"]
    assert not_printed("second\nfirst", "first second") == ["first"]


@pytest.mark.slow
def test_the_tutorial_trains_a_model_and_prints_what_it_shows(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "plans", tmp_path / "clone/plans")
    monkeypatch.chdir(tmp_path / "clone")
    for language, code, shown in EXAMPLES:
        output = run_example(language, code, shown)
        assert not_printed(shown, output, is_measured="runs/" in code) == [], f"{code}\n{output}"

    metrics = tiny.read_lines(Path("runs/first/metrics.jsonl"))
    assert [line["step"] for line in metrics] == list(range(41))
    assert metrics[0]["val/score/mean"] == pytest.approx(0.339, abs=0.001)
    rewards = [line["critic/score/mean"] for line in metrics[1:]]
    assert mean(rewards[-10:]) > mean(rewards[:10]) + 0.05
