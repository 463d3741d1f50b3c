format: 1
job:
  format: 1
  algorithm: {name: grpo, kl_coef: 0.001, kl_estimator: k3, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, loss_aggregation: token_mean, scale_advantages: true, importance_ratio: token, update_epochs: 1}
  models:
    actor:
      name: qwen3-8b
      shape: {family: qwen3, layers: 36, hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn: 12288, vocab: 151936,
        tied_embeddings: false, gated_mlp: true}
    reward:
      function: ../rewards.py:final_answer
      kwargs: {}
      weight: 1.0
      time_per_sample_s: 0.0
  cluster: {device: h100, nodes: 1, devices_per_node: 2, memory_margin: 0.05, price_per_device_hour: 2.5}
  batch: {prompts: 64, samples_per_prompt: 8, minibatches: 2}
  lengths:
    prompt: {max: 1024, mean: 150.0, sigma: 0.8}
    response: {max: 8192, mean: 1500.0, sigma: 0.8}
  sampling:
    temperature: 1.0
    top_p: 1.0
    stop: []
  training:
    steps: 300
    learning_rate: 1.0e-06
    critic_learning_rate: 1.0e-05
    warmup_steps: 0
    schedule: constant
    weight_decay: 0.0
    adam_betas: [0.9, 0.999]
    adam_epsilon: 1.0e-08
    max_grad_norm: 1.0
    seed: 0
    lora: {rank: 32}
    staleness: 0
    checkpoint_every_minutes: 30.0
    keep_checkpoints: 2
    dtype: bf16
  pin: {}
calls:
  actor_generate:
    devices: 0-1
    dp: 1
    tp: 2
    pp: 1
    micro_batch_tokens: 8192
    recompute: none
    sequence_parallel: false
    offload: [weights]
    kv_cache_gib: 51.8
  reference_infer: {devices: 0-1, dp: 2, tp: 1, pp: 1, micro_batch_tokens: 73728, recompute: none}
  actor_train:
    devices: 0-1
    dp: 2
    tp: 1
    pp: 1
    micro_batch_tokens: 9216
    recompute: none
    offload: [weights, gradients, optimizer]
order: [actor_generate, reference_infer, actor_train]
predicted:
  step_s: 174.4
  step_range_s: [130.7, 279.9]
  step_is_upper_bound: false
  doubts: [a runtime that has not been timed on this device, an assumed tail of lengths]
  run_hours: 14.54
  run_cost: 72.68
  memory_headroom_gib: 11.29
  near_memory_limit: false
  models:
    actor: {parameters: 8190735360, active_parameters: 8190735360, trained_parameters: 87293952, kv_bytes_per_token: 147456,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 67.81
  peak_tensor_gib: 60.37
  peak_host_memory_gib: 31.81
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.005504
  basis: calibrated
  network_basis: calibrated
  calls:
    actor_generate: {start_s: 0.3289, time_s: 122.2, peak_memory_gib: 67.81}
    reference_infer: {start_s: 122.9, time_s: 13.59, peak_memory_gib: 30.65}
    actor_train: {start_s: 136.5, time_s: 37.95, peak_memory_gib: 66.94}
job_file: {path: ../grpo-8b-2-lora.yaml, as_read: '{"algorithm": "grpo", "models": {"actor": "qwen3-8b", "reward": "rewards.py:final_answer"},
    "cluster": {"device": "h100", "devices_per_node": 2, "price_per_device_hour": 2.5}, "batch": {"prompts": 64, "samples_per_prompt":
    8, "minibatches": 2}, "lengths": {"prompt": {"mean": 150, "max": 1024}, "response": {"mean": 1500, "max": 8192}},
    "training": {"steps": 300, "lora": {"rank": 32}}}'}
