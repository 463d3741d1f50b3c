"""Warns, once each, of the signs that a run does not learn what its owner thinks."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from realplan.planner.spec.job import Job

logger = logging.getLogger("realplan")

# In nats a token. For SmolLM2-135M on a CPU, rounding gives 5e-6 and 0.04, and swapped attention about 1.
LARGE_LOGPROB_GAP = {"fp32": 1e-3, "bf16": 0.2}
# Entropy has collapsed when it stays below this share of the first step's, for so many steps.
_COLLAPSED_SHARE, _COLLAPSED_STEPS = 0.1, 3
_STOOD_IN = "A reward function failed or took too long, and its on_error stood in. The workers' logs say why."

Line = Mapping[str, Any]


class HealthWatch:
    def __init__(self, job: Job, earlier: Sequence[Line] = ()) -> None:
        """Begin to watch a run, which has the `earlier` metrics if it resumes."""
        self._job = job
        self._first_entropy = next((line["actor/entropy"] for line in earlier if "actor/entropy" in line), None)
        self._entropies: deque[float] = deque(maxlen=_COLLAPSED_STEPS)
        self._said: set[str] = set()

    def see(self, line: Line, responses: Sequence[str]) -> None:
        signs = self._of_responses(line, responses), self._of_rewards(line), self._of_training(line)
        self._say(line["step"], chain(*signs))

    def see_validation(self, line: Line) -> None:
        warnings = []
        if line.get("val/reward/errors") or line.get("val/reward/timeouts"):
            warnings.append(f"On held-out data: {_STOOD_IN}")
        if line.get("val/reward/left_out") and "val/score/mean" not in line:
            warnings.append("Every held-out reward is None, so the validation has no score.")
        self._say(line["step"], warnings)

    def _say(self, step: int, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._said:
                self._said.add(warning)
                logger.warning("Step %d: %s", step, warning)

    def _of_responses(self, line: Line, responses: Sequence[str]) -> Iterator[str]:
        if 2 * responses.count("") > len(responses):
            yield (
                "Most responses are empty. An instruct model ends at once after plain text; "
                "data.as_messages: true puts the prompts in its chat template."
            )
        if line.get("response/truncated_ratio") == 1:
            yield (
                f"All responses are cut off at lengths.response, {self._job.lengths.response.max:,} tokens, so none "
                "is scored whole. Raise it, or name what ends an answer in sampling.stop."
            )
        if line.get("environment/restarts"):
            yield (
                "Some trajectories started again, because a new environment answered their turns differently. To keep "
                "them, make its observations depend only on the row and on the turns."
            )

    def _of_rewards(self, line: Line) -> Iterator[str]:
        if any(value for name, value in line.items() if name.endswith("/cut_ratio")):
            yield (
                "In a reward model's own tokens, some samples exceed lengths.prompt + lengths.response, and lose their "
                "beginning. Raise lengths.prompt to make room; metrics.jsonl has their share, as cut_ratio."
            )
        if line.get("reward/errors") or line.get("reward/timeouts"):
            yield _STOOD_IN

    def _of_training(self, line: Line) -> Iterator[str]:
        if line.get("actor/left_out_ratio") == 1:
            yield "All samples are left out, as cut off or for a reward of None, so all gradients are zero."
        # With a KL term, equal rewards leave a gradient of rounding errors.
        elif line.get("actor/frac_reward_zero_std") == 1:
            yield (
                "Each prompt's samples all have the same reward, so all gradients from rewards are zero. If that "
                "lasts, the task is too hard or too easy, or the reward misreads the responses in rollouts.jsonl."
            )
        elif line.get("actor/grad_norm") == 0:
            yield "All gradients of the actor are zero, so it learns nothing. Check the rewards and the loss."
        dtype = self._job.dtype
        if not line.get("actor/logprob_gap", 0.0) <= LARGE_LOGPROB_GAP[dtype]:
            yield (
                f"The decoder's and the trainer's log-probabilities differ by more than {LARGE_LOGPROB_GAP[dtype]:g} "
                f"a token (actor/logprob_gap), which rounding in {dtype} does not explain. One of them may be wrong on "
                "this hardware; 'make gpu-check' tests both."
            )
        # Learning the responses of the data is meant to lower the entropy.
        if self._job.dataflow.generator and (entropy := line.get("actor/entropy")):
            self._first_entropy = first = self._first_entropy or entropy
            self._entropies.append(entropy)
            if len(self._entropies) == _COLLAPSED_STEPS and max(self._entropies) < _COLLAPSED_SHARE * first:
                yield (
                    f"The entropy has collapsed to under {_COLLAPSED_SHARE:.0%} of the first step's {first:.3g}, so "
                    "the actor hardly explores. Lower training.learning_rate, or raise algorithm.clip_high, "
                    "entropy_coef or kl_coef."
                )
