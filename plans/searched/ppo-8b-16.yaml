format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, value_clip: 0.5, loss_aggregation: token_mean, gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      name: llama-3-8b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn: 14336, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    critic:
      name: llama-3-8b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn: 14336, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: llama-3-8b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn: 14336, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 2, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 512, samples_per_prompt: 1, minibatches: 8}
  lengths: {prompt: 1024, response: 1024}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training:
    learning_rate: 1.0e-06
    critic_learning_rate: 1.0e-05
    warmup_steps: 0
    schedule: constant
    weight_decay: 0.0
    adam_betas: [0.9, 0.999]
    adam_epsilon: 1.0e-08
    max_grad_norm: 1.0
    seed: 0
    dtype: bf16
    staleness: 0
    checkpoint_every_minutes: 30.0
    keep_checkpoints: 2
  pin: {}
calls:
  actor_generate: {devices: 0-15, dp: 8, tp: 2, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 8.01}
  reference_infer:
    devices: 0-15
    dp: 16
    tp: 1
    pp: 1
    micro_batch_tokens: 65536
    recompute: none
    offload: [weights]
  critic_infer: {devices: 8-15, dp: 8, tp: 1, pp: 1, micro_batch_tokens: 65536, recompute: none}
  reward_infer: {devices: 0-7, dp: 8, tp: 1, pp: 1, micro_batch_tokens: 65536, recompute: none}
  actor_train:
    devices: 8-15
    dp: 4
    tp: 2
    pp: 1
    micro_batch_tokens: 12288
    recompute: none
    sequence_parallel: true
    offload: [gradients]
  critic_train:
    devices: 0-7
    dp: 4
    tp: 2
    pp: 1
    micro_batch_tokens: 8192
    recompute: none
    sequence_parallel: true
    offload: [gradients]
order: [actor_generate, reference_infer, critic_infer, reward_infer, actor_train, critic_train]
predicted:
  step_s: 31.98
  step_range_s: [15.37, 49.47]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device, responses taken at their cap]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 8.334
  near_memory_limit: false
  models:
    actor: {parameters: 8030261248, active_parameters: 8030261248, trained_parameters: 8030261248, kv_bytes_per_token: 131072,
      state_bytes_per_sequence: 0}
    reward: {parameters: 7504928768, active_parameters: 7504928768, trained_parameters: 0, kv_bytes_per_token: 131072,
      state_bytes_per_sequence: 0}
    reference: {parameters: 8030261248, active_parameters: 8030261248, trained_parameters: 0, kv_bytes_per_token: 131072,
      state_bytes_per_sequence: 0}
    critic: {parameters: 7504928768, active_parameters: 7504928768, trained_parameters: 7504928768, kv_bytes_per_token: 131072,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 70.77
  peak_tensor_gib: 62.96
  peak_host_memory_gib: 119.7
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.8712
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.4478, time_s: 11.65, peak_memory_gib: 54.32}
    reference_infer: {start_s: 12.42, time_s: 1.896, peak_memory_gib: 64.47}
    critic_infer: {start_s: 14.32, time_s: 3.684, peak_memory_gib: 48.32}
    reward_infer: {start_s: 14.32, time_s: 3.684, peak_memory_gib: 46.99}
    actor_train: {start_s: 18.0, time_s: 13.98, peak_memory_gib: 67.45}
    critic_train: {start_s: 18.0, time_s: 13.68, peak_memory_gib: 70.77}
