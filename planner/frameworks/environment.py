"""Says what another framework makes of a job's environment, and what a price without its turns cannot tell."""

from collections.abc import Iterator

from realplan.planner.cost.profile.file import Profile
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.plan import Plan
from realplan.planner.report.source import TURNS
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job

# No framework has a setting for these.
_OURS_ALONE = ("timeout_s", "concurrency", "on_error")


def has_uncounted_turns(job: Job, profile: Profile | None) -> bool:
    """Say whether a framework's job may have several turns, and neither it nor a log says how many."""
    lengths = (profile.with_observed_lengths(job) if profile else job).lengths
    return bool(job.framework and job.environment and job.environment.max_turns != 1 and lengths.turns is None)


def shrinks_uncounted_rollout(start: Plan | None, plan: Plan | None) -> bool:
    """Say whether a plan takes GPUs from a rollout whose turns are not counted, and whose price is thus far too low.

    On a cluster of another size, it may keep either their number or its share.
    """
    if not (start and plan and has_uncounted_turns(start.job, start.profile)):
        return False
    had, has = (len(each.calls[GENERATE].layout.mesh) for each in (start, plan))
    return has < had and has * start.job.cluster.devices < had * plan.job.cluster.devices


def drop_note_on_turns(notes: Notes, job: Job, profile: Profile | None) -> None:
    """Take back the note that turns are not modelled, once a log has counted them."""
    if not has_uncounted_turns(job, profile):
        notes.unmodelled = {each: effect for each, effect in notes.unmodelled.items() if not each.startswith(TURNS)}


def assumed_of_turns(job: Job, profile: Profile | None) -> Iterator[str]:
    """Say what stands in for the observations and the waits of an agent whose turns are known."""
    job = profile.as_observed(job) if profile else job
    if not (job.environment and (job.lengths.turns or 1) > 1):
        return
    if job.lengths.observation is None:
        yield "The model draws every token of a response, and no tool adds any (--set lengths.observation=N)."
    if not job.environment.time_per_turn_s:
        yield "Tools take no time (--set environment.time_per_turn_s=S)."


def other_turns(dialect: Dialect, config: Config, job: Job) -> Iterator[str]:
    """Say how a script's turns differ from a job's, as far as its settings show them."""
    agent, ours = dialect.agent(config, Notes()), job.environment
    # Earlier releases kept a checked config's turns only as a remark.
    has_remark = job.source and any("turn" in setting for setting in job.source.unmodelled)
    if agent and not (ours or has_remark):
        yield f"the plan has no environment, and the script has turns ({config.name(agent.key)})"
    elif ours and not agent and dialect.has_agent_key:
        yield "the plan has an environment, and the script has none of the settings for turns"
    elif agent and ours and agent.max_turns and agent.max_turns != ours.max_turns:
        yield f"environment.max_turns is {ours.max_turns or 'unset'} in the plan and {agent.max_turns} in the script"


def remarks_on_environment(dialect: Dialect, config: Config, job: Job) -> Iterator[str]:
    """Name what of a job's environment its exported settings do not give."""
    if not (environment := job.environment):
        return
    agent, stand_ins = dialect.agent(config, Notes()), dialect.experiment(job)
    if agent and any(str(value) != str(stand_ins.get(key)) for key, value in agent.settings.items()):
        return  # It is the agent of a checked config.
    ours = "environment.class" if environment.class_ else "environment.tools" if environment.tools else "The agent"
    yield f"{ours} is code, which {dialect.title} needs in its own form: {dialect.agent_remark}."
    if environment.tools and dialect.tools_remark:
        yield f"Unlike realplan, {dialect.title} {dialect.tools_remark}."
    fields = type(environment).model_fields
    lacking = [key for key in _OURS_ALONE if getattr(environment, key) != fields[key].default]
    if environment.max_turns and not (agent and agent.max_turns):
        lacking.insert(0, "max_turns")
    if lacking:
        values = listed([f"environment.{key} {getattr(environment, key):g}" for key in lacking])
        yield f"No setting gives {dialect.title} {values}; its agent's code must."
