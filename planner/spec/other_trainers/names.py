"""Lists the keys that people set in verl 0.9 and TRL 1.9, with what a job has for each.

A name stands for every dotted key that ends in it, and the longest that matches decides. The names that share an answer
are one text, with spaces between.
"""


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: answer for answer, names in table.items() for name in names.split()}


# Keys that take the same value as ours.
RENAMED = _by_name(
    {
        "algorithm.name": "adv_estimator",
        "algorithm.kl_coef": "beta kl_loss_coef",
        "algorithm.kl_estimator": "kl_loss_type kl_penalty",
        "algorithm.clip_low": "clip_ratio_low",
        "algorithm.clip_high": "clip_ratio_high epsilon_high",
        "algorithm.dual_clip": "clip_ratio_c delta",
        "algorithm.dynamic_sampling": "filter_groups filter_groups.enable",
        "algorithm.dynamic_sampling.max_rounds": "max_num_gen_batches",
        "algorithm.entropy_coef": "entropy_coeff",
        "algorithm.importance_cap": "rollout_is_threshold tis_imp_ratio_cap vllm_importance_sampling_cap "
        "vllm_importance_sampling_clip_max",
        "algorithm.importance_ratio": "importance_sampling_level",
        "algorithm.mask_truncated": "mask_truncated_completions",
        "algorithm.loss_aggregation": "loss_agg_mode",
        "algorithm.scale_advantages": "norm_adv_by_std_in_grpo scale_rewards",
        "algorithm.gae_lambda": "lam",
        "algorithm.value_clip": "cliprange_value",
        "algorithm.update_epochs": "ppo_epochs num_iterations num_ppo_epochs",
        "batch.prompts": "train_batch_size",
        "batch.samples_per_prompt": "n num_generations rollout_n",
        "cluster.nodes": "nnodes",
        "cluster.devices_per_node": "n_gpus_per_node",
        "data.path": "train_files train_dataset",
        "data.prompt_key": "messages_key dataset_text_field",
        "data.answer_key": "response_key",
        "data.hub": "dataset_name",
        "data.name": "dataset_config",
        "data.split": "dataset_train_split",
        "data.chat_template_kwargs": "apply_chat_template_kwargs",
        "lengths.prompt.max": "max_prompt_length prompt_length",
        "lengths.response.max": "max_completion_length max_response_length response_length max_new_tokens max_tokens",
        "logging.wandb": "report_to logger",
        "logging.wandb.project": "project_name",
        "logging.wandb.name": "experiment_name run_name",
        "models.actor": "model model.path model_name_or_path",
        "models.critic": "critic.model.path value_model",
        "models.reference": "ref.model.path ref_model",
        "models.reward": "reward_funcs reward_model reward_model.model.path reward_model.model_path",
        "sampling.stop": "stop_strings stop_token_ids",
        "training.learning_rate": "lr",
        "training.critic_learning_rate": "critic.optim.lr critic.lr",
        "training.steps": "max_steps total_training_steps",
        "training.epochs": "num_train_epochs total_epochs",
        "training.warmup_steps": "lr_warmup_steps",
        "training.schedule": "lr_scheduler_type warmup_style lr_decay_style",
        "training.adam_betas": "betas adam_beta1 adam_beta2",
        "training.adam_epsilon": "eps",
        "training.max_grad_norm": "clip_grad grad_clip",
        "training.seed": "data_seed data_loader_seed",
        "training.dtype": "bf16 torch_dtype model_dtype",
        "training.staleness": "staleness_threshold",
        "training.lora.rank": "lora_rank lora_r lora.rank lora.r peft_config.r",
        "training.lora.alpha": "lora_alpha lora.alpha",
        "training.lora.targets": "target_modules lora_target_modules",
        "training.checkpoint_every": "save_freq save_steps save_strategy",
        "training.keep_checkpoints": "max_actor_ckpt_to_keep max_critic_ckpt_to_keep save_total_limit",
        "validation.data": "val_files eval_dataset",
        "validation.every": "test_freq eval_steps eval_strategy",
        "validation.before_training": "val_before_train eval_on_start",
        "validation.samples_per_prompt": "val_kwargs.n num_generations_eval validation.n validation.num_generations",
    }
)

# Keys for which a job has something else, or nothing.
EXPLAINED = _by_name(
    {
        "set algorithm.clip_low and algorithm.clip_high": "clip_ratio cliprange epsilon",
        "set algorithm.kl_coef, which is fixed, and 0 for no KL term": "use_kl_loss use_kl_in_reward kl_ctrl.type "
        "target_kl horizon",
        "choose the loss by algorithm.name, as in dapo, gspo, dr_grpo or cispo, or by algorithm.loss_aggregation": (
            "loss_type loss_mode loss_scale_factor"
        ),
        "the correction is always on, and algorithm.importance_cap bounds its weight": "rollout_is "
        "vllm_importance_sampling_correction vllm_importance_sampling_mode",
        "set batch.minibatches, the count of updates in a step": "ppo_mini_batch_size steps_per_generation "
        "num_mini_batches",
        "a step has batch.prompts times batch.samples_per_prompt samples, and the plan chooses micro-batches": (
            "per_device_train_batch_size gradient_accumulation_steps generation_batch_size"
        ),
        "a step has batch.prompts groups, and with algorithm.dynamic_sampling it starts as many more as it needs": (
            "gen_batch_size max_inflight_gen_batches"
        ),
        "algorithm.dynamic_sampling compares the rewards themselves; remove it": "filter_groups.metric",
        "set training.partial_rollout_tokens, the most that a response gains under one version of the weights": (
            "partial_rollout over_sample_rate"
        ),
        "set speculation.acceptance and the search chooses it, or set pin.actor_generate.draft_tokens": (
            "num_speculative_tokens speculative_num_draft_tokens speculative_num_steps speculative_config draft_tokens"
        ),
        "set lengths.prompt.max and lengths.response.max": "max_length max_model_len vllm_max_model_length",
        "set data.overlong to drop, cut or error": "filter_overlong_prompts truncation truncation_mode",
        "set data.train_on": "assistant_only_loss completion_only_loss",
        "set models.reward to FILE.py:NAME": "custom_reward_function custom_reward_function.path "
        "custom_reward_function.name reward_model.enable",
        "set models.reward.kwargs": "reward_kwargs",
        "give each function in the list models.reward its weight": "reward_weights",
        "set sampling.temperature, sampling.top_p, sampling.top_k and sampling.stop": "generation_kwargs",
        "set training.warmup_steps, which counts steps": "warmup_ratio lr_warmup_steps_ratio",
        "training always samples; for validation, set validation.greedy": "do_sample",
        "validation samples as training does, unless validation.greedy is true": "val_kwargs.temperature "
        "val_kwargs.top_p val_kwargs.top_k validation.temperature validation.top_p validation.top_k",
        "name the run's folder with 'realplan run --out'": "output_dir default_local_dir",
        "continue a run with 'realplan run --resume'": "resume_from_checkpoint resume_mode resume_from_path",
        "the search chooses it; to bind the search, set pin.CALL.tp, as in pin.actor_generate.tp": (
            "tensor_model_parallel_size vllm_tensor_parallel_size"
        ),
        "the search chooses it; to bind the search, set pin.actor_train.pp": "pipeline_model_parallel_size",
        "the search chooses it; to bind the search, set pin.actor_train.cp": "context_parallel_size "
        "ulysses_sequence_parallel_size",
        "the search chooses it; to bind the search, set pin.actor_train.micro_batch_tokens": "use_dynamic_bsz "
        "ppo_max_token_len_per_gpu ppo_micro_batch_size ppo_micro_batch_size_per_gpu log_prob_micro_batch_size_per_gpu",
        "the search chooses it; to bind the search, set pin.actor_train.recompute": "gradient_checkpointing "
        "enable_gradient_checkpointing",
        "the search chooses it; to bind the search, set pin.actor_train.offload": "param_offload optimizer_offload "
        "grad_offload",
        "the search chooses it; to bind the search, set pin.actor_generate.kv_cache_gib": "gpu_memory_utilization "
        "vllm_gpu_memory_utilization",
        "realplan runs its own engine, and packs every batch; remove it": "use_vllm vllm_mode rollout.name strategy "
        "deepspeed enforce_eager free_cache_engine use_remove_padding packing padding_free use_liger use_liger_kernel",
        "every step is logged in the run's folder; remove it": "logging_steps log_completions rollout_data_dir",
        "set training.lora.rank, and if you like training.lora.alpha and training.lora.targets": "use_peft use_lora "
        "peft_config",
        "name the modules that get adapters in training.lora.targets": "exclude_modules",
        "realplan trains plain LoRA, as training.lora, on weights that are not quantized; remove it": "lora_dropout "
        "lora.dropout use_dora use_rslora modules_to_save lora_modules_to_save load_in_4bit load_in_8bit "
        "target_parameters lora_target_parameters",
        "realplan generates with the adapters as they are; remove it": "layered_summon lora.merge",
        "realplan has no such option; remove it": "min_p repetition_penalty "
        "sync_ref_model top_entropy_quantile critic_warmup min_lr_ratio label_smoothing fp16 push_to_hub "
        "overlong_buffer.enable trust_remote_code shuffle shuffle_dataset",
    }
)

# Values of our keys as they spell them, with ours.
VALUES: dict[str, dict[object, str]] = {
    "algorithm.name": {"gae": "ppo"},
    "algorithm.kl_estimator": {"kl": "k1", "mse": "k2", "low_var_kl": "k3"},
    "algorithm.loss_aggregation": {
        "token-mean": "token_mean",
        "seq-mean-token-mean": "sequence_mean",
        "seq-mean-token-sum-norm": "sequence_sum",
    },
    "algorithm.policy_loss": {"vanilla": "clipped"},
    "algorithm.scale_advantages": {"group": "true", "none": "false"},
    "training.warmup_steps": {-1: "the number of steps, or 0 without a warm-up,"},
    "training.schedule": {"constant_with_warmup": "constant"},
    "training.dtype": {"bfloat16": "bf16", "float32": "fp32"},
}

# Counts for which they write -1 or 0, and we leave the key out.
NONE_AS_NUMBER = {
    "sampling.top_k": (-1, 0),
    "training.steps": (-1,),
    "training.checkpoint_every": (-1,),
    "validation.every": (-1,),
}
