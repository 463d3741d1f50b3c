"""Lists slime's settings that change the work and are not priced."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.slime import keys
from realplan.planner.frameworks.effects import Effect

# These count whenever they are on.
UNMODELLED: dict[str, tuple[str, Effect]] = {
    r"over-sampling-filter-path": ("a choice among more groups than a step takes", "time"),
    r"rollout-external(-engine-addrs)?": ("rollout engines that slime does not start", "time"),
    r"prefill-num-servers": ("separate engines for prefill", "time"),
    r"sglang-speculative-adaptive": ("drafts whose length adapts", "time"),
    r"sglang-max-total-tokens": ("a cap on the KV cache", "time"),
    r"sglang-enable-deterministic-inference|deterministic-mode": ("deterministic kernels", "time"),
    r"sglang-quantization|sglang-cpu-offload-gb": ("quantized or offloaded rollout weights", "less rollout memory"),
    r"moe-enable-deepep|overlap-(grad-reduce|param-gather)|tp-comm-overlap": ("faster communication", "time"),
    r"use-(rollout-)?routing-replay": ("replaying the experts' routing", "time"),
    r"lora-rank": ("LoRA", "less state"),
    r"only-train-params-name-list|freeze-params-name-list": ("frozen weights", "less state"),
    r"use-stateless-adam|offload-optimizer-states|grad-reduce-in-bf16": ("a smaller state in training", "less state"),
    r"disable-weights-backuper|release-train": ("no copy of the trainer on the host", "less state"),
    r"use-(megatron-fsdp|torch-fsdp2)": ("sharded weights", "less weights"),
    r"log-probs-chunk-size|recompute-loss-function": ("log-probabilities in chunks, or recomputed", "less activations"),
    r"moe-layer-recompute|distribute-saved-activations": ("fewer saved activations", "less activations"),
    r"cpu-offloading-num-layers|fine-grained-activation-offloading": ("activations on the host", "less activations"),
    r"entropy-coef": ("the gradient of the logits' entropy", "more activations"),
    r"num-layers-per-virtual-pipeline-stage|num-virtual-stages-per-pipeline-rank": (
        "interleaved stages",
        "more activations",
    ),
    r"use-opd|keep-old-actor": ("a teacher, or an older copy of the actor", "more state"),
    r"mtp-num-layers": ("layers for multi-token prediction", "more state"),
    r"enable-mtp-training": ("a loss for multi-token prediction", "more activations"),
    r"multimodal-keys": ("images and a vision tower", "more memory"),
    r"debug-(rollout|train)-only|load-debug-rollout-data": ("only a part of the step", "less memory"),
    r"fp8-format|fp4-format": ("training in FP8 or FP4", "memory"),
    r"pipeline-model-parallel-layout": ("a layout of stages, priced as even ones", "memory"),
    r"custom-model-provider-path": ("a custom model", "memory"),
    r"megatron-config-path|sglang-config|custom-config-path": ("settings in another file", "memory"),
}
# These count at the values that are listed.
_AT_VALUES: tuple[tuple[str, tuple[str, ...], str, Effect], ...] = (
    ("advantage-estimator", ("on_policy_distillation",), "a teacher", "time"),
    ("update-weight-transport", ("disk",), "weights sent through the disk", "time"),
    ("update-weight-mode", ("delta",), "sending only the weights that changed", "time"),
    ("qkv-format", ("bshd",), "padded micro-batches", "time"),
    ("sglang-kv-cache-dtype", ("fp8_e5m2", "fp8_e4m3", "fp4_e2m1"), "a quantized KV cache", "less rollout memory"),
    ("optimizer", ("sgd", "muon", "dist_muon"), "another optimizer than Adam", "less state"),
    *(
        (f"{part}-dtype", ("fp16", "bf16", "fp8"), "an optimizer in lower precision", "less state")
        for part in ("main-params", "main-grads", "exp-avg", "exp-avg-sq")
    ),
    ("attention-backend", ("unfused", "local"), "attention's whole matrix of scores", "more memory"),
)


def unmodelled_values(config: Config) -> Iterator[tuple[str, str, Effect]]:
    """Yield the flags that are not modelled at the value which they have, each with its meaning and effect."""
    yield from ((key, meaning, effect) for key, values, meaning, effect in _AT_VALUES if config.get(key) in values)
    if keys.has_own_loop(config):
        yield keys.ROLLOUT, "a rollout that fills its batch in its own way", "time"
    modules = str(config.get("recompute-modules") or "").strip("[]'")
    if config.get("recompute-granularity") == "selective" and modules not in ("", "core_attn"):
        yield "recompute-modules", "recomputing other modules than attention", "less activations"
