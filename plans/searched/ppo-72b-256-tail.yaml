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
    staleness: 0
    checkpoint_every_minutes: 30.0
    keep_checkpoints: 2
    dtype: bf16
  pin: {}
calls:
  actor_generate: {devices: 40-255, dp: 27, tp: 8, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 1.06}
  reference_infer: {devices: 64-191, dp: 32, tp: 4, pp: 1, micro_batch_tokens: 25600, recompute: none, sequence_parallel: false}
  critic_infer:
    devices: 192-255
    dp: 2
    tp: 2
    pp: 16
    stage_layers: [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: false
  reward_infer:
    devices: 0-63
    dp: 4
    tp: 2
    pp: 8
    stage_layers: [8, 8, 8, 8, 8, 8, 8, 8]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: false
    offload: [weights]
  actor_train:
    devices: 32-255
    dp: 1
    tp: 8
    pp: 28
    stage_layers: [2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 1]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: true
  critic_train:
    devices: 0-31
    dp: 8
    tp: 1
    pp: 4
    stage_layers: [16, 16, 16, 16]
    micro_batch_tokens: 5120
    recompute: full
order: [actor_generate, reference_infer, critic_infer, reward_infer, actor_train, critic_train]
predicted:
  step_s: 73.07
  step_range_s: [54.76, 117.2]
  step_is_upper_bound: false
  doubts: [a runtime that has not been timed on this device, an assumed tail of lengths]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 5.367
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
  peak_memory_gib: 73.73
  peak_tensor_gib: 65.48
  peak_host_memory_gib: 34.86
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.665
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.5128, time_s: 61.96, peak_memory_gib: 67.1}
    reference_infer: {start_s: 62.48, time_s: 1.818, peak_memory_gib: 50.53}
    critic_infer: {start_s: 62.63, time_s: 1.864, peak_memory_gib: 13.91}
    reward_infer: {start_s: 62.72, time_s: 1.771, peak_memory_gib: 73.25}
    actor_train: {start_s: 64.5, time_s: 8.569, peak_memory_gib: 61.33}
    critic_train: {start_s: 64.5, time_s: 23.83, peak_memory_gib: 73.73}
job_file: {path: ../ppo-72b-256-tail.yaml, as_read: '{"algorithm": "ppo", "models": {"actor": "qwen2.5-72b",
    "critic": "qwen2.5-32b"}, "cluster": {"device": "h100", "nodes": 32, "devices_per_node": 8}, "batch": {"prompts":
    512, "minibatches": 8}, "lengths": {"prompt": 1024, "response": {"median": 300, "p99": 2000, "max": 4096}}}'}
