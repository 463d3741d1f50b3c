format: 1
job:
  format: 1
  algorithm: {name: grpo, kl_coef: 0.001, kl_estimator: k3, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, loss_aggregation: token_mean, scale_advantages: true, importance_ratio: token, update_epochs: 1}
  models:
    actor:
      name: qwen3-30b-a3b
      shape:
        family: qwen3_moe
        layers: 48
        hidden: 2048
        heads: 32
        kv_heads: 4
        head_dim: 128
        ffn: 0
        vocab: 151936
        tied_embeddings: false
        gated_mlp: true
        experts: {count: 128, top_k: 8, ffn: 768, shared: 0, dense_layers: 0}
    reference:
      name: qwen3-30b-a3b
      shape:
        family: qwen3_moe
        layers: 48
        hidden: 2048
        heads: 32
        kv_heads: 4
        head_dim: 128
        ffn: 0
        vocab: 151936
        tied_embeddings: false
        gated_mlp: true
        experts: {count: 128, top_k: 8, ffn: 768, shared: 0, dense_layers: 0}
    reward:
      function: ../rewards.py:final_answer
      kwargs: {}
      weight: 1.0
      time_per_sample_s: 0.0
  cluster: {device: h100, nodes: 4, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 64, samples_per_prompt: 32, minibatches: 4}
  lengths:
    prompt: {max: 512, mean: 150.0, sigma: 0.8}
    response: {max: 3584, mean: 3200.0, sigma: 0.8}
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
  actor_generate: {devices: 0-31, dp: 32, tp: 1, pp: 1, ep: 8, micro_batch_tokens: 1024, recompute: none, kv_cache_gib: 18.9}
  reference_infer:
    devices: 0-31
    dp: 16
    tp: 1
    pp: 2
    stage_layers: [27, 21]
    micro_batch_tokens: 40960
    recompute: none
    offload: [weights]
  actor_train:
    devices: 0-31
    dp: 32
    tp: 1
    pp: 1
    ep: 8
    micro_batch_tokens: 4096
    recompute: none
    offload: [gradients]
order: [actor_generate, reference_infer, actor_train]
predicted:
  step_s: 107.2
  step_range_s: [78.83, 191.5]
  step_is_upper_bound: false
  doubts: [a runtime that has not been timed on this device, a mixture of experts, an assumed tail of lengths]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 4.206
  near_memory_limit: false
  models:
    actor: {parameters: 30532122624, active_parameters: 3353032704, trained_parameters: 30532122624, kv_bytes_per_token: 98304,
      state_bytes_per_sequence: 0}
    reference: {parameters: 30532122624, active_parameters: 3353032704, trained_parameters: 0, kv_bytes_per_token: 98304,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 74.89
  peak_tensor_gib: 63.66
  peak_host_memory_gib: 255.3
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.0
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.0, time_s: 69.4, peak_memory_gib: 48.65}
    reference_infer: {start_s: 70.07, time_s: 6.662, peak_memory_gib: 68.89}
    actor_train: {start_s: 76.74, time_s: 30.43, peak_memory_gib: 74.89}
