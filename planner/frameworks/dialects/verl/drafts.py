"""Reads and writes verl's speculative decoding: its own keys for a model's MTP layers, or those of the engine."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects import drafting
from realplan.planner.frameworks.dialects.drafting import Drafts
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.verl.keys import MODEL, ROLLOUT
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.spec.job import Job

_MTP, _VLLM = f"{MODEL}.mtp", f"{ROLLOUT}.engine_kwargs.vllm.speculative_config"


def _of_sglang(argument: str) -> str:
    return f"{ROLLOUT}.engine_kwargs.sglang.speculative_{argument}"


def _of_mtp(argument: str) -> str:
    return f"{_MTP}.speculative_{argument}"


def read_drafts(launch: Launch, notes: Notes) -> Drafts | None:
    config, is_sglang = launch.config, launch.rollout_engine == "sglang"
    if not (config.is_on(f"{_MTP}.enable") and config.is_on(f"{_MTP}.enable_rollout")):
        return (
            drafting.sglang_drafts(config, notes, _of_sglang)
            if is_sglang
            else drafting.vllm_drafts(config, notes, _VLLM)
        )
    if is_sglang:
        drafts = drafting.sglang_drafts(config, notes, _of_mtp)
        return drafts and drafts._replace(drafter="mtp")
    tokens = config.optional(f"{_VLLM}.num_speculative_tokens") or config.optional(f"{_MTP}.num_speculative_tokens")
    return drafting.limited(notes, "mtp", tokens or 1)


def draft_settings(engine: str, drafts: Drafts) -> Settings:
    if drafts.drafter != "mtp":
        return (
            drafting.sglang_settings(drafts, _of_sglang)
            if engine == "sglang"
            else drafting.vllm_settings(drafts, _VLLM)
        )
    settings: Settings = {f"{_MTP}.enable": True, f"{_MTP}.enable_rollout": True}
    if engine == "sglang":
        return settings | drafting.sglang_settings(drafts, _of_mtp)
    return settings | {f"{_MTP}.num_speculative_tokens": drafts.tokens}


def draft_moves(launch: Launch, job: Job) -> Iterator[Settings]:
    """Yield drafts of other lengths, and none, where the job says how many are accepted."""
    if not job.speculation:
        return
    drafter, engine = section_of(job).drafter, launch.rollout_engine
    yield from (draft_settings(engine, Drafts(drafter, tokens)) for tokens in drafting.TRIED_TOKENS)
    if read_drafts(launch, Notes()):
        whole = _of_sglang("algorithm") if engine == "sglang" else _VLLM
        yield {f"{_MTP}.enable_rollout": False} if drafter == "mtp" else {whole: "null"}
