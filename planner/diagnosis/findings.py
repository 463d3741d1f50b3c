"""Says in plain words where a step's time goes, and what is abnormal about it."""

from collections.abc import Iterator

from realplan.planner.diagnosis.evidence import NOTABLE_SHARE, Evidence, Finding
from realplan.planner.diagnosis.rollouts import ROUNDS
from realplan.planner.diagnosis.stages import stage_of
from realplan.planner.diagnosis.trends import trends
from realplan.planner.frameworks.dialects.areal.keys import UPDATE_MODE
from realplan.planner.frameworks.dialects.areal.unmodelled import THROUGH_A_DISK
from realplan.planner.frameworks.environment import has_uncounted_turns
from realplan.planner.frameworks.suggestions import WORTHWHILE_GAIN
from realplan.planner.plan import view_of
from realplan.planner.report.terminal import listed, seconds

# A stage is abnormal at this many times its prediction, or at this share of it. Less is within the model's error.
_SLOW, _FAST = 1.5, 0.5
# Moving weights is worth a word from this share of a step, and a cause within generation from this share of that.
_LARGE_SHARE = 0.15
_LONG_TAIL = 2.5
_MANY_AT_CAP = 0.25
_FEW_TOKENS = 4096
_SAME_MEMORY = 0.1

_TITLES = {
    "gen": "generation",
    "update_weights": "the weight sync",
    "sleep_and_wake": "sleeping and waking",
    "reward": "the reward",
    "old_log_prob": "the old log-probabilities",
    "ref": "the reference",
    "values": "the critic's values",
    "adv": "the advantages",
    "update_critic": "the critic's update",
    "update_actor": "the actor's update",
}


def findings_of(evidence: Evidence) -> list[str]:
    """Return where the time goes, then what is abnormal with the costliest first, then what happened to the run."""
    rules = (_against_prediction, _generation, _waiting, _reference, _overheads)
    found = [finding for rule in rules for finding in rule(evidence)] + list(trends(evidence.measurements))
    ranked = [finding.text for finding in sorted(found, key=lambda finding: -finding.at_stake_s)]
    usual = "Nothing is abnormal: no large stage is far from its prediction, and the steps are steady."
    warnings = filter(None, [evidence.contradiction, _other_device(evidence)])
    return [*warnings, *_shares(evidence), *(ranked or [usual]), *evidence.events, *_shortfall(evidence)]


def _other_device(evidence: Evidence) -> str | None:
    logged_gib, named_gib = evidence.device_gib, evidence.plan.predict().memory_limit_gib
    if not logged_gib or abs(logged_gib - named_gib) <= _SAME_MEMORY * named_gib:
        return None
    return (
        f"The log's GPUs have {logged_gib:.0f} GiB, and the {evidence.plan.job.cluster.device_name} that is priced has "
        f"{named_gib:.0f}. If --device names another GPU than the run had, the predictions and the changes are wrong."
    )


def _title(evidence: Evidence, stage: str) -> str:
    return "the wait for rollouts" if stage == "gen" and evidence.gen_is_wait else _TITLES.get(stage, stage)


def _cost(evidence: Evidence, time_s: float) -> str:
    return f"{seconds(time_s)}, {time_s / evidence.measurements.step_s:.0%} of the step"


def _shares(evidence: Evidence) -> Iterator[str]:
    step_s = evidence.measurements.step_s
    stages = sorted(evidence.measured_s.items(), key=lambda item: -item[1])
    parts = [
        f"{time_s / step_s:.0%} to {_title(evidence, stage)}"
        for stage, time_s in stages
        if stage != "step" and time_s >= NOTABLE_SHARE * step_s
    ]
    overlap = " Stages overlap, so their shares add up to more than the step."
    if parts:
        overlaps = evidence.measurements.between_stages_s < -NOTABLE_SHARE * step_s
        first = parts[0].replace(" to ", " goes to ", 1)
        yield f"Of a step's {seconds(step_s)}, {listed([first, *parts[1:]])}.{overlap * overlaps}"


def _against_prediction(evidence: Evidence) -> Iterator[Finding]:
    for stage, measured_s in evidence.measured_s.items():
        predicted_s = evidence.predicted_s.get(stage)
        if stage == "step" or not predicted_s or (stage == "gen" and evidence.gen_is_wait):
            continue
        ratio, excess_s = measured_s / predicted_s, measured_s - predicted_s
        if abs(excess_s) < WORTHWHILE_GAIN * evidence.measurements.step_s:
            continue
        title = _title(evidence, stage)
        if ratio >= _SLOW:
            text = f"Slower than predicted: {title}, at {ratio:.1f} times the prediction. {_suspects(evidence, stage)}"
            yield Finding(text, excess_s)
        elif ratio <= _FAST:
            advice = "Check the device and the model that were priced, and what is not modelled."
            yield Finding(f"Faster than predicted: {title}, at {ratio:.0%} of the prediction. {advice}", 0.0)


def _suspects(evidence: Evidence, stage: str) -> str:
    """Name what the log or the config points to, or else the usual causes. None of it is proved."""
    plan, typical = evidence.plan, evidence.measurements.typical
    if plan.job.cluster.is_cpu:
        return "Other processes may share the cores; 'realplan profile' times this machine."
    if stage == "gen":
        if (batches := typical(ROUNDS) or 1) > 1 and not plan.job.algorithm.dynamic_sampling:
            return f"Filtering makes it generate {batches:g} batches a step, and the prediction has one."
        if has_uncounted_turns(plan.job, plan.profile):
            return "The rollout has turns that the log does not count."
        return "Look in the rollout engine's log for preempted requests, and for CPUs too busy to feed it."
    if stage == "update_weights" and any(each.startswith(THROUGH_A_DISK) for each in evidence.notes.unmodelled):
        return (
            "The weights go through a disk, which the prediction leaves out. With the rollout on GPUs of its own, "
            f"{UPDATE_MODE}=xccl (in AReaL 0.5 and later) sends them from GPU to GPU."
        )
    if stage in ("update_weights", "sleep_and_wake"):
        return "Look for weights that pass through a disk or the host's memory, and for small buckets."
    tokens = _micro_batch_tokens(evidence, stage)
    if tokens and tokens < _FEW_TOKENS:
        return f"A micro-batch has only about {tokens:,.0f} tokens, so fixed costs weigh much."
    return "Look for a straggling rank, slow links between the GPUs, and kernels that are still compiling."


def _micro_batch_tokens(evidence: Evidence, stage: str) -> float | None:
    plan = evidence.plan
    if not (call := next((call for call in plan.job.dataflow.calls if stage_of(call) == stage), None)):
        return None
    options, mean_tokens = plan.calls[call.name].options, view_of(plan).job.lengths.mean
    return options.micro_batch_sequences * mean_tokens if options.micro_batch_sequences else options.micro_batch_tokens


def _generation(evidence: Evidence) -> Iterator[Finding]:
    job, response, typical = evidence.plan.job, evidence.lengths["response"], evidence.measurements.typical
    gen_s = evidence.measured_s.get("gen", 0.0)
    if not job.dataflow.generator or gen_s < NOTABLE_SHARE * evidence.measurements.step_s:
        return
    breakdown, at_cap = view_of(evidence.plan).breakdowns[job.dataflow.generator.name], response.share_at_cap or 0.0
    tail = breakdown.shares["tail"]
    if response.mean and response.max and response.max >= _LONG_TAIL * response.mean and tail >= _LARGE_SHARE:
        capped = f", and {100 * at_cap:.2g}% run to the cap" if at_cap else ""
        remedy = "A lower cap" if job.training.staleness else "A lower cap or asynchronous training"
        yield Finding(
            f"Generation waits for a long tail: the longest response has {response.max:,.0f} tokens against a mean of "
            f"{response.mean:,.0f}{capped}. By the prediction, that is {tail:.0%} of generation. {remedy} would "
            "help, but change the experiment.",
            tail * gen_s,
        )
    if at_cap >= _MANY_AT_CAP:
        yield Finding(f"{at_cap:.0%} of the responses are cut off at the cap of {response.cap:,} tokens.", 0.0)
    if breakdown.for_memory >= _LARGE_SHARE:
        yield Finding(
            "The KV cache is too small for all the sequences, so some wait. By the prediction, that is "
            f"{breakdown.for_memory:.0%} of generation.",
            breakdown.for_memory * gen_s,
        )
    if (waiting := breakdown.shares.get("environment", 0.0)) >= _LARGE_SHARE:
        yield Finding(
            f"Generation waits for tools, which more GPUs would not shorten. By the prediction, that is {waiting:.0%} "
            "of generation.",
            waiting * gen_s,
        )
    if job.framework and not job.framework.cuda_graphs:
        yield Finding("Decoding runs without CUDA graphs, so the host launches every kernel of every token.", gen_s / 2)
    for timer, title in (("tool_calls", "its tools"), ("compute_score", "its reward")):
        if (time_s := typical(f"agent_loop/slowest/{timer}") or 0.0) >= NOTABLE_SHARE * gen_s:
            yield Finding(
                f"The slowest sample, for which generation waits, spends {seconds(time_s)} on {title}.", time_s
            )


def _waiting(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.gen_is_wait or (wait_s := evidence.measured_s.get("gen")) is None:
        return
    if wait_s >= NOTABLE_SHARE * evidence.measurements.step_s:
        text = f"The trainer waits for rollouts: {_cost(evidence, wait_s)}. Give the rollout more of the GPUs."
        yield Finding(text, wait_s)
    else:
        yield Finding("The trainer hardly waits for rollouts, so faster generation would gain nothing.", 0.0)


def _reference(evidence: Evidence) -> Iterator[Finding]:
    """Compare the reference with the actor's pass over the same tokens, which needs no prediction."""
    plan, measured_s = evidence.plan, evidence.measured_s
    if not ("reference_infer" in plan.calls and measured_s.get("ref") and measured_s.get("old_log_prob")):
        return
    excess_s = measured_s["ref"] - measured_s["old_log_prob"]
    if excess_s < NOTABLE_SHARE * evidence.measurements.step_s:
        return
    cause = "Compare their micro-batches and layouts."
    if plan.job.models.shape("reference") != plan.job.models.shape("actor"):
        cause = f"It is another model, {plan.job.models.model('reference')}."
    elif "weights" in plan.calls["reference_infer"].offload:
        cause = "Its weights come from the host's memory."
    text = f"The reference takes {seconds(excess_s)} longer than the actor's pass over the same tokens. {cause}"
    yield Finding(text, excess_s)


def _overheads(evidence: Evidence) -> Iterator[Finding]:
    measured_s, step_s = evidence.measured_s, evidence.measurements.step_s
    moving_s = measured_s.get("update_weights", 0.0) + measured_s.get("sleep_and_wake", 0.0)
    if moving_s >= _LARGE_SHARE * step_s:
        yield Finding(f"Moving weights takes {_cost(evidence, moving_s)}. A larger batch would spread it.", moving_s)
    if "reward" not in evidence.plan.job.shapes:
        # Older versions of verl call the reward function inside the timer of the advantages.
        for stage, advice in (("reward", ""), ("adv", ", which may include the reward function")):
            if (time_s := measured_s.get(stage, 0.0)) >= NOTABLE_SHARE * step_s:
                yield Finding(f"The GPUs wait for {_TITLES[stage]}{advice}: {_cost(evidence, time_s)}.", time_s)
    if (between_s := evidence.measurements.between_stages_s) >= NOTABLE_SHARE * step_s:
        usual = "Loading data, moving batches and offloading are the usual causes."
        yield Finding(f"No stage's timer covers {_cost(evidence, between_s)}. {usual}", between_s)


def _shortfall(evidence: Evidence) -> Iterator[str]:
    """Say so if the run is predicted not to fit, which suggests that another was priced than the one that ran."""
    prediction = evidence.plan.predict()
    if shortfall := evidence.notes.starved or prediction.shortfall():
        yield (
            f"It ran, but is predicted not to fit, so check the device and the model, and doubt the memory of any "
            f"change: {shortfall}."
        )
