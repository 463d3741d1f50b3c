format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, value_clip: 0.5, loss_aggregation: token_mean, gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      name: llama-3.1-405b
      shape: {family: llama, layers: 126, hidden: 16384, heads: 128, kv_heads: 8, head_dim: 128, ffn: 53248, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    critic:
      name: llama-3.1-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: llama-3.1-405b
      shape: {family: llama, layers: 126, hidden: 16384, heads: 128, kv_heads: 8, head_dim: 128, ffn: 53248, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 128, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 8192, samples_per_prompt: 1, minibatches: 8}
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
  actor_generate:
    devices: 0-1023
    dp: 64
    tp: 8
    pp: 2
    stage_layers: [63, 63]
    micro_batch_tokens: 8192
    recompute: none
    sequence_parallel: false
    kv_cache_gib: 7.88
  reference_infer:
    devices: 0-751
    dp: 47
    tp: 1
    pp: 16
    stage_layers: [8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 6]
    micro_batch_tokens: 2048
    recompute: none
    offload: [weights]
  critic_infer:
    devices: 880-1023
    dp: 48
    tp: 1
    pp: 3
    stage_layers: [27, 27, 26]
    micro_batch_tokens: 4096
    recompute: none
  reward_infer:
    devices: 752-879
    dp: 32
    tp: 1
    pp: 4
    stage_layers: [20, 20, 20, 20]
    micro_batch_tokens: 4096
    recompute: none
    offload: [weights]
  actor_train:
    devices: 0-879
    dp: 5
    tp: 4
    pp: 44
    stage_layers: [2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3,
      3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 1]
    micro_batch_tokens: 2048
    recompute: none
    sequence_parallel: true
    offload: [gradients, optimizer]
  critic_train:
    devices: 880-1023
    dp: 12
    tp: 2
    pp: 6
    stage_layers: [14, 14, 14, 14, 14, 10]
    micro_batch_tokens: 2048
    recompute: none
    sequence_parallel: true
    offload: [weights, gradients, optimizer]
order: [actor_generate, reference_infer, critic_infer, reward_infer, actor_train, critic_train]
predicted:
  step_s: 235.3
  step_range_s: [113.1, 364.0]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device, responses taken at their cap]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 5.172
  near_memory_limit: false
  models:
    actor: {parameters: 405853388800, active_parameters: 405853388800, trained_parameters: 405853388800, kv_bytes_per_token: 516096,
      state_bytes_per_sequence: 0}
    reward: {parameters: 69503041536, active_parameters: 69503041536, trained_parameters: 0, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
    reference: {parameters: 405853388800, active_parameters: 405853388800, trained_parameters: 0, kv_bytes_per_token: 516096,
      state_bytes_per_sequence: 0}
    critic: {parameters: 69503041536, active_parameters: 69503041536, trained_parameters: 69503041536, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 73.93
  peak_tensor_gib: 65.18
  peak_host_memory_gib: 454.1
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 3.023
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 1.66, time_s: 78.38, peak_memory_gib: 69.97}
    reference_infer: {start_s: 81.14, time_s: 32.39, peak_memory_gib: 65.08}
    critic_infer: {start_s: 81.68, time_s: 29.18, peak_memory_gib: 53.39}
    reward_infer: {start_s: 80.77, time_s: 32.45, peak_memory_gib: 46.15}
    actor_train: {start_s: 113.7, time_s: 121.6, peak_memory_gib: 57.7}
    critic_train: {start_s: 113.9, time_s: 119.9, peak_memory_gib: 73.93}
