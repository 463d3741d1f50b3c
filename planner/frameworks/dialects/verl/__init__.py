"""Reads and writes verl's Hydra overrides. All models share one pool, and under Megatron one layout."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings, Written
from realplan.planner.frameworks.dialects.agents import Agent
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect, Meshes, Placements
from realplan.planner.frameworks.dialects.pools import MODELS, ROLES, Pool
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.dialects.schema import Schema, schema_of
from realplan.planner.frameworks.dialects.verl import overrides
from realplan.planner.frameworks.dialects.verl.agent import agent_obstacle, agent_settings, read_agent
from realplan.planner.frameworks.dialects.verl.calls import read_calls
from realplan.planner.frameworks.dialects.verl.flow import levers, recipe_for
from realplan.planner.frameworks.dialects.verl.job import read_job, read_pools
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    ASYNC,
    DEFAULTS,
    FILTER,
    MODE,
    MODEL,
    OLDER_NAMES,
    REWARD,
    ROLLOUT,
)
from realplan.planner.frameworks.dialects.verl.launch import ENGINES, RECIPES, Launch
from realplan.planner.frameworks.dialects.verl.lora import lora_obstacle, lora_settings
from realplan.planner.frameworks.dialects.verl.moves import moves
from realplan.planner.frameworks.dialects.verl.releases import (
    FP8_ROLLOUTS,
    NAMES,
    REFERENCE_ALWAYS_RUNS,
    RELEASES,
    V1_TRAINER,
)
from realplan.planner.frameworks.dialects.verl.rules import check_arguments, way_to
from realplan.planner.frameworks.dialects.verl.settings import engine_settings, experiment_settings, plan_settings
from realplan.planner.frameworks.dialects.verl.unmodelled import UNMODELLED, note_unmodelled
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine

# verl's defaults for these are placeholders in someone's home folder.
_PATHS = (f"{MODEL}.path", "critic.model.path", f"{REWARD}.model_path")
_OF_V1 = (MODE, f"{ASYNC}.num_warmup_batches", f"{ASYNC}.parameter_sync_step")


class Verl(Dialect):
    name, title, syntax = "verl", "verl", "overrides"
    releases = RELEASES
    program = r"(.*[./])?(verl|recipe)[./].*main\w*(\.py)?"
    signature = r"actor_rollout_ref\..*"
    defaults, older_names, unmodelled = DEFAULTS, OLDER_NAMES, UNMODELLED
    top_p_keys, rate_keys = (f"{ROLLOUT}.top_p",), (f"{ACTOR}.optim.lr",)
    training_engines, rollout_engines = ("fsdp", "megatron"), ("vllm", "sglang")
    expert_parallel_engines = rollout_engines
    served_roles = ("rollout", "reward")
    other_engine_key = f"{ROLLOUT}.name"
    can_draft, partial_rollouts = True, "--set training.staleness=1"
    agent_remark = "your_tools.yaml must list a BaseTool for each tool, or your_loops.yaml an AgentLoopBase for a class"
    tools_remark = (
        "makes only a turn's first call, and cuts a result to 256 characters, unless "
        "multi_turn.max_parallel_calls and multi_turn.max_tool_response_length say more"
    )
    filter_remark = f"{FILTER}.metric must name the reward. Under V1, one that returns a dict needs it among its keys"
    variants = ({"host_optimizer": False}, {"host_optimizer": True})

    def config(
        self, origin: str, in_files: Settings, variables: Mapping[str, str] | None = None, words: Iterable[Written] = ()
    ) -> Config:
        config = super().config(origin, in_files, variables, words)
        launch, defaults = self._launch(config), {**config.defaults, **dict.fromkeys(_PATHS)}
        if launch.has(REFERENCE_ALWAYS_RUNS):
            defaults["algorithm.use_kl_in_reward"] = True
        # What these trainers do not read must not pass for part of the experiment.
        if launch.is_experimental:
            defaults |= dict.fromkeys(_OF_V1)
        if launch.recipe == "fully_async" and str(config.given.get("data.train_batch_size")) == "0":
            config = config.changed({"data.train_batch_size": None})
        return replace(config, defaults=defaults)

    def variants_of(self, config: Config) -> Iterable[str]:
        launch = self._launch(config)
        return filter(None, (launch.engine, launch.recipe))

    def advice_on_variant(self, key: str, config: Config) -> str | None:
        launch = self._launch(config)
        if key == "model_engine":
            return way_to(launch, "megatron")
        if engine := next((engine for engine in ENGINES if self._schema_of(engine).get(key)), None):
            return way_to(launch, engine)
        recipes = (recipe for recipe in RECIPES if self._schema_of(recipe).get(key))
        # A program that is not verl's own may build on a recipe.
        return f"only the {' or '.join(recipes)} trainer has it" if launch.is_main_ppo else None

    def refuses_unknown(self, setting: Written, config: Config) -> bool:
        return overrides.refuses_unknown(self._launch(config), self.schema(config), setting)

    def faults_of_syntax(self, config: Config) -> Iterable[str]:
        yield from overrides.faults_of_an_unused_group(config.written, self.schema(config), self.schema())
        yield from overrides.faults(self._launch(config), self.schema(config))

    def faults_of_listing(self, config: Config) -> Iterable[str]:
        return overrides.faults_of_listing(self._launch(config), self.schema(config))

    def changed_defaults(self, config: Config, checkout: Mapping[str, Any]) -> Settings:
        launch, ours = self._launch(config), self.schema(config).defaults
        if launch.lacks_its_file or not (launch.is_main_ppo or launch.recipe):
            return {}
        left = {*self.defaults} - {*config.given}
        pairs = {key: (checkout[key], ours[key]) for key in checkout if key in ours}
        return {
            key: theirs
            for key, (theirs, stock) in pairs.items()
            if self.older_names.get(key, key) in left and theirs != stock and "${" not in f"{theirs}{stock}"
        }

    def signs_against(self, config: Config) -> Iterable[str]:
        return overrides.signs_against(self._launch(config), self.schema(config))

    def has_key(self, key: str, config: Config) -> bool:
        """Say whether the version has a key. A whole config shows that better than the nearest release does."""
        launch, name = self._launch(config), self.spelling(key)
        found = self.schema(config).get(name)
        if found and found.is_listed and overrides.is_whole(launch):
            return not overrides.shows_no_key(launch, name, found.default)
        return super().has_key(key, config)

    def fp8_obstacle(self) -> str | None:
        return None if FP8_ROLLOUTS.is_of(self.release) else f"that came with verl {FP8_ROLLOUTS.first}"

    def lora_obstacle(self, job: Job, engine: Engine) -> str | None:
        return lora_obstacle(self.release, job, engine)

    def job(self, config: Config, notes: Notes) -> Document:
        launch = self._launch(config)
        document = read_job(launch, notes)
        check_arguments(launch, notes)
        note_unmodelled(launch, notes)
        return document

    def agent(self, config: Config, notes: Notes) -> Agent | None:
        return read_agent(self._launch(config), notes)

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        return read_pools(self._launch(config))

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        return read_calls(self._launch(config), job, meshes, notes)

    def experiment(self, job: Job) -> Settings:
        settings = experiment_settings(job, self.release) | agent_settings(job, self.release)
        return self._known(settings, self._schema_of("dp", recipe_for(job, self.release)))

    def settings(self, job: Job, placements: Placements) -> Settings:
        refusal = f"{job.origin.label}: verl {self.release.name}"
        if not self.release.is_supported:
            raise InputError(f"{refusal} is not supported; name another with --set framework.version={NAMES[-1]}")
        if obstacle := agent_obstacle(job, self.release):
            raise InputError(f"{refusal} {obstacle}")
        recipe = recipe_for(job, self.release)
        if job.training.staleness and not recipe and not V1_TRAINER.is_of(self.release):
            raise InputError(
                f"{refusal} has no V1 trainer, which training.staleness {job.training.staleness} needs; "
                f"that came with verl {V1_TRAINER.first}"
            )
        choice = engine_settings(self.release, placements, recipe)
        config = self.config(job.origin.label, choice | ({PROGRAM: self.experiment(job)[PROGRAM]} if recipe else {}))
        is_apart = placements[GENERATE].layout.mesh != placements["actor_train"].layout.mesh
        lora = lora_settings(self._launch(config), job, has_rollout_pool=is_apart)
        settings = plan_settings(self._launch(config.changed(lora)), job, placements) | lora
        return choice | self._known(settings, self.schema(config))

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        return moves(self._launch(config), job)

    def levers(self, config: Config, job: Job) -> Iterator[Settings]:
        return levers(self._launch(config))

    def doubled(self, config: Config) -> Settings:
        key = "trainer.n_gpus_per_node" if config.count("trainer.n_gpus_per_node") <= 4 else "trainer.nnodes"
        return {key: 2 * config.count(key)}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        if job.training.staleness:
            return [[MODELS[:3], ("rollout",), ("reward",)]]
        if not self.schema().get(self.spelling(f"{REWARD}.enable_resource_pool")):
            return [[ROLES]]
        return [[ROLES], [ROLES[:4], ("reward",)]]

    def word(self, key: str) -> str:
        """Return a key with the prefix that Hydra wants. Two plus signs suit a key whether or not it is listed."""
        if key == "config-name":
            return f"--{key}"
        found = (self._schema_of(engine).get(key) for engine in ("dp", "megatron"))
        return key if all(each.is_listed for each in found if each) else f"++{key}"

    def _launch(self, config: Config) -> Launch:
        return Launch(config, self.release)

    def _schema_of(self, *variants: str | None) -> Schema:
        return schema_of(self.name, NAMES, self.release.name, frozenset(filter(None, variants)))

    def _known(self, settings: Settings, schema: Schema) -> Settings:
        """Leave out the keys that this version lacks. Reading the rest back shows whether that changes the plan."""
        return {key: value for key, value in settings.items() if key == PROGRAM or schema.get(self.spelling(key))}
