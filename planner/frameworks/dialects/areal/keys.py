"""Names the keys that several parts of the dialect read, and says which sections a config has."""

import re

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Settings

# In the order in which AReaL starts their workers.
SECTIONS = {"actor": "actor", "critic": "critic", "reference": "ref", "rollout": "rollout"}
FRACTIONS = {"sglang": "sglang.mem_fraction_static", "vllm": "vllm.gpu_memory_utilization"}
RUNNING = {"sglang": "sglang.max_running_requests", "vllm": "vllm.max_num_seqs"}
EAGER = {"sglang": "sglang.disable_cuda_graph", "vllm": "vllm.enforce_eager"}
CONTEXTS = {"sglang": "sglang.context_length", "vllm": "vllm.max_model_len"}
GRAPH_SIZES = ("sglang.cuda_graph_max_bs", "sglang.cuda_graph_bs")
CONCURRENT = "rollout.max_concurrent_rollouts"
UPDATE_MODE = "actor.weight_update_mode"

# The keys that size a job, in which a script and a log's config should agree. Their defaults are in keys/areal.csv.
SIZING_KEYS = (
    "allocation_mode",
    *("cluster.n_nodes", "cluster.n_gpus_per_node", "train_dataset.batch_size"),
    *("gconfig.n_samples", "gconfig.max_new_tokens", "gconfig.max_tokens"),
    *("actor.path", "actor.backend", "actor.kl_ctl", "actor.mb_spec.max_tokens_per_mb", UPDATE_MODE),
    *(f"{model}.{key}" for model in ("actor", "critic") for key in ("ppo_n_minibatches", "gradient_checkpointing")),
    *("rollout.backend", "rollout.max_head_offpolicyness"),
    *(*FRACTIONS.values(), *RUNNING.values(), *EAGER.values()),
)

_REALHF_KEYS = re.compile(
    r"(actor|critic|ref|rew)\.type\._class|dataset\.(train_bs_n_seqs|max_prompt_len)|ppo\.gen\..*|exp_ctrl\..*"
    r"|(actor|critic|ref|rew)_(train|gen|inf)\..*"
)


def refuse_realhf(config: Config) -> None:
    """Refuse a config of the system that AReaL-lite replaced, which has ReaLHF's keys and `m` for its TP."""
    signs = [key for key in config.given if _REALHF_KEYS.fullmatch(key)]
    if re.search(r"\dm\d", mode := str(config.given.get("allocation_mode"))):
        signs.insert(0, f"m in allocation_mode {mode:.60}")
    if signs:
        raise InputError(
            f"{config.origin}: is a config from before AReaL-lite, by its {signs[0]}, and those are not supported; "
            "write it with the keys of AReaL 1 or 2"
        )


def composed(config: Config) -> Settings:
    """Return the settings as OmegaConf leaves them: without what was deleted, and with shared sections copied."""
    given: Settings = {}
    for key, value, prefix, _ in config.written:
        if prefix is not None and (prefix == "~" or str(value).lower() == "null"):
            given = {name: each for name, each in given.items() if name != key and not name.startswith(f"{key}.")}
        if prefix != "~":
            given[key] = value
    for key, value in list(given.items()):
        if section := re.fullmatch(r"\$\{([\w.]+)\}", str(value)):
            inner = [name for name in given if name.startswith(f"{section[1]}.")]
            given = {key + name.removeprefix(section[1]): f"${{{name}}}" for name in inner} | given
    return given


def has_section(config: Config, section: str) -> bool:
    return any(key.startswith(f"{section}.") for key in config.given)


def models_in(config: Config) -> list[str]:
    has_reference = has_section(config, "ref") and config.number("actor.kl_ctl") > 0
    is_present = {"actor": True, "critic": has_section(config, "critic"), "reference": has_reference}
    return [model for model in is_present if is_present[model]]


def keeps_fp32(config: Config, section: str) -> bool:
    return config.text(f"{section}.optimizer_dtype") in ("float32", "fp32")


def attention_replicas(config: Config) -> int:
    """Return into how many data-parallel parts SGLang's DP attention cuts one server."""
    return (config.flag("sglang.enable_dp_attention") and config.optional("sglang.dp_size")) or 1
