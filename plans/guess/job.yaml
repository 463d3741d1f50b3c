# An agent learns to find a number from 1 to 7 in three guesses. Run make_model.py first; see docs/agents.md.
algorithm: {name: grpo, kl_coef: 0.0, entropy_coef: 0.05}
models: {actor: ./model}
environment: {class: game.py:Guess, max_turns: 3}
cluster: {device: cpu, devices_per_node: 1}
batch: {prompts: 7, samples_per_prompt: 16}
lengths: {prompt: 6, response: {mean: 12, max: 24}, turns: 2.5, observation: 5}
sampling: {stop: ["1", "2", "3", "4", "5", "6", "7"]}   # a guess ends the turn
data: secrets.jsonl
validation: {data: secrets.jsonl, before_training: true, samples_per_prompt: 16}
training: {steps: 300, learning_rate: 2.0e-3, schedule: linear}
