format: 1
job:
  format: 1
  algorithm: {name: grpo, kl_coef: 0.0, kl_estimator: k3, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, loss_aggregation: token_mean, scale_advantages: true, importance_ratio: token, update_epochs: 1}
  models:
    actor:
      name: qwen2.5-7b
      shape: {family: qwen2, layers: 28, hidden: 3584, heads: 28, kv_heads: 4, head_dim: 128, ffn: 18944, vocab: 152064,
        tied_embeddings: false, gated_mlp: true}
    reward:
      function: ../rewards.py:final_answer
      kwargs: {}
      weight: 1.0
      time_per_sample_s: 0.0
  cluster: {device: h100, nodes: 8, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 512, samples_per_prompt: 16, minibatches: 16}
  lengths:
    prompt: {max: 2048, mean: 150.0, sigma: 0.8}
    response: {max: 28672, median: 800.0, p99: 12600.0}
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
  actor_generate: {devices: 0-63, dp: 16, tp: 4, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 11.2}
  actor_train:
    devices: 0-63
    dp: 8
    tp: 4
    pp: 2
    stage_layers: [15, 13]
    micro_batch_tokens: 30720
    recompute: none
    sequence_parallel: true
order: [actor_generate, actor_train]
predicted:
  step_s: 231.9
  step_range_s: [173.8, 372.0]
  step_is_upper_bound: false
  doubts: [a runtime that has not been timed on this device, an assumed tail of lengths]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 30.42
  near_memory_limit: false
  models:
    actor: {parameters: 7615616512, active_parameters: 7615616512, trained_parameters: 7615616512, kv_bytes_per_token: 57344,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 48.68
  peak_tensor_gib: 42.26
  peak_host_memory_gib: 0.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.1074
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.1074, time_s: 189.1, peak_memory_gib: 27.26}
    actor_train: {start_s: 189.2, time_s: 42.65, peak_memory_gib: 48.68}
