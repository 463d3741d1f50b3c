"""The dataflow of each algorithm. Nothing else in the planner knows an algorithm's name."""

from dataclasses import replace

from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.dataflow import Call, Dataflow, Key

TOKENS = Key("tokens", "sequence")
LOGPROBS = Key("logprobs", "response")
REFERENCE_LOGPROBS = Key("reference_logprobs", "response")
VALUES = Key("values", "response")
REWARD = Key("reward", "sample")
GREEDY_TOKENS = Key("greedy_tokens", "sequence")
GREEDY_REWARD = Key("greedy_reward", "sample")


def dataflow_of(algorithm: Algorithm, prompts: int, samples_per_prompt: int, reward_is_function: bool) -> Dataflow:
    samples = prompts * (2 if algorithm.name == "dpo" else samples_per_prompt)
    generate = Call("actor_generate", "actor", "generate", samples, (), (TOKENS, LOGPROBS))
    greedy = Call("actor_generate_greedy", "actor", "generate", prompts, (), (GREEDY_TOKENS,), greedy=True)
    reference = Call("reference_infer", "reference", "infer", samples, (TOKENS,), (REFERENCE_LOGPROBS,))
    critic = Call("critic_infer", "critic", "infer", samples, (TOKENS,), (VALUES,))

    def rewarded(source: Call, reward: Key, name: str) -> list[Call]:
        if reward_is_function:
            return [replace(source, outputs=(*source.outputs, reward), scored=reward)]
        return [source, Call(name, "reward", "infer", source.sequences, source.outputs[:1], (reward,))]

    def train(model: str, loss: str, *inputs: Key) -> Call:
        return Call(f"{model}_train", model, "train", samples, (TOKENS, *inputs), loss=loss)

    rollout = rewarded(generate, REWARD, "reward_infer")
    experience = [LOGPROBS, REWARD]
    if algorithm.kl_coef:
        rollout.append(reference)
        experience.append(REFERENCE_LOGPROBS)

    calls = {
        "ppo": [
            *rollout,
            critic,
            train("actor", "ppo_policy", *experience, VALUES),
            train("critic", "ppo_value", *experience, VALUES),
        ],
        "grpo": [*rollout, train("actor", "grpo", *experience)],
        "rloo": [*rollout, train("actor", "rloo", *experience)],
        "remax": [
            *rollout,
            *rewarded(greedy, GREEDY_REWARD, "reward_infer_greedy"),
            train("actor", "remax", *experience, GREEDY_REWARD),
        ],
        "dpo": [reference, train("actor", "dpo", REFERENCE_LOGPROBS)],
        "sft": [train("actor", "sft")],
        "generate": rollout[:1] if reward_is_function else [generate],
    }
    return Dataflow(tuple(calls[algorithm.name]))
