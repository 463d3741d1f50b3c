# Responses of 131,072 tokens: the case for context parallelism. To run it, give the model's config YaRN's scaling.
algorithm: grpo
models: {actor: qwen3-32b, reward: "rewards.py:final_answer"}
cluster: {device: h100, nodes: 8, devices_per_node: 8}
batch: {prompts: 16, samples_per_prompt: 8, minibatches: 4}
lengths: {prompt: 1024, response: 131072}
