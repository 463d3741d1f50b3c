format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, value_clip: 0.5, loss_aggregation: token_mean, gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      name: qwen2.5-72b
      shape: {family: qwen2, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 29568, vocab: 152064,
        tied_embeddings: false, gated_mlp: true}
    critic:
      name: qwen2.5-32b
      shape: {family: qwen2, layers: 64, hidden: 5120, heads: 40, kv_heads: 8, head_dim: 128, ffn: 27648, vocab: 152064,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: qwen2.5-72b
      shape: {family: qwen2, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 29568, vocab: 152064,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 32, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 512, samples_per_prompt: 1, minibatches: 8}
  lengths:
    prompt: 1024
    response: {max: 4096, median: 300.0, p99: 2000.0}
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
  actor_generate: {devices: 0-231, dp: 29, tp: 8, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 1.0}
  reference_infer: {devices: 0-127, dp: 32, tp: 4, pp: 1, micro_batch_tokens: 25600, recompute: none, sequence_parallel: false}
  critic_infer:
    devices: 184-255
    dp: 2
    tp: 2
    pp: 18
    stage_layers: [3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 1]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: false
  reward_infer: {devices: 128-183, dp: 28, tp: 2, pp: 1, micro_batch_tokens: 30720, recompute: none, sequence_parallel: false}
  critic_train:
    devices: 232-255
    dp: 4
    tp: 2
    pp: 3
    stage_layers: [22, 22, 20]
    micro_batch_tokens: 5120
    recompute: full
    sequence_parallel: true
  actor_train:
    devices: 0-231
    dp: 1
    tp: 8
    pp: 29
    stage_layers: [2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 1]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: true
order: [actor_generate, reference_infer, critic_infer, reward_infer, critic_train, actor_train]
predicted:
  step_s: 73.0
  step_range_s: [54.71, 117.1]
  step_is_upper_bound: false
  doubts: [a runtime that has not been timed on this device, an assumed tail of lengths]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 12.06
  near_memory_limit: false
  models:
    actor: {parameters: 72706203648, active_parameters: 72706203648, trained_parameters: 72706203648, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
    reward: {parameters: 31985313792, active_parameters: 31985313792, trained_parameters: 0, kv_bytes_per_token: 262144,
      state_bytes_per_sequence: 0}
    reference: {parameters: 72706203648, active_parameters: 72706203648, trained_parameters: 0, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
    critic: {parameters: 31985313792, active_parameters: 31985313792, trained_parameters: 31985313792, kv_bytes_per_token: 262144,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 67.04
  peak_tensor_gib: 59.05
  peak_host_memory_gib: 0.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.6996
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.5128, time_s: 61.89, peak_memory_gib: 67.04}
    reference_infer: {start_s: 62.4, time_s: 1.818, peak_memory_gib: 50.53}
    critic_infer: {start_s: 62.59, time_s: 1.836, peak_memory_gib: 58.46}
    reward_infer: {start_s: 62.4, time_s: 1.704, peak_memory_gib: 47.07}
    critic_train: {start_s: 64.43, time_s: 22.75, peak_memory_gib: 58.47}
    actor_train: {start_s: 64.43, time_s: 8.573, peak_memory_gib: 60.22}
