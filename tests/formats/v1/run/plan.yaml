format: 1
job:
  format: 1
  algorithm: {name: ppo, kl_coef: 0.05, kl_estimator: k1, clip_low: 0.2, clip_high: 0.2, value_clip: 0.5, loss_aggregation: token_mean,
    gamma: 1.0, gae_lambda: 0.95, update_epochs: 1}
  models:
    actor:
      path: ../model
      shape: {family: llama, layers: 2, hidden: 16, heads: 4, kv_heads: 2, head_dim: 4, ffn: 16, vocab: 61, tied_embeddings: true,
        gated_mlp: true}
    critic:
      path: ../model
      shape: {family: llama, layers: 2, hidden: 16, heads: 4, kv_heads: 2, head_dim: 4, ffn: 16, vocab: 61, tied_embeddings: true,
        gated_mlp: true}
    reference:
      path: ../model
      shape: {family: llama, layers: 2, hidden: 16, heads: 4, kv_heads: 2, head_dim: 4, ffn: 16, vocab: 61, tied_embeddings: true,
        gated_mlp: true}
    reward:
      function: ../rewards.py:even_share
      kwargs: {}
      time_per_sample_s: 0.0
  cluster: {device: cpu, nodes: 1, devices_per_node: 2}
  batch: {prompts: 5, samples_per_prompt: 1, minibatches: 2}
  lengths: {prompt: 8, response: 10}
  data:
    path: ../prompts.jsonl
    as_messages: false
    chat_template_kwargs: {}
    overlong: drop
  sampling:
    temperature: 0.9
    top_p: 1.0
    stop: [w1, w2, 4, 5]
  training: {steps: 4, learning_rate: 0.001, critic_learning_rate: 0.001, warmup_steps: 0, schedule: cosine, weight_decay: 0.0,
    max_grad_norm: 1.0, seed: 3, dtype: fp32, staleness: 1, keep_checkpoints: 2}
  pin:
    actor_train: {devices: 0-1, tp: 2}
    critic_train: {devices: 0-1, pp: 2}
profile: ../profile.json
profile_digest: 144729a21ad08a10
calls:
  actor_generate: {devices: '1', dp: 1, tp: 1, pp: 1, micro_batch_tokens: 40, recompute: none, kv_cache_gib: 1.02e-05}
  reference_infer: {devices: '0', dp: 1, tp: 1, pp: 1, micro_batch_tokens: 90, recompute: none}
  critic_infer: {devices: '0', dp: 1, tp: 1, pp: 1, micro_batch_tokens: 90, recompute: none}
  actor_infer: {devices: '1', dp: 1, tp: 1, pp: 1, micro_batch_tokens: 90, recompute: none}
  actor_train: {devices: 0-1, dp: 1, tp: 2, pp: 1, micro_batch_tokens: 54, recompute: none, sequence_parallel: true}
  critic_train:
    devices: 0-1
    dp: 1
    tp: 1
    pp: 2
    stage_layers: [1, 1]
    micro_batch_tokens: 54
    recompute: none
order: [actor_generate, reference_infer, critic_infer, actor_infer, actor_train, critic_train]
predicted:
  step_s: 0.5067
  fits: true
  peak_memory_gib: 0.1252
  peak_tensor_gib: 0.0001652
  peak_host_memory_gib: 0.0
  memory_limit_gib: 8.827
  host_memory_limit_gib: 23.54
  reallocation_s: 0.004347
  basis: profiled
  network_basis: profiled
  calls:
    actor_generate: {start_s: 0.01298, time_s: 0.1261, peak_memory_gib: 0.1251}
    reference_infer: {start_s: 0.01298, time_s: 0.01904, peak_memory_gib: 0.1252}
    critic_infer: {start_s: 0.1412, time_s: 0.02012, peak_memory_gib: 0.1252}
    actor_infer: {start_s: 0.1412, time_s: 0.01904, peak_memory_gib: 0.1252}
    actor_train: {start_s: 0.1679, time_s: 0.2318, peak_memory_gib: 0.1252}
    critic_train: {start_s: 0.404, time_s: 0.1027, peak_memory_gib: 0.1252}
