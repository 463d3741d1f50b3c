"""A short GRPO job, and plans in which vLLM has some of the devices."""

from tests import tiny

TP_2 = {
    "default": {"devices": "0-3", "tp": 2, "pp": 2},
    "actor_generate": {"devices": "1-2", "tp": 2, "engine": "vllm"},
}
DP_2 = {"default": {"devices": "0-2", "pp": 3}, "actor_generate": {"devices": "2-3", "dp": 2, "engine": "vllm"}}


def even_digits(completions):
    return [sum(map(text.count, "02468")) / 10 for text in completions]


def grpo(inputs, actor=None, training=(), **changes):
    job = tiny.job(
        inputs,
        algorithm={"name": "grpo", "kl_coef": 0},
        models={"actor": str(actor or inputs / "actor"), "reward": f"{__file__}:even_digits"},
        batch={"prompts": 2, "samples_per_prompt": 2},
    )
    return job | {"training": job["training"] | {"steps": 2} | dict(training)} | changes


def on_vllm(devices, default="0-1", **keys):
    return {"default": {"devices": default}, "actor_generate": {"devices": devices, "engine": "vllm", **keys}}
