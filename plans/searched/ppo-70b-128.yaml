format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, value_clip: 0.5, loss_aggregation: token_mean,
    gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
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
  cluster: {device: h100, nodes: 16, devices_per_node: 8}
  batch: {prompts: 4096, samples_per_prompt: 1, minibatches: 8}
  lengths: {prompt: 1024, response: 1024}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training: {learning_rate: 1.0e-06, critic_learning_rate: 1.0e-05, warmup_steps: 0, schedule: constant, weight_decay: 0.0,
    max_grad_norm: 1.0, seed: 0, dtype: bf16, staleness: 0, keep_checkpoints: 2}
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
  critic_infer: {devices: 0-127, dp: 128, tp: 1, pp: 1, micro_batch_tokens: 65536, recompute: none}
  reference_infer:
    devices: 0-127
    dp: 32
    tp: 1
    pp: 4
    stage_layers: [20, 20, 20, 20]
    micro_batch_tokens: 2048
    recompute: none
    offload: [weights]
  actor_train:
    devices: 0-127
    dp: 8
    tp: 4
    pp: 4
    stage_layers: [20, 20, 20, 20]
    micro_batch_tokens: 4096
    recompute: none
    sequence_parallel: true
    offload: [gradients, optimizer]
  critic_train:
    devices: 0-127
    dp: 4
    tp: 2
    pp: 16
    stage_layers: [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2]
    micro_batch_tokens: 4096
    recompute: none
    sequence_parallel: true
    offload: [gradients, optimizer]
    fuse_with: actor_train
    fused_memory_factor: 1.57
order: [actor_generate, reward_infer, critic_infer, reference_infer, actor_train, critic_train]
predicted:
  step_s: 140.8
  fits: true
  peak_memory_gib: 79.07
  peak_tensor_gib: 69.26
  peak_host_memory_gib: 444.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 1.419
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.9952, time_s: 43.36, peak_memory_gib: 72.85}
    reward_infer: {start_s: 44.66, time_s: 1.842, peak_memory_gib: 54.83}
    critic_infer: {start_s: 46.5, time_s: 1.842, peak_memory_gib: 39.73}
    reference_infer: {start_s: 49.06, time_s: 16.85, peak_memory_gib: 51.55}
    actor_train: {start_s: 66.07, time_s: 74.57, peak_memory_gib: 79.07}
    critic_train: {start_s: 66.07, time_s: 74.57, peak_memory_gib: 79.07}
