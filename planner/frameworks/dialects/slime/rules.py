"""Holds the assertions that slime, and Megatron under it, make on the flags. SGLang's are with the rollout."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.flags import Rule
from realplan.planner.frameworks.dialects.slime import keys
from realplan.planner.frameworks.dialects.slime.releases import SlimeRelease
from realplan.planner.frameworks.shell.values import first_unknown
from realplan.planner.models.shape import Shape

# A flag that is on, and those of which it needs one.
_NEEDS = {
    "eval-interval": ("eval-prompt-data", "eval-config"),
    "get-mismatch-metrics": ("custom-tis-function-path",),
    "balance-by-flops": ("use-dynamic-batch-size",),
    "use-opd": ("opd-type",),
    "opd-teacher-load": ("use-opd",),
    "enable-mtp-training": ("mtp-num-layers",),
    "release-train": ("save",),
    "optimizer-cpu-offload": ("use-precision-aware-optimizer",),
    "tp-comm-overlap": ("sequence-parallel",),
    "fine-grained-activation-offloading": ("offload-modules",),
}
# Flags that cannot both be on.
_EXCLUSIVE = (
    ("kl-coef", "kl-loss-coef"),
    ("use-rollout-logprobs", "use-tis"),
    ("debug-rollout-only", "debug-train-only"),
    ("debug-rollout-only", "load-debug-rollout-data"),
    ("only-train-params-name-list", "freeze-params-name-list"),
    ("release-train", "keep-old-actor"),
    ("prefill-num-servers", "sglang-config"),
    ("prefill-num-servers", "rollout-external-engine-addrs"),
    ("sglang-config", "rollout-external-engine-addrs"),
    ("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"),
    ("num-layers-per-virtual-pipeline-stage", "pipeline-model-parallel-layout"),
    ("num-virtual-stages-per-pipeline-rank", "pipeline-model-parallel-layout"),
    *(("num-layers-per-virtual-pipeline-stage", end) for end in keys.ENDS),
)


def rules(config: Config, release: SlimeRelease) -> Iterator[Rule]:
    # The defaults are those of the flags that this version has.
    on = {key for key in config.given if key in config.defaults and config.is_on(key)}
    for key, needed in _NEEDS.items():
        yield key not in on or on.intersection(needed), f"--{key} needs --{' or --'.join(needed)}"
    for first, second in _EXCLUSIVE:
        yield not on.issuperset((first, second)), f"only one of --{first} and --{second} can be set"
    yield not (keys.is_async(config) and "colocate" in on), "train_async.py does not allow --colocate"
    yield from _on_the_batch(config, release)
    yield from _on_the_algorithm(config, release, on)
    yield from _on_weight_updates(config, on)
    yield from _on_megatron(config, release, on)


def missing_flags(config: Config) -> Iterator[str]:
    """Yield the flags without which slime would not start, though they change no cost."""
    if config.get("num-rollout") is None and not config.is_on("num-epoch"):
        yield "--num-rollout or --num-epoch"
    if (config.flag("use-kl-loss") or config.number("kl-coef")) and not config.is_on("ref-load"):
        yield "--ref-load for the KL term"


def _on_the_batch(config: Config, release: SlimeRelease) -> Iterator[Rule]:
    samples, batch, stated = keys.step_samples(config), keys.global_batch(config), config.optional("global-batch-size")
    if steps := config.optional("num-steps-per-rollout"):
        yield (
            stated in (None, batch) and steps <= samples,
            f"--global-batch-size {stated or 0} is not a step's {samples} samples over --num-steps-per-rollout {steps}",
        )
    if not release.drops_the_rest:
        yield steps or stated, "it needs --global-batch-size or --num-steps-per-rollout"
        yield samples % batch == 0, f"a global batch of {batch} does not divide a step's {samples} samples"
    elif not config.flag("use-dynamic-global-batch-size"):
        yield batch <= samples, f"a global batch of {batch} is more than a step's {samples} samples"
    sampled = config.optional("over-sampling-batch-size")
    yield (
        not sampled or sampled >= config.count("rollout-batch-size"),
        "--over-sampling-batch-size must be at least --rollout-batch-size",
    )
    if config.flag("use-dynamic-batch-size"):
        yield config.optional("max-tokens-per-gpu"), "--use-dynamic-batch-size needs --max-tokens-per-gpu"
        yield config.get("qkv-format") != "bshd", "--qkv-format bshd does not allow --use-dynamic-batch-size"
    cap = keys.RESPONSE if release.caps_prompts_by_response and not config.optional(keys.CONTEXT) else keys.CONTEXT
    if (context := config.optional(cap)) and (prompt := config.optional(keys.PROMPT)):
        yield prompt < context, f"--{keys.PROMPT} must be less than --{cap}"


def _on_the_algorithm(config: Config, release: SlimeRelease, on: set[str]) -> Iterator[Rule]:
    if (estimator := config.text("advantage-estimator")).startswith("reinforce_plus_plus"):
        yield "normalize-advantages" in on, f"{estimator} needs --normalize-advantages"
    if "use-opd" in on and (teacher := config.get("opd-type")) in ("megatron", "sglang"):
        needs_load = teacher == "megatron"
        verb = "needs" if needs_load else "does not allow"
        yield needs_load == ("opd-teacher-load" in on), f"--opd-type {teacher} {verb} --opd-teacher-load"
    if "critic-train-only" in on:
        yield keys.has_critic(config), "--critic-train-only needs --advantage-estimator ppo"
    if "num-epoch" in on and config.get("num-rollout") is None:
        yield "disable-rollout-global-dataset" not in on, "--num-epoch needs the global dataset"
    if "eval-config" not in on and not first_unknown(data := str(config.get("eval-prompt-data") or "")):
        words = len(data.split())
        yield words == 1 or words % 2 == 0, "--eval-prompt-data takes pairs of a name and a path"
    yield not (release.checks_saving and "save-interval" in on) or "save" in on, "--save-interval needs --save"
    for temperature in config.known_numbers("rollout-temperature"):
        yield temperature > 0 or not release.checks_temperature, "--rollout-temperature must be above 0"


def _on_weight_updates(config: Config, on: set[str]) -> Iterator[Rule]:
    is_delta, on_disk = config.get("update-weight-mode") == "delta", config.get("update-weight-transport") == "disk"
    yield not (is_delta and "colocate" in on), "--update-weight-mode delta does not allow --colocate"
    for folder, is_needed, cause in (
        ("update-weight-disk-dir", on_disk, "--update-weight-transport disk"),
        ("update-weight-delta-dir", on_disk and is_delta, "--update-weight-mode delta over the disk"),
        ("update-weight-local-checkpoint-dir", is_delta, "--update-weight-mode delta"),
    ):
        yield folder in on or not (is_needed and folder in config.defaults), f"{cause} needs --{folder}"
    if is_delta and "update-weight-local-checkpoint-dir" in config.defaults:
        yield on_disk, "--update-weight-mode delta needs --update-weight-transport disk"
    if "release-train" in on:
        yield not keys.has_critic(config), "--release-train does not allow a critic"
        yield on_disk and not is_delta, "--release-train needs full weight updates over the disk"


def _on_megatron(config: Config, release: SlimeRelease, on: set[str]) -> Iterator[Rule]:
    _, pp, cp, _ = (config.count(flag) for flag in keys.DEGREES.values())
    granularity, details = config.text("recompute-granularity"), ("recompute-method", "recompute-num-layers")
    if granularity == "full" and "recompute-activations" not in on:
        yield on.issuperset(details), "full recomputation needs --recompute-method and --recompute-num-layers"
        yield "moe-layer-recompute" not in on, "full recomputation does not allow --moe-layer-recompute"
    elif granularity:
        yield on.isdisjoint(details), "selective recomputation allows no --recompute-method or --recompute-num-layers"
    if pp == 1:
        yield on.isdisjoint(keys.ENDS) or not release.checks_stage_ends, "a first or last stage needs a pipeline"
    for length in config.known_numbers("seq-length") or [4096]:
        yield cp == 1 or length % (2 * cp) == 0, f"twice the CP of {cp} does not divide --seq-length {length:g}"


def layout_rules(config: Config, release: SlimeRelease, shape: Shape, devices: int) -> Iterator[Rule]:
    """Yield the rules on how a trained model, and its batch, are cut over its GPUs."""
    tp, pp, _, ep = (config.count(flag) for flag in keys.DEGREES.values())
    dp, batch, micro = keys.replicas(config, devices), keys.global_batch(config), config.count("micro-batch-size")
    # Megatron asserts this under a dynamic batch size too.
    yield batch % (dp * micro) == 0, f"{dp} ranks x micro-batch {micro} do not divide a global batch of {batch}"
    yield release.repeats_kv_heads or shape.kv_heads % tp == 0, f"TP {tp} does not divide {shape.kv_heads} KV heads"
    yield ep == 1 or shape.experts, f"EP {ep} needs a model with experts"
    if chunk := config.optional("num-layers-per-virtual-pipeline-stage"):
        layers = shape.layers + sum(keys.counted_ends(config))
        yield layers % (pp * chunk) == 0, f"{pp} stages of chunks of {chunk} do not divide {layers} layers"
        yield pp > 1 or chunk == layers, "interleaved stages need a pipeline"


def shape_rules(config: Config, release: SlimeRelease, shape: Shape) -> Iterator[Rule]:
    """Yield the rules by which Megatron's flags must describe the model of `--hf-checkpoint`."""
    sizes = {"num-layers": shape.layers, "hidden-size": shape.hidden, "num-attention-heads": shape.heads}
    if not shape.experts or shape.experts.dense_layers:
        sizes["ffn-hidden-size"] = shape.ffn
    if shape.experts and release.checks_expert_width:
        sizes["moe-ffn-hidden-size"] = shape.experts.ffn
    for flag, size in sizes.items():
        for stated in config.known_numbers(flag):
            yield stated == size, f"--{flag} is {stated:g}, and the model of --hf-checkpoint has {size}"
    if shape.tied_embeddings:
        flag = "untie-embeddings-and-output-weights"
        yield not config.flag(flag), f"--{flag} is set, and the model of --hf-checkpoint ties them"
