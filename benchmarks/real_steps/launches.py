"""Writes a row of a table of RL steps as the launch command that `check` would be given for it."""

from typing import Any

from benchmarks.measurements import Row

Settings = dict[str, Any]

# `check` has no dialect for these trainers, so each is written for the one that it resembles most.
NEAREST_DIALECT = {"miles": "slime", "vime": "slime", "NeMo-RL": "verl", "RLinf": "verl", "AReaL": "areal"}
PROMPT_CAP = 1024

# Settings that the tables leave out, from the launch scripts and notes of the file that a row was taken from.
_PRACTICE = {"param_offload": True, "enforce_eager": True, "max_num_seqs": 1024, "rollout_mem_fraction": 0.8}
_LONG_DAPO = _PRACTICE | {"dynamic_batch": True, "max_tokens_per_gpu": 22_528}
_SHORT_DAPO = _PRACTICE | {"dynamic_batch": True, "max_tokens_per_gpu": 20_480, "logprob_tokens_per_gpu": 30_720}
_MOE_DAPO = _SHORT_DAPO | {"rollout_mem_fraction": 0.5, "samples_per_prompt": 16, "expert_tp": 1}
_MILES = {"expert_tp": 1, "draft_tokens": 2}
_UNSTATED: dict[str, Row] = {
    "dapo14b.csv": _LONG_DAPO,
    "dapo32b.csv": _LONG_DAPO,
    "dapo7b.csv": _SHORT_DAPO,
    "dapo_moe30b.csv": _MOE_DAPO,
    "dapo_moe235b.csv": _MOE_DAPO | {"rollout_mem_fraction": 0.7},
    "grpo_qwen2.5_7b.csv": _PRACTICE
    | {"has_reference": True, "rollout_mem_fraction": 0.6, "logprob_tokens_per_gpu": 102_400}
    | {"micro_batch_per_gpu": 2, "logprob_micro_batch_per_gpu": 4},
    "logic_train_output_252_3_8192.log": {"critic_micro_batch_per_gpu": 1},
    # Only the 512 samples are published. Their groups and the micro-batches are assumed.
    "compare_with_verl.rst": {"prompts": 32, "samples_per_prompt": 16, "minibatch_prompts": 32}
    | {"train_engine": "megatron", "dynamic_batch": True, "max_tokens_per_gpu": 28_672},
    "cp2_ep4.log": _MILES,
    "cp2_ep8.log": _MILES,
    "summary.json": {"rollout_tp": 4},
}
# The rollout's share of a device, where a row's own script differs from the others of its file.
_OWN_FRACTIONS = {
    "dapo7b": {16: 0.6, 18: 0.75, 19: 0.7, 20: 0.5, 22: 0.5},
    "dapo_moe30b": {2: 0.8, 3: 0.8, 4: 0.8, 5: 0.8, 6: 0.8, 7: 0.7},
    "dapo_moe235b": {3: 0.6},
}
_OWN_SETTINGS = {
    f"practice-{file}-{line}": {"rollout_mem_fraction": fraction}
    for file, fractions in _OWN_FRACTIONS.items()
    for line, fraction in fractions.items()
}


def completed(row: Row) -> Row:
    """Return a row with its empty cells filled from the source's scripts. The rest take the framework's defaults."""
    unstated, notes = _UNSTATED.get(row["path"].rpartition("/")[2], {}), (row["notes"] or "").lower()
    unstated = unstated | _OWN_SETTINGS.get(row["id"], {})
    row = row | {key: value for key, value in unstated.items() if row.get(key) is None}
    if "cuda graph" in notes:
        row["enforce_eager"] = False
    # The experts' scripts recompute everything wherever TP is below 4.
    if "full_recompute" in notes or ("expert_tp" in unstated and (row["tp"] or 4) < 4 and "selective" not in notes):
        row["recompute"] = True
    if row["path"].endswith(".csv") and row["train_engine"] == "megatron":
        row["fused_kernels"] = "fused_kernel" in notes or not row["path"].startswith("grpo")
    timed = {"has_reference": row["ref_s"] or row["logprob_and_ref_s"], "has_old_log_prob": row["old_log_prob_s"]}
    return row | {key: bool(row.get(key) or time_s) for key, time_s in timed.items()}


def dialect_of(row: Row) -> str:
    return NEAREST_DIALECT.get(row["framework"], row["framework"])


def version_for(row: Row) -> str | None:
    """Name the version whose defaults fill a row. A critic goes by its micro-batches only under the older workers."""
    if dialect_of(row) != "verl":
        return None
    return "0.7.1" if row["critic_model"] else "0.10"


def launch_of(row: Row) -> list[str]:
    """Return the words of a completed row's launch."""
    if dialect_of(row) == "slime":
        flags = [(f"--{key}", value) for key, value in _slime(row).items() if value]
        words = [str(word) for flag, value in flags for word in (flag, value) if word is not True]
        return ["train_async.py" if row["staleness"] else "train.py", *words]
    settings = _verl(row) if dialect_of(row) == "verl" else _areal(row)
    program = ["python3", "-m", "recipe.dapo.main_dapo"] if row.get("started_prompts") else []
    return program + [f"{key}={value}" for key, value in settings.items() if value is not None]


def _under(section: str, **keys: Any) -> Settings:
    return {f"{section}.{key}": value for key, value in keys.items()}


def _nodes(gpus: int, node: int) -> Settings:
    return {"nnodes": -(-gpus // node), "n_gpus_per_node": min(node, gpus)}


def _verl(row: Row) -> Settings:
    actor, rollout, ref = (f"actor_rollout_ref.{section}" for section in ("actor", "rollout", "ref"))
    trainers, node = row["train_gpus"] or row["gpus"], row["gpus_per_node"] or 8
    passes = {
        "log_prob_max_token_len_per_gpu": row.get("logprob_tokens_per_gpu"),
        "log_prob_micro_batch_size_per_gpu": row["logprob_micro_batch_per_gpu"],
    }
    offloads = {"param_offload": row["param_offload"], "optimizer_offload": row["optimizer_offload"]}
    if row["optimizer_offload"] is None:
        offloads["optimizer_offload"] = row["param_offload"]
    settings = {
        "algorithm.adv_estimator": "gae" if row["algorithm"] == "ppo" else "grpo",
        **_under("trainer", **_nodes(trainers, node)),
        **_under("data", train_batch_size=row["prompts"], max_response_length=row["response_cap"]),
        "data.max_prompt_length": row["prompt_cap"] or PROMPT_CAP,
        **_under(
            "actor_rollout_ref.model",
            path=row["shape_as"],
            use_remove_padding=row["remove_padding"],
            use_fused_kernels=row.get("fused_kernels"),
            enable_gradient_checkpointing=None if row["recompute"] is None else bool(row["recompute"]),
        ),
        **_under(
            actor,
            use_kl_loss=row["has_reference"],
            ppo_mini_batch_size=min(row["minibatch_prompts"], row["prompts"]),
            use_dynamic_bsz=row["dynamic_batch"],
            ppo_max_token_len_per_gpu=row["max_tokens_per_gpu"],
            ppo_micro_batch_size_per_gpu=row["micro_batch_per_gpu"],
        ),
        **_under(
            rollout,
            name=row["rollout_engine"],
            n=row["samples_per_prompt"],
            tensor_model_parallel_size=row["rollout_tp"],
            gpu_memory_utilization=row["rollout_mem_fraction"],
            enforce_eager=row["enforce_eager"],
            quantization=row.get("rollout_quantization"),
            max_num_seqs=row["max_num_seqs"] or 256,
            **passes,
        ),
        **_under(ref, **passes),
    }
    if row["rollout_gpus"]:
        settings |= _under(rollout, **_nodes(row["rollout_gpus"], node))
        settings["algorithm.rollout_correction.bypass_mode"] = not row["has_old_log_prob"]
    if row.get("updates_in_flight"):
        settings |= {"trainer.v1.trainer_mode": "separate_async", f"{rollout}.checkpoint_engine.backend": "nccl"}
        updates = row["prompts"] // row["minibatch_prompts"]
        settings |= _under(
            "trainer.v1.separate_async", num_warmup_batches=row["staleness"], parameter_sync_step=updates
        )
    if started := row.get("started_prompts"):
        settings |= {"algorithm.filter_groups.enable": True, "data.gen_batch_size": started}
    if row["critic_model"]:
        settings |= _under("critic", ppo_micro_batch_size_per_gpu=row["critic_micro_batch_per_gpu"])
        settings |= _under("critic.model", path=row["critic_model"], enable_gradient_checkpointing=False)
    if row["train_engine"] != "megatron":
        return settings | _under(f"{actor}.fsdp_config", **offloads) | _under(
            actor, ulysses_sequence_parallel_size=row["ulysses_sp"]
        )  # fmt: skip
    return settings | {"model_engine": "megatron"} | _under(
        f"{actor}.megatron",
        tensor_model_parallel_size=row["tp"],
        pipeline_model_parallel_size=row["pp"],
        context_parallel_size=row["cp"],
        expert_model_parallel_size=row["ep"],
        expert_tensor_parallel_size=row.get("expert_tp"),
        **_under("override_transformer_config", recompute_granularity="full" if row["recompute"] else None),
        **_under("override_transformer_config", **_stage_ends(row)),
        **offloads,
    )  # fmt: skip


def _stage_ends(row: Row) -> Settings:
    if ends := row.get("stage_ends"):
        return {"num_layers_in_first_pipeline_stage": ends[0], "num_layers_in_last_pipeline_stage": ends[1]}
    # The scripts count the embedding and the loss as layers where the stages would not divide otherwise.
    return {f"account_for_{end}_in_pipeline_split": row["pp"] == 8 for end in ("embedding", "loss")}


def _slime(row: Row) -> Settings:
    return {
        "hf-checkpoint": row["shape_as"] or row["model"],
        "colocate": row["placement"] == "colocated",
        "actor-num-gpus-per-node": row["train_gpus"] or row["gpus"],
        "rollout-num-gpus": row["rollout_gpus"],
        "rollout-batch-size": row["prompts"],
        "n-samples-per-prompt": row["samples_per_prompt"],
        "global-batch-size": row["minibatch_prompts"] * row["samples_per_prompt"],
        "rollout-max-response-len": row["response_cap"],
        "use-kl-loss": row["has_reference"],
        "tensor-model-parallel-size": row["tp"],
        "sequence-parallel": True,
        "context-parallel-size": row["cp"],
        "expert-model-parallel-size": row["ep"],
        "expert-tensor-parallel-size": row.get("expert_tp"),
        **dict.fromkeys(
            ("optimizer-cpu-offload", "use-precision-aware-optimizer"), row["optimizer_offload"] == "CPU Adam"
        ),
        "recompute-granularity": row["recompute"] and "full",
        "use-dynamic-batch-size": True,
        "max-tokens-per-gpu": row["max_tokens_per_gpu"],
        "rollout-num-gpus-per-engine": row["rollout_tp"],
        "sglang-ep-size": row["rollout_ep"],
        "sglang-mem-fraction-static": row["rollout_mem_fraction"],
        "sglang-max-running-requests": row["max_num_seqs"],
        "sglang-cuda-graph-max-bs": row["cuda_graph_max_batch"],
        **(_sglang_drafts(row["draft_tokens"]) if row["speculative"] else {}),
    }


def _sglang_drafts(tokens: int) -> Settings:
    settings = {"algorithm": "EAGLE", "num-steps": tokens, "eagle-topk": 1, "num-draft-tokens": tokens + 1}
    return {f"sglang-speculative-{key}": value for key, value in settings.items()}


def _areal(row: Row) -> Settings:
    """Write the config as it was published, which asks for one GPU each, though both roles then shared one."""
    return {
        "allocation_mode": f"sglang.d{row['gpus']}p1t1+d{row['gpus']}p1t1",
        **_under("cluster", n_nodes=1, n_gpus_per_node=2 * row["gpus"]),
        **_under("actor", path=row["shape_as"], recompute_logprob=True, ppo_n_minibatches=1),
        "actor.mb_spec.max_tokens_per_mb": row["max_tokens_per_gpu"],
        "train_dataset.batch_size": row["prompts"],
        **_under("gconfig", n_samples=row["samples_per_prompt"], max_new_tokens=row["response_cap"]),
        "sglang.mem_fraction_static": row["rollout_mem_fraction"],
        "rollout.max_head_offpolicyness": row["staleness"],
    }
