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
    max_grad_norm: 1.0, seed: 0, dtype: bf16, staleness: 0, keep_checkpoints: 2}
  pin: {}
calls:
  actor_generate:
    devices: 0-255
    dp: 32
    tp: 8
    pp: 1
    micro_batch_tokens: 8192
    recompute: none
    sequence_parallel: false
    kv_cache_gib: 0.889
    tail: {samples: 16, devices: 128-255}
  reward_infer: {devices: 0-31, dp: 16, tp: 2, pp: 1, micro_batch_tokens: 51200, recompute: none, sequence_parallel: false}
  reference_infer:
    devices: 32-95
    dp: 16
    tp: 2
    pp: 2
    stage_layers: [40, 40]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: false
  critic_infer:
    devices: 96-127
    dp: 1
    tp: 4
    pp: 8
    stage_layers: [8, 8, 8, 8, 8, 8, 8, 8]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: false
  actor_train:
    devices: 0-255
    dp: 2
    tp: 8
    pp: 16
    stage_layers: [5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: true
  critic_train:
    devices: 0-255
    dp: 1
    tp: 8
    pp: 32
    stage_layers: [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2]
    micro_batch_tokens: 5120
    recompute: none
    sequence_parallel: true
    fuse_with: actor_train
    fused_memory_factor: 1.1
order: [actor_generate, reward_infer, reference_infer, critic_infer, actor_train, critic_train]
predicted:
  step_s: 69.82
  fits: true
  peak_memory_gib: 75.51
  peak_tensor_gib: 65.74
  peak_host_memory_gib: 0.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.5789
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.5128, time_s: 60.0, peak_memory_gib: 74.09}
    reward_infer: {start_s: 24.55, time_s: 2.949, peak_memory_gib: 75.51}
    reference_infer: {start_s: 24.55, time_s: 3.869, peak_memory_gib: 73.14}
    critic_infer: {start_s: 24.55, time_s: 4.108, peak_memory_gib: 38.49}
    actor_train: {start_s: 61.28, time_s: 8.536, peak_memory_gib: 70.25}
    critic_train: {start_s: 61.28, time_s: 8.536, peak_memory_gib: 70.25}
