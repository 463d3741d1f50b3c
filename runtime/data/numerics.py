"""Reads the settings that change a model's results and that its shape leaves out, and refuses those that we lack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from realplan.planner.io.section import describe_error
from realplan.planner.models.shape import Shape
from realplan.runtime.data.rope_settings import Rope, read_ropes

# Keys for arithmetic that the runtime lacks, unless they are null, false or 0.
_UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "router_jitter_noise",
    "mlp_only_layers",
)


@dataclass(frozen=True)
class RouterSettings:
    # Whether the weights of a token's chosen experts are scaled to sum to 1, before they are multiplied by `scale`.
    normalises: bool = True
    scale: float = 1.0
    # The experts form equal groups, and a token chooses within its best ones.
    groups: int = 1
    top_groups: int = 1
    # For each layer that has one, what is added to each expert's score when choosing. It is never trained.
    biases: Mapping[int, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Numerics:
    norm_epsilon: float
    rope: Rope
    windowed_rope: Rope
    # The size of the sliding window in each layer that has one.
    windows: dict[int, int]
    # What attention's scores are multiplied by, beside the usual 1 / sqrt(head_dim).
    score_scale: float
    router: RouterSettings
    pad_token: int | None
    # The rows of the vocabulary that the tokenizer has no token for, which no softmax includes.
    padding_ids: tuple[int, ...] = ()

    @classmethod
    def of(cls, shape: Shape) -> "Numerics":
        """Return the family's usual settings, for a model that is timed or rehearsed without its files."""
        # Published configs set this key, though transformers assumes false for some families.
        return _numerics({"norm_topk_prob": True, **shape.architecture.defaults}, shape)


class _Keys(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rms_norm_eps: float = 1e-6
    pad_token_id: int | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    norm_topk_prob: bool | None = None
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1


def read_numerics(config: Mapping[str, Any], shape: Shape) -> Numerics:
    """Read a language model's config. Raises ValueError, with what follows the model's name in a message."""
    family = shape.architecture
    for key in _UNSUPPORTED:
        if config.get(key):
            raise ValueError(f"has {key} {config[key]!r:.40}, which is not supported")
    key, activation = family.activation
    if config.get(key, activation) != activation:
        raise ValueError(f"has {key} {config[key]!r:.40}, and {family.name} runs only with {activation}")
    numerics = _numerics(config, shape)
    for rope in (numerics.rope, numerics.windowed_rope):
        channels = rope.channels(shape.head_dim)
        if (
            channels % 2
            or not channels
            or (channels < shape.head_dim and "partial_rotary_factor" not in family.defaults)
        ):
            raise ValueError(f"has partial_rotary_factor {rope.partial_rotary_factor}, which is not supported")
    groups, top_groups = numerics.router.groups, numerics.router.top_groups
    if experts := shape.experts:
        size, rest = divmod(experts.count, groups)
        if rest or top_groups > groups or top_groups * size < experts.top_k or (size < 2 and top_groups < groups):
            raise ValueError(
                f"has n_group {groups} and topk_group {top_groups}, "
                f"with which no token can choose {experts.top_k} of {experts.count} experts"
            )
    return numerics


def _numerics(config: Mapping[str, Any], shape: Shape) -> Numerics:
    family = shape.architecture
    # transformers ignores a key that is not the family's.
    known = {"rms_norm_eps", "pad_token_id", "norm_topk_prob", *family.defaults}
    try:
        keys = _Keys.model_validate({key: config[key] for key in known & config.keys()})
    except ValidationError as error:
        raise ValueError(f"has a config that cannot be run: {describe_error(error)}") from None
    normalises = bool(keys.norm_topk_prob or (family.experts and family.experts.always_normalises))
    windowed = (layer for layer, kind in enumerate(shape.layer_kinds) if kind.mixer == "windowed")
    return Numerics(
        keys.rms_norm_eps,
        *read_ropes(config, has_two="rope_local_base_freq" in family.defaults),
        windows=dict.fromkeys(windowed, shape.sliding_window) if shape.sliding_window else {},
        score_scale=(shape.head_dim / (keys.query_pre_attn_scalar or shape.head_dim)) ** 0.5,
        router=RouterSettings(normalises, keys.routed_scaling_factor, keys.n_group, keys.topk_group),
        pad_token=keys.pad_token_id,
    )
