"""Holds what a config says of an agent's rollout, and finds the cap on turns that forks and entry scripts add."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.shell.values import first_unknown


class Agent(NamedTuple):
    """Describes a rollout that may have turns. `key` is the setting that shows it."""

    key: str
    max_turns: int | None = None
    # The config's own choice of its agent, which an export gives back. A null is a key that it leaves unset.
    settings: Settings = {}  # noqa: RUF012 (nothing changes it)


def own_settings(config: Config, keys: Iterable[str]) -> Settings:
    """Return what a config gives these keys, apart from values that only running would tell."""
    values = {key: config.get(key) if key in config.given else None for key in keys}
    known = {key: value for key, value in values.items() if not first_unknown(str(value))}
    return {key: None if value is None else str(value) for key, value in known.items()}


def cap_on_turns(config: Config, key: str) -> int | None:
    """Return a cap, or None if it is unset or unknown. It changes no verdict, so none waits for it."""
    return None if first_unknown(str(config.get(key))) else config.optional(key)


def agent_by_its_cap(config: Config, pattern: str) -> Agent | None:
    """Return the agent that a setting of this pattern shows, by allowing more than one turn."""
    for key in filter(re.compile(pattern).fullmatch, config.given):
        if config.is_on(key) and (turns := cap_on_turns(config, key)) != 1:
            return Agent(key, turns)
    return None
