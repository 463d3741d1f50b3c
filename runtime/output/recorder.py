"""Turns the controller's records into the run's folder and a line of progress for each step."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

from realplan.planner.cost.step.events import Event, Timeline
from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.plan import Plan
from realplan.planner.report.measured import SWITCH
from realplan.planner.report.terminal import seconds
from realplan.runtime.checkpoints.manifest import Manifest
from realplan.runtime.output.metrics import rollout_lines, step_metrics, validation_metrics
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.prepared import Prepared

logger = logging.getLogger("realplan")

# In nats a token. For SmolLM2-135M on a CPU, rounding gives 5e-6 and 0.04, and swapped attention about 1.
LARGE_LOGPROB_GAP = {"fp32": 1e-3, "bf16": 0.2}


class Recorder:
    def __init__(self, plan: Plan, prepared: Prepared, folder: RunFolder, steps: int) -> None:
        self.history: list[dict[str, Any]] = []
        self._plan, self._prepared, self._folder, self._steps = plan, prepared, folder, steps
        self._events: list[Event] = []
        self._validation_events: list[Event] = []
        self._switch_events: list[Event] = []
        # Those of a switch that is under way.
        self._moving_events: list[Event] = []
        self._line: dict[str, Any] = {}
        # What happened since the last step, for the next one's line.
        self._interlude: dict[str, float] = {}
        self._validation: list[PhaseRecord] = []
        self._started_s = self._previous_s = self._loaded_s = self._switching_since_s = time.time()
        self._steps_before_loading = 0
        self._warnings: set[str] = set()

    @property
    def step_s(self) -> float:
        """Return the time of the step whose body was just added."""
        return float(self._line["timing_s/step"])

    def add(self, record: PhaseRecord) -> None:
        job, end_s = self._plan.job, max((event.end_s for event in record.events), default=0.0)
        self._keep_events(record)
        match record.phase.part:
            case "prologue":
                self._loaded_s, self._steps_before_loading = end_s, len(self.history)
                if self._moving_events:
                    self._end_switch()
            case "body":
                step_s = max(0.0, end_s - self._previous_s)
                self._line = step_metrics(job, record, step_s, self._plan.predict().step_s) | self._interlude
                self._interlude = {}
                self._check_logprob_gap(record)
                self._folder.append("rollouts.jsonl", rollouts := rollout_lines(job, record))
                if 2 * sum(not line["response"] for line in rollouts) > len(rollouts):
                    self._warn_once(
                        "Most responses are empty. An instruct model ends at once after plain text; "
                        "data.as_messages: true puts the prompts in its chat template."
                    )
            case "saving":
                source = self._prepared.setup.sources["actor"].folder
                self._folder.publish_actor(record.files, source, self._prepared.tokenizer, job.dtype, record.phase.step)
            case "validation":
                self._validation.append(record)
                self._folder.append("validation.jsonl", rollout_lines(job, record))
            case "checkpoint":
                files = sorted(record.state_files, key=lambda file: file.name)
                manifest = Manifest(record.phase.step, self._prepared.identity.values, files)
                self._folder.commit_checkpoint(manifest, job.training.keep_checkpoints)
        self._previous_s = max(self._previous_s, end_s if record.phase.part == "body" else time.time())

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Count the time of a search apart from that of the steps."""
        began_s = time.time()
        yield
        self._previous_s = time.time()
        self._interlude["timing_s/search"] = self._previous_s - began_s
        self._loaded_s += self._previous_s - began_s  # The time left should not count on more searches.

    def begin_switch(self, plan: Plan, predicted_s: float) -> None:
        """Note that the run switches to this plan.

        A handover and a prologue follow. The folder gets the plan only after both, when it is known to load.
        """
        self._plan, self._interlude["predicted_s/switch"] = plan, predicted_s
        self._switching_since_s = time.time()

    def end_step(self) -> None:
        line, self._line = self._line, {}
        if self._validation:
            line |= validation_metrics(self._plan.job, self._validation)
            self._validation = []
        self.history.append(line)
        self._folder.append_metrics(line)
        mean_s = (time.time() - self._loaded_s) / (len(self.history) - self._steps_before_loading)
        left_s = mean_s * (self._steps - line["step"])
        logger.info("%s", _progress(line, self._steps, left_s))
        if any(value for name, value in line.items() if name.endswith("/cut_ratio")):
            self._warn_once(
                "In a reward model's own tokens, some samples exceed lengths.prompt + lengths.response, and lose their "
                "beginning. Raise lengths.prompt to make room; metrics.jsonl has their share, as cut_ratio."
            )

    def close(self, open_records: Iterable[PhaseRecord], unfinished: Iterable[Event]) -> None:
        """Write the trace, with the records and events that a failure left."""
        for record in open_records:
            self._keep_events(record)
        try:
            if self._line:  # The step was trained, and then its save or its validation failed.
                self._folder.append_metrics(self._line)
        finally:
            others = {
                "Validation": self._timeline(self._validation_events),
                SWITCH: self._timeline(self._switch_events),
                "Unfinished": self._timeline([*self._moving_events, *unfinished]),
            }
            self._folder.close(self._timeline(self._events), others)

    def _end_switch(self) -> None:
        events, self._moving_events = self._moving_events, []
        self._folder.switch_to(self._plan, after_step=self.history[-1]["step"])
        self._switch_events += events
        self._interlude["timing_s/switch"] = time.time() - self._switching_since_s

    def _check_logprob_gap(self, record: PhaseRecord) -> None:
        """Warn if the decoder and the trainer disagree.

        Where older weights drew the tokens, the gap also has what was learnt since, and proves nothing.
        """
        gap, dtype = self._line.get("actor/logprob_gap", 0.0), self._plan.job.dtype
        if record.rollouts.version == record.phase.step - 1 and not gap <= LARGE_LOGPROB_GAP[dtype]:
            self._warn_once(
                f"The decoder's and the trainer's log-probabilities differ by more than {LARGE_LOGPROB_GAP[dtype]:g} "
                f"a token (actor/logprob_gap), which rounding in {dtype} does not explain. One of them may be wrong on "
                "this hardware; 'make gpu-check' tests both."
            )

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning(warning)

    def _keep_events(self, record: PhaseRecord) -> None:
        if record.phase.part == "handover" or (record.phase.part == "prologue" and self._moving_events):
            self._moving_events += record.events
        else:
            (self._validation_events if record.phase.validates else self._events).extend(record.events)

    def _timeline(self, events: Iterable[Event]) -> Timeline:
        origin_s = self._started_s
        return tuple(replace(event, start_s=event.start_s - origin_s, end_s=event.end_s - origin_s) for event in events)


def _progress(line: dict[str, Any], steps: int, left_s: float) -> str:
    def headline(prefix: str, reward: str) -> list[str]:
        if reward in line:
            return [f"reward {line[reward]:.3f}"]
        return [f"loss {line[name]:.4f}" for name in [f"{prefix}actor/loss"] if name in line]

    parts = [
        f"step {line['step']}/{steps}",
        *headline("", "critic/score/mean"),
        *(f"held-out {figure}" for figure in headline("val/", "val/score/mean")),
        f"response {line['response_length/mean']:.1f} tokens",
        f"measured {seconds(line['timing_s/step'])}",
        f"predicted {rough_seconds(line['predicted_s/step'])}",
        f"{timedelta(seconds=round(left_s))} left",
    ]
    return "  ".join(parts)
