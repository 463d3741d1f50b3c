algorithm: ppo
models: {actor: ./model, reward: 'rewards.py:even_share'}
cluster: {device: cpu, devices_per_node: 2}
batch: {prompts: 5, minibatches: 2}
lengths: {prompt: 8, response: 10}
data: prompts.jsonl
sampling: {temperature: 0.9, stop: [w1, w2, 4, 5]}
training: {steps: 4, learning_rate: 1.0e-3, critic_learning_rate: 1.0e-3, schedule: cosine, seed: 3, staleness: 1}
pin:
  actor_train: {devices: 0-1, tp: 2}
  critic_train: {devices: 0-1, pp: 2}
