"""Reads AReaL's console log, which has a table for each step:

    StatsLogger INFO: Epoch 1/5 Step 2/935 Train step 2/4675 done.
    │ ppo_actor/seq_len/avg │ 3.5844e+02 │ timeperf/train_step │ 1.0697e+00 │

AReaL does not print its config, but a launch script may.
"""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

from realplan.planner.diagnosis.logs.base import NUMBER, LogReader
from realplan.planner.diagnosis.logs.history import LoggedConfig, Metrics
from realplan.planner.diagnosis.logs.scanning import Hit
from realplan.planner.diagnosis.turns import TURNS
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.areal.keys import has_section
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.reading.command_line import flattened
from realplan.planner.frameworks.reading.versions import version_of
from realplan.planner.io.documents import parse_yaml

_TIMERS, _LENGTHS, _TURNS, _HEADER, _YAML = "timeperf/", "_len/", "/num_turns", " Train step ", "experiment_name: "

_STEP = re.compile(r" Train step (\d{1,12})/\d+ done")
_CELL = rf" +\S+ +{NUMBER} "
_TIMER = re.compile(rf"timeperf/(\w+){_CELL}")
_LENGTH = re.compile(rf"actor/((?:prompt|seq)_len/(?:avg|max)){_CELL}")
_NUM_TURNS = re.compile(rf"rollout/(?<!eval-rollout/)(num_turns){_CELL}")
_YAML_LINES = re.compile(r"\ufeff?experiment_name: .*\n(?:(?:[ #].*|[a-z_]+:(?: .*)?)?\n){0,2000}")
_STAGES = {
    "rollout": "gen",
    "update_weights": "update_weights",
    "recompute_logp": "old_log_prob",
    "ref_logp": "ref",
    "critic_values": "values",
    "compute_advantage": "adv",
    "train_step": "update_actor",
    "critic_train_step": "update_critic",
}
_PAUSES = {"eval": "testing", "save": "save_checkpoint", "checkpoint_for_recover": "save_checkpoint"}


class ArealLog(LogReader):
    dialect, markers = DIALECTS["areal"], (_TIMERS, _LENGTHS, _TURNS, _HEADER, _YAML)
    step_lines = "a table with 'timeperf/train_step'"
    config_advice = "give the run's YAML file with --config FILE (AReaL saves it as config.yaml among its logs)"

    def __init__(self) -> None:
        super().__init__()
        self._number = 1
        self._timers: dict[str, str] = {}
        self._lengths: dict[str, str] = {}
        self._earlier_timers: set[str] = set()

    def read(self, hit: Hit) -> None:
        if hit.marker == _YAML:
            if (lines := _YAML_LINES.match(hit.text, hit.start, hit.horizon)) and (config := _config(lines[0])):
                self._end_table()
                self.history.configure(config)
        elif hit.marker == _TIMERS:
            self._add_cells(self._timers, dict(_TIMER.findall(hit.line)))
        elif hit.marker == _LENGTHS:
            self._add_cells(self._lengths, dict(_LENGTH.findall(hit.line)))
        elif hit.marker == _TURNS:
            self._add_cells(self._lengths, dict(_NUM_TURNS.findall(hit.line)))
        elif header := _STEP.search(hit.line):
            self._end_table()
            self._number = int(header[1])

    def _add_cells(self, known: dict[str, str], cells: dict[str, str]) -> None:
        # An excerpt may lack the headers, so a name that comes again begins the next table.
        if not known.keys().isdisjoint(cells):
            self._end_table()
        known |= cells

    def finish(self) -> None:
        """Take in the last table, unless the log was cut inside it."""
        if self._timers.keys() >= self._earlier_timers & _STAGES.keys():
            self._end_table()

    def _end_table(self) -> None:
        if "train_step" in self._timers:
            self.history.add(self._number, _times(self._timers) | _lengths(self._lengths))
            self._number, self._earlier_timers = self._number + 1, set(self._timers)
        self._timers.clear()
        self._lengths.clear()

    def implied(self, config: Config, stages_s: Mapping[str, float], notes: Notes) -> Settings:
        notes.assume("AReaL does not time a whole step, so it is taken as the sum of the timers.")
        settings: Settings = {}
        if "actor.optimizer_dtype" not in version_of(self.dialect, config).config.defaults:
            # The versions without this key kept FSDP's state in bf16.
            models = (name for name in ("actor", "critic", "ref") if has_section(config, name))
            settings |= {f"{name}.optimizer_dtype": "bfloat16" for name in models}
        if shared := self.shared_devices(config):
            needed = self._needed_devices(config)
            sharing = f"the cluster has {shared}, and they are priced on the {needed} that they ask for"
            notes.unmodelled[f"roles that share a GPU ({sharing})"] = "time"
            settings["cluster.n_gpus_per_node"] = math.ceil(needed / config.count("cluster.n_nodes"))
        return settings

    def shared_devices(self, config: Config) -> int | None:
        needed = self._needed_devices(config)
        devices = config.count("cluster.n_nodes") * config.count("cluster.n_gpus_per_node")
        return devices if devices < needed else None

    def _needed_devices(self, config: Config) -> int:
        return sum(pool.devices for pool in self.dialect.pools(config, Notes()))


def _times(timers: dict[str, str]) -> Metrics:
    """Return the stages. The step has no timer, and is the sum of the others, which follow one another."""
    metrics = {"step": sum(float(value) for timer, value in timers.items() if timer not in _PAUSES)}
    for timer, value in timers.items():
        name = "sleep_and_wake" if timer.endswith(("_onload", "_offload")) else _STAGES.get(timer) or _PAUSES.get(timer)
        if name:
            metrics[name] = metrics.get(name, 0.0) + float(value)
    return metrics


def _lengths(found: dict[str, str]) -> Metrics:
    """Return the lengths. Only whole sequences are logged, so the longest response is taken to have a mean prompt."""
    metrics = {TURNS: float(found["num_turns"])} if "num_turns" in found else {}
    if "prompt_len/avg" not in found:
        return metrics
    prompt = float(found["prompt_len/avg"])
    for theirs, ours in (("avg", "mean"), ("max", "max")):
        if value := found.get(f"prompt_len/{theirs}"):
            metrics[f"prompt_length/{ours}"] = float(value)
        if value := found.get(f"seq_len/{theirs}"):
            metrics[f"response_length/{ours}"] = max(0.0, float(value) - prompt)
    return metrics


@lru_cache(maxsize=1)
def _config(text: str) -> LoggedConfig | None:
    try:
        settings = dict(flattened(parse_yaml(text, "the log")))
    except InputError:
        return None
    return LoggedConfig(settings) if "actor.path" in settings else None
