"""Prices the changes that have a catch: responses that outlive a step, and drafts of unknown acceptance."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from realplan.planner.diagnosis.evidence import Change, Lever
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.reading.reader import Facts, Reading, read
from realplan.planner.frameworks.suggestions import describe_changes
from realplan.planner.plan import Plan

# These cost more than an edit, so they must gain more than a small change does.
_LEAST_LEVER_GAIN = 0.1
_DRAFT_TOKENS = 3


def levers_that_gain(dialect: Dialect, config: Config, facts: Facts) -> Iterator[Lever]:
    """Yield the least increase in staleness that gains enough, and drafts if they would."""
    before = read(dialect, config, facts)
    if not before.plan:
        return
    if found := _first_gain(dialect, config, facts, before, dialect.levers(config, before.job)):
        yield Lever(found[0], "it changes learning, since more responses go on under newer weights")
    if dialect.can_draft and not before.job.speculation:
        found = _first_gain(dialect, config, facts, before, [_with_drafts(dialect, before.plan)])
        if found and (speculation := found[1].job.speculation):
            chance = speculation.acceptance
            yield Lever(found[0], f"it assumes that a drafted token is accepted with a chance of {chance:g}")


def _first_gain(
    dialect: Dialect, config: Config, facts: Facts, before: Reading, candidates: Iterable[Settings]
) -> tuple[Change, Reading] | None:
    assert before.plan
    unchanged_s = before.plan.predict().step_s
    for settings in candidates:
        changes = {key: value for key, value in settings.items() if config.differs(key, value)}
        try:
            after = read(dialect, config.changed(changes), facts)
        except InputError:
            continue
        is_valid = {*after.notes.violations} <= {*before.notes.violations}
        if (
            after.plan
            and is_valid
            and (prediction := after.plan.predict()).step_s <= unchanged_s * (1 - _LEAST_LEVER_GAIN)
        ):
            described = describe_changes(dialect, config, changes)
            may_not_fit = not after.fits and prediction.peak_memory_gib > before.plan.predict().peak_memory_gib
            return Change(described["change"], described["settings"], prediction, unchanged_s, may_not_fit), after
    return None


def _with_drafts(dialect: Dialect, plan: Plan) -> Settings:
    """Return the settings that make a plan's rollout draft, and that keep its other limits as they are."""
    rollout = plan.calls[GENERATE]
    drafting = replace(rollout, options=replace(rollout.options, draft_tokens=_DRAFT_TOKENS))
    try:
        settings = dialect.settings(plan.job, {**plan.calls, GENERATE: drafting})
    except InputError:
        return {}
    return {key: value for key, value in settings.items() if "speculative" in key or "max-running-requests" in key}
