"""Reads and writes AReaL's YAML file and overrides.

Hydra applies the overrides to the user's file alone. OmegaConf then merges the result into the entry script's config
class, which is AReaL's own or a subclass with more top-level keys.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from realplan.planner.frameworks.config import Config, Notes, Settings, Written
from realplan.planner.frameworks.dialects.agents import Agent
from realplan.planner.frameworks.dialects.areal.agent import read_agent
from realplan.planner.frameworks.dialects.areal.allocation import Allocation
from realplan.planner.frameworks.dialects.areal.arguments import check_arguments
from realplan.planner.frameworks.dialects.areal.calls import read_calls
from realplan.planner.frameworks.dialects.areal.job import read_job
from realplan.planner.frameworks.dialects.areal.keys import SIZING_KEYS, composed, refuse_realhf
from realplan.planner.frameworks.dialects.areal.lora import lora_obstacle, lora_settings
from realplan.planner.frameworks.dialects.areal.moves import doubled, levers, moves
from realplan.planner.frameworks.dialects.areal.releases import RELEASES, ArealRelease
from realplan.planner.frameworks.dialects.areal.rules import broken_rules
from realplan.planner.frameworks.dialects.areal.settings import experiment_settings, plan_settings
from realplan.planner.frameworks.dialects.areal.unmodelled import SWITCHES, note_unmodelled
from realplan.planner.frameworks.dialects.base import Dialect, Meshes, Placements
from realplan.planner.frameworks.dialects.pools import MODELS, Pool
from realplan.planner.frameworks.reading.audit import nearest_key
from realplan.planner.frameworks.reading.hydra import refusals
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine


class Areal(Dialect):
    name, title, syntax = "areal", "AReaL", "overrides"
    releases = RELEASES
    release: ArealRelease
    program = r"areal\.(infra\.)?launcher\.\w+"
    signature = r"allocation_mode|gconfig\..*|(actor|rollout)\.backend"
    defaults, unmodelled = dict.fromkeys(SIZING_KEYS), SWITCHES
    top_p_keys, rate_keys = ("gconfig.top_p",), ("actor.optimizer.lr",)
    proviso = "if the entry script's config class declares those keys"
    training_engines, rollout_engines = ("fsdp", "megatron"), ("sglang", "vllm")
    expert_parallel_engines = ("sglang",)
    has_filter_key, partial_rollouts = False, "--set training.staleness=1"
    has_agent_key, agent_remark = (
        False,
        "no setting gives it turns, so the entry script must pass a workflow that has them",
    )
    filter_remark = "AReaL has no key: the entry script must give the trainer a dynamic_filter_fn"

    def config(
        self, origin: str, in_files: Settings, variables: Mapping[str, str] | None = None, words: Iterable[Written] = ()
    ) -> Config:
        config = super().config(origin, in_files, variables, words)
        refuse_realhf(config)
        return replace(config, given=composed(config))

    def refuses_unknown(self, setting: Written, config: Config) -> bool:
        """Say whether a key is AReaL's to refuse. A new top-level one is the entry script's, unless it is a slip."""
        section = setting.key.partition(".")[0]
        return any(each.schema().get(section) for each in self.versions()) or bool(
            nearest_key(setting.key, self.schema())
        )

    def faults_of_syntax(self, config: Config) -> Iterator[str]:
        yield from Allocation(self.release, config).faults()
        has_file = any(each.prefix is None for each in config.written)
        found = refusals(config.written, {} if has_file else {each.key: None for each in config.written})
        yield from found.faults
        for each in found.absent:
            # An index reaches into a list, which is one value here.
            if not re.search(r"\.\d+(\.|$)", each.key):
                yield f"Hydra refuses {readable(each.word):.120}: the YAML file has no such key, so begin it with ++"

    def lora_obstacle(self, job: Job, engine: Engine) -> str | None:
        return lora_obstacle(self.release, job, engine)

    def usual_rollout_engine(self, job: Job) -> Engine:
        """Return vLLM for adapters, since Megatron sends them to no other."""
        return "vllm" if job.training.lora else super().usual_rollout_engine(job)

    def job(self, config: Config, notes: Notes) -> Document:
        if self.release.is_supported:
            check_arguments(config, notes)
        allocation = Allocation(self.release, config)
        document = read_job(allocation, notes)
        note_unmodelled(allocation, notes)
        return document

    def agent(self, config: Config, notes: Notes) -> Agent | None:
        return read_agent(config)

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        return Allocation(self.release, config).pools(notes)

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        allocation = Allocation(self.release, config)
        notes.violations += broken_rules(allocation, job)
        return read_calls(allocation, job, meshes, notes)

    def experiment(self, job: Job) -> Settings:
        return self._known(experiment_settings(job))

    def settings(self, job: Job, placements: Placements) -> Settings:
        return self._known(plan_settings(self.release, job, placements) | lora_settings(job, placements))

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        return (move for move in moves(Allocation(self.release, config), job) if move == self._known(move))

    def levers(self, config: Config, job: Job) -> Iterator[Settings]:
        return levers(job)

    def doubled(self, config: Config) -> Settings:
        return doubled(Allocation(self.release, config))

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        """Return the ways in which roles can share pools.

        A colocated rollout is left out. Its weights go through a disk, whose time is not modelled, or through awex,
        which needs a scheduler and an environment that an export cannot give.
        """
        trainers: list[list[tuple[str, ...]]] = [[MODELS]]
        if self.release.allocation == "backends":
            trainers += [[("actor", "reference"), ("critic",)], [("actor",), ("critic",), ("reference",)]]
        return [[*pools, ("rollout",)] for pools in trainers]

    def word(self, key: str) -> str:
        """Return a key as a command line has it. Hydra sees only the user's file, which need not have the key."""
        return f"++{key}"

    def _known(self, settings: Settings) -> Settings:
        keys = self.schema().keys
        return {key: value for key, value in settings.items() if key in keys}
