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
  actor_generate: {devices: 8-63, dp: 14, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 18.4}
  reward_infer:
    devices: 0-63
    dp: 64
    tp: 1
    pp: 1
    micro_batch_tokens: 65536
    recompute: none
    offload: [weights]
  critic_infer:
    devices: 0-63
    dp: 32
    tp: 1
    pp: 2
    stage_layers: [14, 14]
    micro_batch_tokens: 4096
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
  actor_train:
    devices: 8-63
    dp: 7
    tp: 2
    pp: 4
    stage_layers: [16, 16, 16, 16]
    micro_batch_tokens: 4096
    recompute: none
    sequence_parallel: true
  critic_train:
    devices: 0-7
    dp: 8
    tp: 1
    pp: 1
    micro_batch_tokens: 4096
    recompute: none
    offload: [gradients]
order: [actor_generate, reward_infer, critic_infer, reference_infer, actor_train, critic_train]
predicted:
  step_s: 79.92
  fits: true
  peak_memory_gib: 74.71
  peak_tensor_gib: 66.98
  peak_host_memory_gib: 349.5
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 2.146
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.4622, time_s: 29.02, peak_memory_gib: 73.68}
    reward_infer: {start_s: 29.77, time_s: 1.674, peak_memory_gib: 69.7}
    critic_infer: {start_s: 31.45, time_s: 1.807, peak_memory_gib: 44.79}
    reference_infer: {start_s: 33.9, time_s: 7.945, peak_memory_gib: 70.41}
    actor_train: {start_s: 41.84, time_s: 38.08, peak_memory_gib: 67.62}
    critic_train: {start_s: 41.84, time_s: 45.82, peak_memory_gib: 74.71}
