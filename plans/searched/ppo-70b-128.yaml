format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, value_clip: 0.5, loss_aggregation: token_mean, gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      name: llama-3-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    critic:
      name: llama-3-8b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn: 14336, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: llama-3-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 16, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 4096, samples_per_prompt: 1, minibatches: 8}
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
  actor_generate: {devices: 0-127, dp: 32, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 20.1}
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
    micro_batch_tokens: 4096
    recompute: none
  reference_infer:
    devices: 0-127
    dp: 32
    tp: 1
    pp: 4
    stage_layers: [20, 20, 20, 20]
    micro_batch_tokens: 2048
    recompute: none
    offload: [weights]
  critic_train:
    devices: 0-15
    dp: 8
    tp: 2
    pp: 1
    micro_batch_tokens: 16384
    recompute: none
    sequence_parallel: true
    offload: [gradients]
  actor_train:
    devices: 16-127
    dp: 2
    tp: 2
    pp: 28
    stage_layers: [2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 1]
    micro_batch_tokens: 2048
    recompute: none
    sequence_parallel: true
    offload: [gradients]
order: [actor_generate, reward_infer, critic_infer, reference_infer, critic_train, actor_train]
predicted:
  step_s: 145.2
  step_range_s: [69.78, 224.7]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device, responses taken at their cap]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 4.146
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
  peak_memory_gib: 74.95
  peak_tensor_gib: 66.37
  peak_host_memory_gib: 382.5
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 2.909
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 1.134, time_s: 43.36, peak_memory_gib: 74.95}
    reward_infer: {start_s: 44.8, time_s: 1.842, peak_memory_gib: 49.92}
    critic_infer: {start_s: 46.64, time_s: 1.99, peak_memory_gib: 25.2}
    reference_infer: {start_s: 49.34, time_s: 16.85, peak_memory_gib: 53.66}
    critic_train: {start_s: 66.19, time_s: 52.35, peak_memory_gib: 69.33}
    actor_train: {start_s: 66.19, time_s: 79.05, peak_memory_gib: 43.41}
