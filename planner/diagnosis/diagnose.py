"""Diagnoses a framework's console log, or the folder of one of our runs."""

import os
from pathlib import Path

from realplan.planner.diagnosis.from_log import Given, diagnose_log
from realplan.planner.diagnosis.from_run import diagnose_run
from realplan.planner.diagnosis.logs.reading import read_log
from realplan.planner.diagnosis.report import Diagnosis
from realplan.planner.errors import InputError
from realplan.planner.report.progress import Status, no_status


def diagnose(path: Path, given: Given, status: Status = no_status) -> Diagnosis:
    if given.arguments and (not given.script or given.script.suffix.lower() == ".log"):
        raise InputError("--arg gives an argument to a launch script; name that with --config")
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a long name)
        if given.script or given.settings or given.overrides or given.variables:
            raise InputError(f"{path}: a run's folder has its own plan; leave out --config, --env, --set and settings")
        status("Pricing the run, and searching under its correction")
        return Diagnosis(*diagnose_run(path, given.device))
    if not given.device and not any(override.strip().startswith("cluster.device=") for override in given.overrides):
        raise InputError(f"{path}: a log does not say which GPU it ran on; name it, as in --device h100")
    if given.settings and not any("=" in word or word.startswith("--") for word in given.settings):
        raise InputError(f"{given.settings[0]}: is not a setting; give one log, and a script with --config")
    status("Reading the log")
    log = read_log(path)
    status("Pricing the run, and the changes near it")
    return Diagnosis(*diagnose_log(log, given))
