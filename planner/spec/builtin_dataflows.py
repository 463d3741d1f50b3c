"""Defines the calls and keys of each built-in algorithm."""

from dataclasses import replace

from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.custom_dataflows import declared_calls
from realplan.planner.spec.dataflow import TOKENS, Call, Dataflow, Key
from realplan.planner.spec.models import Models

LOGPROBS = Key("logprobs", "response")
REFERENCE_LOGPROBS = Key("reference_logprobs", "response")
VALUES = Key("values", "response")
REWARD = Key("reward", "sample")
GREEDY_TOKENS = Key("greedy_tokens", "sequence")
GREEDY_REWARD = Key("greedy_reward", "sample")


def dataflow_of(
    algorithm: Algorithm, models: Models, prompts: int, samples_per_prompt: int, environment_rewards: bool = False
) -> Dataflow:
    """Return the calls. An environment that gives rewards needs no `models.reward`, and then no call scores."""
    is_scored_in_place = bool(models.reward_functions) or (environment_rewards and models.reward is None)
    if algorithm.calls:
        calls = declared_calls(algorithm.calls, models.names, prompts * samples_per_prompt)
    else:
        has_reward = models.reward is not None or environment_rewards
        calls = _built_in_calls(algorithm, prompts, samples_per_prompt, has_reward)
    return Dataflow(tuple(_scored_in_place(calls) if is_scored_in_place else calls))


def _built_in_calls(algorithm: Algorithm, prompts: int, samples_per_prompt: int, has_reward: bool) -> list[Call]:
    samples = prompts * (2 if algorithm.name == "dpo" else samples_per_prompt)
    generate = Call("actor_generate", "actor", "generate", samples, (), (TOKENS, LOGPROBS))
    reward = Call("reward_infer", "reward", "infer", samples, (TOKENS,), (REWARD,))
    reference = Call("reference_infer", "reference", "infer", samples, (TOKENS,), (REFERENCE_LOGPROBS,))
    critic = Call("critic_infer", "critic", "infer", samples, (TOKENS,), (VALUES,))
    greedy = Call("actor_generate_greedy", "actor", "generate", prompts, (), (GREEDY_TOKENS,), greedy=True)
    greedy_reward = Call("reward_infer_greedy", "reward", "infer", prompts, (GREEDY_TOKENS,), (GREEDY_REWARD,))

    def train(model: str, loss: str, *inputs: Key) -> Call:
        return Call(f"{model}_train", model, "train", samples, (TOKENS, *inputs), loss=loss)

    rollout, experience = [generate, reward], [LOGPROBS, REWARD]
    if algorithm.kl_coef:
        rollout.append(reference)
        experience.append(REFERENCE_LOGPROBS)

    return {
        "ppo": [
            *rollout,
            critic,
            train("actor", "ppo_policy", *experience, VALUES),
            train("critic", "ppo_value", *experience, VALUES),
        ],
        "grpo": [*rollout, train("actor", "grpo", *experience)],
        "rloo": [*rollout, train("actor", "rloo", *experience)],
        "remax": [*rollout, greedy, greedy_reward, train("actor", "remax", *experience, GREEDY_REWARD)],
        "dpo": [reference, replace(train("actor", "dpo", REFERENCE_LOGPROBS), together=2)],
        "sft": [train("actor", "sft")],
        "generate": [generate, reward] if has_reward else [generate],
    }[algorithm.base]


def _scored_in_place(calls: list[Call]) -> list[Call]:
    """Replace the reward's calls by a reward function, which fills one more output of the call that generates."""
    kept = {call.name: call for call in calls if call.model != "reward"}
    for scorer in (call for call in calls if call.model == "reward"):
        source = next((call for call in kept.values() if scorer.tokens in call.outputs), None)
        if source is None or source.scored:
            raise ValueError(f"algorithm.calls.{scorer.name}: a reward function scores generated tokens, and once only")
        kept[source.name] = replace(source, outputs=source.outputs + scorer.outputs, scored=scorer.outputs[0])
    return list(kept.values())
