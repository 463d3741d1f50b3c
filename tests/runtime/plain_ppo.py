"""PPO on plain transformers and torch, one sequence at a time. It imports nothing from realplan."""

import hashlib
import math
import runpy
from itertools import pairwise
from statistics import fmean

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


def gumbel(seed, step, sample, position, token):
    digest = hashlib.blake2b(f"{seed} {step} actor_generate {sample} {position}".encode(), digest_size=8).digest()
    state = (int.from_bytes(digest, "little") + (token + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return -math.log(-math.log1p(-state / 2**64))


class PlainActor:
    """What the plain algorithms share."""

    def __init__(self, job):
        models = job["models"]
        self.job, self.algorithm, self.temperature = job, job["algorithm"], job["sampling"]["temperature"]
        self.tokenizer = AutoTokenizer.from_pretrained(models["actor"])
        self.actor = AutoModelForCausalLM.from_pretrained(models["actor"])
        self.reference = AutoModelForCausalLM.from_pretrained(models["reference"])
        file, _, function = str(models["reward"]).partition(":")
        self.function = function and runpy.run_path(file)[function]
        self.reward = None if function else AutoModelForSequenceClassification.from_pretrained(file)
        self.optimizers = {"actor": self.adamw(list(self.actor.parameters()), job["training"]["learning_rate"])}

    def adamw(self, parameters, rate):
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.job["training"]["weight_decay"]},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
        ]
        training = self.job["training"]
        return torch.optim.AdamW(
            groups, rate, training.get("adam_betas", (0.9, 0.999)), training.get("adam_epsilon", 1e-8)
        )

    def score(self, tokens, start):
        """None where the function gives none."""
        if self.function:
            return self.function(None, self.tokenizer.decode(tokens[start:], skip_special_tokens=True), None)
        return self.reward(tokens[None]).logits.item()

    def stops(self):
        return [0, *(s if isinstance(s, int) else self.tokenizer.encode(s)[0] for s in self.job["sampling"]["stop"])]

    def is_trained(self, sample):
        is_masked = self.algorithm.get("mask_truncated") and sample["tokens"][-1] not in self.stops()
        return sample["score"] is not None and not is_masked

    def entropy(self, sample):
        logits = self.actor(sample["tokens"][None]).logits[0, sample["start"] - 1 : -1] / self.temperature
        return torch.distributions.Categorical(logits=logits).entropy()

    def kl(self, logprobs, reference):
        if self.algorithm.get("kl_estimator", "k3" if self.algorithm["name"] == "grpo" else "k1") == "k1":
            return logprobs - reference
        quotient = reference.exp() / logprobs.exp()
        return (quotient - quotient.log() - 1).clamp(max=self.algorithm.get("kl_clamp", math.inf))

    def objective(self, sample, new, advantage):
        """What the policy maximises at each token."""
        ratio = (new - sample["old"]).exp()
        if self.algorithm.get("importance_ratio") == "sequence":
            ratio = (ratio.prod() ** (1 / len(ratio))).expand(len(ratio))
        clipped = ratio.clamp(1 - self.algorithm["clip_low"], 1 + self.algorithm["clip_high"])
        if self.algorithm.get("policy_loss") == "cispo":
            objective = clipped.detach() * advantage * new
        else:
            objective = torch.minimum(ratio * advantage, clipped * advantage)
        if dual_clip := self.algorithm.get("dual_clip"):
            floor = (dual_clip * torch.as_tensor(advantage)).expand_as(objective)
            objective = torch.where(floor < 0, torch.maximum(objective, floor), objective)
        if entropy_coef := self.algorithm.get("entropy_coef"):
            objective = objective + entropy_coef * self.entropy(sample)
        return objective

    def logprobs(self, model, tokens, start):
        logits = model(tokens[None]).logits[0, start - 1 : -1] / self.temperature
        return logits.log_softmax(-1).gather(1, tokens[start:, None])[:, 0]

    def has_ended(self, tokens, start):
        length = len(tokens) - start
        return length > 0 and (tokens[-1] in self.stops() or length == self.job["lengths"]["response"])

    @torch.no_grad()
    def next_token(self, model, step, index, tokens, greedy=False):
        """The token that follows, and its log-probability."""
        logits = model(torch.tensor([tokens])).logits[0, -1] / self.temperature
        seed, scores = self.job["training"]["seed"], logits.tolist()
        noise = [0 if greedy else gumbel(seed, step, index, len(tokens), token) for token in range(len(scores))]
        token = max(range(len(scores)), key=lambda token: scores[token] + noise[token])
        return token, logits.log_softmax(-1)[token].item()

    def draw(self, step, index, prompt, greedy=False):
        """The sequence, and where its response starts."""
        tokens = self.tokenizer.encode(prompt)
        start = len(tokens)
        while not self.has_ended(tokens, start):
            self.extend(tokens, start, self.next_token(self.actor, step, index, tokens, greedy)[0])
        return torch.tensor(tokens), start

    def extend(self, tokens, start, token):
        tokens.append(token)

    def drawn_logprobs(self, index, tokens, start):
        return self.logprobs(self.actor, tokens, start)

    def update(self, model, items, loss_of_minibatch, is_trained=lambda item: True):
        """One update for each minibatch of the items. One with nothing to train on has a gradient of zero."""
        optimizer, losses, norms = self.optimizers[model], [], []
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        parts = self.job["batch"].get("minibatches", 1)
        for first, stop in pairwise(len(items) * part // parts for part in range(parts + 1)):
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            if minibatch := list(filter(is_trained, items[first:stop])):
                loss = loss_of_minibatch(minibatch)
                loss.backward()
                norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
                losses.append(loss.item())
            optimizer.step()
        return {f"{model}/loss": fmean(losses or [0]), f"{model}/grad_norm": fmean(norms or [0])}

    def mean_score(self, samples):
        scores = [sample["score"] for sample in samples if sample["score"] is not None]
        return {"critic/score/mean": fmean(scores)} if scores else {}

    def texts(self, samples):
        responses = [sample["tokens"][sample["start"] :] for sample in samples]
        return [(self.tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)) for tokens in responses]


class PlainPpo(PlainActor):
    def __init__(self, job):
        super().__init__(job)
        training = job["training"]
        if "critic" in job["models"]:
            checkpoint = AutoModelForSequenceClassification.from_pretrained(job["models"]["critic"])
            self.critic, self.value_head = checkpoint.model, checkpoint.score.weight
        else:
            self.critic = AutoModel.from_pretrained(job["models"]["actor"])
            hidden = self.critic.config.hidden_size
            head = torch.randn(hidden, generator=torch.Generator().manual_seed(training["seed"])) / (hidden + 1)
            self.value_head = torch.nn.Parameter(head[None])
        parameters = [*self.critic.parameters(), self.value_head]
        self.optimizers["critic"] = self.adamw(parameters, training["critic_learning_rate"])

    def values(self, tokens, start):
        return self.critic(tokens[None]).last_hidden_state[0, start - 1 : -1] @ self.value_head[0]

    @torch.no_grad()
    def experience(self, step, index, prompt):
        tokens, start = self.draw(step, index, prompt)
        old, values = self.drawn_logprobs(index, tokens, start), self.values(tokens, start)
        score = self.score(tokens, start)
        rewards = -0.05 * self.kl(old, self.logprobs(self.reference, tokens, start))
        rewards[-1] += math.nan if score is None else score
        advantages, following, next_value, gamma = torch.zeros_like(old), 0.0, 0.0, self.algorithm["gamma"]
        for t in reversed(range(len(old))):
            following = advantages[t] = rewards[t] + gamma * next_value - values[t] + gamma * 0.95 * following
            next_value = values[t]
        return {
            "tokens": tokens,
            "start": start,
            "old": old,
            "values": values,
            "advantages": advantages,
            "score": score,
        }

    def policy_loss(self, sample):
        return -self.objective(sample, self.logprobs(self.actor, sample["tokens"], sample["start"]), sample["whitened"])

    def value_loss(self, sample):
        values, returns = self.values(sample["tokens"], sample["start"]), sample["advantages"] + sample["values"]
        clipped = sample["values"] + (values - sample["values"]).clamp(
            *(s * self.algorithm["value_clip"] for s in (-1, 1))
        )
        return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)

    def step(self, step, prompts):
        """The step's responses, and its metrics."""
        samples = [self.experience(step, index, prompt) for index, prompt in enumerate(prompts)]
        scored = [sample for sample in samples if sample["score"] is not None]
        for sample in scored:
            advantages = torch.cat([other["advantages"] for other in scored])
            sample["whitened"] = (sample["advantages"] - advantages.mean()) / advantages.std(correction=0)
        metrics = self.mean_score(samples)
        for model, loss in (("actor", self.policy_loss), ("critic", self.value_loss)):
            metrics |= self.update(
                model, samples, lambda part, loss=loss: torch.cat([*map(loss, part)]).mean(), self.is_trained
            )
        return self.texts(samples), metrics
