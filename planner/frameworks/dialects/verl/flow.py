"""Reads and writes how verl's trainers fill a batch: partial rollouts, stale groups and filtered groups."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import PROGRAM, Release
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.keys import ASYNC, FILTER, FULLY_ASYNC, MODE, REWARD, ROLLOUT
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.io.documents import Document
from realplan.planner.spec.job import Job

THRESHOLD, PARTIAL = f"{FULLY_ASYNC}.staleness_threshold", f"{FULLY_ASYNC}.partial_rollout"
PER_REPLICA = f"{FULLY_ASYNC}.concurrent_samples_per_replica"
_AT_ONCE, _PARTS = f"{FULLY_ASYNC}.require_batches", f"{FULLY_ASYNC}.trigger_parameter_sync_step"
_GENERATED, _ROUNDS = "data.gen_batch_size", f"{FILTER}.max_num_gen_batches"
# Before it had a key, the fully asynchronous trainer gave each replica this many groups.
_REPLICA_PROMPTS = 16
_MODULES = {"fully_async": "fully_async_policy.fully_async_main", "one_step_off": "one_step_off_policy.main_ppo"}


def filters(launch: Launch) -> bool:
    """Say whether groups of equal rewards are replaced. The other trainers do not read the key."""
    has_filter = launch.recipe == "dapo" or (launch.is_v1 and launch.has(releases.V1_TRAINER))
    return has_filter and launch.config.flag(f"{FILTER}.enable")


def most_rounds(launch: Launch) -> int | None:
    """Return the rounds after which the DAPO recipe gives up, as far as a job can hold them."""
    rounds = launch.config.optional(_ROUNDS) if launch.recipe == "dapo" else None
    return rounds and min(rounds, 1000)


def read_flow(launch: Launch, notes: Notes, is_filtered: bool) -> Document:
    """Return the keys of the job's `framework` section in which a trainer differs from V1."""
    config = launch.config
    _note_the_rest(launch, notes, is_filtered)
    if launch.recipe == "fully_async":
        return {
            "stale_share": max(0.0, config.number(THRESHOLD)),
            "partial_rollouts": config.flag(PARTIAL),
            "streamed_minibatches": config.optional(_AT_ONCE) or 1,
            "replica_prompts": config.optional(PER_REPLICA) or _REPLICA_PROMPTS,
        }
    if launch.recipe == "dapo" and is_filtered:
        return {"filters_in_rounds": True, **helpers.started_prompts(config, _GENERATED, "data.train_batch_size")}
    return {"partial_rollouts": False} if launch.has_rollout_pool and launch.mode == "sync" else {}


def _note_the_rest(launch: Launch, notes: Notes, is_filtered: bool) -> None:
    config, enable, rate = launch.config, f"{FILTER}.enable", f"{ROLLOUT}.over_sample_rate"
    if config.is_on(enable) and not is_filtered:
        if filters(launch) or not (launch.is_main_ppo or launch.recipe):
            notes.unmodelled[f"generating again for filtered groups ({enable})"] = "time"
        else:
            notes.assume(f"{enable} has no effect: only the DAPO recipe and the V1 trainer filter groups.")
    if is_filtered and launch.is_v1:
        notes.require(config.is_on(f"{FILTER}.metric"), f"{enable} needs {FILTER}.metric")
        is_scored = not launch.has_reward_model or config.flag(f"{REWARD}.enable_resource_pool")
        notes.require(is_scored, f"{enable} needs a reward function, or {REWARD}.enable_resource_pool")
        if launch.mode == "sync" and (config.optional(key := f"{FILTER}.max_inflight_gen_batches") or 1) > 1:
            notes.unmodelled[f"more than a batch of groups in flight ({key})"] = "time"
    is_other = config.optional(_GENERATED) not in (None, config.optional("data.train_batch_size"))
    if is_other and not is_filtered and launch.recipe != "fully_async":
        notes.unmodelled[f"generating another batch than is trained on ({_GENERATED})"] = "time"
    if config.is_on(rate):
        if launch.has(releases.IN_PROCESS_ROLLOUT) and config.is_on(f"{ROLLOUT}.multi_turn.enable"):
            notes.unmodelled[f"multi-turn requests that are started and then dropped ({rate})"] = "time"
        else:
            notes.assume(f"{rate} has no effect: only SGLang's multi-turn rollout of verl 0.6 reads it.")
    is_cut = launch.has(releases.SYNC_ABORTS_REQUESTS) and config.number(THRESHOLD) > 0 and not config.flag(PARTIAL)
    if launch.recipe == "fully_async" and is_cut:
        notes.unmodelled[f"responses that a sync cuts short, which are priced whole ({PARTIAL} is off)"] = "time"


def recipe_for(job: Job, release: Release) -> str | None:
    """Return the program other than main_ppo that fills a batch as the job says."""
    section = helpers.section_of(job)
    if job.training.staleness:
        if section.stale_share is not None:
            return "fully_async"
        return "one_step_off" if section.partial_rollouts is False else None
    in_rounds = section.filters_in_rounds or not releases.V1_TRAINER.is_of(release)
    return "dapo" if job.algorithm.dynamic_sampling and in_rounds else None


def flow_settings(job: Job, release: Release) -> Settings:
    section, batch, staleness = helpers.section_of(job), job.batch, job.training.staleness
    settings: Settings = {}
    if job.algorithm.dynamic_sampling:
        # V1 looks the metric up among what the reward returns, and the recipe sums the scores itself.
        metric = "seq_reward" if recipe_for(job, release) else "acc"
        settings |= {f"{FILTER}.enable": True, f"{FILTER}.metric": metric}
    match recipe := recipe_for(job, release):
        case None if staleness:
            updates = {f"{ASYNC}.num_warmup_batches": staleness, f"{ASYNC}.parameter_sync_step": batch.minibatches}
            return settings | {MODE: "separate_async"} | updates
        case None:
            return settings | {MODE: "sync"}
        case "dapo":
            rounds = {_GENERATED: section.started_prompts or batch.prompts, _ROUNDS: _stated_rounds(job)}
            return {PROGRAM: "recipe.dapo.main_dapo"} | settings | rounds
        case "fully_async":
            settings |= {
                "data.train_batch_size": 0,
                f"{ROLLOUT}.mode": "async",
                f"{ROLLOUT}.calculate_log_probs": True,
                THRESHOLD: section.stale_share,
                PARTIAL: section.partial_rollouts is not False,
                _AT_ONCE: section.streamed_minibatches,
                _PARTS: batch.minibatches // section.streamed_minibatches,
            }
    package = "verl.experimental" if releases.EXPERIMENTAL_PACKAGE.is_of(release) else "recipe"
    return {PROGRAM: f"{package}.{_MODULES[recipe]}", "actor_rollout_ref.hybrid_engine": False} | settings


def _stated_rounds(job: Job) -> int:
    """Return the DAPO recipe's limit. A checked config that had none keeps that, which the recipe writes as 0."""
    sampling = job.algorithm.dynamic_sampling
    assert sampling
    return 0 if job.source and "max_rounds" not in sampling.model_fields_set else sampling.max_rounds


def levers(launch: Launch) -> Iterator[Settings]:
    config = launch.config
    if launch.recipe == "fully_async":
        threshold = config.number(THRESHOLD)
        yield {PARTIAL: True, THRESHOLD: threshold or 0.5}
        yield {PARTIAL: True, THRESHOLD: threshold + 0.5}
    elif launch.mode != "sync":
        key = f"trainer.v1.{launch.mode}.num_warmup_batches"
        yield {key: config.count(key) + 1}
    elif launch.is_v1 and launch.has(releases.V1_TRAINER):
        yield {MODE: "colocate_async"}
