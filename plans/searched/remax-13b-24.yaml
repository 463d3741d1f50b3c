format: 1
job:
  format: 1
  algorithm: {name: remax, kl_coef: 0.0, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, loss_aggregation: token_mean, update_epochs: 1}
  models:
    actor:
      name: llama-2-13b
      shape: {family: llama, layers: 40, hidden: 5120, heads: 40, kv_heads: 40, head_dim: 128, ffn: 13824, vocab: 32000,
        tied_embeddings: false, gated_mlp: true}
    reward:
      name: llama-2-7b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 32, head_dim: 128, ffn: 11008, vocab: 32000,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: a100, nodes: 3, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 500, samples_per_prompt: 1, minibatches: 1}
  lengths: {prompt: 256, response: 768}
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
  actor_generate_greedy: {devices: 0-23, dp: 6, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 16.5}
  reward_infer_greedy:
    devices: 0-23
    dp: 12
    tp: 1
    pp: 2
    stage_layers: [16, 16]
    micro_batch_tokens: 2048
    recompute: none
  actor_generate: {devices: 0-23, dp: 6, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 16.5}
  reward_infer:
    devices: 0-23
    dp: 12
    tp: 1
    pp: 2
    stage_layers: [16, 16]
    micro_batch_tokens: 2048
    recompute: none
  actor_train:
    devices: 0-23
    dp: 12
    tp: 2
    pp: 1
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: true
    offload: [gradients]
order: [actor_generate_greedy, reward_infer_greedy, actor_generate, reward_infer, actor_train]
predicted:
  step_s: 48.14
  step_range_s: [23.13, 74.47]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device, responses taken at their cap]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 6.006
  near_memory_limit: false
  models:
    actor: {parameters: 13015864320, active_parameters: 13015864320, trained_parameters: 13015864320, kv_bytes_per_token: 819200,
      state_bytes_per_sequence: 0}
    reward: {parameters: 6607347712, active_parameters: 6607347712, trained_parameters: 0, kv_bytes_per_token: 524288,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 73.09
  peak_tensor_gib: 64.88
  peak_host_memory_gib: 0.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 1024.0
  reallocation_s: 0.04541
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate_greedy: {start_s: 0.04541, time_s: 17.91, peak_memory_gib: 54.59}
    reward_infer_greedy: {start_s: 17.96, time_s: 1.435, peak_memory_gib: 36.29}
    actor_generate: {start_s: 19.39, time_s: 17.91, peak_memory_gib: 54.59}
    reward_infer: {start_s: 37.31, time_s: 1.435, peak_memory_gib: 29.75}
    actor_train: {start_s: 38.74, time_s: 9.398, peak_memory_gib: 73.09}
