"""Turns with an environment as docs/agents.md states them, on transformers. It imports no realplan."""

import runpy
from typing import NamedTuple

import torch

from tests.runtime.plain_algorithms import PlainCriticless
from tests.runtime.plain_ppo import PlainPpo
from tests.runtime.plain_rollouts import PlainRollouts


class Trajectory(NamedTuple):
    # For each token of the response, whether the model drew it.
    mask: tuple = ()
    # The text of each turn that is over, and where the next begins in the response.
    said: tuple = ()
    turn_start: int = 0
    reward: float = 0.0
    ending: str | None = None


class PlainTurns:
    """Stands before a plain algorithm, and hides observations from it. It knows a trajectory by its tokens."""

    def __init__(self, job):
        super().__init__(job)
        file, _, name = job["environment"]["class"].partition(":")
        self.environment = runpy.run_path(file, {"MOST_DELAY_S": 0})[name]
        self.trajectories = {}

    def of(self, tokens):
        return self.trajectories.get(tuple(map(int, tokens)), Trajectory())

    def extend(self, tokens, start, token):
        mask, said, turn_start, reward, ending = self.of(tokens)
        tokens.append(token)
        mask, room = (*mask, True), start + self.job["lengths"]["response"] - len(tokens)
        if token in self.stops():
            said += (self.tokenizer.decode(tokens[start + turn_start :], skip_special_tokens=True),)
            environment = self.environment()
            environment.reset(prompt=self.tokenizer.decode(tokens[:start]))
            *_, (text, gain, done) = map(environment.step, said)
            observation, reward = self.tokenizer.encode(text), reward + gain
            if done or len(said) == self.job["environment"]["max_turns"]:
                ending = "done"
            elif len(observation) >= room:
                ending = "cut off"
            else:
                tokens += observation
                mask += (False,) * len(observation)
                turn_start = len(mask)
        elif not room:
            said, ending = (*said, None), "cut off"
        self.trajectories[tuple(tokens)] = Trajectory(mask, said, turn_start, reward, ending)

    def has_ended(self, tokens, start):
        return bool(self.of(tokens).ending)

    def score(self, tokens, start):
        return self.of(tokens).reward + super().score(tokens, start)

    def is_trained(self, sample):
        return not (self.algorithm.get("mask_truncated") and self.of(sample["tokens"]).ending == "cut off")

    def drawn_only(self, tokens, per_token):
        return per_token[torch.tensor(self.of(tokens).mask)]

    def logprobs(self, model, tokens, start):
        return self.drawn_only(tokens, super().logprobs(model, tokens, start))

    def values(self, tokens, start):
        return self.drawn_only(tokens, super().values(tokens, start))

    def entropy(self, sample):
        return self.drawn_only(sample["tokens"], super().entropy(sample))

    def texts(self, samples):
        """Each sample's text and length, its turns, its trained tokens, and whether it was cut off."""
        trajectories = [self.of(sample["tokens"]) for sample in samples]
        return [
            (*text, len(it.said), sum(it.mask), it.ending == "cut off")
            for text, it in zip(super().texts(samples), trajectories, strict=True)
        ]


def plain_of(job):
    algorithm = PlainPpo if job["algorithm"]["name"] == "ppo" else PlainCriticless
    has_a_queue = job["training"].get("partial_rollout_tokens") or job["algorithm"].get("dynamic_sampling")
    return type("Plain", (PlainTurns, PlainRollouts, algorithm) if has_a_queue else (PlainTurns, algorithm), {})(job)
