"""Reads an agent from AReaL's config. The entry script chooses the workflow, so only its keys can show one."""

import re

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.agents import Agent, agent_by_its_cap

_PROXY = r"rollout\.(agent|openai)"
_STYLE, _TOTAL = rf"({_PROXY}|agent_run_args)\.export_style|export_style", rf"{_PROXY}\.engine_max_tokens"


def read_agent(config: Config) -> Agent | None:
    if agent := agent_by_its_cap(config, r".*max_turns"):
        return agent
    joined = (key for key in _given(config, _STYLE) if config.get(key) == "concat")
    return next(map(Agent, (*joined, *filter(config.is_on, _given(config, _TOTAL)))), None)


def response_tokens(config: Config, prompt: int, notes: Notes) -> int:
    """Return the cap on all that follows a prompt. `max_new_tokens` caps each turn, and `max_tokens` the sequence."""
    turn, agent = config.count("gconfig.max_new_tokens"), read_agent(config)
    totals = {key: config.optional(key) for key in _given(config, _TOTAL)}
    totals["gconfig.max_tokens"] = config.count("gconfig.max_tokens")
    total, key = min((total, key) for key, total in totals.items() if total)
    room = max(1, total - prompt)
    if not agent:
        return min(turn, room)
    if agent.max_turns and agent.max_turns * turn < room:
        notes.assume(
            f"A response has {agent.max_turns} turns of gconfig.max_new_tokens at most, and its observations are "
            f"taken to fit in those too. {key} would allow {room:,} tokens (--set lengths.response.max=N)."
        )
        return agent.max_turns * turn
    notes.assume(f"gconfig.max_new_tokens caps each turn, so a sample may fill the {total:,} tokens of {key}.")
    return room


def note_separate_turns(config: Config, notes: Notes) -> None:
    for key in _given(config, _STYLE):
        if config.get(key) == "individual" and read_agent(config):
            notes.unmodelled[f"training on each turn as a sample of its own ({key})"] = "time"


def _given(config: Config, pattern: str) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, config.given))
