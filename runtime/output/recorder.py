"""Turns the controller's records into the run's folder and a line of progress for each step."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from realplan.planner.cost.step.events import Event
from realplan.planner.plan import Plan
from realplan.runtime.checkpoints.manifest import Manifest
from realplan.runtime.output.health import HealthWatch
from realplan.runtime.output.metrics import rollout_lines, step_metrics
from realplan.runtime.output.progress import progress_line
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.output.saved_adapters import complete_adapters
from realplan.runtime.output.saved_model import complete_model
from realplan.runtime.output.trace_writer import TraceWriter
from realplan.runtime.output.validation import validation_metrics
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.prepared import Prepared

logger = logging.getLogger("realplan")


class Recorder:
    def __init__(self, plan: Plan, prepared: Prepared, folder: RunFolder, steps: int, health: HealthWatch) -> None:
        self.history: list[dict[str, Any]] = []
        self._plan, self._prepared, self._folder, self._steps = plan, prepared, folder, steps
        self._trace = TraceWriter(folder.path)
        self._line: dict[str, Any] = {}
        # What happened since the last step, for the next one's line.
        self._interlude: dict[str, float] = {}
        self._validation: list[PhaseRecord] = []
        self._previous_s = self._loaded_s = self._switching_since_s = time.time()
        self._steps_before_loading = 0
        self._health = health

    @property
    def step_s(self) -> float:
        """Return the time of the step whose body was just added."""
        return float(self._line["timing_s/step"])

    def add(self, record: PhaseRecord) -> None:
        job, end_s = self._plan.job, max((event.end_s for event in record.events), default=0.0)
        self._trace.add(record)
        match record.phase.part:
            case "prologue":
                self._loaded_s, self._steps_before_loading = end_s, len(self.history)
                if "predicted_s/switch" in self._interlude:
                    self._end_switch()
            case "body":
                self._append("rollouts.jsonl", rollouts := rollout_lines(job, record))
                step_s = max(0.0, end_s - self._previous_s)
                self._line = step_metrics(job, record, step_s, self._plan.predict().step_s) | self._interlude
                self._interlude = {}
                self._health.see(self._line, [line["response"] for line in rollouts])
            case "saving":
                self._save_actor(record)
            case "validation":
                self._validation.append(record)
                self._append("validation.jsonl", rollout_lines(job, record))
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

    def end_step(self) -> dict[str, Any]:
        """Record the step whose phases have been added, and return its metrics. Step 0 is only a validation."""
        line, self._line, validation, self._validation = self._line or {"step": 0}, {}, self._validation, []
        if validation:
            line |= validation_metrics(self._plan.job, validation, self._prepared.held_out_sources)
            self._health.see_validation(line)
        self._append("metrics.jsonl", [line])
        with suppress(OSError):  # The curves only repeat the metrics.
            self._folder.draw_curves(line)
        self.history.append(line)
        if not line["step"]:
            self._loaded_s, self._steps_before_loading = time.time(), 1
        mean_s = (time.time() - self._loaded_s) / max(1, len(self.history) - self._steps_before_loading)
        logger.info("%s", progress_line(line, self._steps, mean_s * (self._steps - line["step"])))
        return line

    def end_interrupted_step(self) -> dict[str, Any] | None:
        """Record a step that was trained and then failed in its save or its validation, if there is one."""
        self._validation = []
        return self.end_step() if self._line else None

    def close(self, open_records: Iterable[PhaseRecord], unfinished: Iterable[Event]) -> None:
        """Complete the trace with the records and events that a failure left."""
        self._trace.close(open_records, unfinished)
        self._folder.close()

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        """Write a step's records. Where there are weights to lose, a failure costs only the records."""
        try:
            self._folder.append(name, lines)
        except OSError as error:
            if not self._plan.job.dataflow.trainers:
                raise
            path, step = self._folder.path / name, lines[0]["step"]
            logger.warning("%s cannot be written (%s), and lacks step %d. The run goes on.", path, error.strerror, step)

    def _save_actor(self, record: PhaseRecord) -> None:
        job, actors, step = self._plan.job, self._folder.actors, record.phase.step
        source = self._prepared.setup.sources["actor"]
        if job.training.lora:
            complete_adapters(actors.draft, job, source, self._prepared.tokenizer)
        else:
            complete_model(actors.draft, record.files, source, self._prepared.tokenizer, job.dtype, step)
        actors.publish()
        if (every := job.training.save_actor_every) and (step % every == 0 or step == self._steps):
            actors.keep(step)

    def _end_switch(self) -> None:
        self._folder.switch_to(self._plan, after_step=self.history[-1]["step"])
        self._interlude["timing_s/switch"] = time.time() - self._switching_since_s
