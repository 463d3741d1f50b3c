"""Says what another framework makes of a job's partial rollouts, dynamic sampling, drafts, FP8 and tail's TP."""

from collections.abc import Iterator, Mapping, Sequence

from realplan.planner.cost.calls.flow_work import flow_of
from realplan.planner.cost.engine_table import resumes_responses
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.plan import Plan
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job


def flow_keys(job: Job) -> dict[str, object]:
    """Return the keys that decide which responses a step of a framework trains on."""
    section = section_of(job)
    return {
        "algorithm.dynamic_sampling": "on" if job.algorithm.dynamic_sampling else "off",
        "framework.partial_rollouts": "on" if resumes_responses(job, section) else "off",
        "framework.stale_share": "unset" if section.stale_share is None else section.stale_share,
        "framework.started_prompts": section.started_prompts or job.batch.prompts,
    }


def assumed_of_rollouts(job: Job, overrides: Sequence[str], profile: Profile | None) -> Iterator[str]:
    """Say what stands in for the kept share and the acceptance, where neither `--set` nor a log has given them."""
    observed = profile.observed if profile else None

    def is_given(key: str) -> bool:
        return any(key in override for override in overrides)

    flow, sampling = flow_of(CostModel(job)), job.algorithm.dynamic_sampling
    if (
        is_given("framework.partial_rollouts")
        and section_of(job).partial_rollouts
        and not (flow and flow.unfinished == "resumed")
    ):
        yield "framework.partial_rollouts has no effect: under this config no response outlives its batch."
    if sampling and not is_given("kept_share") and not (observed and observed.kept_share):
        share = sampling.kept_share
        yield f"The filter keeps {share:.0%} of the groups (--set algorithm.dynamic_sampling.kept_share=S)."
    yield from _dropped_groups(job)
    yield from _too_few_rounds(profile.as_observed(job) if profile else job)
    if job.speculation and not is_given("acceptance") and not (observed and observed.acceptance is not None):
        chance = job.speculation.acceptance
        yield f"A drafted token is accepted with a chance of {chance:g} (--set speculation.acceptance=A)."


def _dropped_groups(job: Job) -> Iterator[str]:
    if (flow := flow_of(CostModel(job))) and flow.unfinished == "dropped":
        yield (
            "A step trains on the first groups to finish, and drops those still running. That favours short responses, "
            "and so changes learning. Training is priced at the lengths of all responses."
        )


def _too_few_rounds(job: Job) -> Iterator[str]:
    section, sampling, prompts = section_of(job), job.algorithm.dynamic_sampling, job.batch.prompts
    if not (sampling and section.filters_in_rounds and "max_rounds" in sampling.model_fields_set):
        return
    if (kept := sampling.max_rounds * (section.started_prompts or prompts) * sampling.kept_share) < prompts:
        yield (
            f"A step takes as many rounds as it needs. This config allows {sampling.max_rounds}, which would keep "
            f"about {kept:,.0f} of its {prompts:,} groups, and the run would stop."
        )


def foreign_options(dialect: Dialect, entries: Mapping[str, CallEntry], prefix: str = "") -> Iterator[str]:
    """Name the options of some calls that a framework has no key for."""
    for name, entry in entries.items():
        if entry.draft_tokens and not dialect.can_draft:
            yield f"{prefix}{name}.draft_tokens is {entry.draft_tokens}, and it has no speculative decoding"
        if entry.tail and entry.tail.tp:
            yield f"{prefix}{name}.tail.tp is {entry.tail.tp}, and its rollout has one layout throughout"


def check_fp8(dialect: Dialect, job: Job) -> None:
    """Refuse an FP8 rollout that a framework cannot be asked for."""
    if _converts_to_fp8(job) and (obstacle := dialect.fp8_obstacle()):
        raise InputError(
            f"{job.origin.label}: training.rollout_dtype: {dialect.title} {dialect.release.name} cannot generate in "
            f"FP8 from a 16-bit checkpoint: {obstacle}. Remove the key"
        )


def _converts_to_fp8(job: Job) -> bool:
    return job.training.rollout_dtype == "fp8" and not job.models.actor.is_fp8


def _remarks_on_fp8(dialect: Dialect, job: Job) -> Iterator[str]:
    actor = job.models.actor
    if _converts_to_fp8(job) and dialect.fp8_remark:
        yield f"For training.rollout_dtype, {dialect.fp8_remark}."
    elif actor.is_fp8 and job.fp8_weights("actor"):
        yield f"The rollout is priced in FP8, which holds only with an FP8 checkpoint such as {actor}."
    elif actor.is_fp8:
        yield f"The rollout is priced in 16 bits, and {actor} is an FP8 checkpoint; name its bf16 version."


def other_partial_rollouts(dialect: Dialect, planned: Job, exported: Job) -> Iterator[str]:
    """Say so if responses outlive a step in only one of a plan and its export to another framework."""
    before, after = (bool(job.framework and resumes_responses(job, job.framework)) for job in (planned, exported))
    if after and not before:
        yield f"Unlike this plan, {dialect.title} lets responses go on under newer weights, which changes learning."
    elif before and not after:
        yield f"Unlike this plan, {dialect.title} draws each response with one version of the weights."


def remarks_on_rollouts(dialect: Dialect, plan: Plan) -> Iterator[str]:
    """Say what the settings of an export leave to their user."""
    job = plan.job
    section, sampling = section_of(job), job.algorithm.dynamic_sampling
    if sampling and dialect.filter_remark and not (job.source and dialect.has_filter_key):
        yield f"For algorithm.dynamic_sampling, {dialect.filter_remark}."
    if sampling and "max_rounds" in sampling.model_fields_set and not section.filters_in_rounds:
        yield f"{dialect.title} replaces groups without end, whatever algorithm.dynamic_sampling.max_rounds says."
    yield from _dropped_groups(job)
    yield from _remarks_on_fp8(dialect, job)
    if not job.speculation:
        return
    if not plan.calls[GENERATE].options.draft_tokens:
        cause = "does not draft" if dialect.can_draft else f"cannot draft in {dialect.title}"
        yield f"speculation.acceptance has no effect, since this plan {cause}."
    elif section.drafter == "ngram":
        yield (
            f"The drafts are the engine's n-grams, priced at speculation.acceptance {job.speculation.acceptance:g}. "
            "An acceptance that was measured with another drafter does not hold for them."
        )
    elif section.drafter.startswith("eagle"):
        yield f"If the {section.drafter} drafter has weights of its own, add their path."
