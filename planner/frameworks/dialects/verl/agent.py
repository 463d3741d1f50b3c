"""Reads and writes verl's multi-turn settings.

`data.max_response_length` caps all that follows the prompt, observations included, which is what a job's cap means.
"""

from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects.agents import Agent, agent_by_its_cap, cap_on_turns, own_settings
from realplan.planner.frameworks.dialects.base import Release
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.keys import ROLLOUT
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.spec.job import Job

_TURNS = f"{ROLLOUT}.multi_turn"
_ENABLE, _TOOLS, _MODE = f"{_TURNS}.enable", f"{_TURNS}.tool_config_path", f"{ROLLOUT}.mode"
_LOOP, _LOOPS = f"{ROLLOUT}.agent.default_agent_loop", f"{ROLLOUT}.agent.agent_loop_config_path"
_SWITCHES = (_ENABLE, _TOOLS, _LOOPS, f"{_TURNS}.function_tool_path", f"{_TURNS}.interaction_config_path")
_OPTIONS = ("max_user_turns", "max_parallel_calls", "max_tool_response_length", "tool_response_truncate_side", "format")
# Forks with a loop of their own cap it under one of these names.
_CAP_OF_A_FORK = rf"(?!{_TURNS})(.*\.)?max_turns|(.*\.)?(agent|env)\.max_steps"


def read_agent(launch: Launch, notes: Notes) -> Agent | None:
    config = launch.config
    shown = [key for key in _SWITCHES if config.is_on(key)]
    if config.is_on(_LOOP) and "single_turn" not in str(config.get(_LOOP)):
        shown.insert(0, _LOOP)
    forks = agent_by_its_cap(config, _CAP_OF_A_FORK)
    if not (agent := Agent(shown[0], _max_turns(launch) or (forks and forks.max_turns)) if shown else forks):
        return None
    if forks:
        notes.assume("data.max_response_length is taken to cap all of a sample's turns together, as in verl itself.")
    elif _is_in_process(launch) and launch.rollout_engine != "sglang":
        notes.side_effect(f"Unless {_MODE} is async, only SGLang's rollout takes turns, and this one is not SGLang's.")
    options = (key for option in _OPTIONS if (key := f"{_TURNS}.{option}") in config.given)
    keys = (*_SWITCHES, _LOOP, *options, *[_MODE] * launch.has(releases.IN_PROCESS_ROLLOUT))
    return agent._replace(settings=own_settings(config, keys))


def _is_in_process(launch: Launch) -> bool:
    return launch.has(releases.IN_PROCESS_ROLLOUT) and launch.config.get(_MODE) != "async"


def _max_turns(launch: Launch) -> int | None:
    """Return the model's most turns. An agent loop stops one turn after the last answer that it allows."""
    own, oldest, answers = (
        cap_on_turns(launch.config, f"{_TURNS}.max_{whose}turns") for whose in ("assistant_", "", "user_")
    )
    # The rollout inside the workers counts only an interaction's answers, and not a tool's.
    by_answers = answers + 1 if answers and not _is_in_process(launch) else None
    return min(filter(None, (own, oldest, by_answers)), default=None)


def agent_settings(job: Job, release: Release) -> Settings:
    """Return the settings that give a job its turns. The files of its tools, or of its loop, are stand-ins."""
    if not (environment := job.environment):
        return {}
    caps = {f"{_TURNS}.max_{whose}turns": environment.max_turns for whose in ("assistant_", "")}
    settings: Settings = {_ENABLE: True, **caps}
    if releases.IN_PROCESS_ROLLOUT.is_of(release):
        settings[_MODE] = "async"
    if environment.class_:
        return settings | {_LOOP: "environment", _LOOPS: "your_loops.yaml"}
    return settings | {_LOOP: "tool_agent", _TOOLS: "your_tools.yaml"}


def agent_obstacle(job: Job, release: Release) -> str | None:
    """Say why this version cannot be given a job's environment, unless that is a checked config's own."""
    if not job.environment or _ENABLE in section_of(job).experiment or releases.CHOOSES_AGENT_LOOP.is_of(release):
        return None
    return f"has no {_LOOP}, which an environment needs; that came with verl {releases.CHOOSES_AGENT_LOOP.first}"
