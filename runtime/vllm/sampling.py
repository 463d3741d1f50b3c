"""Draws vLLM's tokens with the runtime's own sampler, as a logits processor.

Each request asks for the likeliest token and its processed logit. The processor leaves one finite logit in a row: at
the token that it drew, and equal to that token's log-probability as the trainer defines it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from realplan.planner.spec.job import Sampling
from realplan.runtime.device.device import Device
from realplan.runtime.generation.sampling import sample
from realplan.runtime.kernels.interface import NoisePrefixes
from realplan.runtime.model.vocabulary import VocabularyShard

# The key of a request's `extra_args` that gives its row of the noise prefixes.
SEQUENCE = "sequence"


class ComputedLogits(VocabularyShard):
    """Stands for a whole vocabulary whose logits vLLM has computed already, so that the rows are the logits."""

    def logits(self, rows: Tensor) -> Tensor:
        return self.masked(rows)


@dataclass
class KeyedSampler:
    device: Device
    vocabulary: ComputedLogits
    sampling: Sampling
    # Without them, it takes the likeliest tokens.
    noise: NoisePrefixes | None = None

    def draw(self, logits: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
        """Draw each sequence's token at a position, and overwrite its logits to say which."""
        keys = None if self.noise is None else self.vocabulary.kernels.noise_keys(self.noise, sequences, positions)
        tokens, logprobs = sample(self.vocabulary, logits, keys, self.sampling)
        return logits.fill_(-torch.inf).scatter_(1, tokens.long()[:, None], logprobs[:, None])

    def processor(self) -> type[LogitsProcessor]:
        """Return the class of a processor that draws with this sampler, since vLLM makes the instance itself."""
        return type("KeyedProcessor", (_Processor,), {"sampler": self})


class _Processor(LogitsProcessor):  # type: ignore[misc]
    sampler: KeyedSampler

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        # The sequence in each of vLLM's slots for requests.
        self._staged = np.zeros(req_states.max_num_reqs, dtype=np.int32)
        self.apply_staged_writes()

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        """Note a request's sequence. Those of vLLM's warm-up have none."""
        self._staged[req_idx] = (sampling_params.extra_args or {}).get(SEQUENCE, 0)
        return True

    def apply_staged_writes(self) -> None:
        self._sequences = self.sampler.device.upload(self._staged.copy())

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        return self.sampler.draw(logits, self._sequences[ctx.expanded_idx_mapping], (ctx.pos + 1).int())
