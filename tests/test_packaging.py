import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.planner.spec import samples

ROOT = Path(__file__).parents[1]
LINKED = ("planner", "profiler", "runtime")


def python(*arguments, cwd, path=""):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def copy_source(folder):
    for name in ("realplan", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(source):
    """With this environment's setuptools, but without its own realplan, as in an isolated build."""
    packages = importlib.metadata.distribution("setuptools").locate_file("")
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    return python("-S", "-c", script, cwd=source, path=packages)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = copy_source(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("site")
    built = build_wheel(source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    return site


def test_the_wheel_holds_every_source_file_under_one_name(installed):
    files = [path for name in LINKED for path in (ROOT / name).rglob("*.*") if "__pycache__" not in path.parts]
    assert [path for path in files if not (installed / "realplan" / path.relative_to(ROOT)).is_file()] == []
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["realplan"]
    assert (installed / "realplan/py.typed").is_file()


@pytest.mark.slow
def test_the_base_install_plans_and_names_the_extra_that_running_needs(installed, tmp_path):
    distribution = importlib.metadata.Distribution.at(next(installed.glob("*.dist-info")))
    extra = [re.match(r"[a-z0-9]+", line)[0] for line in distribution.requires if 'extra == "run"' in line]
    assert "torch" in extra
    # None in sys.modules makes a package look absent.
    script = (
        f"import sys, pkgutil; sys.modules.update(dict.fromkeys({extra})); import realplan;"
        f"assert realplan.__file__.startswith({str(installed)!r});"
        f"pkgutil.resolve_name({distribution.entry_points['realplan'].value!r})()"
    )
    samples.write(tmp_path / "job.yaml", samples.job())
    searched = python("-c", script, "search", "--proposals", "1000", cwd=tmp_path, path=installed)
    assert searched.returncode == 0, searched.stderr
    for line in (["run", "plan.yaml"], ["profile"]):
        refused = python("-c", script, *line, cwd=tmp_path, path=installed)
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
