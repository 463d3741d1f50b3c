"""GRPO, RLOO, ReMax, DPO and SFT as their papers state them, one sequence at a time. It imports no realplan."""

from statistics import fmean, stdev

import torch

from tests.runtime.plain_ppo import PlainActor


class PlainCriticless(PlainActor):
    @torch.no_grad()
    def experience(self, step, index, prompt):
        tokens, start = self.draw(step, index, prompt)
        old, reference = self.drawn_logprobs(index, tokens, start), self.logprobs(self.reference, tokens, start)
        return {
            "tokens": tokens,
            "start": start,
            "old": old,
            "reference": reference,
            "score": self.score(tokens, start),
            "greedy": self.score(*self.draw(step, index, prompt, True)) if self.algorithm["name"] == "remax" else 0,
        }

    def is_trained(self, sample):
        return super().is_trained(sample) and sample["greedy"] is not None

    def penalised(self, sample):
        return sample["score"] - self.algorithm["kl_coef"] * self.kl(sample["old"], sample["reference"]).sum().item()

    def advantage(self, sample, group):
        if self.algorithm["name"] == "remax":
            return self.penalised(sample) - sample["greedy"]
        if len(group) == 1:
            return 0.0
        if self.algorithm["name"] == "rloo":
            return self.penalised(sample) - fmean(self.penalised(other) for other in group if other is not sample)
        scores = [other["score"] for other in group]
        scale = stdev(scores) + 1e-6 if self.algorithm.get("scale_advantages", True) else 1
        return (sample["score"] - fmean(scores)) / scale

    def token_losses(self, sample):
        new = self.logprobs(self.actor, sample["tokens"], sample["start"])
        losses = -self.objective(sample, new, sample["advantage"])
        if self.algorithm["name"] != "grpo":
            return losses
        return losses + self.algorithm["kl_coef"] * self.kl(new, sample["reference"])

    def step(self, step, prompts):
        samples = [self.experience(step, index, prompt) for index, prompt in enumerate(prompts)]
        size = self.job["batch"]["samples_per_prompt"]
        for index, sample in enumerate(samples):
            if self.is_trained(sample):
                group = [other for other in samples[index - index % size :][:size] if other["score"] is not None]
                sample["advantage"] = self.advantage(sample, group)
        metrics = self.update(
            "actor", samples, lambda part: aggregate(self.job, [*map(self.token_losses, part)]), self.is_trained
        )
        return self.texts(samples), metrics | self.mean_score(samples)


class PlainReinforce(PlainCriticless):
    def advantage(self, sample, group):
        return sample["score"] - sum(other["score"] for other in group) / len(group)

    def token_losses(self, sample):
        return -sample["advantage"] * self.logprobs(self.actor, sample["tokens"], sample["start"])


class PlainOffline(PlainActor):
    def __init__(self, job):
        super().__init__(job)
        self.temperature = 1.0

    def logprobs_of(self, model, row, column):
        tokens = torch.tensor([*self.tokenizer.encode(row["prompt"] + row[column]), 0])
        return self.logprobs(model, tokens, len(self.tokenizer.encode(row["prompt"])))

    def loss(self, rows):
        if self.algorithm["name"] == "sft":
            return aggregate(self.job, [-self.logprobs_of(self.actor, row, "completion") for row in rows])

        def log_ratio(row, column):
            return (self.logprobs_of(self.actor, row, column) - self.logprobs_of(self.reference, row, column)).sum()

        margins = torch.stack([log_ratio(row, "chosen") - log_ratio(row, "rejected") for row in rows])
        return -torch.sigmoid(self.algorithm["beta"] * margins).log().mean()

    def step(self, rows):
        return self.update("actor", rows, self.loss)


def aggregate(job, losses):
    match job["algorithm"].get("loss_aggregation"):
        case "sequence_mean":
            return torch.stack([own.mean() for own in losses]).mean()
        case "sequence_sum":
            return torch.stack([own.sum() / job["lengths"]["response"] for own in losses]).mean()
    return torch.cat(losses).mean()
