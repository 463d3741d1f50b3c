"""Words the line that a run prints for each step."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.terminal import seconds

# Each figure shows the first of its metrics that the step has.
_FIGURES = (
    {"critic/score/mean": "reward {:.3f}", "actor/loss": "loss {:.4f}"},
    {"val/score/mean": "held-out reward {:.3f}", "val/actor/loss": "held-out loss {:.4f}"},
    {"actor/kl_loss": "kl {:.2g}", "actor/reward_kl_penalty": "kl {:.2g}", "actor/ppo_kl": "ppo_kl {:.2g}"},
    {"actor/entropy": "entropy {:.3g}"},
    {"actor/grad_norm": "grad norm {:.3g}"},
    {"response_length/mean": "response {:.1f} tokens"},
    {"turns/mean": "{:.1f} turns"},
    {"response/truncated_ratio": "truncated {:.0%}"},
    {"rollout/stale_token_share": "stale {:.0%}"},
    {"rollout/kept_share": "kept {:.0%}"},
    {"speculation/acceptance": "acceptance {:.0%}"},
)
# These show only where they are not 0.
_COUNTS = {
    "reward/left_out": "{} left out",
    "reward/errors": "{} reward errors",
    "reward/timeouts": "{} timed out",
    "environment/errors": "{} failed calls",
    "environment/restarts": "{} started again",
}


def progress_line(line: Mapping[str, Any], steps: int, left_s: float) -> str:
    parts = [f"step {line['step']}/{steps}"]
    for choices in _FIGURES:
        parts += [form.format(line[name]) for name, form in choices.items() if name in line][:1]
    # The groups that dynamic sampling keeps are the mixed ones, so their reward hardly shows what has been learnt.
    if "rollout/kept_share" in line and "rollout/score/mean" in line:
        parts.append(f"unfiltered reward {line['rollout/score/mean']:.3f}")
    if line.get("rollout/rounds", 1) > 1:
        parts.append(f"{line['rollout/rounds']} rounds")
    parts += [form.format(line[name]) for name, form in _COUNTS.items() if line.get(name)]
    parts += [f"held-out: {form.format(n)}" for name, form in _COUNTS.items() if (n := line.get(f"val/{name}"))]
    if line["step"]:
        parts += [
            f"measured {seconds(line['timing_s/step'])}",
            f"predicted {rough_seconds(line['predicted_s/step'])}",
            f"{timedelta(seconds=round(left_s))} left",
        ]
    return "  ".join(parts)
