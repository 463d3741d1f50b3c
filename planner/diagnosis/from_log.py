"""Prices the run behind a framework's console log, through the same reading of its config as `check`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from realplan.planner.diagnosis.changes import faster_configs
from realplan.planner.diagnosis.check_command import SOME_CORRECTION, CheckCommand
from realplan.planner.diagnosis.correction import correction_of, with_lengths
from realplan.planner.diagnosis.evidence import NOTABLE_SHARE, Change, Evidence
from realplan.planner.diagnosis.levers import levers_that_gain
from realplan.planner.diagnosis.logs.configs import config_of
from realplan.planner.diagnosis.logs.history import LoggedConfig
from realplan.planner.diagnosis.logs.reading import Log, read_config
from realplan.planner.diagnosis.measurements import Measurements
from realplan.planner.diagnosis.rollouts import rates_of
from realplan.planner.diagnosis.stages import comparable, predicted_stages
from realplan.planner.diagnosis.turns import logged_turns
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import LAUNCHER_KEYS, PROGRAM
from realplan.planner.frameworks.environment import assumed_of_turns, drop_note_on_turns
from realplan.planner.frameworks.reading.command_line import words_of, written_in
from realplan.planner.frameworks.reading.reader import GivenFacts, read
from realplan.planner.frameworks.reading.sources import load_config
from realplan.planner.frameworks.reading.versions import FORK, Version, version_of
from realplan.planner.frameworks.rollout_options import assumed_of_rollouts
from realplan.planner.plan import Plan
from realplan.planner.report.terminal import listed, seconds
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import MAX_TOKENS

# The stages for which an asynchronous trainer does not wait on its rollout.
_TRAINERS_OWN = ("update_weights", "sleep_and_wake", "old_log_prob", "ref", "values", "update_critic", "update_actor")
_MOST_NAMED = 5
_WAY_OUT = "change the setting after --"


@dataclass(frozen=True)
class Given:
    """Holds what a user adds to a log."""

    device: str | None
    # A launch script, a YAML file, or another log that has the config.
    script: Path | None
    # Words of the framework's own command line, which are added to its config.
    settings: Sequence[str]
    variables: Mapping[str, str]
    overrides: Sequence[str]
    # The script's own arguments.
    arguments: Sequence[str] = ()


def diagnose_log(log: Log, given: Given) -> tuple[Evidence, list[Change]]:
    reader, notes = log.reader, Notes()
    history = reader.history
    measurements = Measurements(history.steps)
    logged = history.config
    source = given.script or (log.path if logged else None)
    if given.script and given.script.suffix.lower() == ".log":
        logged, given = read_config(given.script, type(reader)), replace(given, script=None)
    version = version_of(reader.dialect, _config(log, logged, given, measurements, notes))
    dialect, launched = version.dialect, version.config
    fork = reader.fork(launched)
    for remark in _remarks_on(version, fork):
        notes.assume(remark)
    implied = reader.implied(launched, measurements.stages_s, notes)
    config = launched.changed(implied)
    facts = GivenFacts(config.origin, given.device, given.overrides)
    reading = read(dialect, config, facts, notes)
    rates = rates_of(reading, measurements, given.overrides)
    for override in rates.overrides:
        notes.assume(f"By the log, it is priced with --set {override}. The correction holds that too.")
    if overrides := [*_overrides_shown(reading.job, measurements, notes), *rates.overrides]:
        facts = replace(facts, overrides=(*given.overrides, *overrides))
        reading = replace(read(dialect, config, facts), notes=notes)
    if not reading.plan:
        raise InputError(f"{config.origin}: has no layout that can be priced: {notes.violations[-1]}; {_WAY_OUT}")

    for assumption in assumed_of_rollouts(reading.job, [*facts.overrides], None):
        notes.assume(assumption)
    lengths, turns = measurements.fitted_lengths(reading.job), logged_turns(reading.job, measurements)
    lengths = lengths.with_turns(turns.turns, turns.observation or lengths.observation)
    plan = with_lengths(reading.plan, lengths)
    drop_note_on_turns(notes, plan.job, plan.profile)
    for assumption in assumed_of_turns(plan.job, plan.profile):
        notes.assume(assumption)
    gen_is_wait = reader.times_the_wait and _generates_apart(plan)
    predicted_s, priced_s = _paired(plan, measurements.stages_s, gen_is_wait, reader.hides_logprobs_in_gen)
    correction = rates.added_to(correction_of(reading.plan, lengths, priced_s))
    corrected = replace(facts, profile=correction)
    options = _options(version, bool(fork), replace(given, overrides=[*facts.overrides]))
    check = CheckCommand(source, options, _settings(version, given.settings, implied))
    evidence = Evidence(
        framework=dialect.name,
        title=f"{fork}, a fork of {dialect.title}" if fork else dialect.title,
        measurements=measurements,
        steps=len(measurements.steps) + history.forgotten,
        plan=plan,
        predicted_s=predicted_s,
        gen_is_wait=gen_is_wait,
        correction=correction,
        events=[*_events(log), *_disagreement(log, launched, given)],
        notes=notes,
        levers=tuple(levers_that_gain(dialect, config, corrected)),
        check=check,
        contradiction=_contradiction(log, logged, given, version, check),
        shared_devices=reader.shared_devices(launched),
        device_gib=reader.device_gib,
    )
    return evidence, faster_configs(dialect, config, corrected, notes)


def _config(log: Log, logged: LoggedConfig | None, given: Given, measurements: Measurements, notes: Notes) -> Config:
    """Return the config that the user gave, or else the logged one, with the user's settings added."""
    dialect = log.reader.dialect
    if given.script or (given.settings and not logged):
        return load_config(given.script, given.settings, dialect, given.variables, notes, given.arguments)[1]
    if logged is None:
        found = f"has steps of {dialect.title}, which take {seconds(measurements.step_s)}"
        raise InputError(f"{log.path}: {found}, but not its whole config; {log.reader.config_advice}")
    return config_of(dialect, logged, log.path, given.settings, given.variables, notes)


def _remarks_on(version: Version, fork: str | None) -> Iterator[str]:
    dialect, audit = version.dialect, version.audit
    if fork:
        yield f"The config is one of {fork}, which is read as {dialect.title}: what the fork changed is not known."
    yield f"The version is taken as {dialect.title} {dialect.release.name}, because {version.reason}."
    if not dialect.release.is_supported:
        yield (
            f"The supported versions are {dialect.supported_versions}. {dialect.release.name} is only the nearest "
            "older one by its keys, and its rules are not known, so the run's version may refuse a change."
        )
    for remark in (*audit.violations, *audit.remarks())[:_MOST_NAMED]:
        yield remark if remark.endswith("?") else f"{remark}."


def _options(version: Version, is_fork: bool, given: Given) -> list[str]:
    """Return the options with which `check` reads the config as it is read here."""
    release = version.dialect.release
    options = [("--device", given.device)] if given.device else []
    # An older version cannot be named, but is inferred again.
    if release.is_supported:
        options.append(("--framework-version", release.name + (FORK if is_fork or version.audit.refused else "")))
    options += [("--env", f"{name}={value}") for name, value in given.variables.items()]
    options += [("--arg", argument) for argument in given.arguments]
    options += [("--set", override) for override in given.overrides]
    return [word for option in options for word in option]


def _settings(version: Version, given: Sequence[str], implied: Settings) -> list[str]:
    """Return the user's settings with those that the log implies, as far as the version has keys for them."""
    dialect = version.dialect
    known = {key: value for key, value in implied.items() if dialect.has_key(key, version.config)}
    # Only the words after a program are read.
    program = [known.pop(PROGRAM)] if PROGRAM in known else []
    return [*program, *given, *words_of(dialect, known)]


def _contradiction(
    log: Log, logged: LoggedConfig | None, given: Given, version: Version, check: CheckCommand
) -> str | None:
    """Warn if the user's settings change the log's config, since its times are then set against another run."""
    if given.script or not (logged and given.settings):
        return None
    dialect = version.dialect
    as_run = dialect.reread(config_of(dialect, logged, log.path, (), given.variables, Notes()))
    added = dialect.config("the settings", {}, {}, written_in(dialect, given.settings, Notes()))
    keys = [
        added.name(key)
        for key, value in added.given.items()
        if key not in LAUNCHER_KEYS and dialect.has_key(key, as_run) and _contradicts(as_run, key, value)
    ]
    if not keys:
        return None
    return (
        f"The log's config has another {_named(keys)} than the settings after --. Unless those mend what was read, "
        "the times are set against a config that did not run, and the findings and the correction are wrong. "
        f"To try a change, diagnose without it and with --out {SOME_CORRECTION}, and then run: "
        f"{check.line(SOME_CORRECTION)}"
    )


def _contradicts(config: Config, key: str, value: object) -> bool:
    try:
        return config.differs(key, value) and str(config.get(key)).lower() != str(value).lower()
    except InputError:
        # The log's value refers to something that it lacks.
        return False


def _overrides_shown(job: Job, measurements: Measurements, notes: Notes) -> Iterator[str]:
    """Yield an override for each key of the job that the log contradicts, and note it."""
    reasons = {}
    if "old_log_prob" in measurements.stages_s and "actor_infer" not in job.dataflow.names:
        reasons["framework.recompute_logprobs=true"] = "old log-probabilities, which its config would skip"
    if logged_turns(job, measurements).turns and not job.environment:
        reasons["environment={}"] = "turns, which its config does not"
    for part, assumed in job.lengths.parts.items():
        seen = measurements.length(part, assumed.max)
        if seen.mean and seen.mean > seen.cap:
            cap = min(math.ceil(max(seen.mean, seen.max or 2 * seen.mean)), MAX_TOKENS)
            reasons[f"lengths.{part}.max={cap}"] = f"a mean {part} beyond the cap of {seen.cap:,} that was read"
    for override, reason in reasons.items():
        notes.assume(f"The log shows {reason}, so it is priced with --set {override}. Give check that too.")
        yield override


def _generates_apart(plan: Plan) -> bool:
    rollout, trainer = (plan.calls[name].layout.mesh for name in ("actor_generate", "actor_train"))
    return bool(plan.job.training.staleness) and rollout != trainer


def _paired(
    plan: Plan, measured_s: Mapping[str, float], gen_is_wait: bool, hides_logprobs_in_gen: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the predicted stages as the log times them, and the measured ones as the cost model prices them."""
    predicted_s = {stage: time_s for stage, time_s in comparable(predicted_stages(plan), measured_s).items() if time_s}
    priced_s = dict(measured_s)
    if "gen" not in measured_s:
        return predicted_s, priced_s
    if gen_is_wait:
        # Generation has the whole step but the sync. It needs all of that if the trainer waits, and otherwise no more.
        available_s = measured_s["step"] - measured_s.get("update_weights", 0.0)
        waits = measured_s["gen"] >= NOTABLE_SHARE * measured_s["step"]
        priced_s["gen"] = available_s if waits else min(available_s, predicted_s["gen"])
        predicted_s["gen"] = max(0.0, predicted_s["step"] - sum(predicted_s.get(name, 0.0) for name in _TRAINERS_OWN))
    elif hides_logprobs_in_gen and "old_log_prob" not in measured_s:
        logprobs_s = predicted_s.pop("old_log_prob", 0.0)
        predicted_s["gen"] += logprobs_s
        priced_s["old_log_prob"] = logprobs_s * min(1.0, measured_s["gen"] / predicted_s["gen"])
        priced_s["gen"] -= priced_s["old_log_prob"]
    return predicted_s, priced_s


def _events(log: Log) -> Iterator[str]:
    history = log.reader.history
    if log.error:
        yield f"After its last step the log has an error: {log.error}"
    if history.restarts:
        times = "once" if history.restarts == 1 else f"{history.restarts:,} times"
        yield f"The run restarted {times}. Of a step that it repeated, the later one counts."
    if history.under_other_configs:
        yield f"A restart changed {_named(history.changed)}, so the steps before it are left out."


def _disagreement(log: Log, config: Config, given: Given) -> Iterator[str]:
    """Say where a script that the user gave differs from the config in the log."""
    dialect, logged = log.reader.dialect, log.reader.history.config
    if given.script and logged:
        theirs = dialect.config(str(log.path), logged.settings).given
        stated = {key: value for key, value in config.given.items() if key in dialect.defaults and key in theirs}
        plain = {key: value for key, value in stated.items() if "$" not in str(value)}
        if keys := LoggedConfig(plain).differences(LoggedConfig({key: theirs[key] for key in plain})):
            yield f"{given.script} is priced, but the log has a config of its own, with another {_named(keys)}."


def _named(keys: list[str]) -> str:
    more = len(keys) - _MOST_NAMED
    return listed([*keys[:_MOST_NAMED], f"{more:,} more"] if more > 0 else keys)
