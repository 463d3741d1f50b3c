"""Defines the profile file, which has the measured time and memory of single layers and links on one device."""

import hashlib
import json
import math
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PrivateAttr

from realplan.planner.io.files import read_json_object, write_text
from realplan.planner.io.section import Count, Fraction, NonNegative, Number, Positive, Section, supported_format
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape
from realplan.planner.spec.dataflow import Verb
from realplan.planner.spec.framework import FrameworkName
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.lengths import Lengths
from realplan.planner.spec.stages import kinds_of
from realplan.planner.spec.training import Dtype

PROFILE_FORMAT = 1
PROFILE_NAME = "profile.json"
MAX_FILE_MIB = 64

LayerQuantity = Literal[
    "embedding_forward_s",
    "embedding_backward_s",
    "block_forward_s",
    "block_backward_s",
    "block_prefill_s",
    "block_decode_s",
    "block_activation_bytes",
    "head_forward_s",
    "head_backward_s",
    "head_sample_s",
    "optimizer_step_s",
]
ProfiledCollective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
PROFILED_COLLECTIVES: tuple[ProfiledCollective, ...] = get_args(ProfiledCollective)
LinkOperation = Literal[ProfiledCollective, "send", "host_copy", "device_copy"]
Reach = Literal["intra_node", "inter_node"]
Source = Literal["measured", "preset"]

Value = Annotated[Number, Field(gt=0, le=1e18)]


class LayerTable(Section):
    """Holds one quantity of one TP rank, without its communication.

    A point is (size, context, value). The size counts tokens, or the optimizer's parameters. The context is the length
    of each sequence for a block, and 1 elsewhere.
    """

    quantity: LayerQuantity
    tp: Count
    # A block's kind of layer. Earlier releases timed only one, and did not name it.
    kind: LayerKind | None = None
    source: Source
    points: tuple[tuple[Value, Value, Value], ...] = ()
    # Points of the grid that did not fit or would have taken too long. The preset's curve bridges them.
    skipped: tuple[tuple[Value, Value], ...] = ()


class EngineSteps(Section):
    """Holds the times of a serving engine's whole steps, with the collectives and the host's work.

    A point is (size, context, seconds). The size counts the sequences that decode, or the tokens that are prefilled.
    The context is the length of each sequence.
    """

    engine: Engine
    version: str
    tp: Count
    # The model is cut short to its first so many.
    layers: Count
    decode: Annotated[tuple[tuple[Value, Value, Value], ...], Field(min_length=1)]
    prefill: Annotated[tuple[tuple[Value, Value, Value], ...], Field(min_length=1)]


class ModelTables(Section):
    shape: Shape
    tables: tuple[LayerTable, ...]
    engine_steps: tuple[EngineSteps, ...] | None = None

    def timed_for(self, kind: LayerKind) -> tuple[LayerKind, list[LayerTable]]:
        """Return the timed kind of layer that stands for this one, and its tables with those of the model's ends.

        The two kinds differ only for a model whose window is not in the layers where the profiled one had it.
        """
        if timed := [table.kind for table in self.tables if table.kind]:
            kind = min(timed, key=lambda other: (other.mlp != kind.mlp, other.mixer != kind.mixer))
        else:
            # Earlier releases timed a block with the window if any layer had one.
            kind = kinds_of(self.shape.model_copy(update={"full_attention_layers": None}))[0]
        return kind, [table for table in self.tables if table.kind in (None, kind)]


class LinkTable(Section):
    """Holds the times of one operation on one link. A point is (bytes of the whole buffer, seconds)."""

    operation: LinkOperation
    devices: Count
    span: Reach
    source: Source
    points: tuple[tuple[Value, Value], ...] = ()


class Slowdown(Section):
    """Holds what a run's calls took, over what the tables predicted for them."""

    shape: Shape
    scalar_head: bool
    verb: Verb
    factor: Positive
    engine: Engine = "megatron"


class Logged(Section):
    """Holds what a framework's log took over its prediction."""

    framework: FrameworkName
    calls: dict[str, Positive]
    weight_sync: Positive = 1.0
    # What a step spent outside the calls and the weight sync, beyond what was predicted.
    between_calls_s: NonNegative = 0.0

    def halved(self) -> Self:
        """Return the correction for another model than the log's, whose own quirks are taken to be half of it."""
        calls = {name: factor**0.5 for name, factor in self.calls.items()}
        rest = {"weight_sync": self.weight_sync**0.5, "between_calls_s": self.between_calls_s / 2}
        return self.model_copy(update={"calls": calls, **rest})


class KeptShare(Section):
    """Holds the share of groups that a run's job expected dynamic sampling to keep, and the share that it kept."""

    assumed: Annotated[Number, Field(gt=0, le=1)]
    measured: Annotated[Number, Field(gt=0, le=1)]


class TurnTime(Section):
    """Holds the time that a run's job expected of its environment's answers, and what they took."""

    assumed_s: NonNegative
    mean_s: NonNegative
    deviation_s: NonNegative | None = None


class Observed(Section):
    """Holds what a run or a log taught."""

    assumed_lengths: Lengths
    lengths: Lengths
    slowdowns: tuple[Slowdown, ...]
    logged: Logged | None = None
    # As a job's `speculation.acceptance`.
    acceptance: Fraction | None = None
    kept_share: KeptShare | None = None
    turn_time: TurnTime | None = None


class Profile(Section):
    format: Annotated[Count, supported_format(PROFILE_FORMAT)]
    device: str
    dtype: Dtype
    hardware: str
    memory_gib: Positive | None = None
    host_memory_gib: Positive | None = None
    # What NCCL took on a GPU for a communicator inside one node, and for each peer that a device sends to in it.
    communicator_memory_gib: Positive | None = None
    peer_memory_gib: Positive | None = None
    models: tuple[ModelTables, ...]
    links: tuple[LinkTable, ...]
    observed: Observed | None = None
    _path: Path | None = PrivateAttr(default=None)

    @classmethod
    def load(cls, path: Path) -> Self:
        profile = cls.parse(read_json_object(path, MAX_FILE_MIB), str(path))
        profile._path = path.resolve()
        return profile

    def save(self, path: Path | str) -> None:
        write_text(Path(path), json.dumps(self.to_document(Path()), indent=1) + "\n")
        self._path = Path(path).resolve()

    @property
    def path(self) -> Path | None:
        """Return where the profile was last read or written."""
        return self._path

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16]

    @property
    def logged(self) -> Logged | None:
        """Return the corrections from another framework's log, if this profile came from one."""
        return self.observed.logged if self.observed else None

    @property
    def acceptance(self) -> float | None:
        """Return the chance that a drafted token is accepted, if a run has measured it."""
        return self.observed.acceptance if self.observed else None

    def logged_for(self, job: Job) -> Logged | None:
        if self.logged and not self.measured_for(job.shapes["actor"]):
            return self.logged.halved()
        return self.logged

    def measured_for(self, shape: Shape) -> ModelTables | None:
        """Return the tables of the model that has this body, preferring one that has this window too."""
        alike = [model for model in self.models if model.shape.body() == shape.body()]
        return min(alike, key=lambda model: model.shape.sliding_window != shape.sliding_window, default=None)

    def tables_of(self, shape: Shape) -> tuple[LayerTable, ...] | None:
        return model.tables if (model := self.measured_for(shape)) else None

    def steps_of(self, shape: Shape, engine: Engine, tp: int) -> list[EngineSteps]:
        """Return the engine's timed steps for a model that has this body, at the nearest TP that has any."""
        alike = (model for model in self.models if model.shape.body() == shape.body())
        timed = [steps for model in alike for steps in model.engine_steps or () if steps.engine == engine]
        nearest = min((steps.tp for steps in timed), key=lambda other: abs(math.log(other / tp)), default=None)
        return [steps for steps in timed if steps.tp == nearest]

    def slowdown(self, shape: Shape, verb: Verb, engine: Engine = "megatron") -> float:
        wanted = shape.body(), shape.scalar_head, verb, engine
        seen = self.observed.slowdowns if self.observed else ()
        return next((s.factor for s in seen if (s.shape.body(), s.scalar_head, s.verb, s.engine) == wanted), 1.0)

    def as_observed(self, job: Job) -> Job:
        """Return the job as it is priced: with the lengths, shares and waits that were seen in place of its own."""
        job = self._with_turn_time(self.with_observed_lengths(job))
        kept = self.observed.kept_share if self.observed else None
        if not (kept and (sampling := job.algorithm.dynamic_sampling) and sampling.kept_share == kept.assumed):
            return job
        seen = sampling.model_copy(update={"kept_share": kept.measured})
        return job.model_copy(update={"algorithm": job.algorithm.model_copy(update={"dynamic_sampling": seen})})

    def _with_turn_time(self, job: Job) -> Job:
        seen, environment = self.observed.turn_time if self.observed else None, job.environment
        if not (seen and environment and environment.time_per_turn_s == seen.assumed_s):
            return job
        return job.model_copy(update={"environment": environment.timed(seen.mean_s, seen.deviation_s)})

    def with_observed_lengths(self, job: Job) -> Job:
        """Return the job with the lengths that were seen, where it assumes what the run's job assumed.

        A log's responses serve whatever the cap on prompts is, and its prompts whatever the cap on responses.
        """
        if not (observed := self.observed):
            return job
        assumed, stated = observed.assumed_lengths.model_dump(), job.lengths.model_dump()
        seen = {key: value for key, value in observed.lengths if value is not None and assumed[key] == stated[key]}
        if assumed != stated and not (seen and self.logged):
            return job
        lengths = job.lengths.model_copy(update=seen)
        turns = job.environment and lengths.turns and min(lengths.turns, job.environment.max_turns or math.inf)
        return job.model_copy(update={"lengths": lengths.with_turns(turns or None, lengths.observation)})

    def mismatch(self, job: Job) -> str | None:
        """Say why this profile says nothing about the job, if so."""
        if self.device != job.cluster.device_name:
            return f"it was measured on {self.device}, and the job asks for {job.cluster.device_name}"
        if self.dtype != job.dtype:
            return f"it was measured in {self.dtype}, and the job trains in {job.dtype}"
        if self.logged:
            theirs, ours = self.logged.framework, job.framework.name if job.framework else "realplan's own runtime"
            return None if theirs == ours else f"it comes from a log of {theirs}, and the job is for {ours}"
        for model, shape in job.shapes.items():
            if self.tables_of(shape) is None:
                return f"it does not cover the shape of the {model}, {job.models.model(model)}"
        return None
