format: 1
job:
  format: 1
  algorithm:
    name: dapo
    kl_coef: 0.0
    kl_estimator: k3
    clip_low: 0.2
    clip_high: 0.28
    entropy_coef: 0.0
    mask_truncated: true
    dynamic_sampling: {kept_share: 0.6, max_rounds: 10}
    policy_loss: clipped
    loss_aggregation: token_mean
    scale_advantages: true
    importance_ratio: token
    update_epochs: 1
  models:
    actor:
      name: qwen3.5-35b-a3b
      shape:
        family: qwen3_5_moe_text
        layers: 40
        hidden: 2048
        heads: 16
        kv_heads: 2
        head_dim: 256
        ffn: 0
        vocab: 248320
        tied_embeddings: false
        gated_mlp: true
        experts: {count: 256, top_k: 8, ffn: 512, shared: 1, dense_layers: 0}
        recurrence: {key_heads: 16, value_heads: 32, key_dim: 128, value_dim: 128, conv_kernel: 4}
        layer_pattern: RRRA
      towers: [vision]
    reward:
      function: ../rewards.py:final_answer
      kwargs: {}
      weight: 1.0
      time_per_sample_s: 0.0
  cluster: {device: h200, nodes: 8, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 256, samples_per_prompt: 16, minibatches: 8}
  lengths:
    prompt: {max: 2048, mean: 300.0, sigma: 0.8}
    response: {max: 65536, median: 6000.0, p99: 40000.0}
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
  actor_generate: {devices: 0-63, dp: 64, tp: 1, pp: 1, ep: 8, micro_batch_tokens: 8192, recompute: none, kv_cache_gib: 26.1}
  actor_train:
    devices: 0-63
    dp: 4
    tp: 1
    pp: 2
    ep: 8
    cp: 8
    stage_layers: [23, 17]
    micro_batch_tokens: 67584
    recompute: none
order: [actor_generate, actor_train]
predicted:
  step_s: 974.0
  step_range_s: [716.5, 1740.0]
  step_is_upper_bound: false
  doubts: [a runtime that has not been timed on this device, a mixture of experts, an assumed tail of lengths]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 43.15
  near_memory_limit: false
  models:
    actor: {parameters: 34660610688, active_parameters: 3454988928, trained_parameters: 34660610688, kv_bytes_per_token: 20480,
      state_bytes_per_sequence: 64880640}
  rollouts: {acceptance: null, kept_share: 0.6, groups_started: 469.4, rounds: 1.007, stale_token_share: null, mean_age: null,
    max_age: null, turns: null, observation: null, trained_tokens: null, wait_s: null, longest_wait_s: null}
  fits: true
  peak_memory_gib: 95.85
  peak_tensor_gib: 76.36
  peak_host_memory_gib: 2.261
  memory_limit_gib: 139.0
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.3632
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.3632, time_s: 888.2, peak_memory_gib: 85.93}
    actor_train: {start_s: 888.6, time_s: 85.43, peak_memory_gib: 95.85}
job_file: {path: ../dapo-hybrid-moe-64.yaml, as_read: '{"algorithm": {"name": "dapo", "dynamic_sampling": {"kept_share":
    0.6}}, "models": {"actor": "qwen3.5-35b-a3b", "reward": "rewards.py:final_answer"}, "cluster": {"device": "h200",
    "nodes": 8, "devices_per_node": 8}, "batch": {"prompts": 256, "samples_per_prompt": 16, "minibatches": 8}, "lengths":
    {"prompt": {"mean": 300, "max": 2048}, "response": {"median": 6000, "p99": 40000, "max": 65536}}}'}
