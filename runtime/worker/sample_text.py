"""Gives a worker's view of the job's data: the tokens of its samples, and the text of what they became."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from realplan.planner.errors import RunError
from realplan.runtime.agents.dialogue import Vocabulary
from realplan.runtime.agents.transcript import split_turns, transcript_of
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.data.messages import Messages
from realplan.runtime.data.stops import stop_strings
from realplan.runtime.data.tokenizer import Encoded, load_tokenizer
from realplan.runtime.generation.engine import Ending, Rollout
from realplan.runtime.protocol import Phase, Setup
from realplan.runtime.samples.batch import Generated
from realplan.runtime.samples.sample import Sample
from realplan.runtime.user.rewards import Response


class SampleText:
    def __init__(self, setup: Setup) -> None:
        job = self._job = setup.job
        assert job.data is not None
        self._stop_tokens = setup.stop_tokens
        self.tokenizer = load_tokenizer(setup.sources["actor"].tokenizer_folder, setup.started)
        self.stop_strings = stop_strings(job, self.tokenizer)
        self._vocabulary = Vocabulary(self.tokenizer, setup.stop_tokens)
        self._readers = {
            model: load_tokenizer(setup.sources[model].folder, setup.started) for model in setup.text_readers
        }
        self._training = Dataset(job.data, job, self.tokenizer, setup.tool_schemas)
        self._held_out = (
            Dataset(job.validation.data, job, self.tokenizer, setup.tool_schemas) if job.validation else self._training
        )

    def dataset(self, phase: Phase) -> Dataset:
        return self._held_out if phase.validates else self._training

    def prompts(self, phase: Phase, samples: Sequence[Sample]) -> dict[Sample, list[int]]:
        rows = self._encoded(phase, samples)
        return {sample: rows[sample.row].prompt for sample in samples}

    def sequences(self, phase: Phase, samples: Sequence[Sample]) -> dict[int, Tensor]:
        """Return each sample's prompt with the response that its row brings."""
        rows, sequences = self._encoded(phase, samples), {}
        for sample in samples:
            prompt, responses = rows[sample.row]
            sequences[sample.id] = torch.tensor(prompt + responses[sample.member], dtype=torch.int32)
        return sequences

    def has_stopped(self, drawn: list[int]) -> bool:
        """Say whether the tokens of a turn end in a stop token or string."""
        return drawn[-1] in self._stop_tokens or bool(self.stop_strings and self.stop_strings.end(drawn, 0))

    def ending(self, rollout: Rollout) -> Ending | None:
        """Say how a rollout has ended that an engine is done with. It has not, if only its round's limit stopped it."""
        if self._job.environment:
            return rollout.ending
        if self.has_stopped(response := rollout.response):
            return "done"
        return "cut off" if len(response) == self._job.lengths.response.max else None

    def describe(self, rollout: Rollout) -> Generated:
        response, truncated = rollout.response, self.ending(rollout) == "cut off"
        return Generated(self._decode(rollout.prompt), self._decode(response), len(response), truncated)

    def responses(self, phase: Phase, samples: Sequence[Sample], sequences: Mapping[int, Tensor]) -> list[Response]:
        tokens = [sequences[sample.id][sample.prompt_tokens :].tolist() for sample in samples]
        return [
            Response(
                f"sample {sample.slot} of {phase}",
                sample.row,
                self._decode(response_tokens),
                response_tokens,
                self._messages(phase, sample, response_tokens),
            )
            for sample, response_tokens in zip(samples, tokens, strict=True)
        ]

    def for_reader(
        self, model: str, phase: Phase, samples: Sequence[Sample], sequences: Mapping[int, Tensor]
    ) -> tuple[list[Sample], dict[int, Tensor], int]:
        """Return the samples and their sequences in a reward model's own tokens, and how many were cut.

        The plan's memory holds no sequence above the job's longest. A score is read at the end, so that is kept.
        """
        longest, encoded, cut = self._job.lengths.longest, {}, 0
        for sample, response in zip(samples, self.responses(phase, samples, sequences), strict=True):
            tokens = self.dataset(phase).tokens_for_scoring(sample.row, response.text, self._readers[model])
            encoded[sample.id] = torch.tensor(tokens[-longest:], dtype=torch.int32)
            cut += len(tokens) > longest
        return [Sample(sample.id, sample.row, len(encoded[sample.id])) for sample in samples], encoded, cut

    def _messages(self, phase: Phase, sample: Sample, response: list[int]) -> Messages | None:
        """Return an agent's turns as messages, if it has a reward function and its prompt is messages."""
        if not (self._job.environment and self._job.reward_functions):
            return None
        dialogue, tools = self._vocabulary.dialogue(self.dataset(phase), sample.row), self._job.environment.tool_names
        return transcript_of(dialogue, split_turns(response, sample.turns), tools) if dialogue.is_chat else None

    def _encoded(self, phase: Phase, samples: Sequence[Sample]) -> dict[int, Encoded]:
        dataset = self.dataset(phase)
        rows = {row: dataset.tokens(row) for row in {sample.row for sample in samples}}
        for sample in samples:
            if len(rows[sample.row].prompt) != sample.prompt_tokens:
                raise RunError(f"{dataset.table.where(sample.row)}: changed after it was checked; start the run again")
        return rows

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))
