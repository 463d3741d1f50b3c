format: 1
job:
  format: 1
  algorithm: {name: remax, kl_coef: 0.0, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, loss_aggregation: token_mean,
    update_epochs: 1}
  models:
    actor:
      name: llama-2-13b
      shape: {family: llama, layers: 40, hidden: 5120, heads: 40, kv_heads: 40, head_dim: 128, ffn: 13824, vocab: 32000,
        tied_embeddings: false, gated_mlp: true}
    reward:
      name: llama-2-7b
      shape: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 32, head_dim: 128, ffn: 11008, vocab: 32000,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: a100, nodes: 3, devices_per_node: 8}
  batch: {prompts: 500, samples_per_prompt: 1, minibatches: 1}
  lengths: {prompt: 256, response: 768}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training: {learning_rate: 1.0e-06, critic_learning_rate: 1.0e-05, warmup_steps: 0, schedule: constant, weight_decay: 0.0,
    max_grad_norm: 1.0, seed: 0, dtype: bf16, staleness: 0, keep_checkpoints: 2}
  pin: {}
calls:
  actor_generate_greedy: {devices: 0-23, dp: 6, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 16.5}
  reward_infer_greedy: {devices: 0-23, dp: 24, tp: 1, pp: 1, micro_batch_tokens: 21504, recompute: none}
  actor_generate: {devices: 0-23, dp: 6, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 16.5}
  reward_infer: {devices: 0-23, dp: 24, tp: 1, pp: 1, micro_batch_tokens: 21504, recompute: none}
  actor_train:
    devices: 0-23
    dp: 12
    tp: 2
    pp: 1
    micro_batch_tokens: 4096
    recompute: none
    sequence_parallel: true
    offload: [gradients]
order: [actor_generate_greedy, reward_infer_greedy, actor_generate, reward_infer, actor_train]
predicted:
  step_s: 47.63
  fits: true
  peak_memory_gib: 75.89
  peak_tensor_gib: 67.7
  peak_host_memory_gib: 0.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 1024.0
  reallocation_s: 0.04541
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate_greedy: {start_s: 0.04541, time_s: 17.91, peak_memory_gib: 60.85}
    reward_infer_greedy: {start_s: 17.96, time_s: 1.312, peak_memory_gib: 45.45}
    actor_generate: {start_s: 19.27, time_s: 17.91, peak_memory_gib: 60.85}
    reward_infer: {start_s: 37.19, time_s: 1.312, peak_memory_gib: 38.91}
    actor_train: {start_s: 38.5, time_s: 9.134, peak_memory_gib: 75.89}
