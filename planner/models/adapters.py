"""Says which linear layers of a block can have a LoRA adapter, and which of them `targets` names.

Routed experts and the gates that choose or scale experts stay frozen, though peft's `all-linear` adapts them. So does
an indexer, which no gradient reaches.
"""

from realplan.planner.errors import suggest
from realplan.planner.models.family import ExpertLayers
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape


def linear_layers(shape: Shape, kind: LayerKind) -> list[str]:
    """Return the modules of a kind of layer that can have an adapter, as Hugging Face names them within the block."""
    names = _mixer_layers(shape, kind)
    if shape.unrouted_ffn(kind):
        experts = shape.architecture.experts or ExpertLayers()
        mlp = f"{experts.block}.{experts.shared}" if kind.has_experts else "mlp"
        names += [f"{mlp}.{name}_proj" for name in ("gate", "up", "down") if name != "gate" or shape.gated_mlp]
    return names


def adapted_layers(shape: Shape, kind: LayerKind) -> list[str]:
    """Return those of `linear_layers` that have an adapter."""
    if not shape.lora:
        return []
    targets = shape.lora.targets
    return [name for name in linear_layers(shape, kind) if not targets or any(_names(each, name) for each in targets)]


def expert_adapters(shape: Shape) -> list[tuple[int, int]]:
    """Return the inputs and outputs of each adapter of one routed expert, where another framework gives it any."""
    if not (experts := shape.experts):
        return []
    width = experts.latent or shape.hidden
    sizes = {"up_proj": (width, experts.ffn), "down_proj": (experts.ffn, width)}
    sizes |= {"gate_proj": sizes["up_proj"]} if shape.gated_mlp else {}
    return [size for name, size in sizes.items() if name in shape.expert_targets]


def expert_adapter_parameters(shape: Shape) -> int:
    """Return the parameters of `expert_adapters`."""
    return shape.lora.rank * sum(map(sum, expert_adapters(shape))) if shape.lora else 0


def targets_obstacle(shape: Shape, targets: tuple[str, ...]) -> str | None:
    """Name a target that is no linear layer of this model's blocks, if there is one."""
    layers = [name for kind in dict.fromkeys(shape.layer_kinds) for name in linear_layers(shape, kind)]
    for target in targets:
        if not any(_names(target, name) for name in layers):
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            return (
                f"'{target}' is no linear layer of the actor's blocks that takes an adapter; {suggest(target, known)}"
            )
    return None


def _names(target: str, module: str) -> bool:
    """Say whether a target names a module, by peft's rule: it is the module's name, or the end of it after a dot."""
    return f".{module}".endswith(f".{target}")


def _mixer_layers(shape: Shape, kind: LayerKind) -> list[str]:
    if kind.mixer == "mamba2":
        return ["mixer.in_proj", "mixer.out_proj"]
    if kind.mixer == "gated_delta":
        inputs = ("qkvz", "ba") if shape.architecture.interleaves_recurrent_inputs else ("qkv", "z", "b", "a")
        return [*(f"linear_attn.in_proj_{name}" for name in inputs), "linear_attn.out_proj"]
    if not (attention := shape.attention(kind)):
        return []
    if attention.latent:
        queries = ["q_a_proj", "q_b_proj"] if attention.latent.query_rank else ["q_proj"]
        names = [*queries, "kv_a_proj_with_mqa", "kv_b_proj"]
    else:
        names = [f"{letter}_proj" for letter in ("qk" if attention.keys_are_values else "qkv")]
    return [f"self_attn.{name}" for name in (*names, "o_proj")]
