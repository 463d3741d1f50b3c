"""Exports a plan as a framework's command line, or refuses it where that would be read as another plan."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.errors import InputError
from realplan.planner.frameworks.carrying.exporting import remarks_on_options, with_options
from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.base import Dialect, Placements
from realplan.planner.frameworks.dialects.helpers import section_of, with_keys
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.environment import remarks_on_environment
from realplan.planner.frameworks.lora import check_lora, remarks_on_lora
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.frameworks.reading.command_line import words_of
from realplan.planner.frameworks.reading.reader import facts_of, read
from realplan.planner.frameworks.reading.versions import FORK
from realplan.planner.frameworks.rollout_options import (
    check_fp8,
    foreign_options,
    other_partial_rollouts,
    remarks_on_rollouts,
)
from realplan.planner.frameworks.round_trip import (
    changed_experiment,
    config_of,
    departures,
    other_layouts,
    read_back,
    uneven_updates,
    written,
)
from realplan.planner.frameworks.stand_ins import keys_following
from realplan.planner.io.quoting import command_line
from realplan.planner.plan import Plan, entries_of
from realplan.planner.report.blocks import Block, Code, Paragraph, View
from realplan.planner.report.headline import describe_step, memory_warnings
from realplan.planner.report.source import engine_priced_as_vllm, source_remarks
from realplan.planner.report.terminal import listed
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.framework import Framework
from realplan.planner.spec.job import Job

_ONLINE = ("ppo", "grpo", "rloo", "remax")


@dataclass(frozen=True, repr=False)
class Export(View):
    """Holds an exported plan.

    `plan` is what the framework makes of the words, and `remarks` are for whoever pastes them.
    """

    words: list[str]
    plan: Plan
    remarks: list[str]

    def _blocks(self) -> list[Block]:
        return [Code([command_line(self.words)]), *map(Paragraph, self.remarks)]


def job_for(dialect: Dialect, job: Job) -> Job:
    """Return the same experiment under this framework. One that it cannot run under any plan is refused."""
    if job.algorithm.base not in _ONLINE or job.dtype != "bf16":
        raise InputError(
            f"{job.origin.label}: only {', '.join(_ONLINE)} in bf16 can be planned for {dialect.title}, "
            f"not {job.algorithm.name} in {job.dtype}"
        )
    if job.training.partial_rollout_tokens:
        raise InputError(
            f"{job.origin.label}: {dialect.title} has no training.partial_rollout_tokens, since it interrupts "
            f"responses by the clock. Remove the key, and for its own partial rollouts give {dialect.partial_rollouts}"
        )
    check_fp8(dialect, job)
    check_lora(dialect, job)
    if job.framework and job.framework.name == dialect.name:
        return job
    source = job.source
    if source and (lost := {key: value for key, value in section_of(job).experiment.items() if value is not None}):
        left = (f"{key} {value}, which {dialect.title} is not given" for key, value in lost.items())
        source = source.model_copy(update={"unmodelled": (*source.unmodelled, *left)})
    of_experts = job.framework.expert_targets if job.framework and job.training.lora else ()
    section = Framework(name=dialect.name, source=source, expert_targets=of_experts)
    # The framework has its own key for that, which is on.
    training = {key: value for key, value in job.training.given.items() if key != "recompute_logprobs"}
    return with_keys(job, framework=section, training=training)


def key_name(dialect: Dialect, key: str) -> str:
    return dialect.dashes + dialect.spelling(key)


def export(dialect: Dialect, plan: Plan, version: str | None = None) -> Export:
    dialect = dialect.of(plan.job) if version is None else dialect.at(version.strip().removesuffix(FORK))
    settings, plan, remarks = expressed(dialect, plan)
    job = plan.job
    settings = with_options(dialect, job, settings, partial(_if_it_keeps, dialect, plan))
    if own := engine_priced_as_vllm(job.source.unmodelled if job.source else ()):
        if kept := _with_engine(dialect, plan, settings, own):
            settings = kept
        else:
            remarks.insert(0, f"This changes the rollout engine from {own} to {plan.calls[GENERATE].layout.engine}.")
    config = config_of(dialect, job, settings)
    remarks += [
        *remarks_on_options(dialect, config, job, "these settings"),
        *remarks_on_environment(dialect, config, job),
    ]
    if guessed := _resting_on_assumptions(dialect, job, plan.calls):
        settings = {key: value for key, value in settings.items() if key not in guessed}
        names = listed([key_name(dialect, key) for key in guessed])
        remarks.append(f"Left out, because the plan has only a stand-in: {names}. Keep your own.")
    for role in (role for role in job.shapes if f"models.{role}" not in job.assumed):
        if "/" not in str(job.models.model(role).name or "/"):
            remarks.append(f"Replace {job.models.model(role).name} with the path of its weights.")
    if not (job.models.actor.name or job.models.actor.path):
        remarks.append("The plan has only the models' shapes; add their paths.")
    return Export(words_of(dialect, settings), plan, list(dict.fromkeys(remarks)))


def _with_engine(dialect: Dialect, plan: Plan, settings: Settings, engine: str) -> Settings | None:
    """Return the settings with the engine that vLLM stood in for, unless the plan needs what only another one has."""
    if not dialect.other_engine_key or any(".vllm." in key for key in settings):
        return None
    kept = settings | {dialect.other_engine_key: engine}
    return kept if _if_it_keeps(dialect, plan, kept) else None


def _if_it_keeps(dialect: Dialect, plan: Plan, settings: Settings) -> Config | None:
    """Return the config of some settings, if this version takes them and they are still this plan."""
    config = config_of(dialect, plan.job, settings)
    try:
        back = read(dialect, config, facts_of(plan.job, plan.profile))
    except InputError:
        return None
    audit = Audit(dialect, config, is_stock=True)
    is_taken = not (audit.unknown or audit.violations or back.notes.violations)
    return config if is_taken and back.entries == entries_of(plan) else None


def expressed(dialect: Dialect, plan: Plan) -> tuple[Settings, Plan, list[str]]:
    """Return a plan's settings, the plan that they are read as, and remarks. What they would lose is refused."""
    plan, remarks = _in_version(dialect, plan)
    job = job_for(dialect, plan.job)
    # Whether the plan was made for this framework.
    is_theirs, way_out = job is plan.job, f"realplan search {shlex.quote(plan.origin)} --for {dialect.name}"
    if remarks or not (is_theirs or dialect.release == dialect.releases[-1]):
        name = "" if is_theirs else f" --set framework={dialect.name}"
        way_out += f"{name} --set 'framework.version=\"{dialect.release.name}\"'"

    def refusal(reason: str) -> InputError:
        return InputError(
            f"{plan.origin}: {dialect.title} cannot express this plan: {reason}. For one that it can: {way_out}"
        )

    if reason := next(foreign_options(dialect, entries_of(plan)), None):
        raise refusal(reason)
    wanted = plan if is_theirs else _converted(dialect, job, plan)
    if job.training.lora and (reason := dialect.lora_obstacle(job, wanted.calls["actor_train"].layout.engine)):
        raise refusal(reason)
    settings = written(dialect, job, wanted.calls)
    back = read_back(dialect, job, settings, plan.profile if is_theirs else None)
    changed = changed_experiment(job, back.job) or uneven_updates(job)
    if reason := changed or next(iter(back.notes.violations), back.notes.starved):
        raise refusal(reason)
    assert back.plan, "only a violation leaves no plan"
    if reason := next((departures if is_theirs else other_layouts)(wanted, back.plan), None):
        raise refusal((job.source and job.source.starved) or reason)
    prediction = back.plan.predict()
    if not is_theirs and not prediction.fits:
        raise refusal(f"with its memory habits, {prediction.shortfall()}")
    if not is_theirs:
        remarks += _remarks_on_conversion(dialect, plan, back.plan)
    elif not prediction.fits:
        remarks.append(f"This plan is predicted not to fit: {prediction.shortfall()}.")
    remarks += [*remarks_on_rollouts(dialect, back.plan), *back.notes.side_effects, *memory_warnings(prediction)]
    remarks += [*remarks_on_lora(back.plan), *source_remarks(job)]
    return settings, back.plan, remarks


def _remarks_on_conversion(dialect: Dialect, plan: Plan, exported: Plan) -> Iterator[str]:
    """Say what becomes of a plan that was not made for this framework."""
    yield (
        f"This plan was not made for {dialect.title}. Its layouts are kept; with {dialect.title}'s engines and "
        f"offloading, a step is predicted at {describe_step(exported.predict())}, "
        f"not {rough_seconds(plan.predict().step_s)}."
    )
    yield from other_partial_rollouts(dialect, plan.job, exported.job)
    if any(each.layout.cp > 1 for each in exported.calls.values()):
        yield (
            f"For cp, {dialect.title} passes keys and values round a ring, where realplan trades tokens for heads. "
            "It is priced as the latter."
        )
    if fused := [name for name, placement in plan.calls.items() if placement.tail or placement.fuse_with]:
        yield f"{dialect.title} fuses no calls, so the tail or fuse_with of {listed(fused)} is dropped."


def _in_version(dialect: Dialect, plan: Plan) -> tuple[Plan, list[str]]:
    """Return a plan of this framework as one for this version, and a remark if that is another."""
    section, planned = plan.job.framework, dialect.versions()[-1].of(plan.job)
    if not section or section.name != dialect.name or planned.release == dialect.release:
        return plan, []
    job = with_keys(plan.job, framework=section.model_copy(update={"version": dialect.release.name}))
    remark = f"The plan was made for {dialect.title} {planned.release.name}, and is priced for {dialect.release.name}."
    return Plan(job, entries_of(plan), plan.order, plan.profile, plan.origin), [remark]


def _resting_on_assumptions(dialect: Dialect, job: Job, placements: Placements) -> list[str]:
    """Return the settings that would state an assumption, and for which the config gave no value of its own."""
    following = keys_following(dialect, job, placements, job.assumed)
    return list(
        dict.fromkeys(key for keys in following.values() for key in keys if key not in section_of(job).experiment)
    )


def _converted(dialect: Dialect, job: Job, plan: Plan) -> Plan:
    """Return the same layouts with this framework's engines and offloading, and with budgets that suit its memory."""
    entries = {}
    for call in job.dataflow.calls:
        placement = plan.calls.get(call.name) or plan.calls["actor_train"]
        layout, layers = placement.layout, job.shapes[call.model].layers
        engines = dialect.rollout_engines if call.verb == "generate" else dialect.training_engines
        usual = dialect.usual_rollout_engine(job) if call.verb == "generate" else engines[0]
        is_plain = layout.tp * layout.pp * layout.ep == 1 or call.verb == "generate"
        entries[call.name] = CallEntry(
            devices=layout.mesh,
            tp=layout.tp,
            ep=layout.ep,
            cp=layout.cp,
            stage_layers=layout.stage_layers if layers % layout.pp else (layers // layout.pp,) * layout.pp,
            engine=usual if layout.engine not in engines and is_plain else layout.engine,
            offload=placement.offload if call.name in plan.calls else None,
            draft_tokens=placement.options.draft_tokens or None,
        )
    return Plan(job, entries, origin=plan.origin)
