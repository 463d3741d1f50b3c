"""Checks the launches of configs.py, each with some more settings."""

import shlex

from realplan.planner.frameworks.check import check
from tests.planner.frameworks.configs import LAUNCHES
from tests.planner.spec import samples


def words_of(name, more=""):
    return shlex.split(f"{LAUNCHES[name][1]} {more}")


def checked(name, more="", *overrides, **options):
    usual = {"device": "h100", "framework": LAUNCHES[name][0], "overrides": overrides, "advise": False}
    return check(None, words_of(name, more), **usual | options)


def script_of(folder, name, more=""):
    return samples.write(folder / "run.sh", f"python3 -m {shlex.join(words_of(name, more))}\n")


def text_of(view):
    return " ".join(str(view).split())
