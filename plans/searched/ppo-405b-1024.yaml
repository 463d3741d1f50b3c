format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, value_clip: 0.5, loss_aggregation: token_mean,
    gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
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
  cluster: {device: h100, nodes: 128, devices_per_node: 8}
  batch: {prompts: 8192, samples_per_prompt: 1, minibatches: 8}
  lengths: {prompt: 1024, response: 1024}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training: {learning_rate: 1.0e-06, critic_learning_rate: 1.0e-05, warmup_steps: 0, schedule: constant, weight_decay: 0.0,
    max_grad_norm: 1.0, seed: 0, dtype: bf16, staleness: 0, keep_checkpoints: 2}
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
  critic_infer:
    devices: 144-271
    dp: 8
    tp: 1
    pp: 16
    stage_layers: [5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5]
    micro_batch_tokens: 2048
    recompute: none
  reward_infer:
    devices: 8-143
    dp: 34
    tp: 1
    pp: 4
    stage_layers: [20, 20, 20, 20]
    micro_batch_tokens: 2048
    recompute: none
    offload: [weights]
  reference_infer:
    devices: 272-1023
    dp: 47
    tp: 1
    pp: 16
    stage_layers: [8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 6]
    micro_batch_tokens: 2048
    recompute: none
    offload: [weights]
  actor_train:
    devices: 0-1023
    dp: 4
    tp: 4
    pp: 64
    stage_layers: [1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2,
      2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1]
    micro_batch_tokens: 2048
    recompute: none
    sequence_parallel: true
    offload: [gradients]
  critic_train:
    devices: 0-1023
    dp: 8
    tp: 4
    pp: 32
    stage_layers: [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 1]
    micro_batch_tokens: 2048
    recompute: none
    sequence_parallel: true
    offload: [gradients]
    fuse_with: actor_train
    fused_memory_factor: 1.54
order: [actor_generate, critic_infer, reward_infer, reference_infer, actor_train, critic_train]
predicted:
  step_s: 229.7
  fits: true
  peak_memory_gib: 78.99
  peak_tensor_gib: 68.94
  peak_host_memory_gib: 411.3
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 1.732
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 1.431, time_s: 78.38, peak_memory_gib: 76.61}
    critic_infer: {start_s: 80.15, time_s: 33.43, peak_memory_gib: 26.33}
    reward_infer: {start_s: 80.86, time_s: 30.58, peak_memory_gib: 52.15}
    reference_infer: {start_s: 81.23, time_s: 32.39, peak_memory_gib: 71.71}
    actor_train: {start_s: 113.7, time_s: 115.9, peak_memory_gib: 78.99}
    critic_train: {start_s: 113.7, time_s: 115.9, peak_memory_gib: 78.99}
