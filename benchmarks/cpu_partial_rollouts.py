"""Trained tokens a second on two CPU devices, with partial rollouts and without, each under its searched plan.

Run it as `python -m benchmarks.cpu_partial_rollouts` on an idle machine. It exits with 1 unless the limit that is
predicted to be fastest gains 1.5 times in the steady state, and every rate is predicted within 20%.
"""

import argparse
import logging
import random
import sys
import tempfile
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

import realplan
from benchmarks.comparison import markdown
from benchmarks.cpu_plans import MODEL
from tests import tiny

TARGET_GAIN, MOST_ERROR = 1.5, 0.2
# The responses of plans/grpo-7b-64-reasoning.yaml, and limits of 4,096 and 2,048 tokens, all divided by 64.
RESPONSE, LIMITS = {"median": 12.5, "p99": 197, "max": 448}, (64, 32)
PROMPT_TOKENS, BATCH = 4, {"prompts": 4, "samples_per_prompt": 4}
# The buffer fills during these. No step drains it, since each run is stopped long before its job's last step.
START_UP_STEPS = 14


class Rates(NamedTuple):
    """Holds trained response tokens a second."""

    steady: float
    with_start_up: float
    predicted: float


def save_counting_model(folder: Path) -> Path:
    """Save a model that counts w1, w2 and so on, and ends with the chance that gives the lengths of `RESPONSE`.

    Its layers are random and do all their work, but its embeddings are so large that they alone decide the next token.
    """
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(folder, **MODEL))
    median, p99 = torch.tensor([RESPONSE["median"], RESPONSE["p99"]]).double().log()
    log_length = torch.distributions.Normal(median, (p99 - median) / NormalDist().inv_cdf(0.99))
    longer = 1 - log_length.cdf((torch.arange(RESPONSE["max"] + 1).double() + 0.5).log())
    ends = 1 - longer[1:] / torch.cat([torch.ones(1), longer[1:-1]])
    # Each token has a random code, by which the head finds the next. Two more columns give the end's logit.
    codes, logit = torch.randn(MODEL["vocab_size"], MODEL["hidden_size"] - 2).sign(), 25.0
    embedding = torch.cat([codes, torch.ones(len(codes), 1), torch.zeros(len(codes), 1)], dim=1)
    embedding[1 : len(ends) + 1, -1] = ends.logit() / 100
    head = torch.zeros_like(embedding)
    head[1:, :-2], head[0, -2:] = codes[:-1] * logit / codes.shape[1], torch.tensor([logit, 100])
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(1000 * embedding)
        model.model.norm.weight.fill_(1)
        model.lm_head.weight.copy_(head)
    model.save_pretrained(folder)
    return folder


def long_tailed_job(folder: Path) -> dict[str, Any]:
    words = random.Random(0)
    prompts = (" ".join([*words.choices(tiny.WORDS[1:], k=PROMPT_TOKENS - 1), "w0"]) for _ in range(1024))
    (folder / "rewards.py").write_text(tiny.REWARD_SOURCE)
    return {
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "models": {"actor": str(save_counting_model(folder / "actor")), "reward": f"{folder}/rewards.py:even_share"},
        "cluster": {"device": "cpu", "devices_per_node": 2},
        "batch": BATCH,
        "lengths": {"prompt": PROMPT_TOKENS, "response": RESPONSE},
        "data": str(tiny.write_lines(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])),
        # The updates are made, and leave the lengths as they are.
        "training": {"steps": 10_000, "learning_rate": 0.0},
    }


def measure(plan: realplan.Plan, run: Path, steps: int) -> Rates:
    history = realplan.run(plan, out=run, steps=START_UP_STEPS + steps)
    rollouts = tiny.read_lines(run / "rollouts.jsonl")

    def rate_after(step: int) -> float:
        tokens = sum(line["trained_tokens"] for line in rollouts if line["step"] > step)
        return tokens / sum(line["timing_s/step"] for line in history[step:])

    tokens_per_step = plan.job.batch.samples * plan.job.lengths.response.moment(1)
    return Rates(rate_after(START_UP_STEPS), rate_after(0), tokens_per_step / plan.predict().step_s)


def main() -> None:
    logging.getLogger("realplan").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80, help="after the start-up")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = long_tailed_job(folder)
        profile = realplan.profile(job, out=folder / "profile.json")
        rates = {}
        for limit in (None, *LIMITS):
            plan = realplan.search(realplan.load_job(job, {"training.partial_rollout_tokens": limit}), profile=profile)
            rates[limit] = measure(plan, folder / f"run-{limit}", steps)

    def cells(each: Rates) -> list[str]:
        return [f"{rate:.0f} ({rate / without:.2f}x)" for rate, without in zip(each, rates[None], strict=True)]

    errors = {limit: each.predicted / each.steady - 1 for limit, each in rates.items()}
    rows = [(limit or "none", *cells(each), f"{errors[limit]:+.0%}") for limit, each in rates.items()]
    print(markdown(("N", "Steady state", "With start-up", "Predicted", "Error"), rows))
    chosen = rates[max(LIMITS, key=lambda limit: rates[limit].predicted)]
    met = chosen.steady >= TARGET_GAIN * rates[None].steady and max(map(abs, errors.values())) <= MOST_ERROR
    print(f"Target: {TARGET_GAIN} times, and each rate within {MOST_ERROR:.0%}; {'met' if met else 'MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
