"""Reads and writes slime's flags, Megatron's and SGLang's among them. Every model has the actor's layout."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.agents import Agent, own_settings
from realplan.planner.frameworks.dialects.base import Meshes, Placements
from realplan.planner.frameworks.dialects.flags import FlagDialect
from realplan.planner.frameworks.dialects.pools import MODELS, ROLES, Pool
from realplan.planner.frameworks.dialects.slime import keys
from realplan.planner.frameworks.dialects.slime.job import read_calls, read_job, read_pools
from realplan.planner.frameworks.dialects.slime.releases import RELEASES, SlimeRelease
from realplan.planner.frameworks.dialects.slime.settings import experiment_settings, moves, plan_settings
from realplan.planner.frameworks.dialects.slime.unmodelled import UNMODELLED
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job


class Slime(FlagDialect):
    name, title = "slime", "slime"
    releases = RELEASES
    release: SlimeRelease
    list_flags = (
        keys.GRAPH_SIZES,
        f"{keys.GRAPH_SIZES}-decode",
        "eval-prompt-data",
        "recompute-modules",
        "rollout-stop-token-ids",
    )
    program = r"(.*/)?train(_async)?\.py"
    signature = r"hf-checkpoint|rollout-num-gpus(-per-engine)?|actor-num-gpus-per-node"
    defaults, older_names, unmodelled = keys.DEFAULTS, keys.OLDER_NAMES, UNMODELLED
    top_p_keys, rate_keys = ("rollout-top-p",), ("lr",)
    training_engines, rollout_engines = ("megatron",), ("sglang",)
    expert_parallel_engines = rollout_engines
    can_draft, partial_rollouts = True, "--set framework.partial_rollouts=true --set framework.started_prompts=N"
    fp8_remark = "--hf-checkpoint must name an FP8 copy of the actor, which slime's tools/convert_hf_to_fp8.py writes"
    agent_remark = "your_agent.generate must take a sample through its turns, and set its loss_mask"
    variants = ({"host_optimizer": False}, {"host_optimizer": True})

    @property
    def abbreviable(self) -> tuple[str, ...]:
        return ("sglang-", "router-") if self.release.ignores_unknown else ()

    @property
    def ignores_unknown(self) -> bool:
        return self.release.ignores_unknown

    def fp8_obstacle(self) -> str | None:
        return None

    def job(self, config: Config, notes: Notes) -> Document:
        for setting in filter(self.ignores_value, config.written):
            notes.assume(f"--{setting.key} is on: slime ignores the '{readable(setting.value):.60}' after it.")
        return read_job(config, self.release, notes)

    def agent(self, config: Config, notes: Notes) -> Agent | None:
        if not keys.has_custom_rollout(config):
            return None
        key = keys.GENERATOR if config.is_on(keys.GENERATOR) else keys.ROLLOUT
        return Agent(key, None, own_settings(config, [keys.GENERATOR, *[keys.ROLLOUT] * keys.has_own_loop(config)]))

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        return read_pools(config, self.release, notes)

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        return read_calls(config, self.release, job, meshes, notes)

    def experiment(self, job: Job) -> Settings:
        return self.supported(experiment_settings(job, self.release))

    def settings(self, job: Job, placements: Placements) -> Settings:
        return self.supported(plan_settings(job, placements))

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        return (move for move in moves(config, job) if move == self.supported(move))

    def levers(self, config: Config, job: Job) -> Iterator[Settings]:
        started = config.optional(keys.STARTED) or job.batch.prompts
        if started > job.batch.prompts:
            yield {keys.PARTIAL: True}
        yield {keys.PARTIAL: True, keys.STARTED: started + job.batch.prompts}

    def doubled(self, config: Config) -> Settings:
        return {"actor-num-nodes": 2 * config.count("actor-num-nodes")}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        if "critic" in job.shapes and not self.release.critic_takes_turns:
            return [[("actor", "reference", "reward"), ("critic",), ("rollout",)]]
        apart: list[tuple[str, ...]] = [MODELS, ("rollout",)]
        return [apart] if job.training.staleness else [[ROLES], apart]
