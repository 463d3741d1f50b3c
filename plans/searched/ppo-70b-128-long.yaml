format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, value_clip: 0.5, loss_aggregation: token_mean,
    gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      name: llama-3.1-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    critic:
      name: llama-3.1-8b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn: 14336, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: llama-3.1-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 16, devices_per_node: 8}
  batch: {prompts: 1024, samples_per_prompt: 1, minibatches: 8}
  lengths: {prompt: 1024, response: 7168}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training: {learning_rate: 1.0e-06, critic_learning_rate: 1.0e-05, warmup_steps: 0, schedule: constant, weight_decay: 0.0,
    max_grad_norm: 1.0, seed: 0, dtype: bf16, staleness: 0, keep_checkpoints: 2}
  pin: {}
calls:
  actor_generate: {devices: 0-127, dp: 16, tp: 8, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 20.1}
  critic_infer: {devices: 0-23, dp: 24, tp: 1, pp: 1, micro_batch_tokens: 65536, recompute: none}
  reference_infer:
    devices: 24-127
    dp: 26
    tp: 1
    pp: 4
    stage_layers: [21, 21, 21, 17]
    micro_batch_tokens: 8192
    recompute: none
    offload: [weights]
  reward_infer:
    devices: 0-23
    dp: 24
    tp: 1
    pp: 1
    micro_batch_tokens: 65536
    recompute: none
    offload: [weights]
  critic_train:
    devices: 0-15
    dp: 16
    tp: 1
    pp: 1
    micro_batch_tokens: 32768
    recompute: full
    offload: [gradients]
  actor_train:
    devices: 16-127
    dp: 4
    tp: 4
    pp: 7
    stage_layers: [12, 12, 12, 12, 12, 12, 8]
    micro_batch_tokens: 8192
    recompute: none
    sequence_parallel: true
order: [actor_generate, critic_infer, reference_infer, reward_infer, critic_train, actor_train]
predicted:
  step_s: 296.6
  fits: true
  peak_memory_gib: 77.39
  peak_tensor_gib: 68.64
  peak_host_memory_gib: 283.4
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 1.197
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.5671, time_s: 170.8, peak_memory_gib: 69.38}
    critic_infer: {start_s: 172.0, time_s: 13.09, peak_memory_gib: 53.99}
    reference_infer: {start_s: 172.2, time_s: 26.32, peak_memory_gib: 69.67}
    reward_infer: {start_s: 185.4, time_s: 13.09, peak_memory_gib: 53.99}
    critic_train: {start_s: 198.5, time_s: 83.19, peak_memory_gib: 69.77}
    actor_train: {start_s: 198.5, time_s: 98.12, peak_memory_gib: 77.39}
