"""Lists verl's releases, and how they differ beyond their keys and defaults, which are in keys/verl.csv."""

from typing import NamedTuple

from realplan.planner.frameworks.dialects.base import Release

RELEASES = (
    Release("0.1", "9fa2cfb4", is_supported=False),
    Release("0.2", "fb532783", is_supported=False),
    Release("0.3", "070ed6ac", is_supported=False),
    Release("0.4.0", "07584894"),
    Release("0.4.1", "8d9e350e"),
    Release("0.5", "8fdc4d3f"),
    Release("0.6.0", "ddd86f52"),
    Release("0.6.1", "d62da495"),
    Release("0.7.0", "f9c855f7"),
    Release("0.7.1", "bec9ef74"),
    Release("0.8", "7aed6b23"),
    Release("0.9", "483b8a00"),
    Release("0.10", "1dda039b"),
)
NAMES = tuple(release.name for release in RELEASES)


class Habit(NamedTuple):
    """Stands for a behaviour that the releases from `first` to `last` have."""

    first: str = NAMES[0]
    last: str = NAMES[-1]

    def is_of(self, release: Release) -> bool:
        return NAMES.index(self.first) <= NAMES.index(release.name) <= NAMES.index(self.last)


# A micro-batch is given for all devices together, and never for each.
GLOBAL_MICRO_BATCHES = Habit(last="0.1")
# The reference runs, and its KL term is part of the reward, without a key that asks for it.
REFERENCE_ALWAYS_RUNS = Habit(last="0.3")
# The rollout engine sleeps whatever free_cache_engine says, and CUDA graphs need that key off.
ROLLOUT_ALWAYS_SLEEPS = Habit(last="0.4.1")
# Megatron recomputes as the model's enable_gradient_checkpointing and gradient_checkpointing_kwargs say.
CHECKPOINTING_KWARGS = Habit("0.4.0", "0.4.1")
# FSDP can train LoRA adapters.
FSDP_LORA = Habit("0.4.0")
# Multi-turn rollouts need GRPO, and a file of tools or interactions.
TURNS_NEED_GRPO = Habit("0.4.0", "0.4.1")
# The critic's override_transformer_config refers to the actor's.
CRITIC_SHARES_OVERRIDES = Habit(last="0.5")
# The batch is held to the devices under a budget of tokens too.
ALWAYS_CHECKS_BATCH = Habit(last="0.5")
# Sections become dataclasses, which refuse a key that was added with a plus.
BUILDS_DATACLASSES = Habit("0.6.0")
# A key names the agent loop. Before that, only a column of the data did.
CHOOSES_AGENT_LOOP = Habit("0.6.0")
# A sleeping vLLM drops its weights, unless it is told that only adapters will come.
SLEEP_DROPS_WEIGHTS = Habit("0.6.0")
# vLLM is given the next rank that it has, and its server takes adapters too.
ROUNDS_LORA_RANK = Habit("0.6.1")
# FSDP can start from the adapters in a peft folder.
LOADS_ADAPTERS = Habit("0.6.1")
# Megatron packs its micro-batches whatever use_remove_padding says.
MEGATRON_ALWAYS_PACKS = Habit(last="0.6.1")
# The rollout engine can run inside the workers. Its context is a prompt and a response, which a prefill must hold.
IN_PROCESS_ROLLOUT = Habit(last="0.6.1")
# The rollout engine's context is the model's positions, whatever max_model_len says.
IGNORES_MAX_MODEL_LEN = Habit("0.7.0", "0.7.0")
# The reward model can be a worker like the reference. Otherwise it is a server.
REWARD_WORKER = Habit(last="0.7.0")
# Models run in the engine workers if use_legacy_worker_impl is `disable`, and later always.
MAY_USE_ENGINE_WORKERS = Habit("0.7.0")
# The rollout engine can be given the weights in FP8.
FP8_ROLLOUTS = Habit("0.7.0")
MEGATRON_LORA = Habit("0.7.0")
# In the older workers, the actor without its adapters goes by the reference's budget, and not by its own.
BASE_HAS_ITS_OWN_BUDGET = Habit("0.7.0")
# lora.merge says what the rollout is sent. Before that Megatron always merged, and loaded a reference of its own.
CHOOSES_MERGING = Habit("0.7.1")
# The asynchronous recipes have moved into verl itself.
EXPERIMENTAL_PACKAGE = Habit("0.7.1")
# The fully asynchronous trainer no longer waits for running requests before a sync.
SYNC_ABORTS_REQUESTS = Habit("0.7.1")
ONLY_ENGINE_WORKERS = Habit("0.8")
SGLANG_TAKES_ADAPTERS = Habit("0.8")
SGLANG_TAKES_MEGATRONS_ADAPTERS = Habit("0.10")
# main_ppo lists the older reward_model section, but no longer reads it.
IGNORES_OLDER_REWARD_KEYS = Habit("0.9")
# The V1 trainer is main_ppo's, and can be asynchronous.
V1_TRAINER = Habit("0.9")
