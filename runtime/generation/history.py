"""Keeps the responses of earlier generate calls, and hands them to the replica that has their prompt next."""

import pickle
from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from realplan.planner.program.limits import DRAFT_HISTORY_BYTES
from realplan.runtime.generation.engine import Rollout

RESPONSES_PER_PROMPT = 16
# What Python takes for a response beside its tokens.
_ENTRY_BYTES = 512

# By their samples' ids.
Responses = dict[int, "array[int]"]


class ResponseHistory:
    """Holds responses by the hash of their prompt, and forgets the prompts that were seen longest ago.

    All ranks of a replica keep the same and are sent the same by `replicas`, so they always hold the same.
    """

    def __init__(self, replicas: dist.ProcessGroup | None = None, most_bytes: int = DRAFT_HISTORY_BYTES) -> None:
        self._replicas, self._most_bytes = replicas, most_bytes
        self._by_prompt: dict[int, Responses] = {}
        self._held_bytes = 0

    def of(self, prompt: int) -> list["array[int]"]:
        """Return a prompt's responses, the latest last."""
        return list(self._by_prompt.get(prompt, {}).values())

    def keep(self, prompt: int, rollouts: Iterable[Rollout]) -> None:
        self._merge(prompt, {rollout.sample.id: array("i", rollout.response) for rollout in rollouts})

    def fetch(self, prompts: Collection[int]) -> None:
        """Take over what other replicas hold of these prompts. All replicas do that together."""
        if self._replicas is None:
            return
        wanted: list[Any] = [None] * self._replicas.size()
        dist.all_gather_object(wanted, prompts, self._replicas)
        held = {prompt: self._remove(prompt) for theirs in wanted for prompt in theirs if prompt in self._by_prompt}
        parcels = [{prompt: held[prompt] for prompt in theirs if prompt in held} for theirs in wanted]
        for parcel in _all_to_all(parcels, self._replicas):
            for prompt, responses in parcel.items():
                self._merge(prompt, responses)

    def _merge(self, prompt: int, responses: Responses) -> None:
        latest = sorted((self._remove(prompt) | responses).items())[-RESPONSES_PER_PROMPT:]
        self._by_prompt[prompt] = dict(latest)
        self._held_bytes += _size_bytes(self._by_prompt[prompt])
        while self._held_bytes > self._most_bytes:
            self._remove(next(iter(self._by_prompt)))

    def _remove(self, prompt: int) -> Responses:
        responses = self._by_prompt.pop(prompt, {})
        self._held_bytes -= _size_bytes(responses)
        return responses


def _size_bytes(responses: Responses) -> int:
    return sum(_ENTRY_BYTES + tokens.itemsize * len(tokens) for tokens in responses.values())


def _all_to_all(parcels: Sequence[dict[int, Responses]], group: dist.ProcessGroup) -> list[dict[int, Responses]]:
    """Send each rank its parcel through host memory, and return the one that each has sent."""
    outgoing = [pickle.dumps(parcel) for parcel in parcels]
    sent = torch.tensor([len(content) for content in outgoing])
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    outbox = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8)
    inbox = outbox.new_empty(int(received.sum()))
    dist.all_to_all_single(inbox, outbox, received.tolist(), sent.tolist(), group)
    return [pickle.loads(content.numpy().data) for content in inbox.split(received.tolist())]
