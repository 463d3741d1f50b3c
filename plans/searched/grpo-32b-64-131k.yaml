format: 1
job:
  format: 1
  algorithm: {name: grpo, kl_coef: 0.001, kl_estimator: k3, clip_low: 0.2, clip_high: 0.2, entropy_coef: 0.0, mask_truncated: false,
    policy_loss: clipped, loss_aggregation: token_mean, scale_advantages: true, importance_ratio: token, update_epochs: 1}
  models:
    actor:
      name: qwen3-32b
      shape: {family: qwen3, layers: 64, hidden: 5120, heads: 64, kv_heads: 8, head_dim: 128, ffn: 25600, vocab: 151936,
        tied_embeddings: false, gated_mlp: true}
    reward:
      function: ../rewards.py:final_answer
      kwargs: {}
      weight: 1.0
      time_per_sample_s: 0.0
    reference:
      name: qwen3-32b
      shape: {family: qwen3, layers: 64, hidden: 5120, heads: 64, kv_heads: 8, head_dim: 128, ffn: 25600, vocab: 151936,
        tied_embeddings: false, gated_mlp: true}
  cluster: {device: h100, nodes: 8, devices_per_node: 8, memory_margin: 0.05}
  batch: {prompts: 16, samples_per_prompt: 8, minibatches: 4}
  lengths: {prompt: 1024, response: 131072}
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
  actor_generate: {devices: 0-63, dp: 8, tp: 8, pp: 1, micro_batch_tokens: 2048, recompute: none, sequence_parallel: false,
    kv_cache_gib: 32.1}
  reference_infer:
    devices: 0-63
    dp: 32
    tp: 2
    pp: 1
    micro_batch_tokens: 132096
    recompute: none
    sequence_parallel: false
    offload: [weights]
  actor_train:
    devices: 0-63
    dp: 1
    tp: 8
    pp: 1
    cp: 8
    micro_batch_tokens: 132096
    recompute: none
    sequence_parallel: true
    offload: [gradients]
order: [actor_generate, reference_infer, actor_train]
predicted:
  step_s: 5762.0
  step_range_s: [2769.0, 8914.0]
  step_is_upper_bound: true
  doubts: [a runtime that has not been timed on this device, responses taken at their cap]
  run_hours: null
  run_cost: null
  memory_headroom_gib: 4.936
  near_memory_limit: false
  models:
    actor: {parameters: 32762123264, active_parameters: 32762123264, trained_parameters: 32762123264, kv_bytes_per_token: 262144,
      state_bytes_per_sequence: 0}
    reference: {parameters: 32762123264, active_parameters: 32762123264, trained_parameters: 0, kv_bytes_per_token: 262144,
      state_bytes_per_sequence: 0}
  rollouts: null
  fits: true
  peak_memory_gib: 74.16
  peak_tensor_gib: 65.65
  peak_host_memory_gib: 244.1
  memory_limit_gib: 79.1
  host_memory_limit_gib: 2048.0
  reallocation_s: 0.005425
  basis: calibrated
  network_basis: calibrated inside nodes, datasheet between them
  calls:
    actor_generate: {start_s: 0.005425, time_s: 4612.0, peak_memory_gib: 60.78}
    reference_infer: {start_s: 4613.0, time_s: 238.0, peak_memory_gib: 72.67}
    actor_train: {start_s: 4851.0, time_s: 911.7, peak_memory_gib: 74.16}
job_file: {path: ../grpo-32b-64-131k.yaml, as_read: '{"algorithm": "grpo", "models": {"actor": "qwen3-32b", "reward":
    "rewards.py:final_answer"}, "cluster": {"device": "h100", "nodes": 8, "devices_per_node": 8}, "batch": {"prompts":
    16, "samples_per_prompt": 8, "minibatches": 4}, "lengths": {"prompt": 1024, "response": 131072}}'}
