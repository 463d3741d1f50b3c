"""Holds and words what a plan would gain from levers that its job has not asked for."""

from typing import Any, NamedTuple

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.rollout_cells import describe_ages

# A lever is offered if it takes this share off the step.
WORTH_OFFERING = 0.05


class PartialRolloutsOffer(NamedTuple):
    tokens: int
    step_s: float
    stale_token_share: float
    mean_age: float
    max_age: int

    def describe(self, step_s: float) -> str:
        return (
            f"With partial rollouts, a step would take {_estimate(self.step_s, step_s)}: "
            f"--set training.partial_rollout_tokens={self.tokens}. It changes learning: "
            f"{describe_ages(self.stale_token_share, self.mean_age, self.max_age)}."
        )


class DraftsOffer(NamedTuple):
    acceptance: float
    draft_tokens: int
    step_s: float

    def describe(self, step_s: float) -> str:
        return (
            f"If {self.acceptance:.0%} of drafted tokens were accepted, speculation would give a step of "
            f"{_estimate(self.step_s, step_s)}: --set speculation.acceptance={self.acceptance:g}. It changes no token. "
            "A run with drafts measures the real share, and 'realplan profile --from-run' keeps it."
        )


class VllmOffer(NamedTuple):
    """Holds the step with vLLM on generation's devices, which is None where it has no room there."""

    step_s: float | None = None
    tp: int | None = None
    # It brings `training.recompute_logprobs`, which the job leaves open.
    recomputes_logprobs: bool = False

    def describe(self, step_s: float) -> str:
        if self.step_s is None:
            return "vLLM is predicted to have no room on generation's devices. --engine vllm searches for other ones."
        recomputed = " and log-probabilities recomputed" if self.recomputes_logprobs else ""
        return (
            f"With vLLM generating{recomputed}, a step would take {_estimate(self.step_s, step_s)}: --engine vllm. "
            "That compares two predictions, and a new search may do better."
        )


class Offers(NamedTuple):
    """Holds the levers that would gain enough to mention, and vLLM wherever it could run. Each is priced alone."""

    partial_rollouts: PartialRolloutsOffer | None = None
    speculation: DraftsOffer | None = None
    vllm: VllmOffer | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: offer and offer._asdict() for name, offer in self._asdict().items()}

    def describe(self, step_s: float) -> list[str]:
        return [offer.describe(step_s) for offer in self if offer]


def _estimate(offered_s: float, step_s: float) -> str:
    return f"an estimated {rough_seconds(offered_s)} ({step_s / offered_s:.2f}x)"
