format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, value_clip: 0.5, loss_aggregation: token_mean,
    gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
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
  cluster: {device: h100, nodes: 8, devices_per_node: 8}
  batch: {prompts: 2048, samples_per_prompt: 1, minibatches: 8}
  lengths: {prompt: 1024, response: 1024}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training: {learning_rate: 1.0e-06, critic_learning_rate: 1.0e-05, warmup_steps: 0, schedule: constant, weight_decay: 0.0,
    max_grad_norm: 1.0, seed: 0, staleness: 0, keep_checkpoints: 2, dtype: bf16}
  pin: {}
calls:
  actor_generate: {devices: 0-55, dp: 14, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 18.4}
  critic_infer:
    devices: 0-31
    dp: 8
    tp: 1
    pp: 4
    stage_layers: [7, 7, 7, 7]
    micro_batch_tokens: 6144
    recompute: none
  reward_infer:
    devices: 32-63
    dp: 16
    tp: 1
    pp: 2
    stage_layers: [14, 14]
    micro_batch_tokens: 6144
    recompute: none
  reference_infer:
    devices: 0-63
    dp: 32
    tp: 1
    pp: 2
    stage_layers: [32, 32]
    micro_batch_tokens: 4096
    recompute: none
    offload: [weights]
  critic_train: {devices: 56-63, dp: 4, tp: 2, pp: 1, micro_batch_tokens: 12288, recompute: none, sequence_parallel: true}
  actor_train:
    devices: 0-55
    dp: 7
    tp: 2
    pp: 4
    stage_layers: [16, 16, 16, 16]
    micro_batch_tokens: 4096
    recompute: none
    sequence_parallel: true
    offload: [gradients]
order: [actor_generate, critic_infer, reward_infer, reference_infer, critic_train, actor_train]
predicted:
  step_s: 80.14
  fits: true
  peak_memory_gib: 76.28
  peak_tensor_gib: 68.2
  peak_host_memory_gib: 244.1
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.9447
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.4622, time_s: 28.97, peak_memory_gib: 64.08}
    critic_infer: {start_s: 29.92, time_s: 3.639, peak_memory_gib: 24.6}
    reward_infer: {start_s: 29.92, time_s: 3.536, peak_memory_gib: 43.36}
    reference_infer: {start_s: 34.2, time_s: 7.928, peak_memory_gib: 76.28}
    critic_train: {start_s: 42.13, time_s: 46.31, peak_memory_gib: 70.6}
    actor_train: {start_s: 42.13, time_s: 38.01, peak_memory_gib: 75.28}
