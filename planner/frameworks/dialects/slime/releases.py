"""Lists slime's releases, and what each changed apart from its flags and their defaults."""

from dataclasses import dataclass

from realplan.planner.frameworks.dialects.base import Release
from realplan.planner.frameworks.dialects.flags import history


@dataclass(frozen=True)
class SlimeRelease(Release):
    # SGLang's flags have a parser of their own, which takes abbreviations. Each parser passes over the other's flags.
    ignores_unknown: bool = False
    # Samples that fill no further update are dropped. Before that, they were an error.
    drops_the_rest: bool = False
    # Without a context length, a prompt is capped one short of a response.
    caps_prompts_by_response: bool = False
    # The critic takes turns with the actor on its GPUs. Before that, it had its own.
    critic_takes_turns: bool = False
    # With one update a step, the training pass gives the old log-probabilities too.
    reuses_logprobs: bool = False
    # Under --colocate, --rollout-num-gpus still counts.
    sizes_colocated_rollout: bool = False
    # Its Megatron lets TP exceed the KV heads.
    repeats_kv_heads: bool = False
    checks_saving: bool = False
    checks_stage_ends: bool = False
    checks_expert_width: bool = False
    checks_temperature: bool = False


RELEASES = history(
    SlimeRelease("0.1", "261ecee7"),
    ("0.2.0", "91acef0f", {"checks_saving": True}),
    ("0.2.1", "0934a0e2", {"caps_prompts_by_response": True}),
    ("0.2.2", "2418a784", {"caps_prompts_by_response": False, "drops_the_rest": True, "checks_stage_ends": True}),
    ("0.2.3", "6195417d", {"ignores_unknown": True}),
    ("0.2.4", "bd217a63", {}),
    (
        "0.3.0",
        "bf14dc21",
        {"critic_takes_turns": True, "reuses_logprobs": True, "repeats_kv_heads": True, "checks_expert_width": True},
    ),
    ("0.3.1", "a6272da0", {"sizes_colocated_rollout": True}),
    ("0.3.2.dev", "624b824a", {"checks_temperature": True}),
)
