# A mixture of experts with linear attention in three layers of four, very long responses, and dynamic sampling.
algorithm:
  name: dapo
  dynamic_sampling: {kept_share: 0.6}
models: {actor: qwen3.5-35b-a3b, reward: "rewards.py:final_answer"}
cluster: {device: h200, nodes: 8, devices_per_node: 8}
batch: {prompts: 256, samples_per_prompt: 16, minibatches: 8}
lengths:
  prompt: {mean: 300, max: 2048}
  response: {median: 6000, p99: 40000, max: 65536}
