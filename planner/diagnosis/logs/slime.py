"""Reads the console log of slime and its fork miles, in which a step has three lines:

perf 1: {'rollout/response_len/mean': 7577.9, 'perf/rollout_time': 64.8}
rollout 1: {'rollout/response_lengths': 7577.9, 'rollout/total_lengths': 7729.9}
perf 1: {'perf/train_wait_time': 96.9, 'perf/actor_train_time': 119.4, 'perf/train_time': 161.9}
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from realplan.planner.diagnosis.logs.base import NUMBER, LogReader, launch_in
from realplan.planner.diagnosis.logs.history import LoggedConfig, Metrics
from realplan.planner.diagnosis.logs.scanning import Hit, without_colours
from realplan.planner.diagnosis.measurements import DRAWN, UNTIMED_VALIDATION
from realplan.planner.diagnosis.rollouts import DROPPED, GAINED
from realplan.planner.diagnosis.turns import TOOLS_TIME, TURNS
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import PROGRAM
from realplan.planner.frameworks.dialects.registry import DIALECTS

_METRICS, _COMMAND, _TABLE, _TABLE_END = ": {'", "--hf-checkpoint", "-- arguments --", "- end of arguments -"

_RECORD = re.compile(r"(perf|rollout|eval|multi_turn) (\d{1,12})$")
_METRIC = re.compile(
    r"/(\w+_(?:time|time/mean|lengths|len/mean|len/max|number_mean)|truncated(?:_ratio)?|"
    rf"{GAINED}|drop_[\w.-]+)': {NUMBER}[,)}}]"
)
_DEVICE_MEMORY = re.compile(rf"'total_GB': {NUMBER}")
_ARGUMENT = re.compile(r"  (\w+) \.{3,} (.*?)(?: ?\[repeated \d+x.*)?$", re.MULTILINE)
# One of its modules or flags.
_OF_MILES = re.compile(r"miles(_plugins)?\.\w|(use-)?miles-router")
_NAMES = {
    "rollout_time": "gen",
    "update_weights_time": "update_weights",
    "log_probs_time": "old_log_prob",
    "ref_log_probs_time": "ref",
    "actor_train_time": "update_actor",
    "sleep_time": "sleep_and_wake",
    "wake_up_time": "sleep_and_wake",
    "save_model_time": "save_checkpoint",
    # The sum is `perf/step_time`, which older versions lack.
    "train_wait_time": "step",
    "train_time": "step",
    "response_len/mean": DRAWN,
    "response_len/max": "response_length/max",
    "response_lengths": "response_length/mean",
    "truncated_ratio": "response_length/clip_ratio",
    "truncated": "response_length/clip_ratio",
    GAINED: GAINED,
    "round_number_mean": TURNS,
    "non_generation_time/mean": TOOLS_TIME,
}


class SlimeLog(LogReader):
    dialect, markers = DIALECTS["slime"], (_METRICS, _COMMAND, _TABLE)
    step_lines = "\"perf 1: {'perf/train_time': ...}\""
    times_the_wait = False

    _has_command = False
    # An evaluation has no timer, and lies in the wait of the step that ends next.
    _has_evaluated = False

    def read(self, hit: Hit) -> None:
        if hit.marker == _METRICS and (memory := _DEVICE_MEMORY.search(hit.line)):
            self.device_gib = float(memory[1])
        elif hit.marker == _METRICS:
            self._read_metrics(hit.line)
        elif hit.marker == _COMMAND and (config := launch_in(self.dialect, hit.line)):
            self._has_command = True
            self.history.configure(config)
        elif hit.marker == _TABLE and not self._has_command:
            table = hit.text[hit.stop : max(hit.stop, hit.text.find(_TABLE_END, hit.stop, hit.horizon))]
            if config := _arguments(table):
                self.history.configure(config)

    def _read_metrics(self, line: str) -> None:
        opening = line.find(_METRICS)
        if not (record := _RECORD.search(line, max(0, opening - 24), opening)):
            return
        if record[1] == "eval":
            self._has_evaluated = True
        elif "}" in line[opening:] and (metrics := _metrics(dict(_METRIC.findall(line, opening)))):
            if "step" in metrics and self._has_evaluated:
                metrics[UNTIMED_VALIDATION], self._has_evaluated = 1.0, False
            self.history.add(int(record[2]), metrics)

    def implied(self, config: Config, stages_s: Mapping[str, float], notes: Notes) -> Settings:
        # The table of arguments does not name the program.
        overlaps = stages_s.get("gen", 0) + stages_s.get("update_actor", 0) > stages_s["step"]
        return {PROGRAM: "train_async.py"} if overlaps and not config.get(PROGRAM) else {}

    def fork(self, config: Config) -> str | None:
        return "miles" if any(_OF_MILES.match(str(word)) for pair in config.given.items() for word in pair) else None


def _metrics(found: dict[str, str]) -> Metrics:
    metrics: Metrics = {}
    for key, value in found.items():
        if name := _NAMES.get(key):
            metrics[name] = float(value) + (metrics.get(name, 0.0) if key.endswith("_time") else 0.0)
    if dropped := [float(groups) for reason, groups in found.items() if reason.startswith("drop_")]:
        metrics[DROPPED] = sum(dropped)
    if "total_lengths" in found and "response_lengths" in found:
        metrics["prompt_length/mean"] = max(0.0, float(found["total_lengths"]) - float(found["response_lengths"]))
    return metrics


@lru_cache(maxsize=1)
def _arguments(table: str) -> LoggedConfig | None:
    """Return the flags in Megatron's table of arguments, without the defaults that would read as choices."""
    flags: Settings = {key.replace("_", "-"): value.strip() for key, value in _ARGUMENT.findall(without_colours(table))}
    if "hf-checkpoint" not in flags:
        return None
    flags |= {f"no-{key}": True for key in ("offload-train", "offload-rollout") if flags.get(key) == "False"}
    defaults = {"over-sampling-batch-size": flags.get("rollout-batch-size"), "sglang-kv-cache-dtype": "auto"}
    return LoggedConfig(
        {
            key: value
            for key, value in flags.items()
            if value not in ("None", defaults.get(key)) and not str(value).endswith(".sglang_rollout.generate_rollout")
        }
    )
