"""Says which trainer, engine and workers a config selects in one release, and so which of two keys holds."""

import re
from dataclasses import dataclass
from functools import cached_property

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.base import PROGRAM, Release
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    BRIDGE_LORA,
    BUDGETS,
    CRITIC_INFER_TOKENS,
    DEGREES,
    FSDP,
    GRAPH_SIZES,
    MEGATRON,
    MODE,
    PEFT_LORA,
    REWARD,
    ROLLOUT,
    SECTIONS,
    TRANSFORMER,
    ULYSSES,
    WEIGHTS,
    Budget,
    LoraKeys,
)

# The variants in the table of keys: one engine, and at most one program with keys of its own.
ENGINES = ("dp", "megatron", "veomni", "torchtitan", "mindspeed")
RECIPES = ("dapo", "one_step_off", "fully_async")
STOCK_FILE = re.compile(r"/?(_generated_)?(ppo|dapo|one_step_off_ppo|fully_async_ppo)_\w*trainer(\.yaml)?")


@dataclass(frozen=True)
class Launch:
    """Holds a config with the release of verl that reads it."""

    config: Config
    release: Release

    def has(self, habit: releases.Habit) -> bool:
        return habit.is_of(self.release)

    @cached_property
    def in_files(self) -> set[str]:
        return {each.key for each in self.config.written if each.prefix is None}

    @cached_property
    def _file_names(self) -> list[str]:
        """Return the file that the command names, and those that it builds on."""
        last_by_prefix = {each.prefix: str(each.value) for each in self.config.written if each.key == "config-name"}
        return list(last_by_prefix.values())

    @property
    def lacks_its_file(self) -> bool:
        """Say whether the command names a file of the user's that could not be read."""
        return not self.in_files and not all(map(STOCK_FILE.fullmatch, self._file_names))

    @cached_property
    def engine(self) -> str:
        """Return the engine whose keys Hydra composes."""
        given, strategy = self.config.given, f"{ACTOR}.strategy"
        # With a plus it is a new key, which chooses nothing.
        is_added = any(each.key == "model_engine" and each.prefix in ("+", "++") for each in self.config.written)
        names = [None if is_added else given.get("model_engine"), *self._file_names]
        if strategy in self.in_files or self.lacks_its_file:
            names.append(given.get(strategy))
        parts = (part for name in names for part in re.split(r"[\W_]", str(name)))
        return next((part for part in parts if part in ENGINES), "dp")

    @cached_property
    def recipe(self) -> str | None:
        if PROGRAM not in self.config.given and "rollout.nnodes" in self.in_files:
            return "fully_async" if any(key.startswith("async_training.") for key in self.in_files) else "one_step_off"
        names = [str(self.config.given.get(PROGRAM)), *filter(STOCK_FILE.fullmatch, self._file_names)]
        return next((recipe for name in names for recipe in RECIPES if recipe in name), None)

    @property
    def is_main_ppo(self) -> bool:
        return bool(re.search(r"trainer[./]main_ppo", str(self.config.given.get(PROGRAM))))

    @property
    def is_experimental(self) -> bool:
        """Say whether it is one of the asynchronous trainers that are programs of their own."""
        return self.recipe in ("one_step_off", "fully_async")

    @cached_property
    def is_megatron(self) -> bool:
        """Say whether it is priced as Megatron. Any other engine is priced as FSDP."""
        return self.engine == "megatron" or "megatron" in self.config.text(f"{ACTOR}.strategy")

    @cached_property
    def has_engine_workers(self) -> bool:
        asks_for_them = self.config.get("trainer.use_legacy_worker_impl") == "disable"
        return self.has(releases.ONLY_ENGINE_WORKERS) or (self.has(releases.MAY_USE_ENGINE_WORKERS) and asks_for_them)

    @cached_property
    def is_v1(self) -> bool:
        is_chosen = self.has(releases.V1_TRAINER) and self.config.flag("trainer.use_v1") and not self.recipe
        return is_chosen or "main_ppo_sync" in str(self.config.given.get(PROGRAM))

    @property
    def mode(self) -> str:
        if self.is_v1 and self.has(releases.V1_TRAINER):
            return self.config.choice(MODE, "sync", "colocate_async", "separate_async")
        return "sync"

    @property
    def has_rollout_pool(self) -> bool:
        if self.mode == "separate_async" or self.is_experimental:
            return True
        return not self.is_main_ppo and bool(self.config.optional(f"{ROLLOUT}.nnodes"))

    @property
    def has_critic(self) -> bool:
        if self.config.get("critic.enable") is None:
            return self.config.text("algorithm.adv_estimator") == "gae"
        return self.config.flag("critic.enable")

    @property
    def ignores_reward_model(self) -> bool:
        """Say whether a reward model is turned on by an older key that is no longer read."""
        key = f"{REWARD}.enable"
        is_older = self.config.name(key) != key and str(self.config.given.get(key)).lower() == "true"
        return is_older and self.has(releases.IGNORES_OLDER_REWARD_KEYS) and self.recipe != "fully_async"

    @property
    def has_reward_model(self) -> bool:
        return self.config.flag(f"{REWARD}.enable") and not self.ignores_reward_model

    @property
    def serves_reward(self) -> bool:
        return not self.has(releases.REWARD_WORKER) or self.config.flag("reward_model.use_reward_loop")

    @property
    def rollout_engine(self) -> str:
        return "sglang" if self.config.text(f"{ROLLOUT}.name").startswith("sglang") else "vllm"

    @property
    def graph_sizes_key(self) -> str:
        return GRAPH_SIZES[self.rollout_engine]

    @property
    def lora_keys(self) -> LoraKeys:
        return BRIDGE_LORA if self.is_megatron else PEFT_LORA

    @cached_property
    def lora_rank(self) -> int | None:
        """Return the rank of the actor's adapters, if its engine makes any."""
        has_lora = self.has(releases.MEGATRON_LORA if self.is_megatron else releases.FSDP_LORA)
        return self.config.optional(self.lora_keys.rank) if has_lora else None

    def ulysses_key(self, model: str) -> str:
        """Return the key of sequence parallelism. Engine workers copy the older key only for the actor's models."""
        older = f"{SECTIONS[model]}.{ULYSSES}"
        if not self.has_engine_workers or model == "reward" or (model != "critic" and self.config.count(older) > 1):
            return older
        return f"{FSDP[model]}.{ULYSSES}"

    def context_degree(self, model: str) -> int:
        return self.config.count(
            f"{MEGATRON['actor']}.{DEGREES['cp']}" if self.is_megatron else self.ulysses_key(model)
        )

    def packing_key(self, model: str) -> str | None:
        """Return the key that removes padding, or None where it is always removed."""
        if not self.is_megatron or self.has_engine_workers:
            return f"{WEIGHTS[model]}.use_remove_padding"
        if self.has(releases.MEGATRON_ALWAYS_PACKS) or model == "critic":
            return None
        return f"{MEGATRON[model]}.use_remove_padding"

    def packs(self, model: str) -> bool:
        return not (key := self.packing_key(model)) or self.config.flag(key)

    def overrides(self, model: str) -> str:
        """Return the section that is passed on to Megatron's TransformerConfig."""
        return f"{MEGATRON['actor' if self.has(releases.CRITIC_SHARES_OVERRIDES) else model]}.{TRANSFORMER}"

    def recompute_prefix(self, model: str) -> str:
        """Return what stands before `granularity`, `method` and `num_layers` in Megatron's keys of recomputation."""
        if self.has(releases.CHECKPOINTING_KWARGS) and self.config.flag(checkpointing_key(model)):
            return f"{WEIGHTS[model]}.gradient_checkpointing_kwargs.activations_checkpoint_"
        return f"{self.overrides(model)}.recompute_"

    def budget(self, call: str) -> Budget:
        budget = BUDGETS[call]
        if call == "reference_infer" and self.lora_rank:
            has_its_own = self.has(releases.BASE_HAS_ITS_OWN_BUDGET) and not self.has_engine_workers
            return budget if has_its_own else BUDGETS["actor_infer"]
        if call.startswith("critic") and self.has_engine_workers and (self.is_v1 or call == "critic_infer"):
            return budget._replace(tokens=CRITIC_INFER_TOKENS)
        if call == "critic_infer" and (self.is_megatron or self.has(releases.GLOBAL_MICRO_BATCHES)):
            return budget._replace(sequences=BUDGETS["critic_train"].sequences)
        return budget

    def is_dynamic(self, call: str) -> bool:
        """Say whether a call has a budget of tokens. Engine workers are never told of the critic's other keys."""
        return (call.startswith("critic") and self.has_engine_workers) or self.config.flag(self.budget(call).is_dynamic)


def checkpointing_key(model: str) -> str:
    return f"{WEIGHTS[model]}.enable_gradient_checkpointing"
