"""GRPO, RLOO, ReMax, DPO and SFT as their papers state them, one sequence at a time. It imports no realplan."""

from statistics import fmean, stdev

import torch

from tests.runtime.plain_ppo import PlainActor


class PlainCriticless(PlainActor):
    @torch.no_grad()
    def experience(self, step, index, prompt):
        tokens, start = self.draw(step, index, prompt)
        old, reference = (self.logprobs(model, tokens, start) for model in (self.actor, self.reference))
        score = self.reward(tokens[None]).logits.item()
        greedy, _ = self.draw(step, index, prompt, greedy=True) if self.algorithm["name"] == "remax" else (tokens, 0)
        return {
            "tokens": tokens,
            "start": start,
            "old": old,
            "reference": reference,
            "score": score,
            "penalised": score - self.algorithm["kl_coef"] * (old - reference).sum().item(),
            "greedy": self.reward(greedy[None]).logits.item(),
        }

    def advantage(self, sample, group):
        if self.algorithm["name"] == "remax":
            return sample["penalised"] - sample["greedy"]
        if self.algorithm["name"] == "rloo":
            return sample["penalised"] - fmean(other["penalised"] for other in group if other is not sample)
        scores = [other["score"] for other in group]
        scale = stdev(scores) + 1e-6 if self.algorithm.get("scale_advantages", True) else 1
        return (sample["score"] - fmean(scores)) / scale

    def token_losses(self, sample):
        new = self.logprobs(self.actor, sample["tokens"], sample["start"])
        ratio = (new - sample["old"]).exp()
        if self.algorithm.get("importance_ratio") == "sequence":
            ratio = (ratio.prod() ** (1 / len(ratio))).expand(len(ratio))
        clipped = ratio.clamp(1 - self.algorithm["clip_low"], 1 + self.algorithm["clip_high"])
        losses = -torch.minimum(ratio * sample["advantage"], clipped * sample["advantage"])
        if self.algorithm["name"] != "grpo":
            return losses
        quotient = sample["reference"].exp() / new.exp()
        return losses + self.algorithm["kl_coef"] * (quotient - quotient.log() - 1)

    def step(self, step, prompts):
        samples = [self.experience(step, index, prompt) for index, prompt in enumerate(prompts)]
        size = self.job["batch"]["samples_per_prompt"]
        for index, sample in enumerate(samples):
            sample["advantage"] = self.advantage(sample, samples[index - index % size :][:size])
        metrics = self.update("actor", samples, lambda part: aggregate(self.job, [*map(self.token_losses, part)]))
        return self.texts(samples), metrics | {"critic/score/mean": fmean(sample["score"] for sample in samples)}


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
