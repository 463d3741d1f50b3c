"""Judges another framework's config: whether it is valid, whether it fits, and what would be faster."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from realplan.planner.cost.profile.discovery import ProfileSource
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.correction import correction_for
from realplan.planner.frameworks.dialects.base import Dialect, describe_versions
from realplan.planner.frameworks.dialects.registry import dialect_named
from realplan.planner.frameworks.environment import assumed_of_turns, drop_note_on_turns
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.frameworks.reading.reader import Facts, GivenFacts, Reading, read
from realplan.planner.frameworks.reading.removals import split_removals, without_flags
from realplan.planner.frameworks.reading.sources import load_config
from realplan.planner.frameworks.reading.versions import Version, version_of
from realplan.planner.frameworks.rollout_options import assumed_of_rollouts
from realplan.planner.frameworks.suggestions import Adviser
from realplan.planner.frameworks.verdict import Verdict
from realplan.planner.spec.job import Job


def check(
    path: Path | None,
    words: Sequence[str] = (),
    *,
    device: str | None = None,
    framework: str | None = None,
    framework_version: str | None = None,
    variables: Mapping[str, str] | None = None,
    arguments: Sequence[str] = (),
    overrides: Sequence[str] = (),
    advise: bool = True,
    profile: ProfileSource | None = None,
    load: Callable[..., tuple[Dialect, Config]] = load_config,
) -> Verdict:
    """Judge the config that `load` finds in a file and in some words."""
    if not device and not any(override.strip().startswith("cluster.device=") for override in overrides):
        raise InputError("no config says which GPU it runs on; name it, as in --device h100")
    notes = Notes()
    only = dialect_named(framework) if framework else None
    words, removed = split_removals(words) if path else (words, ())
    newest, loaded = load(path, words, only, variables or {}, notes, arguments)
    version = version_of(newest, without_flags(newest, loaded, removed), framework_version)
    dialect, config = version.dialect, version.config
    facts = GivenFacts(config.origin, device, overrides)
    reading = _read(version, facts, notes)
    if profile:
        facts = replace(facts, profile=correction_for(dialect, reading.job, profile))
        reading = replace(read(dialect, config, facts), notes=notes)
        drop_note_on_turns(notes, reading.job, facts.profile)
    priced = facts.profile.with_observed_lengths(reading.job) if facts.profile else reading.job
    for assumption in _assumed_of(priced, overrides, facts.profile):
        notes.assume(assumption)
    # A repair of what may not be broken would cost speed or devices for nothing.
    is_in_doubt = reading.fits is None and not reading.fits_as_priced and not notes.violations
    suggestions = Adviser(dialect, config, facts, reading).suggestions() if advise and not is_in_doubt else []
    return Verdict(version, reading, suggestions, _disagreements(version, reading, facts))


def _read(version: Version, facts: Facts, notes: Notes) -> Reading:
    unread = [f"it lacks {settings}" for settings in notes.unmodelled]
    try:
        return read(version.dialect, version.config, facts, notes)
    except InputError as error:
        # A file that is not here, or a slip in a key, is the likeliest cause of a missing setting.
        others = [each for each in version.audit.violations if f": {each.split()[0]}: " not in str(error)]
        raise type(error)("; also, ".join([str(error), *unread, *others[:3]])) from None


def _disagreements(version: Version, reading: Reading, facts: Facts) -> list[str]:
    """Say what the other candidates would answer, where that is another verdict."""
    ours, answers = _answer(version.audit, reading)[0], defaultdict(list)
    for rival in version.rivals:
        try:
            kind, answer = _answer(rival, read(rival.dialect, rival.config, facts))
        except InputError:
            continue
        if kind != ours:
            answers[kind].append((rival.dialect, answer))
    return [
        f"{version.dialect.title} {describe_versions([dialect for dialect, _ in alike])}: {kind}{alike[-1][1]}"
        for kind, alike in answers.items()
    ]


def _answer(audit: Audit, reading: Reading) -> tuple[str, str]:
    """Return a verdict in a few words, and its cause."""
    if violations := [*audit.violations, *reading.notes.violations]:
        return "invalid", f", because {violations[0]}"
    assert reading.plan, "only a violation leaves no plan"
    if reading.fits is False:
        return "predicted not to fit", f", because {reading.notes.starved or reading.plan.predict().shortfall()}"
    return "valid, and predicted to fit" if reading.fits else "valid, and undecided on memory", ""


def _assumed_of(job: Job, overrides: Sequence[str], profile: Profile | None) -> Iterator[str]:
    if job.algorithm.base in ("grpo", "rloo") and job.batch.samples_per_prompt == 1:
        yield "Each prompt has one sample. An estimator that compares a group, as GRPO does, learns nothing from that."
    for part, length in job.lengths.parts.items():
        is_given = any(override.strip().startswith((f"lengths.{part}", "lengths=")) for override in overrides)
        if length.is_at_cap and not is_given:
            yield f"Every {part} has {length.max:,} tokens, the worst case (--set lengths.{part}.mean=N)."
    yield from assumed_of_rollouts(job, overrides, profile)
    yield from assumed_of_turns(job, profile)
    if not job.cluster.host_memory_gib:
        host_gib = job.cluster.datasheet.host_memory_gib
        yield f"A node has {host_gib:,.0f} GiB of host memory (--set cluster.host_memory_gib=N)."
    if job.reward_functions and not any(function.time_per_sample_s for function in job.reward_functions):
        key = "models.reward.0" if isinstance(job.models.reward, tuple) else "models.reward"
        yield f"The reward function takes no time (--set {key}.time_per_sample_s=S)."
    if job.framework:
        for role, nodes in job.framework.pool_nodes.items():
            yield f"The {role}'s GPUs lie on {nodes} nodes, as the config asks, and its collectives cross them."
