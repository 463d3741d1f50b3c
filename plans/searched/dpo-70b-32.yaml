format: 1
job:
  format: 1
  algorithm: {name: dpo, beta: 0.1}
  models:
    actor:
      name: llama-3-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
    reference:
      name: llama-3-70b
      shape: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, head_dim: 128, ffn: 28672, vocab: 128256,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: a100, nodes: 4, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 256, samples_per_prompt: 1, minibatches: 1}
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
  reference_infer:
    devices: 0-31
    dp: 8
    tp: 1
    pp: 4
    stage_layers: [20, 20, 20, 20]
    micro_batch_tokens: 2048
    recompute: none
    offload: [weights]
  actor_train:
    devices: 0-31
    dp: 1
    tp: 4
    pp: 8
    stage_layers: [10, 10, 10, 10, 10, 10, 10, 10]
    micro_batch_tokens: 4096
    recompute: none
    sequence_parallel: true
    offload: [gradients]
order: [reference_infer, actor_train]
predicted:
  step_s: 99.68
  step_range_s: [78.55, 154.2]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 5.04
  near_memory_limit: false
  models:
    reference: {parameters: 70553706496, active_parameters: 70553706496, trained_parameters: 0, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
    actor: {parameters: 70553706496, active_parameters: 70553706496, trained_parameters: 70553706496, kv_bytes_per_token: 327680,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 74.06
  peak_tensor_gib: 65.74
  peak_host_memory_gib: 270.7
  memory_limit_gib: 79.1
  host_memory_limit_gib: 1024.0
  reallocation_s: 0.0
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    reference_infer: {start_s: 1.419, time_s: 21.29, peak_memory_gib: 74.06}
    actor_train: {start_s: 22.71, time_s: 76.97, peak_memory_gib: 69.81}
