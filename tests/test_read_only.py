"""The commands work where neither the install nor the home folder can be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from realplan import cli
from tests import tiny
from tests.planner.frameworks.configs import VERL_SMALL
from tests.planner.spec import samples
from tests.planner.spec.samples import write

# Root may write anywhere until it gives up its capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
CALL_ONE = """
from realplan.planner.example import twice
print(twice(21), sum(twice.stats.cache_hits.values()))
"""
EXAMPLE = "from realplan.planner.compiling import compiled\n\n@compiled\ndef twice(x):\n    return 2 * x\n"
# The real client, and a hub of our own that has one config.
ASK_THE_HUB = f"""
import http.server, json, os, threading

class Hub(http.server.BaseHTTPRequestHandler):
    content = json.dumps({samples.CONFIG}).encode()

    def do_HEAD(self):
        self.send_response(200)
        for header in (("X-Repo-Commit", "1" * 40), ("ETag", "2" * 40), ("Content-Length", len(self.content))):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)

server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:%d" % server.server_port
import realplan
print(realplan.load_job({samples.job(models={"actor": "someone/model"})}).shapes["actor"].layers)
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder of its own, with a read-only copy of the package and a read-only home."""
    install, home, work, scratch = (tmp_path / name for name in ("install", "home", "work", "scratch"))
    shutil.copytree(Path(cli.__file__).parents[1], install / "realplan", ignore=shutil.ignore_patterns("__pycache__"))
    write(install / "realplan/planner/example.py", EXAMPLE)
    for folder in (home, work, scratch):
        folder.mkdir()
    folders = [home, *(path for path in install.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(scratch), "PYTHONPATH": str(install)}

    def run(*words):
        command = [*UNPRIVILEGED, sys.executable, *words]
        done = subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    assert [*home.iterdir(), *install.rglob("__pycache__")] == []
    for folder in folders:
        folder.chmod(0o755)


@pytest.mark.slow
def test_compiled_code_is_kept_in_a_private_folder_and_in_no_other(python, tmp_path):
    assert [python("-c", CALL_ONE).split() for _ in range(2)] == [["42", "0"], ["42", "1"]]
    (cache,) = (tmp_path / "scratch").iterdir()
    cache.chmod(0o777)
    assert python("-c", CALL_ONE).split() == ["42", "0"]


def test_a_models_shape_still_comes_from_the_hub(python):
    assert python("-c", ASK_THE_HUB).split() == ["6"]


@pytest.mark.slow
def test_the_commands_work(python, tmp_path, inputs):
    work = tmp_path / "work"
    write(work / "job.yaml", samples.job())
    write(work / "run.sh", VERL_SMALL)
    write(work / "tiny.yaml", {"job": tiny.job(inputs), "calls": {"default": {"devices": 0}}})
    for line in ("search --proposals 200", "show --html plan.html", "check run.sh --device h100", "run tiny.yaml"):
        python("-m", "realplan", *line.split())
    assert "data:image/png" in (work / "plan.html").read_text()
    assert (work / "runs/tiny/actor/config.json").exists()
