"""Defines the one interface behind which each framework's keys, units and rules live."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar, Literal, Self

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings, Written
from realplan.planner.frameworks.dialects.agents import Agent
from realplan.planner.frameworks.dialects.pools import Pool
from realplan.planner.frameworks.dialects.schema import Schema, schema_of
from realplan.planner.frameworks.effects import Effect
from realplan.planner.io.documents import Document
from realplan.planner.report.terminal import listed
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.framework import FrameworkName
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.placement import Placement

# The setting that stands for the program that a command launches.
PROGRAM = "program"
# The setting that stands for a word after the program that is neither a flag nor an override.
STRAY = "stray-word"
# These choose the program and its files, and are not in any table of keys.
LAUNCHER_KEYS = (PROGRAM, STRAY, "config", "config-name", "config-path", "config-dir")

Placements = Mapping[str, Placement]
Meshes = Mapping[str, range]


@dataclass(frozen=True)
class Release:
    """Stands for the versions from `name` up to the next release, as read at `commit`. A subclass says what differs."""

    name: str
    commit: str
    # Of a release that is not supported, only the keys and their defaults are known.
    is_supported: bool = field(default=True, kw_only=True)


class Dialect(ABC):
    """Reads and writes the configs of one version of a framework. A role is `rollout` or a model's name."""

    name: ClassVar[FrameworkName]
    title: ClassVar[str]
    # The oldest first.
    releases: ClassVar[tuple[Release, ...]]
    syntax: ClassVar[Literal["overrides", "flags"]]
    # Patterns for the word of a command that launches it, and for a key that only it has.
    program: ClassVar[str]
    signature: ClassVar[str]
    # What a key is taken to be where the table of keys has no default for it, as in a version that lacks it.
    defaults: ClassVar[Mapping[str, Any]]
    older_names: ClassVar[Mapping[str, str]] = {}
    # The flags that are read and take several values.
    list_flags: ClassVar[tuple[str, ...]] = ()
    unmodelled: ClassVar[Mapping[str, tuple[str, Effect]]]
    # The keys of the rollout's top-p, and of the actor's learning rate where its optimizer refuses a negative one.
    top_p_keys: ClassVar[tuple[str, ...]]
    rate_keys: ClassVar[tuple[str, ...]] = ()
    # How "Valid for this version" goes on, where there are unknown keys that it does not refuse.
    proviso: ClassVar[str] = "which ignores those keys"
    # What a search may use. A served role has tensor parallelism of its own, and shares no layout with a trainer.
    training_engines: ClassVar[tuple[Engine, ...]]
    rollout_engines: ClassVar[tuple[Engine, ...]]
    expert_parallel_engines: ClassVar[tuple[Engine, ...]] = ()
    served_roles: ClassVar[tuple[str, ...]] = ("rollout",)
    # The key of the rollout engine, where that may name one which is only priced as vLLM.
    other_engine_key: ClassVar[str | None] = None
    can_draft: ClassVar[bool] = False
    # What is left to whoever exports an FP8 rollout of a 16-bit model, where no key says it all.
    fp8_remark: ClassVar[str] = ""
    # Whether a config can ask for filtered groups, and what is left to whoever exports a job that has them.
    has_filter_key: ClassVar[bool] = True
    filter_remark: ClassVar[str] = ""
    # How it is asked for partial rollouts, which follow the clock.
    partial_rollouts: ClassVar[str]
    # Whether a config chooses its agent, and what is left to whoever exports a job that has an environment.
    has_agent_key: ClassVar[bool] = True
    agent_remark: ClassVar[str]
    # How its own loop treats a job's tools otherwise than realplan does.
    tools_remark: ClassVar[str] = ""
    # Values for the job's `framework` section that a search tries.
    variants: ClassVar[tuple[Document, ...]] = ({},)

    def __init__(self, release: Release | None = None) -> None:
        self.release = release or self.releases[-1]

    @property
    def version(self) -> str:
        return f"{self.release.name} ({self.release.commit})"

    @property
    def dashes(self) -> str:
        """Return what stands before a key where a message names it."""
        return "--" if self.syntax == "flags" else ""

    def versions(self) -> list[Self]:
        """Return a dialect for each known version, the oldest first."""
        return [type(self)(release) for release in self.releases]

    def at(self, version: str) -> Self:
        """Return the dialect of the release that stands for a version, as 0.6 does for v0.6.1.post2, or of a commit."""
        wanted = _numbers(version)
        for other in self.versions():
            if len(version) >= 7 and other.release.commit.startswith(version[:8]):
                return other
        newest = _numbers(self.releases[-1].name)
        earlier = [other for other in self.versions() if _numbers(other.release.name) <= (*wanted, math.inf)]
        if not (wanted and earlier and earlier[-1].release.is_supported and wanted[:2] <= (*newest, math.inf)[:2]):
            supported = self.supported_versions
            raise InputError(f"{self.title} '{version:.40}' is not a supported version; those are {supported}")
        return earlier[-1]

    @property
    def supported_versions(self) -> str:
        """Describe the versions that are supported."""
        return describe_versions([other for other in self.versions() if other.release.is_supported])

    def of(self, job: Job) -> Self:
        """Return the dialect of the version that a job names, if the job is for this framework."""
        section = job.framework
        if not (section and section.name == self.name and section.version):
            return self
        named = (each for each in self.versions() if each.release.name == section.version)
        return next(named, None) or self.at(section.version)

    def config(
        self, origin: str, in_files: Settings, variables: Mapping[str, str] | None = None, words: Iterable[Written] = ()
    ) -> Config:
        """Return the config that the settings of some files make, with those of a command line after them."""
        written = (*(Written(key, value) for key, value in in_files.items()), *words)
        given = {each.key: each.value for each in written}
        current = {self.older_names.get(key, key): value for key, value in given.items()}
        as_written = {self.older_names[key]: key for key in given if key in self.older_names}
        spellings = {key: self.dashes + as_written.get(key, self.spelling(key)) for key in (*self.defaults, *current)}
        config = Config(origin, current, self.defaults, spellings, variables or {}, written)
        theirs = {self.older_names.get(key, key): value for key, value in self.schema(config).defaults.items()}
        return replace(config, defaults={**self.defaults, **theirs})

    def reread(self, config: Config) -> Config:
        """Return another version's config as this one reads it."""
        return self.config(config.origin, {}, config.variables, config.written)

    def schema(self, config: Config | None = None) -> Schema:
        """Return the keys that this version has under a config, or else under any."""
        names = tuple(release.name for release in self.releases)
        return schema_of(self.name, names, self.release.name, frozenset(self.variants_of(config)) if config else None)

    def spelling(self, key: str) -> str:
        """Return the name that this version has for a key."""
        return self._older_spellings.get(key, key)

    @cached_property
    def _older_spellings(self) -> dict[str, str]:
        keys = self.schema().keys
        return {new: old for old, new in reversed([*self.older_names.items()]) if old in keys and new not in keys}

    def has_key(self, key: str, config: Config) -> bool:
        return key in LAUNCHER_KEYS or bool(self.schema(config).get(self.spelling(key)))

    def fp8_obstacle(self) -> str | None:
        """Say why this version cannot generate in FP8 while it trains a 16-bit checkpoint, if it cannot."""
        return "it has no setting for that"

    def lora_obstacle(self, job: Job, engine: Engine) -> str | None:
        """Say why this version cannot train a job's adapters with this engine, if it cannot."""
        return "it has no LoRA. Remove the key"

    def usual_rollout_engine(self, job: Job) -> Engine:
        """Return the rollout engine for a plan that names none of this framework's."""
        return self.rollout_engines[0]

    def variants_of(self, config: Config) -> Iterable[str]:
        """Return the variants in the table of keys that a config selects, such as its training engine."""
        return ()

    def advice_on_variant(self, key: str, config: Config) -> str | None:
        """Say how to select the variant that has this key."""
        return None

    def refuses_unknown(self, setting: Written, config: Config) -> bool:
        """Say whether this version stops at such a setting, whose key it lacks. If not, it ignores it."""
        return True

    def faults_of_syntax(self, config: Config) -> Iterable[str]:
        """Describe what the framework's parser would refuse, apart from unknown keys and wrong types."""
        return ()

    def faults_of_listing(self, config: Config) -> Iterable[str]:
        """Describe the faults that depend on which keys the framework's own files list, as a fork's may not."""
        return ()

    def changed_defaults(self, config: Config, checkout: Mapping[str, Any]) -> Settings:
        """Return the priced settings that a config leaves to a checkout's files, where those are not this version's."""
        return {}

    def signs_against(self, config: Config) -> Iterable[str]:
        """Say what else than its keys shows that a config was not written for this version."""
        return ()

    @abstractmethod
    def job(self, config: Config, notes: Notes) -> Document:
        """Return the job's keys, as far as the config gives them. Models are as the config names them."""

    @abstractmethod
    def agent(self, config: Config, notes: Notes) -> Agent | None:
        """Return what the config says of its rollout's turns, if it may have several."""

    @abstractmethod
    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        """Say which roles share devices, and how many."""

    @abstractmethod
    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        """Return an entry for each call, with no option left open. Entries for calls that the job lacks are dropped."""

    @abstractmethod
    def experiment(self, job: Job) -> Settings:
        """Return the settings that decide what is learned: the algorithm, the batch, the updates and the staleness."""

    @abstractmethod
    def settings(self, job: Job, placements: Placements) -> Settings:
        """Return the other settings, as near to the plan as the framework can come.

        Reading them back shows how near that is.
        """

    @abstractmethod
    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        """Yield small changes that are worth trying, none of which changes the experiment."""

    def levers(self, config: Config, job: Job) -> Iterator[Settings]:
        """Yield changes that let responses outlive a step, or more of them. They change what is learned."""
        yield from ()

    @abstractmethod
    def doubled(self, config: Config) -> Settings:
        """Return the changes that put the same job on twice the devices."""

    @abstractmethod
    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        """Return the ways in which roles can share pools."""

    def word(self, key: str) -> str:
        """Return a key as a command line has it."""
        return key


def describe_versions(dialects: Sequence[Dialect]) -> str:
    """Write some versions of one framework, as in `0.4 to 0.6 and 0.9`."""
    releases = dialects[0].releases
    runs = groupby(enumerate(dialects), lambda pair: releases.index(pair[1].release) - pair[0])
    names = ([dialect.release.name for _, dialect in run] for _, run in runs)
    return listed([run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in names])


def _numbers(version: str) -> tuple[float, ...]:
    match = re.match(r"v?(\d{1,4}(?:\.\d{1,4})*)(?:$|\.?(?:post|dev|rc|a|b)\d*|\+)", version.strip().lower())
    return tuple(map(int, match[1].split("."))) if match else ()
