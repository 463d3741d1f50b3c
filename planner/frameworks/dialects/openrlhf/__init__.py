"""Reads and writes OpenRLHF's flags. Every model has DeepSpeed's ZeRO, on a pool of its own unless colocated."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.agents import Agent, own_settings
from realplan.planner.frameworks.dialects.base import Meshes, Placements
from realplan.planner.frameworks.dialects.flags import FlagDialect
from realplan.planner.frameworks.dialects.openrlhf.job import read_calls, read_job, read_pools
from realplan.planner.frameworks.dialects.openrlhf.keys import (
    AGENT,
    DEFAULTS,
    LORA_FAULT,
    OLDER_NAMES,
    SECTIONS,
    UNMODELLED,
)
from realplan.planner.frameworks.dialects.openrlhf.releases import RELEASES, OpenRlhfRelease
from realplan.planner.frameworks.dialects.openrlhf.settings import experiment_settings, moves, plan_settings
from realplan.planner.frameworks.dialects.pools import MODELS, ROLES, Pool
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine


class OpenRlhf(FlagDialect):
    name, title = "openrlhf", "OpenRLHF"
    releases = RELEASES
    release: OpenRlhfRelease
    program = r"(.*[./])?train_ppo_ray(\.py)?"
    signature = r"pretrain|actor\.model_name_or_path|vllm[._]num_engines"
    defaults, older_names, unmodelled = DEFAULTS, OLDER_NAMES, UNMODELLED
    list_flags = (
        "algo.dynamic_filtering_range",
        "dynamic_filtering_reward_range",
        "actor.eps_clip_low_high",
        "eps_clip_low_high",
        "actor.adam.betas",
        "adam_betas",
        "algo.advantage.is_correction_threshold",
        "vllm_is_truncated_threshold",
    )
    top_p_keys = ("rollout.top_p", "top_p")
    training_engines, rollout_engines = ("fsdp",), ("vllm",)
    partial_rollouts = "--set training.staleness=1 --set framework.partial_rollouts=true"
    filter_remark = "OpenRLHF drops a group by its mean reward, which does the same only for rewards of 0 or 1"
    agent_remark = "your_agent.py must define an AgentExecutor, whose steps also give all of the reward"
    variants = tuple({"zero_stage": stage, "host_optimizer": host} for host in (False, True) for stage in (3, 2))

    def lora_obstacle(self, job: Job, engine: Engine) -> str | None:
        return f"{LORA_FAULT}. Remove the key"

    def job(self, config: Config, notes: Notes) -> Document:
        return read_job(config, self.release, notes)

    def agent(self, config: Config, notes: Notes) -> Agent | None:
        return Agent(AGENT, None, own_settings(config, [AGENT])) if config.is_on(AGENT) else None

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        return read_pools(config)

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        return read_calls(config, self.release, job, meshes, notes)

    def experiment(self, job: Job) -> Settings:
        return self.supported(experiment_settings(job, self.release))

    def settings(self, job: Job, placements: Placements) -> Settings:
        return self.supported(plan_settings(job, self.release, placements))

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        return (move for move in moves(config) if move == self.supported(move))

    def doubled(self, config: Config) -> Settings:
        sections = [SECTIONS[role] for pool in read_pools(config) for role in pool.roles if role in SECTIONS]
        return {key: 2 * config.count(key) for key in ("vllm.num_engines", *(f"{s}.num_nodes" for s in sections))}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        actors: list[list[tuple[str, ...]]] = [[("actor", "reference")], [("actor",), ("reference",)]]
        apart = [[*pools, ("critic", "reward"), ("rollout",)] for pools in actors]
        return [[MODELS, ("rollout",)] if job.training.staleness else [ROLES], *apart]
