format: 1
job:
  format: 1
  algorithm: {name: grpo, kl_coef: 0.0, kl_estimator: k3, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, loss_aggregation: token_mean, scale_advantages: true, importance_ratio: token, update_epochs: 1}
  models:
    actor:
      name: qwen3-14b
      shape: {family: qwen3, layers: 40, hidden: 5120, heads: 40, kv_heads: 8, head_dim: 128, ffn: 17408, vocab: 151936,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 4, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 64, samples_per_prompt: 8, minibatches: 2}
  lengths:
    prompt: {max: 4096, mean: 2000.0, sigma: 0.8}
    response: {max: 32768, mean: 12000.0, sigma: 0.8}
    turns: 12.0
    observation: 600.0
  environment: {class: '../sandbox.py:Repository', max_turns: 32, timeout_s: 300.0, concurrency: 256, time_per_turn_s: 2.0}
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
    staleness: 0
    checkpoint_every_minutes: 30.0
    keep_checkpoints: 2
    dtype: bf16
  pin: {}
calls:
  actor_generate: {devices: 0-31, dp: 4, tp: 8, pp: 1, micro_batch_tokens: 8192, recompute: none, sequence_parallel: false,
    kv_cache_gib: 14.8}
  actor_train:
    devices: 0-31
    dp: 2
    tp: 2
    pp: 2
    cp: 4
    stage_layers: [21, 19]
    micro_batch_tokens: 36864
    recompute: none
    sequence_parallel: true
order: [actor_generate, actor_train]
predicted:
  step_s: 314.1
  step_range_s: [225.6, 529.8]
  step_is_upper_bound: false
  doubts: [a runtime that has not been timed on this device, an assumed tail of lengths, an assumed time of the environment's
      answers]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 6.706
  near_memory_limit: false
  models:
    actor: {parameters: 14768307200, active_parameters: 14768307200, trained_parameters: 14768307200, kv_bytes_per_token: 163840,
      state_bytes_per_sequence: 0}
  rollouts: {acceptance: null, kept_share: null, groups_started: null, rounds: null, stale_token_share: null, mean_age: null,
    max_age: null, turns: 12.0, observation: 600.0, trained_tokens: 5400.0, wait_s: 24.0, longest_wait_s: 75.86}
  fits: true
  peak_memory_gib: 72.39
  peak_tensor_gib: 62.55
  peak_host_memory_gib: 0.0
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.1042
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.1042, time_s: 234.9, peak_memory_gib: 54.31}
    actor_train: {start_s: 235.0, time_s: 79.06, peak_memory_gib: 72.39}
job_file: {path: ../agent-14b-32.yaml, as_read: '{"algorithm": {"name": "grpo", "kl_coef": 0.0}, "models": {"actor": "qwen3-14b"},
    "environment": {"class": "sandbox.py:Repository", "max_turns": 32, "time_per_turn_s": 2.0}, "cluster": {"device":
    "h100", "nodes": 4, "devices_per_node": 8}, "batch": {"prompts": 64, "samples_per_prompt": 8, "minibatches": 2}, "lengths":
    {"prompt": {"mean": 2000, "max": 4096}, "response": {"mean": 12000, "max": 32768}, "turns": 12, "observation": 600}}'}
