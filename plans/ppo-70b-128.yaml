# PPO of a 70B actor with an 8B critic and reward model, on 16 nodes of 8 H100s.
algorithm: ppo
models:
  actor: llama-3-70b
  critic: llama-3-8b
cluster: {device: h100, nodes: 16, devices_per_node: 8}
batch: {prompts: 4096, minibatches: 8}
lengths: {prompt: 1024, response: 1024}
