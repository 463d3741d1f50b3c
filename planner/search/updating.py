"""Takes the edits to a job's file over into its plan, and keeps the placement."""

import logging
from contextlib import suppress
from pathlib import Path

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.io.quoting import as_argument, command_line
from realplan.planner.plan import Plan, entries_of, profile_of, save_in_run
from realplan.planner.report.headline import describe_step, memory_warnings
from realplan.planner.search.offers import with_best_drafts
from realplan.planner.search.space.candidates import with_open_budgets
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.job_edits import JobEdits, differences, edits_since
from realplan.planner.spec.plan_file import check_plan_destination, load_job, open_plan
from realplan.planner.spec.recomputation import with_recomputation_of

logger = logging.getLogger("realplan")

_LEFT_OUT = {"tp": 1, "pp": 1, "ep": 1, "cp": 1, "engine": "megatron"}


def update(path: Path, job: Path | None, out: Path) -> Plan:
    """Write the plan with the edits to the file that it came from, or else with the whole of `job`."""
    file, origin, _ = open_plan(path)
    planned = file.read_job(origin, path.parent, ())
    check_plan_destination(out)
    if job is not None:
        found = differences(planned, load_job(job), path.parent)
    elif planned.origin.file:
        found = edits_since(planned, planned.origin.file, path.parent)
    else:
        raise InputError(f"{path}: does not say which job it came from; name that file, as in --job job.yaml")
    merged = found.merged()
    earlier = Plan(planned, file.entries(planned, origin), file.order, None, origin)
    try:
        updated = _placed_as(earlier, merged, profile_of(file, merged, None))
    except InputError as error:
        reason = str(error).removeprefix(f"{origin}: ")
        raise type(error)(
            f"{path}: the placement cannot hold for {found.edited.origin.label}: {reason}. "
            f"The plan is unchanged. For a new one: {_search_command(found, out)}"
        ) from None
    if not found.edits and job is None and out == path:
        logger.info("%s is up to date with %s.", path, found.edited.origin.label)
        return updated
    if file.saved_in and out.parent.resolve() == path.parent.resolve():
        save_in_run(updated, out)
    else:
        updated.save(out)
    logger.info("Took over from %s:%s", found.edited.origin.label, found.lines() or " nothing, as no key differs.")
    logger.info("Wrote %s, with the same placement. Predicted step: %s.", out, describe_step(updated.predict()))
    if _levers(merged) != _levers(planned):
        logger.info("These edits can change which layout generates fastest. To see: %s", _search_command(found, out))
    for warning in memory_warnings(updated.predict()):
        logger.warning("%s", warning)
    return updated


def _placed_as(earlier: Plan, job: Job, profile: Profile | None) -> Plan:
    """Return the job's plan with the earlier one's calls, whose budgets are chosen again if they no longer serve."""
    entries, order = with_recomputation_of(job, entries_of(earlier), earlier.order)
    if added := [name for name in job.dataflow.names if name not in entries]:
        raise InputError(f"it has no place for the new call {added[0]}")
    kept = {name: entries[name] for name in job.dataflow.names}
    if _levers(job) != _levers(earlier.job):
        kept = {name: _regenerating(entry, name, earlier.job, CostModel(job, profile)) for name, entry in kept.items()}
    order = tuple(name for name in order if name in kept)
    with suppress(InputError):
        plan = Plan(job, kept, order, profile, earlier.origin)
        if plan.predict().fits:
            return _within_pins(plan, earlier.job)
    reopened = {name: with_open_budgets(entry, job, name) for name, entry in kept.items()}
    plan = _within_pins(Plan(job, reopened, order, profile, earlier.origin), earlier.job)
    if not plan.predict().fits:
        raise DoesNotFitError(plan.predict().shortfall())
    logger.info("The micro-batches, recomputation and KV cache did not suit the edited job, and are chosen again.")
    return plan


def _regenerating(entry: CallEntry, name: str, earlier: Job, costs: CostModel) -> CallEntry:
    """Choose a generating call's drafts and KV cache again, if the edits change what these were chosen for."""
    job, pin = costs.job, costs.job.pin.get(name, CallEntry())
    if job.dataflow[name].verb != "generate" or job.framework:
        return entry
    entry = entry.model_copy(update={"kv_cache_gib": pin.kv_cache_gib})
    if job.training.rollout_dtype == "fp8":
        entry = entry.model_copy(update={"engine": job.engine_for(job.dataflow[name], entry)})
    if costs.acceptance is None and not earlier.speculation:
        return entry
    with suppress(ValueError):  # The plan then says why this is no layout.
        return with_best_drafts(costs, name, entry.model_copy(update={"draft_tokens": pin.draft_tokens}))
    return entry


def _levers(job: Job) -> object:
    sampling = job.algorithm.dynamic_sampling
    return (
        job.training.partial_rollout_tokens,
        sampling and sampling.kept_share,
        job.speculation,
        job.fp8_weights("actor"),
    )


def _within_pins(plan: Plan, earlier: Job) -> Plan:
    """Return the plan, unless the edits pin a call to something that it does not have."""
    for name, pin in plan.job.pin.items():
        held = plan.calls[name].to_entry()
        for key, value in pin:
            is_new = value is not None and value != getattr(earlier.pin.get(name), key, None)
            wanted = pin.offloaded(plan.job.dataflow[name]) if key == "offload" else value
            if is_new and (wanted or None) != (getattr(held, key) or _LEFT_OUT.get(key)):
                raise InputError(f"pin.{name}.{key} is not what the plan has")
    return plan


def _search_command(found: JobEdits, out: Path) -> str:
    origin, framework = found.edited.origin, found.planned.framework
    words = ["realplan", "search", as_argument(Path(origin.label))]
    words += [word for override in (origin.file.overrides if origin.file else ()) for word in ("--set", override)]
    words += ["--for", framework.name] if framework else []
    if any(pin.engine == "vllm" for pin in found.planned.pin.values()):
        words += ["--engine", "vllm"]
    return command_line([*words, "--out", str(out)])
