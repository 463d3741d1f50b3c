"""Defines the Python API. Heavy libraries load only inside the function that needs them."""

import importlib.util
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from realplan.planner.cost.profile.discovery import ProfileSource, check_profile_destination
from realplan.planner.cost.profile.file import PROFILE_NAME, Profile
from realplan.planner.errors import DoesNotFitError, InputError, RunError, suggest
from realplan.planner.io.overrides import Overrides, as_assignments
from realplan.planner.plan import Plan, compare, load_plan
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.rehearsal import Rehearsal
from realplan.planner.report.sweep import Sweep
from realplan.planner.spec.job import Job
from realplan.planner.spec.plan_file import Source, load_job

if TYPE_CHECKING:
    from realplan.planner.diagnosis.report import Diagnosis
    from realplan.planner.frameworks.export import Export
    from realplan.planner.frameworks.verdict import Verdict

__all__ = [
    "DoesNotFitError",
    "InputError",
    "Job",
    "Plan",
    "RunError",
    "check",
    "compare",
    "diagnose",
    "export",
    "load_job",
    "load_plan",
    "profile",
    "rehearse",
    "run",
    "save_actor",
    "search",
    "sweep",
    "update",
]

_LAUNCHERS = ("local", "ray")
_RUN_EXTRA = ("torch", "megatron", "transformers", "safetensors", "psutil", "pyarrow", "tensorboard")


def search(
    job: Job | Plan | Source,
    *,
    minutes: float = 10,
    proposals: int | None = None,
    seed: int = 0,
    profile: ProfileSource | None = None,
    framework: str | None = None,
    engine: str | None = None,
) -> Plan:
    """Find the fastest plan that fits. With `proposals`, the same seed gives the same plan on any machine's cores.

    With a `framework`, such as "verl", or in a job that names one, only what that can express is searched.
    Given a plan for it, such as `check(...).plan`, the search starts there.
    With an `engine`, such as "vllm", the plan generates with that one.
    """
    from realplan.planner.frameworks.searching.start import start_in
    from realplan.planner.frameworks.target import FrameworkTarget, best_for_framework
    from realplan.planner.search.search import budget_of, search
    from realplan.planner.spec.generation_engine import with_engine

    target = FrameworkTarget(framework)
    wanted = target.job_for(job.job if isinstance(job, Plan) else _as_job(job))
    if engine is not None:
        wanted = with_engine(wanted, engine)
    found = target.profile_for(wanted, profile)
    if wanted.framework:
        return best_for_framework(wanted, found, budget_of(minutes, proposals, seed), start_in(job, framework))
    return search(wanted, found, minutes, proposals, seed)


def update(
    plan: str | os.PathLike[str],
    *,
    job: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Plan:
    """Take over the edits to the job that a plan came from, keep its placement, and write it to `out` or in place.

    With `job`, the plan takes that file's job as a whole.
    """
    from realplan.planner.search.updating import update

    if not isinstance(plan, str | os.PathLike):
        raise InputError("update: plan is the path of a plan's file, which Plan.save writes")
    return update(Path(plan), Path(job) if job else None, Path(out or plan))


def sweep(
    job: Job | Source,
    values: Mapping[str, Iterable[object]],
    *,
    minutes: float = 1,
    seed: int = 0,
    profile: ProfileSource | None = None,
    deadline_hours: float | None = None,
    framework: str | None = None,
) -> Sweep:
    """Search at each value of some job keys, as in `{"cluster.nodes": [2, 4, 8]}`. `minutes` limits each search.

    The result's `cheapest` is the point that runs the job's steps for the least, within `deadline_hours` if given.
    """
    from realplan.planner.frameworks.searching.start import start_in
    from realplan.planner.frameworks.target import FrameworkTarget
    from realplan.planner.search.sweep import sweep

    target = FrameworkTarget(framework, start_in(job, framework, map(str, values)))
    return sweep(job, values, (), profile, minutes, seed, no_status, deadline_hours, target)


def profile(
    job: Job | Source | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    launcher: str = "local",
    from_run: str | os.PathLike[str] | None = None,
    status: Status = no_status,
) -> Profile:
    """Time the job's layers and the links between devices. The result is written to `out`, or else beside the job.

    With `from_run` nothing is timed, and no job is needed: the profile there is corrected from that run's folder.
    """
    if job is None and from_run is None:
        raise InputError("profile needs a job, or a run's folder as from_run")
    job = None if job is None else _as_job(job)
    path = Path(out) if out is not None else ((job and job.origin.folder) or Path()) / PROFILE_NAME
    check_profile_destination(path)
    if from_run is not None:
        from realplan.profiler.from_run import learn_from_run

        measured = learn_from_run(Path(from_run), Profile.load(path) if path.exists() else None)
        if job and (mismatch := measured.mismatch(job)):
            raise InputError(f"{from_run}: says nothing about {job.origin.label}: {mismatch}")
    elif job is not None:
        _check_installed("profile", launcher)
        from realplan.profiler.measure import measure

        measured = measure(job, launcher, status)
    measured.save(path)
    return measured


def rehearse(plan: Plan | Source, *, status: Status = no_status) -> Rehearsal:
    """Play the plan's workers with no GPU and no weights, and return their peak of tensors beside the prediction.

    It raises `RunError` if a worker fails or leaks memory, or if the messages would hang or be mixed up under NCCL.
    """
    plan = plan if isinstance(plan, Plan) else load_plan(plan)
    _check_installed("rehearse", "local")
    from realplan.runtime.rehearsal.rehearsing import rehearse

    return rehearse(plan, status)


def run(
    plan: Plan | Source,
    *,
    out: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    resume: bool = False,
    launcher: str = "local",
    adapt: bool = False,
    verify: bool = False,
    hang_after_s: float = 600,
    hang_factor: float = 20,
    status: Status = no_status,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> list[dict[str, Any]]:
    """Train, and return each step's metrics. `steps` stops early without changing the learning-rate schedule.

    `resume` continues from the newest whole checkpoint in `out`, if there is one. `adapt` searches again when lengths
    or times drift from the plan's, and switches plans where that pays. `verify` checks every transfer by checksum.
    An instruction hangs once it has taken `hang_after_s` plus `hang_factor` times its predicted time.
    `on_step` gets each step's metrics. If it raises, the run saves a checkpoint, stops, and raises the same.
    """
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step is a function that takes a step's metrics, not {on_step!r:.60}")
    plan = plan if isinstance(plan, Plan) else load_plan(plan)
    _check_installed("run", launcher)
    from realplan.runtime.control.timeouts import HangTimeouts
    from realplan.runtime.replanning.policy import ReplanningPolicy
    from realplan.runtime.run import RunSettings, train

    folder = Path(out) if out is not None else Path("runs", Path(plan.origin).stem)
    timeouts, policy = HangTimeouts(hang_after_s, hang_factor), ReplanningPolicy() if adapt else None
    return train(plan, folder, steps, status, RunSettings(resume, launcher, verify, timeouts, policy, on_step))


def save_actor(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    step: int | None = None,
    merge: bool = False,
    status: Status = no_status,
) -> int:
    """Write the actor in a run's checkpoint to `out`, for `from_pretrained`, and return its step.

    Without `step` the checkpoint is the newest. LoRA adapters become a peft folder, or with `merge` a whole model.
    """
    _check_installed("save-actor", "local")
    from realplan.runtime.save_actor import save_actor

    return save_actor(Path(run), step, Path(out), status, merge)


def check(
    script: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    settings: Iterable[str] = (),
    framework: str | None = None,
    framework_version: str | None = None,
    env: Mapping[str, str] | None = None,
    args: Iterable[str] = (),
    overrides: Overrides = (),
    profile: ProfileSource | None = None,
) -> "Verdict":
    """Tell whether another framework's launch script, YAML file or logged config is valid, fits, and could be faster.

    `settings` are words of the framework's command line. They are added to the script's, or without one are the launch.
    `args` are the script's own arguments, `$1` and on.
    """
    from realplan.planner.diagnosis.logs.configs import load_script_or_log
    from realplan.planner.frameworks.check import check

    return check(
        None if script is None else Path(script),
        _words(settings),
        device=device,
        framework=framework,
        framework_version=_version(framework_version),
        variables=_variables(env),
        arguments=_words(args),
        overrides=_assignments(overrides),
        profile=profile,
        load=load_script_or_log,
    )


def export(
    plan: Plan | Source,
    to: str,
    *,
    against: str | os.PathLike[str] | None = None,
    framework_version: str | None = None,
    env: Mapping[str, str] | None = None,
    args: Iterable[str] = (),
) -> "Export":
    """Write a plan as the settings of a framework, such as "verl". The result has `words` and `remarks`.

    `against` is a launch script or a YAML file. The result then has only the `changes` to it, in its version, and
    `applied_to(words)` makes them. `env` and `args` are the script's variables and arguments.
    """
    from realplan.planner.diagnosis.logs.reading import reader_if_log
    from realplan.planner.frameworks.against import difference
    from realplan.planner.frameworks.dialects.registry import dialect_named
    from realplan.planner.frameworks.export import export

    dialect, plan = dialect_named(to), plan if isinstance(plan, Plan) else load_plan(plan)
    if against is not None:
        if reader_if_log(Path(against)):
            raise InputError(f"{against}: is a log, which has no launch to edit; give --against the script")
        return difference(dialect, plan, Path(against), _version(framework_version), _variables(env), _words(args))
    if env or _words(args):
        raise InputError("--env and --arg are for a script; name it with --against")
    return export(dialect, plan, _version(framework_version))


def diagnose(
    log: str | os.PathLike[str],
    *,
    device: str | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Iterable[str] = (),
    env: Mapping[str, str] | None = None,
    args: Iterable[str] = (),
    overrides: Overrides = (),
    out: str | os.PathLike[str] | None = None,
    status: Status = no_status,
) -> "Diagnosis":
    """Explain a step from a console log of verl, slime or AReaL, or from a run's folder. `out` gets the correction.

    For a log that lacks its config, `config` is the launch script, a YAML file or another log, and `env` and `args`
    are a script's variables and arguments. `settings` are words of the framework's command line, which are added.
    """
    from realplan.planner.diagnosis.diagnose import diagnose
    from realplan.planner.diagnosis.from_log import Given
    from realplan.planner.diagnosis.report import check_destination

    if isinstance(settings, str):
        raise InputError(f"diagnose: settings is a list of words, as in {settings.split()}")
    if out is not None:
        check_destination(Path(out))
    config_path = Path(config) if config else None
    given = Given(device, config_path, [*settings], _variables(env), _assignments(overrides), _words(args))
    diagnosis = diagnose(Path(log), given, status)
    if out is not None:
        diagnosis.save(out)
    return diagnosis


def _words(words: Iterable[str]) -> list[str]:
    return shlex.split(words) if isinstance(words, str) else [*map(str, words)]


def _assignments(overrides: Overrides) -> list[str]:
    return [*as_assignments(overrides)] if isinstance(overrides, Mapping) else _words(overrides)


def _variables(env: Mapping[str, object] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (env or {}).items()}


def _version(version: object) -> str | None:
    if version is None or isinstance(version, str):
        return version
    raise InputError(f'framework_version is text, as in "{version}", since 0.10 and 0.1 are one number')


def _as_job(job: Job | Source) -> Job:
    return job if isinstance(job, Job) else load_job(job)


def _check_installed(command: str, launcher: str) -> None:
    if launcher not in _LAUNCHERS:
        raise InputError(f"--launcher: there is no '{launcher}'; {suggest(launcher, _LAUNCHERS)}")
    if launcher == "ray" and importlib.util.find_spec("ray") is None:
        raise InputError("--launcher ray needs the 'ray' extra; in a clone of realplan, run: pip install '.[run,ray]'")
    if missing := [package for package in _RUN_EXTRA if importlib.util.find_spec(package) is None]:
        raise InputError(
            f"'realplan {command}' needs the 'run' extra, realplan[run], and {missing[0]} is not installed; "
            "in a clone of realplan, run: pip install '.[run]'"
        )
