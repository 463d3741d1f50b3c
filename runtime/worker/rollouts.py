"""Converts between an engine's rollouts, a generate call's outputs, and the bytes that the queue of groups keeps."""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from realplan.planner.spec.dataflow import Call, Key
from realplan.planner.spec.job import Job
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.samples.group import Drawn
from realplan.runtime.samples.sample import Sample
from realplan.runtime.samples.tensors import SampleTensors, dtype_of


def outputs_of(call: Call, rollouts: Sequence[Rollout]) -> SampleTensors:
    return {
        key.name: {
            rollout.sample.id: torch.tensor(
                rollout.tokens if key.extent == "sequence" else rollout.logprobs, dtype=dtype_of(key)
            )
            for rollout in rollouts
        }
        for key in call.drawn
    }


def resumed(sample: Sample, call: Call, columns: SampleTensors) -> Rollout:
    """Return a rollout from a paused call's outputs, which may lack log-probabilities."""
    tokens, *logprobs = (columns[key.name][sample.id].tolist() for key in call.drawn)
    return Rollout(sample, tokens, logprobs[0] if logprobs else [], turns=list(sample.turns))


def drawn_of(rollout: Rollout) -> Drawn:
    return Drawn(array("i", rollout.response).tobytes(), array("f", rollout.logprobs).tobytes())


def continued(sample: Sample, prompt: list[int], drawn: Drawn | None, job: Job) -> Rollout:
    """Return a rollout for one round, which takes its response to the next multiple of a round's tokens."""
    tokens, logprobs, _ = drawn or Drawn()
    each = job.training.partial_rollout_tokens
    limit = min((sample.response_tokens // each + 1) * each, job.lengths.response.max) if each else None
    response = array("i", tokens).tolist()
    return Rollout(sample, prompt + response, array("f", logprobs).tolist(), limit, list(sample.turns))


def supplied(call: Call, prompts: Mapping[Sample, list[int]], responses: Mapping[int, Drawn]) -> SampleTensors:
    """Return the outputs that a call would have, if it had generated and scored these responses."""

    def values(key: Key, prompt: list[int], drawn: Drawn) -> torch.Tensor:
        if key == call.scored:
            return torch.tensor([drawn.reward])
        if key.extent == "sequence":
            return torch.from_numpy(np.concatenate([prompt, np.frombuffer(drawn.tokens, np.int32)], dtype=np.int32))
        return torch.tensor(np.frombuffer(drawn.logprobs, np.float32))

    return {
        key.name: {sample.id: values(key, prompt, responses[sample.id]) for sample, prompt in prompts.items()}
        for key in call.outputs
    }
