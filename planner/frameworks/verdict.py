"""Holds what `check` found out about a config, for a terminal, a notebook and JSON."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from realplan.planner.cost.step.prediction import SUMMARY_KEYS, Prediction
from realplan.planner.cost.step.rounding import describe_need, rough_gib
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.frameworks.checked_plan import checked_plan
from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.effects import EFFECTS, may_need_more
from realplan.planner.frameworks.environment import has_uncounted_turns
from realplan.planner.frameworks.reading.reader import Reading
from realplan.planner.frameworks.reading.versions import Version
from realplan.planner.frameworks.suggestions import WORTHWHILE_GAIN, Trial, describe_changes, engine_proviso, old_values
from realplan.planner.plan import Plan, view_of
from realplan.planner.report.blocks import Block, Heading, Paragraph, View, bulleted
from realplan.planner.report.headline import headline, with_range
from realplan.planner.report.overview import details
from realplan.planner.report.source import question_of_turns
from realplan.planner.spec.models import Model
from realplan.planner.spec.plan_file import check_plan_destination, kind_of_file

REJECTED_STATUS = 4


@dataclass(frozen=True, repr=False)
class Verdict(View):
    """Says whether a framework's config is valid, whether it fits, and what would be faster."""

    version: Version
    reading: Reading
    suggestions: list[Trial]
    # What the versions that suit the keys as well would answer, where that differs.
    disagreements: list[str]

    @property
    def dialect(self) -> Dialect:
        return self.version.dialect

    @property
    def config(self) -> Config:
        return self.version.config

    @cached_property
    def plan(self) -> Plan | None:
        """Return the config as a plan, with what was assumed and what is not modelled. It needs a valid layout."""
        return checked_plan(self.version.audit, self.reading) if self.reading.plan else None

    @property
    def prediction(self) -> Prediction | None:
        return self.reading.plan.predict() if self.reading.plan else None

    @property
    def violations(self) -> list[str]:
        return [*self.version.audit.violations, *self.reading.notes.violations]

    @property
    def unknown_keys(self) -> list[str]:
        return list(self.version.audit.unknown)

    @property
    def _question(self) -> str | None:
        """Ask for the turns of an agent, if its price lacks them."""
        plan = self.reading.plan
        return question_of_turns(plan.job) if plan and has_uncounted_turns(plan.job, plan.profile) else None

    @property
    def files(self) -> list[str]:
        """Return the files that were read, from the current folder if they lie in it."""
        folders = (model.path for _, model in self.reading.job.models if isinstance(model, Model) and model.path)
        models = (path / "config.json" if path.is_dir() else path for path in folders)
        files, here = (path.absolute() for path in (*self.reading.notes.files, *models)), Path.cwd()
        return [*dict.fromkeys(str(file.relative_to(here) if file.is_relative_to(here) else file) for file in files)]

    @property
    def valid(self) -> bool | None:
        """Say whether the framework would start. It is None for a fork, and for a version whose rules are not known."""
        if self.violations:
            return False
        return None if self.version.audit.refused or not self.dialect.release.is_supported else True

    @property
    def fits(self) -> bool | None:
        return self.reading.fits

    @property
    def exit_status(self) -> int:
        if self.violations:
            return REJECTED_STATUS
        return DoesNotFitError.exit_status if self.fits is False else 0

    @property
    def limits(self) -> list[str]:
        """Describe each memory that is too small."""
        starved, prediction = self.reading.notes.starved, self.prediction
        return [*([starved] if starved else []), *(prediction.shortfalls() if prediction else [])]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the config as a plan, with the hyperparameters, data and reward that a job has keys for."""
        check_destination(Path(path))
        if not self.plan:
            raise InputError(f"{path}: is not written, because the config has no valid layout")
        self.plan.save(path)

    def to_dict(self) -> dict[str, Any]:
        notes, prediction = self.reading.notes, self.prediction
        return {
            **(prediction.to_dict() if prediction else dict.fromkeys(SUMMARY_KEYS)),
            "framework": self.dialect.name,
            "framework_version": self.dialect.release.name,
            "version_reason": self.version.reason,
            "other_versions": self.disagreements,
            "files": self.files,
            "valid": self.valid,
            "violations": self.violations,
            "unknown_keys": self.unknown_keys,
            "fits": self.fits,
            "limits": self.limits,
            "peak": prediction.describe_peak() if prediction else None,
            "assumptions": [*filter(None, [self._question]), *notes.assumptions],
            "unmodelled": list(notes.unmodelled),
            "suggestions": [self._suggestion(trial) for trial in self.suggestions],
        }

    def _suggestion(self, trial: Trial) -> dict[str, Any]:
        assert trial.reading.plan
        prediction = trial.reading.plan.predict()
        return {
            **describe_changes(self.dialect, self.config, trial.changes),
            "step_s": trial.step_s,
            "step_range_s": list(prediction.step_range_s),
            "peak_memory_gib": prediction.peak_memory_gib,
            "near_memory_limit": prediction.near_memory_limit,
            "devices": trial.devices,
        }

    def _blocks(self) -> list[Block]:
        notes = self.reading.notes
        unmodelled = [f"{setting}: may mean {EFFECTS[effect].meaning}" for setting, effect in notes.unmodelled.items()]
        blocks = [
            *bulleted("Unknown keys, whose effect is not priced", self.version.audit.remarks()),
            *self._validity(),
            *self._memory(),
            *([Paragraph(self._question, "alarm")] if self._question else []),
            *bulleted("Other versions", self.disagreements),
            *self._changes(),
            *bulleted("Not modelled", unmodelled),
            *bulleted("Assumed", notes.assumptions),
            *bulleted("Files read", self.files),
        ]
        if self.reading.plan:
            view = view_of(self.reading.plan)
            blocks += [Heading(view.title), *details(view)]
        return blocks

    def _validity(self) -> Iterator[Block]:
        title = f"{self.dialect.title} {self.dialect.version}"
        if self.violations:
            yield Paragraph(f"{title} would reject this config.", "alarm")
        elif self.version.audit.refused:
            yield Paragraph(f"{title} would refuse those keys. The rest is checked as for a fork of it.", "alarm")
        elif not self.dialect.release.is_supported:
            yield Paragraph(f"This looks like {title}, whose defaults are known but not its rules.", "alarm")
        else:
            yield Paragraph(f"Valid for {title}{f', {self.dialect.proviso}' * bool(self.unknown_keys)}.")
        yield from (Paragraph(f" - {violation}") for violation in self.violations)
        if len(self.dialect.releases) > 1:
            yield Paragraph(f"That version is taken because {self.version.reason}.{self._way_to_another}")

    @property
    def _way_to_another(self) -> str:
        return "" if "--framework-version" in self.version.reason else " --framework-version names another."

    def _memory(self) -> Iterator[Block]:
        if not (prediction := self.prediction):
            return
        outcome = "Predicted not to fit" if self.limits else "Predicted to fit"
        cause = "the allocator's allowance is assumed" if self._is_close_call else "of what is not modelled"
        doubt = "." if self.fits is not None else f", but that is undecided, because {cause}."
        yield Paragraph(outcome + doubt, "alarm" if self.fits is False else "plain")
        yield from (Paragraph(f" - {limit}") for limit in self.limits)
        if not self.limits:
            used, host = prediction.peak_host_memory_gib, prediction.host_memory_limit_gib
            yield Paragraph(f" - At the peak, {prediction.describe_peak()}")
            if used:
                need = describe_need(used, host)
                yield Paragraph(f" - Offloading needs {need} of a node's host memory, which has {rough_gib(host)}")
        yield from headline(prediction)

    @property
    def _is_close_call(self) -> bool:
        """Say whether all that is too small is the rollout engine, and by less than the allocator's allowance."""
        notes = self.reading.notes
        return self.limits == [notes.starved] and notes.starved_by <= 1

    @property
    def _works(self) -> bool:
        return not self.reading.notes.violations and not self.limits

    def _changes(self) -> Iterator[Block]:
        if self.suggestions and self._works:
            yield from bulleted("Faster", map(self._advice, sorted(self.suggestions, key=lambda trial: trial.step_s)))
        elif self.suggestions:
            yield from bulleted("To make it run", map(self._advice, self.suggestions))
        elif self._works and self.valid and not self.unknown_keys and not self._question:
            yield Paragraph(self._no_gain)
        elif self.reading.notes.violations or self.fits is False:
            search = f" After --out plan.yaml, 'realplan search plan.yaml' tries all of {self.dialect.title}'s layouts."
            yield Paragraph(f"No small change was found that makes it run.{'' if self.violations else search}")

    @property
    def _no_gain(self) -> str:
        if may_need_more(self.reading.notes.unmodelled.values()):
            return f"No small change that is sure to fit gains {WORTHWHILE_GAIN:.0%}."
        return f"This config is already good: no small change gains {WORTHWHILE_GAIN:.0%}."

    def _advice(self, trial: Trial) -> str:
        assert trial.reading.plan
        facts, prediction = self._suggestion(trial), trial.reading.plan.predict()
        devices = f" on {facts['devices']} GPUs" if facts["devices"] != self.reading.job.cluster.devices else ""
        step = with_range(trial.step_s, prediction.uncertainty, "s")
        close = ", close to the memory limit" if prediction.near_memory_limit else ""
        gain = f"{self.prediction.step_s / trial.step_s:.2f}x as fast, " if self.prediction and self._works else ""
        outcome = f"{gain}{step} a step and {rough_gib(prediction.peak_memory_gib)} GiB{devices}{close}"
        proviso, old = engine_proviso(self.reading, trial.reading), old_values(self.dialect, self.config, trial.changes)
        return f"{outcome}{proviso}: {facts['change']}" + (old and f"\n   (was: {old})")


def check_destination(path: Path) -> None:
    check_plan_destination(path)
    if path.is_file() and path.stat().st_size and kind_of_file(path) != "plan":
        raise InputError(f"{path}: holds something other than a plan, which would be lost; choose another --out")
