"""Counts each model's parameters, and what one sequence caches while it is generated."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import stage_adapter_parameters, stage_parameters
from realplan.planner.spec.job import Job


@dataclass(frozen=True)
class ModelSize:
    """Describes a whole model, however a plan cuts it."""

    # Without any adapters.
    parameters: int
    # All but the experts that a token is not routed to.
    active_parameters: int
    trained_parameters: int
    # In the layers whose cache grows with the sequence.
    kv_bytes_per_token: int
    # In the others, which hold a sliding window or a recurrent state each.
    state_bytes_per_sequence: int


def model_sizes(job: Job, trained: Mapping[str, Shape]) -> dict[str, ModelSize]:
    """Return each model's size. `trained` has the shapes as their trainers hold them."""
    return {
        model: _size_of(trained.get(model, shape), job.value_bytes, is_trained=model in trained)
        for model, shape in job.shapes.items()
    }


@lru_cache(maxsize=64)
def _size_of(shape: Shape, value_bytes: int, is_trained: bool) -> ModelSize:
    adapters = stage_adapter_parameters(shape, range(shape.layers), 1)
    parameters = stage_parameters(shape, range(shape.layers), 1) - adapters
    kv_bytes, state_bytes = 0, shape.state_bytes_in(range(shape.layers), 1, value_bytes)
    for attention in filter(None, map(shape.attention, shape.layer_kinds)):
        if attention.window:
            state_bytes += attention.window * attention.cached_values(1) * value_bytes
        else:
            kv_bytes += attention.cached_values(1) * value_bytes
    return ModelSize(
        parameters=parameters,
        active_parameters=parameters - shape.unrouted_parameters,
        trained_parameters=(adapters or parameters) if is_trained else 0,
        kv_bytes_per_token=kv_bytes,
        state_bytes_per_sequence=state_bytes,
    )
