"""Gives the verdict of `realplan check` on a config, as a page and as JSON."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from realplan.planner.cost.profile.discovery import ProfileSource
from realplan.planner.cost.step.prediction import SUMMARY_KEYS, Prediction
from realplan.planner.cost.step.rounding import describe_need, rough_gib
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.registry import dialect_named
from realplan.planner.frameworks.reading.reader import GivenFacts, Reading, read
from realplan.planner.frameworks.reading.sources import load_config, words_of
from realplan.planner.frameworks.search import correction_for
from realplan.planner.frameworks.suggestions import WORTHWHILE_GAIN, Adviser, Trial
from realplan.planner.plan import view_of
from realplan.planner.report.blocks import Block, Heading, Paragraph
from realplan.planner.report.headline import headline, with_range
from realplan.planner.report.overview import details
from realplan.planner.spec.job import Job

REJECTED_STATUS = 4

_EFFECTS = {
    "more memory": "more memory",
    "less memory": "less memory",
    "memory": "more memory or less",
    "time": "another step time",
}


@dataclass(frozen=True)
class Verdict:
    dialect: Dialect
    config: Config
    reading: Reading
    suggestions: list[Trial]

    @property
    def prediction(self) -> Prediction | None:
        return self.reading.plan.predict() if self.reading.plan else None

    @property
    def valid(self) -> bool:
        return not self.reading.notes.violations

    @property
    def fits(self) -> bool | None:
        """Say whether the config fits.

        It is None where nothing was priced, or a setting that is not modelled could decide.
        """
        if not self.prediction:
            return None
        fits = self.prediction.fits and not self.reading.notes.starved
        doubts = {"memory", "more memory" if fits else "less memory"}
        return None if doubts & set(self.reading.notes.unmodelled.values()) else fits

    @property
    def exit_status(self) -> int:
        if not self.valid:
            return REJECTED_STATUS
        return DoesNotFitError.exit_status if self.fits is False else 0

    @property
    def limits(self) -> list[str]:
        """Describe each memory that is too small."""
        starved, prediction = self.reading.notes.starved, self.prediction
        return [*([starved] if starved else []), *(prediction.shortfalls() if prediction else [])]

    def to_dict(self) -> dict[str, Any]:
        notes, prediction = self.reading.notes, self.prediction
        return {
            **(prediction.to_dict() if prediction else dict.fromkeys(SUMMARY_KEYS)),
            "framework": self.dialect.name,
            "valid": self.valid,
            "violations": notes.violations,
            "fits": self.fits,
            "limits": self.limits,
            "peak": prediction.describe_peak() if prediction else None,
            "assumptions": notes.assumptions,
            "unmodelled": list(notes.unmodelled),
            "suggestions": [self._suggestion(trial) for trial in self.suggestions],
        }

    def _suggestion(self, trial: Trial) -> dict[str, Any]:
        assert trial.reading.plan
        prediction = trial.reading.plan.predict()
        named = {self.config.name(key).removeprefix("--"): value for key, value in trial.changes.items()}
        is_flags = self.dialect.syntax == "flags"
        dropped = [f"--{key}" for key, value in named.items() if is_flags and (value is None or value is False)]
        words = words_of(self.dialect, named)
        changes = [shlex.join(words), f"remove {' '.join(dropped)}" if dropped else ""]
        return {
            "change": ", and ".join(filter(None, changes)),
            "settings": named,
            "step_s": trial.step_s,
            "step_range_s": list(prediction.step_range_s),
            "peak_memory_gib": prediction.peak_memory_gib,
            "near_memory_limit": prediction.near_memory_limit,
            "devices": trial.devices,
        }

    def __rich__(self) -> RenderableType:
        notes, plan = self.reading.notes, self.reading.plan
        unmodelled = [f"{setting}: may mean {_EFFECTS[effect]}" for setting, effect in notes.unmodelled.items()]
        caveats = (*_listed("Not modelled", unmodelled), *_listed("Assumed", notes.assumptions))
        blocks = [*self._answers(), *self._changes(), *caveats]
        if plan:
            view = view_of(plan)
            blocks += [Heading(view.title), *details(view)]
        return Group(*(block.in_terminal() for block in blocks))

    def _answers(self) -> Iterator[Block]:
        title, prediction = f"{self.dialect.title} {self.dialect.version}", self.prediction
        yield Paragraph(f"Valid for {title}." if self.valid else f"Invalid: {title} would reject it.", "title")
        yield from (Paragraph(f" - {violation}", "alarm") for violation in self.reading.notes.violations)
        if not prediction:
            return
        doubt = ", but a setting that is not modelled could change that" if self.fits is None else ""
        yield Paragraph(f"Predicted {'not ' * bool(self.limits)}to fit{doubt}.", "title")
        yield from (Paragraph(f" - {limit}", "alarm") for limit in self.limits)
        if not self.limits:
            used, host = prediction.peak_host_memory_gib, prediction.host_memory_limit_gib
            yield Paragraph(f" - At the peak, {prediction.describe_peak()}")
            if used:
                need = describe_need(used, host)
                yield Paragraph(f" - Offloading needs {need} of a node's host memory, which has {rough_gib(host)}")
        yield from headline(prediction)

    @property
    def _works(self) -> bool:
        return self.valid and not self.limits

    def _changes(self) -> Iterator[Block]:
        if self.suggestions:
            yield from _listed("Faster" if self._works else "To make it run", map(self._advice, self.suggestions))
        elif self._works:
            yield Paragraph(f"This config is already good: no small change gains {WORTHWHILE_GAIN:.0%}.")
        else:
            yield Paragraph("No small change was found that makes it run.")

    def _advice(self, trial: Trial) -> str:
        assert trial.reading.plan
        facts, prediction = self._suggestion(trial), trial.reading.plan.predict()
        devices = f" on {facts['devices']} GPUs" if facts["devices"] != self.reading.job.cluster.devices else ""
        step = with_range(trial.step_s, prediction.uncertainty, "s")
        close = ", close to the memory limit" if prediction.near_memory_limit else ""
        gain = f"{self.prediction.step_s / trial.step_s:.2f}x as fast, " if self.prediction and self._works else ""
        return f"{gain}{step} a step and {rough_gib(prediction.peak_memory_gib)} GiB{devices}{close}: {facts['change']}"


def _listed(title: str, items: Iterable[str]) -> list[Block]:
    lines = [Paragraph(f" - {item}") for item in items]
    return [Heading(title), *lines] if lines else []


def check(
    path: Path | None,
    words: Sequence[str] = (),
    *,
    device: str | None = None,
    framework: str | None = None,
    variables: Mapping[str, str] | None = None,
    overrides: Sequence[str] = (),
    advise: bool = True,
    profile: ProfileSource | None = None,
) -> Verdict:
    if not device and not any(override.strip().startswith("cluster.device=") for override in overrides):
        raise InputError("no config says which GPU it runs on; name it, as in --device h100")
    notes = Notes()
    dialect, config = load_config(path, words, dialect_named(framework) if framework else None, variables or {}, notes)
    facts = GivenFacts(config.origin, device, overrides)
    reading = read(dialect, config, facts, notes)
    if profile:
        facts = replace(facts, profile=correction_for(dialect, reading.job, profile))
        reading = replace(read(dialect, config, facts), notes=notes)
    config.note_misspellings(notes)
    priced = facts.profile.with_observed_lengths(reading.job) if facts.profile else reading.job
    notes.assumptions += _assumed_of(priced, overrides)
    return Verdict(dialect, config, reading, Adviser(dialect, config, facts, reading).suggestions() if advise else [])


def _assumed_of(job: Job, overrides: Sequence[str]) -> Iterator[str]:
    for part, length in job.lengths:
        is_given = any(override.strip().startswith((f"lengths.{part}", "lengths=")) for override in overrides)
        if length.is_at_cap and not is_given:
            yield f"Every {part} has {length.max:,} tokens, the worst case (--set lengths.{part}.mean=N)."
    if not job.cluster.host_memory_gib:
        host_gib = job.cluster.datasheet.host_memory_gib
        yield f"A node has {host_gib:,.0f} GiB of host memory (--set cluster.host_memory_gib=N)."
    if job.reward_function and not job.reward_function.time_per_sample_s:
        yield "The reward function takes no time (--set models.reward.time_per_sample_s=S)."
    if job.framework:
        for role, nodes in job.framework.pool_nodes.items():
            yield f"The {role}'s GPUs lie on {nodes} nodes, as the config asks, and its collectives cross them."
