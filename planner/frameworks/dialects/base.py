"""Defines the one interface behind which each framework's keys, units and rules live."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from realplan.planner.frameworks.config import Config, Effect, Notes, Settings
from realplan.planner.frameworks.dialects.pools import Pool
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.framework import FrameworkName
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.placement import Placement

# The setting that stands for the program that a command launches.
PROGRAM = "program"

Placements = Mapping[str, Placement]
Meshes = Mapping[str, range]


class Dialect(ABC):
    """Reads and writes one framework's configs. A role is `rollout` or a model's name."""

    name: ClassVar[FrameworkName]
    title: ClassVar[str]
    version: ClassVar[str]
    syntax: ClassVar[Literal["overrides", "flags"]]
    # Patterns for the word of a command that launches it, and for a key that only it has.
    program: ClassVar[str]
    signature: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]]
    older_names: ClassVar[Mapping[str, str]] = {}
    # The flags that are read and take several values.
    list_flags: ClassVar[tuple[str, ...]] = ()
    unmodelled: ClassVar[Mapping[str, tuple[str, Effect]]]
    # What a search may use. A served role has tensor parallelism of its own, and shares no layout with a trainer.
    training_engines: ClassVar[tuple[Engine, ...]]
    rollout_engines: ClassVar[tuple[Engine, ...]]
    served_roles: ClassVar[tuple[str, ...]] = ("rollout",)
    # Values for the job's `framework` section that a search tries.
    variants: ClassVar[tuple[Document, ...]] = ({},)

    def config(self, origin: str, given: Settings, variables: Mapping[str, str] | None = None) -> Config:
        current = {self.older_names.get(key, key): value for key, value in given.items()}
        dashes = "--" if self.syntax == "flags" else ""
        is_older = self.syntax == "flags" and any(key in self.older_names for key in given)
        older = {new: old for old, new in self.older_names.items() if is_older or old in given}
        spellings = {key: dashes + older.get(key, key) for key in (*self.defaults, *current)}
        return Config(origin, current, self.defaults, spellings, variables or {})

    @abstractmethod
    def job(self, config: Config, notes: Notes) -> Document:
        """Return the job's keys, as far as the config gives them. Models are as the config names them."""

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

    @abstractmethod
    def doubled(self, config: Config) -> Settings:
        """Return the changes that put the same job on twice the devices."""

    @abstractmethod
    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        """Return the ways in which roles can share pools."""

    def word(self, key: str) -> str:
        """Return a key as a command line has it."""
        return key
