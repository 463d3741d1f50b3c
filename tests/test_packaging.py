"""What a wheel and a git install hold, and that each works away from the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests import tiny
from tests.planner.spec import samples

ROOT = Path(__file__).parents[1]
LINKED = ("planner", "profiler", "runtime")


def python(*arguments, cwd, path="", program=sys.executable):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    return subprocess.run([program, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def copy_source(folder):
    for name in ("realplan", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(source):
    """With this environment's setuptools, but without its own realplan, as in an isolated build."""
    packages = importlib.metadata.distribution("setuptools").locate_file("")
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    return python("-S", "-c", script, cwd=source, path=packages)


def install(requirement, folder):
    """Install into a new environment, which borrows this one's libraries, and return its folder.

    A folder that a .pth file names has its own .pth files ignored, so the editable checkout is not on the path.
    """
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    pip = python("-m", "pip", "--python", folder / "bin/python", "install", *options, requirement, cwd=folder)
    assert pip.returncode == 0, pip.stderr
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("source"))
    built = build_wheel(source)
    assert built.returncode == 0, built.stderr
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("from_wheel"))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("repository"))
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "All"]):
        subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
    return install(f"git+{source.as_uri()}", tmp_path_factory.mktemp("from_git"))


@pytest.fixture
def project(inputs, tmp_path):
    """A folder with a PPO job for two CPU devices."""
    job = tiny.job(inputs, cluster={"device": "cpu", "devices_per_node": 2}, training={"steps": 1})
    return samples.write(tmp_path / "job.yaml", job).parent


def test_the_wheel_holds_every_source_file_under_one_name(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    files = [path for name in LINKED for path in (ROOT / name).rglob("*.*") if "__pycache__" not in path.parts]
    assert [path for path in files if not (tmp_path / "realplan" / path.relative_to(ROOT)).is_file()] == []
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".dist-info"] == ["realplan"]
    assert (tmp_path / "realplan/py.typed").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_an_install_searches_and_trains_away_from_the_checkout(origin, request, project):
    environment = request.getfixturevalue(origin)
    interpreter, command = environment / "bin/python", environment / "bin/realplan"
    script = "import realplan, sys; print(realplan.__file__, *sys.path, sep='\\n')"
    package, *paths = python("-c", script, cwd=project, program=interpreter).stdout.splitlines()
    assert Path(package).resolve().is_relative_to(environment)
    assert str(ROOT) not in paths
    for words in (["search", "--proposals", "1000"], ["run", "plan.yaml"]):
        done = python(command, *words, cwd=project, program=interpreter)
        assert done.returncode == 0, done.stderr
    (metrics,) = tiny.read_lines(project / "runs/plan/metrics.jsonl")
    assert metrics["actor/grad_norm"] > 0
    assert (project / "runs/plan/actor/config.json").is_file()


@pytest.mark.slow
def test_the_base_install_plans_and_names_the_extra_that_running_needs(from_wheel, project):
    distribution = importlib.metadata.Distribution.at(next(from_wheel.rglob("realplan-*.dist-info")))
    extra = [re.match(r"[a-z0-9]+", line)[0] for line in distribution.requires if 'extra == "run"' in line]
    assert "torch" in extra
    # None in sys.modules makes a package look absent.
    script = (
        f"import sys, pkgutil; sys.modules.update(dict.fromkeys({extra}));"
        f"pkgutil.resolve_name({distribution.entry_points['realplan'].value!r})()"
    )
    searched = python("-c", script, "search", "--proposals", "1000", cwd=project, program=from_wheel / "bin/python")
    assert searched.returncode == 0, searched.stderr
    for line in (["run", "plan.yaml"], ["profile"]):
        refused = python("-c", script, *line, cwd=project, program=from_wheel / "bin/python")
        assert (refused.returncode, "realplan[run]" in refused.stderr) == (2, True), refused.stderr


def test_a_clone_without_symbolic_links_fails_to_build(tmp_path):
    source = copy_source(tmp_path)
    for name in LINKED:
        (source / "realplan" / name).unlink()
        (source / "realplan" / name).write_text(f"../{name}")
    built = build_wheel(source)
    assert built.returncode != 0
    assert "ModuleNotFoundError" in built.stderr
    assert not list(source.glob("dist/*.whl"))


@pytest.mark.parametrize(
    ("statement", "heavy"),
    [
        ("from realplan import *", {"torch", "numba", "matplotlib"}),
        ("import realplan.cli", {"torch", "numba", "matplotlib", "numpy", "pydantic"}),
    ],
)
def test_importing_loads_no_heavy_library(statement, heavy):
    loaded = python("-c", f"{statement}; import sys; print(*sys.modules)", cwd=ROOT).stdout.split()
    assert "realplan" in loaded
    assert not heavy.intersection(loaded)
