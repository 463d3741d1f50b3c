format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, value_clip: 0.5, loss_aggregation: token_mean, gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      name: llama-3.1-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    critic:
      name: llama-3.1-8b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn: 14336, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: llama-3.1-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 16, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 1024, samples_per_prompt: 1, minibatches: 8}
  lengths: {prompt: 1024, response: 7168}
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
  actor_generate: {devices: 0-127, dp: 16, tp: 8, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 20.1}
  reference_infer:
    devices: 0-127
    dp: 32
    tp: 1
    pp: 4
    stage_layers: [21, 21, 21, 17]
    micro_batch_tokens: 8192
    recompute: none
    offload: [weights]
  reward_infer:
    devices: 0-127
    dp: 128
    tp: 1
    pp: 1
    micro_batch_tokens: 65536
    recompute: none
    offload: [weights]
  critic_infer:
    devices: 0-127
    dp: 64
    tp: 1
    pp: 2
    stage_layers: [16, 16]
    micro_batch_tokens: 8192
    recompute: none
  critic_train: {devices: 0-15, dp: 8, tp: 2, pp: 1, micro_batch_tokens: 16384, recompute: none, sequence_parallel: true}
  actor_train:
    devices: 16-127
    dp: 2
    tp: 4
    pp: 14
    stage_layers: [6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 2]
    micro_batch_tokens: 8192
    recompute: none
    sequence_parallel: true
order: [actor_generate, reference_infer, reward_infer, critic_infer, critic_train, actor_train]
predicted:
  step_s: 298.1
  step_range_s: [143.2, 461.1]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device, responses taken at their cap]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 6.734
  near_memory_limit: false
  models:
    actor: {parameters: 70553706496, active_parameters: 70553706496, trained_parameters: 70553706496, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
    reward: {parameters: 7504928768, active_parameters: 7504928768, trained_parameters: 0, kv_bytes_per_token: 131072,
      state_bytes_per_sequence: 0}
    reference: {parameters: 70553706496, active_parameters: 70553706496, trained_parameters: 0, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
    critic: {parameters: 7504928768, active_parameters: 7504928768, trained_parameters: 7504928768, kv_bytes_per_token: 131072,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 72.37
  peak_tensor_gib: 63.98
  peak_host_memory_gib: 395.2
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 2.342
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.5671, time_s: 170.8, peak_memory_gib: 72.08}
    reference_infer: {start_s: 172.2, time_s: 21.41, peak_memory_gib: 72.37}
    reward_infer: {start_s: 193.9, time_s: 2.436, peak_memory_gib: 65.01}
    critic_infer: {start_s: 196.3, time_s: 2.647, peak_memory_gib: 40.93}
    critic_train: {start_s: 199.0, time_s: 68.97, peak_memory_gib: 69.32}
    actor_train: {start_s: 199.0, time_s: 99.16, peak_memory_gib: 70.93}
