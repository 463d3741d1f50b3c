"""PPO on plain transformers and torch, one sequence at a time. It imports nothing from realplan."""

import hashlib
import math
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
        self.reward = AutoModelForSequenceClassification.from_pretrained(models["reward"])
        self.optimizers = {"actor": self.adamw(list(self.actor.parameters()), job["training"]["learning_rate"])}

    def adamw(self, parameters, rate):
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.job["training"]["weight_decay"]},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
        ]
        return torch.optim.AdamW(groups, rate)

    def logprobs(self, model, tokens, start):
        logits = model(tokens[None]).logits[0, start - 1 : -1] / self.temperature
        return logits.log_softmax(-1).gather(1, tokens[start:, None])[:, 0]

    @torch.no_grad()
    def draw(self, step, index, prompt, greedy=False):
        """The sequence, and where its response starts."""
        tokens, seed = self.tokenizer.encode(prompt), self.job["training"]["seed"]
        start, cap = len(tokens), self.job["lengths"]["response"]
        stops = [0, *(s if isinstance(s, int) else self.tokenizer.encode(s)[0] for s in self.job["sampling"]["stop"])]
        while len(tokens) == start or (tokens[-1] not in stops and len(tokens) - start < cap):
            logits = (self.actor(torch.tensor([tokens])).logits[0, -1] / self.temperature).tolist()
            noise = [0 if greedy else gumbel(seed, step, index, len(tokens), token) for token in range(len(logits))]
            tokens.append(max(range(len(logits)), key=lambda token: logits[token] + noise[token]))
        return torch.tensor(tokens), start

    def update(self, model, items, loss_of_minibatch):
        """One update for each half of the items."""
        optimizer, losses, norms = self.optimizers[model], [], []
        for minibatch in (items[: len(items) // 2], items[len(items) // 2 :]):
            optimizer.zero_grad()
            loss = loss_of_minibatch(minibatch)
            loss.backward()
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
            losses.append(loss.item())
            optimizer.step()
        return {f"{model}/loss": fmean(losses), f"{model}/grad_norm": fmean(norms)}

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

    def score(self, tokens):
        return self.reward(tokens[None]).logits.item()

    def values(self, tokens, start):
        return self.critic(tokens[None]).last_hidden_state[0, start - 1 : -1] @ self.value_head[0]

    @torch.no_grad()
    def experience(self, step, index, prompt):
        tokens, start = self.draw(step, index, prompt)
        old, values = self.logprobs(self.actor, tokens, start), self.values(tokens, start)
        score = self.score(tokens)
        rewards = -0.05 * (old - self.logprobs(self.reference, tokens, start))
        rewards[-1] += score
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
        ratio = (self.logprobs(self.actor, sample["tokens"], sample["start"]) - sample["old"]).exp()
        clipped = ratio.clamp(1 - self.algorithm["clip_low"], 1 + self.algorithm["clip_high"])
        return -torch.minimum(ratio * sample["whitened"], clipped * sample["whitened"])

    def value_loss(self, sample):
        values, returns = self.values(sample["tokens"], sample["start"]), sample["advantages"] + sample["values"]
        clipped = sample["values"] + (values - sample["values"]).clamp(
            *(s * self.algorithm["value_clip"] for s in (-1, 1))
        )
        return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)

    def step(self, step, prompts):
        """The step's responses, and its metrics."""
        samples = [self.experience(step, index, prompt) for index, prompt in enumerate(prompts)]
        advantages = torch.cat([sample["advantages"] for sample in samples])
        for sample in samples:
            sample["whitened"] = (sample["advantages"] - advantages.mean()) / advantages.std(correction=0)
        metrics = {"critic/score/mean": fmean(sample["score"] for sample in samples)}
        metrics |= self.update("actor", samples, lambda part: torch.cat([*map(self.policy_loss, part)]).mean())
        metrics |= self.update("critic", samples, lambda part: torch.cat([*map(self.value_loss, part)]).mean())
        return self.texts(samples), metrics
