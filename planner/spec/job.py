"""Defines a job, which says what to train and on what."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from realplan.planner.errors import suggest
from realplan.planner.io.documents import Document
from realplan.planner.io.section import Count, Fraction, Number, Positive, Section, supported_format
from realplan.planner.models.quantization import Quantization
from realplan.planner.models.shape import USUAL_PADDING_ROWS, Shape
from realplan.planner.spec import job_rules
from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.builtin_dataflows import dataflow_of
from realplan.planner.spec.cache import CacheSizes, cache_sizes
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.data import Data
from realplan.planner.spec.dataflow import Call, Dataflow
from realplan.planner.spec.environment import Environment
from realplan.planner.spec.framework import Framework, SourceConfig
from realplan.planner.spec.job_file import JobFile
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.lengths import Lengths, with_turns_of_file
from realplan.planner.spec.models import ROLES, Model, Models, role_of
from realplan.planner.spec.peft_folder import lora_to_continue
from realplan.planner.spec.rewards import RewardFunction
from realplan.planner.spec.training import Dtype, Logging, Training, Validation

logger = logging.getLogger("realplan")

JOB_FORMAT = 1
MAX_SAMPLES = 2**22


class Batch(Section):
    prompts: Count
    samples_per_prompt: Count = 1
    minibatches: Count = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.samples > MAX_SAMPLES:
            raise ValueError(f"{self.samples:,} samples a step exceed the limit of {MAX_SAMPLES:,}")
        if self.minibatches > self.samples:
            raise ValueError(f"{self.samples} samples cannot fill {self.minibatches} minibatches")
        return self

    @property
    def samples(self) -> int:
        return self.prompts * self.samples_per_prompt


class StopText(Section):
    """Holds a stop that is looked for in a response's text even where it is one token."""

    text: str


class Sampling(Section):
    temperature: Positive = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    stop: tuple[int | str | StopText, ...] = ()

    @field_validator("stop", mode="before")
    @classmethod
    def _tokens(cls, value: Any) -> Any:
        stops = [value] if isinstance(value, int | str | Mapping) else value
        if not isinstance(stops, list | tuple):
            return stops
        if any(isinstance(stop, bool) for stop in stops):
            raise ValueError("YAML reads yes, no, on, off, true and false as truth values; put the word in quotes")
        return [StopText.model_validate(stop) if isinstance(stop, Mapping) else stop for stop in stops]

    @property
    def truncates(self) -> bool:
        return bool(self.top_k) or self.top_p < 1


class Speculation(Section):
    """Gives the chance that a drafted token is accepted, once those before it in its draft have been."""

    acceptance: Fraction

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool | int | float | str):
            raise ValueError(
                "give the expected acceptance, as in {acceptance: 0.5}, and the search chooses draft_tokens; "
                "without this key it never drafts"
            )
        return value


@dataclass(frozen=True)
class Origin:
    """Names the file that a job was read from. It opens messages, and does not make two jobs differ."""

    label: str = field(default="job", compare=False)
    folder: Path | None = field(default=None, compare=False)
    file: JobFile | None = field(default=None, compare=False)


class Job(Section):
    format: Annotated[Count, supported_format(JOB_FORMAT)] = JOB_FORMAT
    algorithm: Algorithm
    models: Models
    cluster: Cluster
    batch: Batch
    lengths: Lengths
    data: Data | None = None
    environment: Environment | None = None
    sampling: Sampling = Sampling()
    speculation: Speculation | None = None
    training: Training = Field(default=Training(), validate_default=True)
    validation: Validation | None = None
    logging: Logging | None = None
    framework: Framework | None = None
    pin: dict[str, CallEntry] = Field(default_factory=dict)
    _origin: Origin = PrivateAttr(default_factory=Origin)

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        """Fill in what the job leaves out.

        A section whose keys are all commented out is one left out. Held-out data is read as `data` is,
        and an agent's turns come from the file that has its lengths.
        """
        if not isinstance(value, Mapping):
            return value
        if value.get("speculation") == {"acceptance": None}:
            value = {**value, "speculation": None}
        value = {key: part for key, part in value.items() if part is not None or key not in cls.model_fields}
        if "environment" in value and isinstance(value.get("lengths"), Mapping):
            value["lengths"] = with_turns_of_file(value["lengths"], info)
        data, validation = value.get("data"), value.get("validation")
        if isinstance(data, Mapping) and isinstance(validation, Mapping) and validation.get("data"):
            options = {key: part for key, part in data.items() if key not in Data.location}
            value["validation"] = {**validation, "data": options | dict(Data.expand(validation["data"], info))}
        return value

    @classmethod
    def parse(cls, document: Any, origin: str, folder: Path | None = None, file: JobFile | None = None) -> Self:
        job = super().parse(document, origin, folder)
        job._origin = Origin(origin, folder, file)
        for name in sorted({str(model) for _, model in job.models if isinstance(model, Model) and model.is_outdated}):
            logger.warning(
                "%s: the stored shape of %s is used, and differs from the built-in one; for that, give the name alone.",
                origin,
                name,
            )
        return job

    @field_validator("training")
    @classmethod
    def _with_the_actors_adapters(cls, training: Training, info: ValidationInfo) -> Training:
        """Take `lora` from the actor's peft folder, if it has one. A stored plan outlives that folder."""
        actor = info.data["models"].actor if "models" in info.data else None
        if not (actor and actor.adapter) or (training.lora and not actor.adapter.exists()):
            return training
        return training.model_copy(update={"lora": lora_to_continue(actor.adapter, actor.shape, training.lora)})

    @model_validator(mode="after")
    def _check(self) -> Self:
        training, algorithm, framework, dataflow = self.training, self.algorithm, self.framework, self.dataflow
        if obstacle := job_rules.staleness_obstacle(training, dataflow):
            raise ValueError(f"training.staleness: {obstacle}")
        if obstacle := job_rules.group_obstacle(self.batch.samples_per_prompt, framework, algorithm, dataflow):
            raise ValueError(f"batch.samples_per_prompt: {obstacle}")
        if obstacle := job_rules.validation_obstacle(self.validation, algorithm, dataflow):
            raise ValueError(obstacle)
        if obstacle := job_rules.partial_rollouts_obstacle(training, self.lengths, framework, algorithm, dataflow):
            raise ValueError(f"training.partial_rollout_tokens: {obstacle}")
        if obstacle := job_rules.recomputation_obstacle(training, framework, dataflow):
            raise ValueError(f"training.recompute_logprobs: {obstacle}")
        if obstacle := job_rules.rollout_dtype_obstacle(training, self.dtype, self.cluster, algorithm, dataflow):
            raise ValueError(f"training.rollout_dtype: {obstacle}")
        if obstacle := job_rules.turns_obstacle(self.environment, self.lengths, algorithm, dataflow):
            raise ValueError(obstacle)
        if obstacle := job_rules.lora_obstacle(training, self.models.actor, algorithm, dataflow):
            raise ValueError(f"training.lora: {obstacle}")
        if obstacle := job_rules.importance_cap_obstacle(algorithm, framework):
            raise ValueError(f"algorithm.importance_cap: {obstacle}")
        if unused := [model for model in self.models.names if model not in (*ROLES, *self.dataflow.models)]:
            raise ValueError(
                f"models.{unused[0]}: no call uses it; remove it, or name it in a custom algorithm's calls"
            )
        for call, entry in self.pin.items():
            if obstacle := self.entry_obstacle(call, entry):
                raise ValueError(f"pin.{call}: {obstacle}")
        return self

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def source(self) -> SourceConfig | None:
        return self.framework.source if self.framework else None

    @property
    def assumed(self) -> dict[str, int | str]:
        """Return the keys for which `check` took a stand-in, and which nobody has set since."""
        now, assumed = self.outline(), self.source.assumed if self.source else {}
        return {key: value for key, value in assumed.items() if now.get(key) == value}

    def outline(self) -> dict[str, int | str]:
        """Return the keys that a config may leave open, each as one value: the caps on lengths, and the models."""
        keys: dict[str, int | str] = {f"lengths.{part}": length.max for part, length in self.lengths.parts.items()}
        keys |= {f"models.{role}": str(self.models.model(role)) for role in self.shapes}
        if self.reward_functions:
            keys["models.reward"] = ", ".join(function.label for function in self.reward_functions)
        return keys

    @property
    def reference_shares_actor(self) -> bool:
        """Say whether the reference is the actor's frozen base, and so needs no weights of its own."""
        if self.framework and self.framework.loads_reference:
            return False
        return bool(self.training.lora) and self.models.model("reference") == self.models.actor.base

    @cached_property
    def dataflow(self) -> Dataflow:
        has_rewards = bool(self.environment and self.environment.class_)
        dataflow = dataflow_of(
            self.algorithm, self.models, self.batch.prompts, self.batch.samples_per_prompt, has_rewards
        )
        dataflow = replace(dataflow, keeps_bases=bool(self.training.lora) and not self.framework)
        if self.reference_shares_actor:
            dataflow = dataflow.with_reference_in_actor()
        has_one_update = self.batch.minibatches == self.algorithm.update_epochs == 1
        if self.framework:
            dataflow = self.framework.with_its_calls(dataflow)
        elif self.training.partial_rollout_tokens:
            dataflow = dataflow.with_recomputed_logprobs(has_one_update)
        elif self.training.staleness or self.algorithm.importance_cap:
            # Stored plans of these jobs place the call, so it stays even with one update.
            dataflow = dataflow.with_recomputed_logprobs()
        elif self.training.recompute_logprobs:
            dataflow = dataflow.with_recomputed_logprobs(has_one_update)
        return dataflow.with_staleness(self.training.staleness) if self.training.staleness else dataflow

    @property
    def reward_functions(self) -> tuple[RewardFunction, ...]:
        """Return the functions whose weighted sum is the reward, or none if it is a model or no call needs it."""
        return self.models.reward_functions if any(call.scored for call in self.dataflow.calls) else ()

    @property
    def reward_function(self) -> RewardFunction | None:
        """Return the reward function, or the first of several."""
        return next(iter(self.reward_functions), None)

    @property
    def responses_in_data(self) -> int:
        """Return how many responses each row of the data brings: none where the actor generates, one, or a pair."""
        return 0 if self.dataflow.generator else self.dataflow.calls[0].sequences // self.batch.prompts

    @property
    def temperature(self) -> float:
        """Return the temperature of log-probabilities, which is the one that drew the tokens, or 1 for the data's."""
        return self.sampling.temperature if self.dataflow.generator else 1.0

    @property
    def dtype(self) -> Dtype:
        return self.training.dtype or ("fp32" if self.cluster.is_cpu else "bf16")

    @property
    def value_bytes(self) -> int:
        """Return the bytes of one weight or activation."""
        return 4 if self.dtype == "fp32" else 2

    def fp8_weights(self, model: str) -> Quantization | None:
        """Return how a serving engine holds this model, if in FP8: as the job asks, or else as its checkpoint does."""
        asked, stored = self.training.rollout_dtype if model == "actor" else None, self.models.model(model)
        if asked == "bf16" or not self.cluster.datasheet.fp8_tflops or self.dtype != "bf16":
            return None
        if stored.is_fp8:
            return stored.quantization
        return Quantization(format="fp8", in_blocks=True) if asked else None

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = {model: self.models.shape(model) for model in self.dataflow.models}
        expert_targets = self.framework.expert_targets if self.framework else ()
        return shapes | {"actor": shapes["actor"].with_lora(self.training.lora, expert_targets)}

    @property
    def is_runnable(self) -> bool:
        """Say whether the native runtime has modules for all of its models, in their precision."""
        return all(shape.runnable and not self.fp8_weights(model) for model, shape in self.shapes.items())

    def longest_input(self, call: Call) -> int:
        """Return the most tokens that cannot be divided among this call's micro-batches."""
        return self.lengths.prompt.max if call.verb == "generate" else call.together * self.lengths.longest

    def cache_sizes(self, model: str, tp: int, stage_layers: tuple[int, ...]) -> CacheSizes:
        return cache_sizes(self.shapes[model], tp, tuple(stage_layers), self.value_bytes)

    @property
    def usual_cached_tokens(self) -> float:
        """Return the tokens of the mean sequence, with its share of a prompt that its group holds once."""
        return self.lengths.response.moment(1) + self.lengths.prompt.moment(1) / self.batch.samples_per_prompt

    def kv_bytes_per_token(self, model: str, tp: int, stage_layers: tuple[int, ...]) -> int:
        """Return the KV cache that one token takes on a device of the stage that caches the most."""
        return self.cache_sizes(model, tp, stage_layers).token_bytes

    def kv_bytes_per_sequence(self, call: Call, tp: int, stage_layers: tuple[int, ...]) -> int:
        """Return the KV cache and the recurrent state that one longest sequence takes."""
        return self.cache_sizes(call.model, tp, stage_layers).sequence_bytes(self.lengths.longest)

    def kv_cache_sequences(self, call: Call, tp: int, stage_layers: tuple[int, ...], kv_cache_gib: float) -> int:
        return self.cache_sizes(call.model, tp, stage_layers).sequences_in(kv_cache_gib, self.lengths.longest)

    def kv_cache_gib(self, call: Call, tp: int, stage_layers: tuple[int, ...], sequences: int) -> float:
        return self.cache_sizes(call.model, tp, stage_layers).gib_for(sequences, self.lengths.longest)

    def vocabulary_mismatch(self) -> str | None:
        """Name a model whose vocabulary differs from the actor's by more than padding. A run compares tokenizers."""
        actor = self.shapes["actor"].vocab
        for model, shape in self.shapes.items():
            if role_of(model) != "reward" and abs(shape.vocab - actor) > USUAL_PADDING_ROWS:
                return f"the {model} has a vocabulary of {shape.vocab:,} tokens and the actor one of {actor:,}"
        return None

    def engine_for(self, call: Call, entry: CallEntry) -> Engine:
        """Return the entry's engine, or else the native runtime's, or vLLM to generate with weights that it lacks."""
        is_lacking = self.fp8_weights(call.model) or not (self.shapes[call.model].runnable or entry.tail)
        return entry.engine or ("vllm" if call.verb == "generate" and is_lacking else "megatron")

    def entry_obstacle(self, name: str, entry: CallEntry) -> str | None:
        """Say why the keys that this entry gives cannot hold for the named call, if they cannot."""
        if name not in self.dataflow.names:
            return f"this job has no such call; {suggest(name, self.dataflow.names)}"
        call = self.dataflow[name]
        return (
            entry.obstacle(call, self.shapes[call.model])
            or job_rules.size_obstacle(call, entry, self.cluster, self.longest_input(call))
            or self.fp8_obstacle(call, entry.engine, entry.tp, entry.ep)
            or job_rules.fusion_obstacle(call, entry, self.framework, self.dataflow)
        )

    def fp8_obstacle(self, call: Call, engine: Engine | None, tp: int | None, ep: int | None) -> str | None:
        """Say why a call cannot generate in FP8 with these keys, if it should. None is a key that is still open."""
        if call.verb != "generate" or not (weights := self.fp8_weights(call.model)):
            return None
        if engine != "megatron":
            return weights.cut_obstacle(self.shapes[call.model], tp or 1, ep)
        if call.model == "actor" and self.training.rollout_dtype:
            return "training.rollout_dtype is fp8, which realplan's runtime lacks; to price it, set engine: vllm"
        return None

    def to_document(self, folder: Path, *, exclude_defaults: bool = False) -> Document:
        """Return the job's keys, with the dtype and the models that follow from other keys spelled out."""
        document = super().to_document(folder, exclude_defaults=exclude_defaults)
        document.setdefault("training", {})["dtype"] = self.dtype
        if self.source:
            # Beside the values of another framework's config, realplan's defaults would pass for its author's.
            for name in ("algorithm", "cluster", "data", "sampling", "training", "validation"):
                if section := getattr(self, name):
                    document[name] = section.to_given_document(folder)
            for role, model in self.models:
                if isinstance(model, Model) and model.path:
                    document["models"][role]["path"] = model.to_given_document(folder)["path"]
            if self.reward_functions:
                document["models"]["reward"] = self.models.to_given_document(folder)["reward"]
        base = {key: value for key, value in document["models"]["actor"].items() if key != "adapter"}
        for role in ("critic", "reference"):
            if role in self.shapes:
                document["models"].setdefault(role, base if self.models.actor.adapter else document["models"]["actor"])
        return document
