"""Reads verl's console log, which has a dump of the config and then one line for each step:

step:2 - response_length/mean:289.7 - timing_s/gen:21.3 - timing_s/update_actor:1.6 - timing_s/step:27.8
"""

import re
from collections.abc import Mapping

from realplan.planner.diagnosis.logs.base import NUMBER, LogReader, launch_in
from realplan.planner.diagnosis.logs.history import LoggedConfig, Metrics
from realplan.planner.diagnosis.logs.printed_dict import printed_dict
from realplan.planner.diagnosis.logs.scanning import Hit
from realplan.planner.diagnosis.measurements import PAUSES
from realplan.planner.diagnosis.memory import ALLOCATED, RESERVED
from realplan.planner.diagnosis.rollouts import DROPPED, GAINED, SURPLUS
from realplan.planner.diagnosis.stages import TIMED_STAGES
from realplan.planner.diagnosis.turns import TOOLS_TIME, TURNS
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.dialects.verl.keys import ACTOR

_METRICS, _DUMP, _COMMAND = "timing_s/step:", "'actor_rollout_ref': {", "actor_rollout_ref.model.path="

# Each pattern begins with a literal, which `re` finds far faster than it tries alternatives.
_STEP = re.compile(r"step:(?<![_/]step:)(\d{1,12}) - ")
_TIMER = re.compile(rf"timing_s/([\w./]+):{NUMBER}")
_RESPONSE, _PROMPT = (
    re.compile(rf"({part}_length/(?:mean|max|clip_ratio)):{NUMBER}") for part in ("response", "prompt")
)
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_COUNT = re.compile(rf"(num_gen_batches):{NUMBER}")
_MESSAGES = re.compile(rf"num_turns/mean:(?<!val-aux/num_turns/mean:){NUMBER}")
_DRAFTS = re.compile(rf"({GAINED}):{NUMBER}")
_MEMORY = re.compile(rf"({ALLOCATED}|{RESERVED}):{NUMBER}")
_FILTERED = re.compile(rf"training/filter_groups/(evicted|discarded_surplus)_samples:{NUMBER}")

_PARTS_OF_GEN = (
    "reshard",
    *(f"agent_loop/generate_sequences/{kind}" for kind in ("mean", "max")),
    *(f"agent_loop/slowest/{kind}" for kind in ("tool_calls", "compute_score")),
)
_TIMERS = {
    **{name: name for name in (*TIMED_STAGES, *PAUSES, *_PARTS_OF_GEN, "step")},
    **dict.fromkeys(("gen_max", "wait_prev_gen"), "gen"),
    **dict.fromkeys(("sync_rollout_weights", "param_sync", "timing_s/param_sync"), "update_weights"),
    **dict.fromkeys(("RefPolicy", "Role.RefPolicy"), "ref"),
    "agent_loop/tool_calls/mean": TOOLS_TIME,
}


class VerlLog(LogReader):
    dialect, markers = DIALECTS["verl"], (_METRICS, _DUMP, _COMMAND)
    step_lines = "'step:1 - ... - timing_s/step:...' (trainer.logger must have console)"
    config_advice = "give the launch script with --config SCRIPT, or W&B's config.yaml or debug.log"
    hides_logprobs_in_gen = True

    _last_dump: tuple[str, LoggedConfig] | None = None

    def read(self, hit: Hit) -> None:
        if hit.marker == _METRICS:
            _, *records = _STEP.split(hit.line)
            for number, text in zip(records[::2], records[1::2], strict=True):
                if "step" in (metrics := _metrics(text)):
                    self.history.add(int(number), metrics)
        elif config := self._dump(hit) if hit.marker == _DUMP else launch_in(self.dialect, hit.line):
            self.history.configure(config)

    def _dump(self, hit: Hit) -> LoggedConfig | None:
        if not (self._last_dump and hit.text.startswith(self._last_dump[0], hit.start)):
            if not (found := printed_dict(hit)) or "trainer.nnodes" not in found[0]:
                return None
            self._last_dump = hit.text[hit.start : found[1]], self._as_launched(found[0])
        return self._last_dump[1]

    def _as_launched(self, dump: Settings) -> LoggedConfig:
        """Return a dump without what verl filled in, so that a changed key carries over to those that follow it."""
        older, defaults = self.dialect.older_names, self.dialect.defaults

        def is_filled_in(key: str, value: object) -> bool:
            if followed := _REFERENCE.fullmatch(str(defaults.get(key))):
                return value == dump.get(followed[1])
            # verl lists older keys, empty, beside the keys that replace them.
            return value is None and key in older

        return LoggedConfig({key: value for key, value in dump.items() if not is_filled_in(key, value)})

    def implied(self, config: Config, stages_s: Mapping[str, float], notes: Notes) -> Settings:
        if "ref" not in stages_s or config.flag("algorithm.use_kl_in_reward") or config.flag(f"{ACTOR}.use_kl_loss"):
            return {}
        # Forks run it for losses of their own, and a launch command may not show that its version is an early one.
        notes.assume(
            "The log shows a reference, though the config has no KL term, so it is priced with "
            "algorithm.use_kl_in_reward=True. Give check that too."
        )
        return {"algorithm.use_kl_in_reward": True}


def _metrics(text: str) -> Metrics:
    found = (*_RESPONSE.findall(text), *_PROMPT.findall(text), *_COUNT.findall(text), *_DRAFTS.findall(text))
    metrics = {name: float(value) for name, value in found}
    metrics |= {DROPPED if kind == "evicted" else SURPLUS: float(groups) for kind, groups in _FILTERED.findall(text)}
    for name, value in _MEMORY.findall(text):
        metrics[name] = max(metrics.get(name, 0.0), float(value))
    if messages := _MESSAGES.search(text):
        metrics[TURNS] = float(messages[1]) / 2  # verl counts the prompt and each tool's answer as a turn too.
    for timer, value in _TIMER.findall(text):
        if name := _TIMERS.get(timer):
            metrics[name] = metrics.get(name, 0.0) + float(value)
    return metrics
