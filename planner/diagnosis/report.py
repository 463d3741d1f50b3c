"""Shows a diagnosis in a terminal, in a notebook and as JSON, and saves its correction."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from realplan.planner.correction import repriced
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.rounding import rough, rough_gib, rough_seconds
from realplan.planner.diagnosis.check_command import SOME_CORRECTION
from realplan.planner.diagnosis.evidence import NOTABLE_SHARE, Change, Evidence
from realplan.planner.diagnosis.findings import findings_of
from realplan.planner.diagnosis.memory import logged_memory
from realplan.planner.diagnosis.turns import LoggedTurns
from realplan.planner.errors import InputError
from realplan.planner.frameworks.environment import has_uncounted_turns
from realplan.planner.frameworks.suggestions import WORTHWHILE_GAIN
from realplan.planner.io.files import check_writable
from realplan.planner.plan import view_of
from realplan.planner.report.blocks import Block, Heading, Paragraph, Row, Table, View, bulleted
from realplan.planner.report.headline import describe_step, explain_ranges, with_range
from realplan.planner.report.source import question_of_turns
from realplan.planner.report.terminal import seconds


class Diagnosis(View):
    """Sets a run's measured stages beside their prediction, and says what to change. `realplan.diagnose` makes one."""

    def __init__(self, evidence: Evidence, changes: list[Change]) -> None:
        self._memory = memory = logged_memory(evidence.measurements, evidence.plan.predict())
        changes = [
            replace(change, may_not_fit=True) if memory and memory.may_overflow(change.prediction) else change
            for change in changes
        ]
        self._evidence, self._changes = evidence, changes
        self.framework, self.steps = evidence.framework, evidence.steps
        self.findings, self.suggestions = findings_of(evidence), [change.to_dict() for change in changes]
        self.levers = [change.to_dict() | {"proviso": proviso} for change, proviso in evidence.levers]
        # The correction, which `search` takes as its `profile`.
        self.profile = evidence.correction

    @property
    def stages(self) -> dict[str, dict[str, float | None]]:
        """Return each stage's `measured_s` and `predicted_s`. One is None where nothing times or prices it."""
        measured_s, predicted_s = self._evidence.measured_s, self._evidence.predicted_s
        names = sorted(measured_s | predicted_s, key=lambda name: name == "step")
        return {name: {"measured_s": measured_s.get(name), "predicted_s": predicted_s.get(name)} for name in names}

    @property
    def lengths(self) -> dict[str, dict[str, Any]]:
        """Return what the log says of the tokens of a prompt and a response, and the distribution fitted to that."""
        lengths = {}
        for part, fitted in view_of(self._evidence.plan).job.lengths.parts.items():
            logged = self._evidence.lengths[part]
            quantiles = {"median": 0.5, "p90": 0.9, "p99": 0.99}
            fit = {name: round(fitted.quantile(fraction)) for name, fraction in quantiles.items()}
            lengths[part] = asdict(logged) | {"fitted": None if logged.mean is None else fit}
        return lengths

    def to_dict(self) -> dict[str, Any]:
        evidence = self._evidence
        keys = "framework", "steps", "stages", "lengths", "findings", "suggestions", "levers"
        return {
            **{key: getattr(self, key) for key in keys},
            **evidence.plan.predict().summary(),
            "turns": self._turns._asdict() if self._turns.turns else None,
            "memory": self._memory._asdict() if self._memory else None,
            "gen_is_wait": evidence.gen_is_wait,
            "corrected_step_s": repriced(evidence.plan, self.profile).predict().step_s,
            "assumptions": self._assumptions(),
            "unmodelled": list(evidence.notes.unmodelled),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the correction as a profile. It replaces only an earlier correction, or the one it builds on."""
        path = Path(path)
        check_destination(path)
        if earlier := _profile_in(path):
            has_measured = bool(earlier.links or any(model.tables for model in earlier.models))
            if has_measured and (earlier.models, earlier.links) != (self.profile.models, self.profile.links):
                raise InputError(f"{path}: holds measured layers, which would be lost; choose another --out")
        self.profile.save(path)

    def _blocks(self) -> list[Block]:
        evidence = self._evidence
        shared = f" as priced; the run's roles shared {evidence.shared_devices}" if evidence.shared_devices else ""
        return [
            Paragraph(f"{evidence.title}: {view_of(evidence.plan).title}{shared}", "title"),
            Paragraph(self._basis()),
            Table(("stage", "measured", "share", "predicted", "measured / predicted"), list(self._rows())),
            Paragraph(self._step_against_range()),
            *(Paragraph(sentence) for sentence in self._described_lengths()),
            *([Paragraph(self._memory.describe())] if self._memory else []),
            *bulleted("Findings", self.findings),
            *self._advice(),
            *bulleted("Further levers", (f"{_described(it)}\n   But {why}." for it, why in evidence.levers)),
            *bulleted("Not modelled", evidence.notes.unmodelled),
            *bulleted("Assumed", self._assumptions()),
            Paragraph(f"\n{explain_ranges([evidence.plan.predict()])}"),
        ]

    def _basis(self) -> str:
        steady = self._evidence.measurements.steady
        if steady[0].warms_up:
            return "The times include warming up, since no step follows the first of a start."
        if len(steady) == 1:
            return f"The times of step {steady[0].number}, since the first step warms up."
        return f"Medians of {len(steady):,} of the {self.steps:,} steps, without the first after a start."

    def _rows(self) -> Iterator[Row]:
        step_s = self._evidence.measurements.step_s
        for name, stage in self.stages.items():
            measured_s, predicted_s = stage["measured_s"], stage["predicted_s"]
            is_wait = name == "gen" and self._evidence.gen_is_wait
            measured = (
                ["not timed", ""] if measured_s is None else [_measured(measured_s), f"{measured_s / step_s:.0%}"]
            )
            predicted = "not priced" if predicted_s is None else rough_seconds(predicted_s)
            ratio = f"{rough(measured_s / predicted_s)}x" if measured_s and predicted_s and not is_wait else ""
            yield Row([name, *measured, predicted, ratio], note="is the trainer's wait for rollouts." * is_wait)

    def _step_against_range(self) -> str:
        prediction, step_s = self._evidence.plan.predict(), self._evidence.measurements.step_s
        low_s, high_s = prediction.step_range_s
        side = "below" if step_s < low_s else "above" if step_s > high_s else "within"
        # The range is shown rounded, which may take in a step that lies outside.
        if side != "within" and rough(step_s) in (rough(low_s), rough(high_s)):
            side = "at the edge of"
        return f"Predicted step: {describe_step(prediction)}. The measured one lies {side} that range."

    def _described_lengths(self) -> Iterator[str]:
        for part, length in self._evidence.lengths.items():
            if length.mean is not None:
                longest = f", the longest {length.max:,.0f}" if length.max else ""
                share = f"{100 * length.share_at_cap:.2g}%" if length.share_at_cap else ""
                capped = f", and {share} reach the cap of {length.cap:,}" if share else ""
                yield f"The mean {part} has {length.mean:,.0f} tokens{longest}{capped}."
        yield from self._turns.describe()

    @property
    def _turns(self) -> LoggedTurns:
        """Return the turns that are priced: the log's, or else the user's."""
        job = view_of(self._evidence.plan).job
        time_s = job.environment.time_per_turn_s if job.environment else None
        return LoggedTurns(job.lengths.turns, job.lengths.observation, time_s)

    def _advice(self) -> list[Block]:
        if not self.suggestions:
            return [Heading("Changes"), Paragraph(f"None that was tried is predicted to gain {WORTHWHILE_GAIN:.0%}.")]
        blocks = bulleted(
            "Changes, by their predicted gain under this run's correction", map(_described, self._changes)
        )
        corrected_s, measured_s = self._changes[0].unchanged_step_s, self._evidence.measurements.step_s
        if abs(corrected_s - measured_s) >= NOTABLE_SHARE * measured_s:
            basis = f"Gains are counted from the corrected step of {rough_seconds(corrected_s)}"
            blocks.append(Paragraph(f"{basis}, and the run measured {seconds(measured_s)}."))
        if self._memory and self._memory.excess_gib:
            blocks.append(Paragraph(self._memory.caveat()))
        return blocks

    def _assumptions(self) -> list[str]:
        lengths = self._evidence.plan.job.lengths.parts
        unlogged = [
            f"The log has no length of a {part}: taken as {lengths[part].moment(1):,.0f} tokens "
            f"(--set lengths.{part}.mean=N)."
            for part, length in self._evidence.lengths.items()
            if length.mean is None
        ]
        plan = self._evidence.plan
        questions = [question_of_turns(plan.job)] if has_uncounted_turns(plan.job, plan.profile) else []
        return [*questions, *self._evidence.notes.assumptions, *unlogged]


def next_step(diagnosis: Diagnosis, correction: Path | None) -> Iterator[str]:
    """Yield the lines that follow the report in a terminal: where the correction is, and how to check a change."""
    evidence = diagnosis._evidence
    # The first finding already has the command for settings that the run did not have.
    check = None if evidence.contradiction else evidence.check
    if correction or check:
        yield ""
    if correction:
        yield f"Wrote the correction to {correction}.{'' if check else ' Give it as --profile.'}"
    if check:
        # Without the correction, `check` would take every sequence at its cap.
        first = " under it," if correction else f", diagnose with --out {SOME_CORRECTION}, and"
        yield f"To check a change{first} add its settings to: {check.line(correction or SOME_CORRECTION)}"


def check_destination(path: Path) -> None:
    """Refuse to write a correction over anything but a profile, such as the log itself."""
    check_writable(path)
    if path.is_file() and path.stat().st_size and not _profile_in(path):
        raise InputError(f"{path}: holds something other than a profile, which would be lost; choose another --out")


def _profile_in(path: Path) -> Profile | None:
    with suppress(InputError):
        return Profile.load(path) if path.is_file() else None
    return None


def _measured(time_s: float) -> str:
    return seconds(time_s) if time_s >= 1e-3 else "under 1 ms"


def _described(change: Change) -> str:
    prediction = change.prediction
    step = f"{with_range(prediction.step_s, prediction.uncertainty, 's')} a step"
    memory = f" and {rough_gib(prediction.peak_memory_gib)} GiB"
    if change.may_not_fit:
        memory += ", which may not fit"
    elif prediction.near_memory_limit:
        memory += ", close to the memory limit"
    elif not prediction.fits:
        memory = " and no more memory than now"
    old = change.old_values and f"\n   (was: {change.old_values})"
    return f"{change.unchanged_step_s / prediction.step_s:.2f}x as fast, {step}{memory}: {change.text}{old}"
