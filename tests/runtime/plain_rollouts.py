"""Partial rollouts and dynamic sampling as docs/rollouts.md states them, on transformers. It imports no realplan."""

import copy
import json
import math
from itertools import count
from pathlib import Path

import numpy as np
import torch

from tests.runtime.plain_algorithms import PlainCriticless
from tests.runtime.plain_ppo import PlainPpo


class PlainRollouts:
    """Stands before a plain algorithm. It keeps the actor of every step, and draws one token at a time."""

    def __init__(self, job):
        super().__init__(job)
        self.prompts = [json.loads(line)["prompt"] for line in Path(job["data"]).read_text().splitlines()]
        self.size, self.members = job["batch"]["prompts"], job["batch"].get("samples_per_prompt", 1)
        self.limit, self.filters = job["training"].get("partial_rollout_tokens"), self.algorithm.get("dynamic_sampling")
        self.longest_rounds = math.ceil(job["lengths"]["response"] / self.limit) if self.limit else 1
        self.versions, self.groups, self.used, self.counts = [], {}, set(), np.zeros(3)

    def step(self, step):
        """The step's samples, their texts, and its metrics."""
        self.versions.append(copy.deepcopy(self.actor))
        self.rounds, staleness = [], self.job["training"].get("staleness", 0)
        self.round(step, max(0, step - 1 - staleness))
        while len(self.ready()) < self.size:
            self.drop_equal_groups(math.inf)
            self.round(step, max(0, step - max(1, staleness)))
        chosen = self.ready()[: self.size]
        self.drop_equal_groups(math.inf if self.limit else chosen[-1])
        self.used.update(chosen)
        self.batch = [sample for number in chosen for sample in self.groups.pop(number)]
        waited = self.longest_rounds if self.limit else 0
        self.groups = {number: group for number, group in self.groups.items() if step - group[0]["step"] < waited}
        texts, metrics = super().step(step, self.batch)
        started, finished, kept = np.sum(self.rounds, axis=0)
        metrics |= {"rollout/rounds": len(self.rounds), "rollout/groups_started": started}
        return (
            self.batch,
            texts,
            metrics | ({"rollout/kept_share": kept / finished} if self.filters and finished else {}),
        )

    def round(self, step, version):
        for _ in range(started := self.groups_to_start()):
            number = next(number for number in count() if number not in self.used and number not in self.groups)
            self.groups[number] = [self.start(step, number, member) for member in range(self.members)]
        running = [group for group in self.groups.values() if not self.is_finished(group)]
        for sample in (sample for group in running for sample in group):
            tokens, each = sample["tokens"], self.limit or self.job["lengths"]["response"]
            stop = len(tokens) + each - (len(tokens) - sample["start"]) % each
            while len(tokens) < stop and not self.has_ended(tokens, sample["start"]):
                token, logprob = self.next_token(self.versions[version], *sample["noise"], tokens)
                self.extend(tokens, sample["start"], token)
                sample["drawn"].append(logprob)
                sample["versions"].append(version)
        finished = [*filter(self.is_finished, running)]
        kept = sum(map(self.is_kept, finished))
        self.counts = self.counts * 7 / 8 + [len(running), len(finished), kept]
        self.rounds.append((started, len(finished), kept))

    def groups_to_start(self):
        ran, finished, kept = self.counts
        if not ran:
            return self.size
        rounds = min(ran / finished, self.longest_rounds) if finished else self.longest_rounds
        share = max(kept / finished, 1 / 8) if finished else 1
        reserve = min(self.size, 2.5 * math.sqrt(self.size * (1 - share / rounds)))
        unfinished = sum(not self.is_finished(group) for group in self.groups.values())
        lacking = (self.size * rounds + reserve - len(self.ready())) / share - unfinished
        return max(0, math.ceil(min(lacking, (self.size + reserve) / share, 8 * self.size)))

    def start(self, step, number, member):
        epoch, place = divmod(number, len(self.prompts))
        row = np.random.default_rng([self.job["training"]["seed"], epoch]).permutation(len(self.prompts))[place]
        tokens = self.tokenizer.encode(self.prompts[row])
        noise = number // self.size + 1, number % self.size * self.members + member
        return dict(step=step, row=row, noise=noise, start=len(tokens), tokens=tokens, drawn=[], versions=[])  # noqa: C408

    def is_finished(self, group):
        return all(self.has_ended(sample["tokens"], sample["start"]) for sample in group)

    @torch.no_grad()
    def is_kept(self, group):
        rewards = {self.score(torch.tensor(sample["tokens"]), sample["start"]) for sample in group}
        return not self.filters or len(rewards - {None}) > 1

    def ready(self):
        return sorted(
            number for number, group in self.groups.items() if self.is_finished(group) and self.is_kept(group)
        )

    def drop_equal_groups(self, below):
        for number, group in [*self.groups.items()]:
            if number < below and self.is_finished(group) and not self.is_kept(group):
                self.used.add(number)
                del self.groups[number]

    def draw(self, step, index, sample):
        return torch.tensor(sample["tokens"]), sample["start"]

    def drawn_logprobs(self, index, tokens, start):
        return torch.tensor(self.batch[index]["drawn"])

    @torch.no_grad()
    def experience(self, step, index, sample):
        sample = super().experience(step, index, sample)
        recomputed = self.logprobs(self.actor, sample["tokens"], sample["start"])
        weight = (recomputed - sample["old"]).exp().clamp(max=self.algorithm.get("importance_cap", math.inf))
        return sample | {"recomputed": recomputed, "weight": weight}

    def objective(self, sample, new, advantage):
        """The ratio is against the weights that began the step, and a token counts by how likely those make it."""
        return super().objective(sample | {"old": sample["recomputed"]}, new, sample["weight"] * advantage)


class PlainCriticlessRollouts(PlainRollouts, PlainCriticless):
    pass


class PlainPpoRollouts(PlainRollouts, PlainPpo):
    pass
