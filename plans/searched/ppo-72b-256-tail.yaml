format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, value_clip: 0.5, loss_aggregation: token_mean,
    gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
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
  cluster: {device: h100, nodes: 32, devices_per_node: 8}
  batch: {prompts: 512, samples_per_prompt: 1, minibatches: 8}
  lengths:
    prompt: 1024
    response: {max: 4096, median: 300.0, p99: 2000.0}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training: {learning_rate: 1.0e-06, critic_learning_rate: 1.0e-05, warmup_steps: 0, schedule: constant, weight_decay: 0.0,
    max_grad_norm: 1.0, seed: 0, staleness: 0, keep_checkpoints: 2, dtype: bf16}
  pin: {}
calls:
  actor_generate: {devices: 24-255, dp: 29, tp: 8, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 1.06}
  reward_infer: {devices: 88-135, dp: 24, tp: 2, pp: 1, micro_batch_tokens: 40960, recompute: none, sequence_parallel: false}
  critic_infer:
    devices: 0-87
    dp: 4
    tp: 2
    pp: 11
    stage_layers: [6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 4]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: false
  reference_infer: {devices: 136-255, dp: 30, tp: 4, pp: 1, micro_batch_tokens: 30720, recompute: none, sequence_parallel: false}
  actor_train:
    devices: 24-255
    dp: 1
    tp: 8
    pp: 29
    stage_layers: [2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 1]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: true
  critic_train:
    devices: 8-23
    dp: 4
    tp: 4
    pp: 1
    micro_batch_tokens: 10240
    recompute: full
    sequence_parallel: true
    offload: [gradients]
order: [actor_generate, reward_infer, critic_infer, reference_infer, actor_train, critic_train]
predicted:
  step_s: 70.2
  fits: true
  peak_memory_gib: 77.95
  peak_tensor_gib: 69.75
  peak_host_memory_gib: 0.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 1.077
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.5128, time_s: 59.07, peak_memory_gib: 66.7}
    reward_infer: {start_s: 59.58, time_s: 1.967, peak_memory_gib: 48.29}
    critic_infer: {start_s: 60.15, time_s: 1.418, peak_memory_gib: 47.37}
    reference_infer: {start_s: 59.58, time_s: 2.041, peak_memory_gib: 50.93}
    actor_train: {start_s: 61.63, time_s: 8.574, peak_memory_gib: 59.84}
    critic_train: {start_s: 61.63, time_s: 30.38, peak_memory_gib: 77.95}
