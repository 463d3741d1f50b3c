format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, value_clip: 0.5, loss_aggregation: token_mean, gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      name: qwen2.5-32b
      shape: {family: qwen2, layers: 64, hidden: 5120, heads: 40, kv_heads: 8, head_dim: 128, ffn: 27648, vocab: 152064,
        tied_embeddings: false, gated_mlp: true}
    critic:
      name: qwen2.5-7b
      shape: {family: qwen2, layers: 28, hidden: 3584, heads: 28, kv_heads: 4, head_dim: 128, ffn: 18944, vocab: 152064,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: qwen2.5-32b
      shape: {family: qwen2, layers: 64, hidden: 5120, heads: 40, kv_heads: 8, head_dim: 128, ffn: 27648, vocab: 152064,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 8, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 2048, samples_per_prompt: 1, minibatches: 8}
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
  actor_generate: {devices: 0-63, dp: 16, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 16.1}
  reward_infer:
    devices: 0-63
    dp: 64
    tp: 1
    pp: 1
    micro_batch_tokens: 32768
    recompute: none
    offload: [weights]
  critic_infer: {devices: 0-63, dp: 64, tp: 1, pp: 1, micro_batch_tokens: 65536, recompute: none}
  reference_infer:
    devices: 0-63
    dp: 16
    tp: 1
    pp: 4
    stage_layers: [16, 16, 16, 16]
    micro_batch_tokens: 2048
    recompute: none
  actor_train:
    devices: 0-63
    dp: 4
    tp: 2
    pp: 8
    stage_layers: [8, 8, 8, 8, 8, 8, 8, 8]
    micro_batch_tokens: 2048
    recompute: none
    sequence_parallel: true
    offload: [gradients]
  critic_train:
    devices: 0-63
    dp: 4
    tp: 2
    pp: 8
    stage_layers: [3, 4, 4, 4, 4, 4, 4, 1]
    micro_batch_tokens: 4096
    recompute: none
    sequence_parallel: true
    offload: [gradients]
    fuse_with: actor_train
    fused_memory_factor: 1.78
order: [actor_generate, reward_infer, critic_infer, reference_infer, actor_train, critic_train]
predicted:
  step_s: 77.41
  step_range_s: [37.2, 119.7]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device, responses taken at their cap]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 3.956
  near_memory_limit: false
  models:
    actor: {parameters: 32763876352, active_parameters: 32763876352, trained_parameters: 32763876352, kv_bytes_per_token: 262144,
      state_bytes_per_sequence: 0}
    reward: {parameters: 7070622720, active_parameters: 7070622720, trained_parameters: 0, kv_bytes_per_token: 57344,
      state_bytes_per_sequence: 0}
    reference: {parameters: 32763876352, active_parameters: 32763876352, trained_parameters: 0, kv_bytes_per_token: 262144,
      state_bytes_per_sequence: 0}
    critic: {parameters: 7070622720, active_parameters: 7070622720, trained_parameters: 7070622720, kv_bytes_per_token: 57344,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 75.14
  peak_tensor_gib: 66.55
  peak_host_memory_gib: 105.4
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.8611
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.4622, time_s: 26.84, peak_memory_gib: 70.22}
    reward_infer: {start_s: 27.59, time_s: 1.678, peak_memory_gib: 69.58}
    critic_infer: {start_s: 29.27, time_s: 1.674, peak_memory_gib: 61.06}
    reference_infer: {start_s: 30.95, time_s: 8.222, peak_memory_gib: 35.95}
    actor_train: {start_s: 39.17, time_s: 38.24, peak_memory_gib: 75.14}
    critic_train: {start_s: 39.17, time_s: 38.24, peak_memory_gib: 75.14}
