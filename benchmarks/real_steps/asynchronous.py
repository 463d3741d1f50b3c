"""The predicted gain of verl's fully asynchronous trainer over its synchronous one, against verl's published runs.

    python -m benchmarks.real_steps.asynchronous

The figures are the verl project's (Apache-2.0), from docs/advance/fully_async.md at 1dda039b. The settings are from
that page and from the scripts of verl 0.6.1. No constant is fitted to them. It exits with 1 if a gain is missed.

The page has no lengths, so a mean response is worked out from the time of the update, in two ways. With the same
lengths, both runs of a pair have the synchronous run's, and no time of the asynchronous run is used. With their own,
each has the mean that its own update implies, so that only generation and the waits are predicted.
"""

import math
import sys
from functools import cache
from typing import Any, NamedTuple

from benchmarks.real_steps.runs import ASSUMED_PROMPT_TOKENS
from realplan.planner.diagnosis.stages import predicted_stages
from realplan.planner.frameworks.check import check

TARGET = 0.3
_ACTOR, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{section}" for section in ("actor", "rollout", "model"))
_COMMON = {
    "algorithm.adv_estimator": "grpo",
    "data.max_prompt_length": 2048,
    f"{_ACTOR}.use_dynamic_bsz": True,
    f"{_ROLLOUT}.name": "vllm",
    f"{_ROLLOUT}.n": 16,
    f"{_ROLLOUT}.tensor_model_parallel_size": 4,
}
_MODELS: dict[str, dict[str, Any]] = {
    "7B": {
        f"{_MODEL}.path": "Qwen/Qwen2.5-7B",
        f"{_MODEL}.use_remove_padding": True,
        "data.max_response_length": 28_672,
        f"{_ACTOR}.strategy": "fsdp2",
        f"{_ACTOR}.ppo_mini_batch_size": 32,
        f"{_ACTOR}.ppo_max_token_len_per_gpu": 61_440,
        f"{_ACTOR}.ulysses_sequence_parallel_size": 4,
        f"{_ACTOR}.fsdp_config.fsdp_size": 8,
        f"{_ROLLOUT}.log_prob_max_token_len_per_gpu": 92_160,
        f"{_ROLLOUT}.gpu_memory_utilization": 0.8,
        f"{_ROLLOUT}.max_num_batched_tokens": 30_720,
    },
    "30B-A3B": {
        f"{_MODEL}.path": "Qwen/Qwen3-30B-A3B",
        "data.max_response_length": 8192,
        f"{_ACTOR}.use_kl_loss": True,
        f"{_ACTOR}.ppo_mini_batch_size": 128,
        f"{_ACTOR}.ppo_max_token_len_per_gpu": 10_240,
        f"{_ACTOR}.megatron.tensor_model_parallel_size": 2,
        f"{_ACTOR}.megatron.context_parallel_size": 2,
        f"{_ACTOR}.megatron.expert_model_parallel_size": 8,
        f"{_ACTOR}.megatron.expert_tensor_parallel_size": 1,
        f"{_ACTOR}.megatron.param_offload": True,
        f"{_ACTOR}.megatron.optimizer_offload": True,
        f"+{_ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload": True,
        "actor_rollout_ref.ref.megatron.param_offload": True,
        f"{_ROLLOUT}.enforce_eager": True,
        f"{_ROLLOUT}.gpu_memory_utilization": 0.7,
        f"{_ROLLOUT}.max_num_batched_tokens": 10_240,
    },
}
_PROMPTS = 512


class Synchronous(NamedTuple):
    model: str
    gpus: int
    step_s: float
    update_s: float


class Asynchronous(NamedTuple):
    baseline: Synchronous
    rollout_gpus: int
    staleness: float
    require_batches: int
    step_s: float
    wait_s: float
    update_s: float

    @property
    def model(self) -> str:
        return self.baseline.model


# The page swaps the two updates on 32 GPUs: it gives 313.81 s to a step of 294.77, and its first version, b25bb7d4,
# gives them to the synchronous run.
_32, _64 = Synchronous("7B", 32, 790.10, 313.81), Synchronous("7B", 64, 365.28, 133.41)
_128, _30B = Synchronous("7B", 128, 356.30, 113.81), Synchronous("30B-A3B", 128, 497.89, 86.27)
RUNS = (
    Asynchronous(_32, 16, 0.5, 4, 294.77, 21.26, 269.80),
    Asynchronous(_64, 32, 0.5, 4, 189.26, 28.46, 156.98),
    Asynchronous(_128, 64, 0.5, 4, 150.63, 33.14, 113.16),
    Asynchronous(_128, 64, 0.3, 4, 146.11, 38.88, 103.22),
    Asynchronous(_128, 64, 0.1, 4, 171.30, 58.17, 109.12),
    Asynchronous(_128, 64, 0.0, 4, 231.34, 128.47, 98.77),
    Asynchronous(_128, 64, 0.5, 2, 158.72, 26.32, 128.08),
    Asynchronous(_128, 64, 0.5, 1, 203.47, 30.88, 181.08),
    Asynchronous(_30B, 96, 0.5, 1, 282.75, 22.06, 206.63),
)


def stages_s(run: Synchronous | Asynchronous, response_tokens: float) -> dict[str, float]:
    """Return the stages of a run, as `check` predicts them from its launch."""
    model = run.model
    if isinstance(run, Synchronous):
        program, file = "verl.trainer.main_ppo", "ppo"
        own = {"trainer.nnodes": run.gpus // 8, "data.train_batch_size": _PROMPTS}
    else:
        program, file = "recipe.fully_async_policy.fully_async_main", "fully_async_ppo"
        part = run.require_batches * _MODELS[model][f"{_ACTOR}.ppo_mini_batch_size"]
        own = {
            "trainer.nnodes": (run.baseline.gpus - run.rollout_gpus) // 8,
            "rollout.nnodes": run.rollout_gpus // 8,
            "async_training.staleness_threshold": run.staleness,
            "async_training.partial_rollout": run.staleness > 0,
            "async_training.require_batches": run.require_batches,
            "async_training.trigger_parameter_sync_step": _PROMPTS // part,
        }
    words = [program, *[f"--config-name={file}_megatron_trainer"] * (model != "7B")]
    words += [f"{key}={value}" for key, value in (_COMMON | _MODELS[model] | own).items()]
    lengths = [f"lengths.prompt.mean={ASSUMED_PROMPT_TOKENS}", f"lengths.response.mean={response_tokens:.0f}"]
    verdict = check(None, words, device="h20", framework_version="0.6.1", overrides=lengths, advise=False)
    assert verdict.reading.plan, verdict.violations
    return predicted_stages(verdict.reading.plan)


@cache
def response_tokens(run: Synchronous | Asynchronous) -> float:
    """Return the mean response at which a run's update takes what it took."""
    low, high = 50.0, float(_MODELS[run.model]["data.max_response_length"])
    for _ in range(10):
        tokens = math.sqrt(low * high)
        low, high = (tokens, high) if stages_s(run, tokens)["update_actor"] < run.update_s else (low, tokens)
    return math.sqrt(low * high)


def main() -> None:
    heads = ("Rollout + trainer", "Staleness", "`require_batches`", "Measured gain", "Same lengths", "Own lengths")
    print(f"| {' | '.join(heads)} | Mean responses | Wait, predicted / measured |\n{'|---' * 8}|")
    errors = []
    for run in RUNS:
        baseline, tokens = run.baseline, [response_tokens(run.baseline), response_tokens(run)]
        before_s, measured = stages_s(baseline, tokens[0])["step"], baseline.step_s / run.step_s
        cells = [f"{run.model}, {run.rollout_gpus} + {baseline.gpus - run.rollout_gpus}", f"{run.staleness:g}"]
        cells += [str(run.require_batches), f"{measured:.2f}"]
        for after_s in (stages_s(run, each) for each in tokens):
            errors.append(error := before_s / after_s["step"] / measured - 1)
            cells.append(f"{before_s / after_s['step']:.2f} ({error:+.0%}{', MISSED' * (abs(error) > TARGET)})")
        wait_s = after_s["step"] - sum(after_s.get(stage, 0) for stage in ("update_actor", "ref", "update_weights"))
        cells += [f"{tokens[0]:,.0f} and {tokens[1]:,.0f}", f"{wait_s:.0f} / {run.wait_s:.0f} s"]
        print(f"| {' | '.join(cells)} |")
    sys.exit(any(abs(error) > TARGET for error in errors))


if __name__ == "__main__":
    main()
