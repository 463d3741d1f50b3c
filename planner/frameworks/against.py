"""Exports a plan as the changes to a script that a team already runs."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.frameworks.carrying.exporting import remarks_on_options
from realplan.planner.frameworks.changes import Change, applied
from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.dialects.base import Dialect, describe_versions
from realplan.planner.frameworks.editor import Editor
from realplan.planner.frameworks.export import Export, expressed
from realplan.planner.frameworks.launch import EditableLaunch
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.frameworks.reading.reader import facts_of, read
from realplan.planner.frameworks.reading.sources import load_config
from realplan.planner.frameworks.reading.versions import version_of
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.io.quoting import command_line
from realplan.planner.plan import Plan
from realplan.planner.report.blocks import Block, Code, Heading, Paragraph
from realplan.planner.report.headline import describe_step
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job


@dataclass(frozen=True, repr=False)
class Difference(Export):
    """Holds the changes that make a script run a plan. `words` are those that it gains."""

    dialect: Dialect
    script: str
    changes: list[Change]
    # Whatever changes beyond the layouts and budgets.
    warnings: list[str]

    def applied_to(self, words: Sequence[str]) -> list[str]:
        """Return a launch's words with the changes made."""
        return applied(self.dialect, words, self.changes)

    def _blocks(self) -> list[Block]:
        version = f"{self.dialect.title} {self.dialect.release.name}"
        title = f"Changes to {self.script}" if self.changes else f"Nothing to change in {self.script}"
        blocks: list[Block] = [Paragraph(f"{title}, as {version} reads it", "title")]
        blocks += [Paragraph(warning, "alarm") for warning in self.warnings]
        lines = {
            "Add": [_text(new) for _, old, new in self.changes if not old],
            "Change": [f"{_text(old)}  ->  {_text(new)}" for _, old, new in self.changes if old and new],
            "Remove": [_text(old) for _, old, new in self.changes if not new],
        }
        for heading in (heading for heading in lines if lines[heading]):
            blocks += [Heading(heading), Code([f"  {line}" for line in lines[heading]])]
        step = Heading(f"Predicted step: {describe_step(self.plan.predict())}.")
        return [*blocks, step, *map(Paragraph, self.remarks)]


def _text(words: Sequence[str]) -> str:
    return command_line(map(readable, words))


def difference(
    dialect: Dialect,
    plan: Plan,
    script: Path,
    version: str | None,
    variables: Mapping[str, str],
    arguments: Sequence[str],
) -> Difference:
    notes = Notes()
    audit, rivals = _read_script(dialect, plan, script, version, variables, arguments, notes)
    dialect, launch = audit.dialect, EditableLaunch(audit.dialect, audit.config)
    settings, target, remarks = expressed(dialect, plan)
    editor = Editor(launch, target)
    if reason := next(editor.other_experiments(settings), None):
        device = target.job.cluster.device_name
        raise InputError(
            f"{plan.origin}: is a plan for another experiment than that of {script}: {reason}. Edit the script, or "
            f"search from it: realplan check {shlex.quote(str(script))} --device {shlex.quote(device)} "
            f"--out checked.yaml, and then realplan search checked.yaml"
        )
    edits = editor.edits()
    if faults := editor.faults(edits):
        raise InputError(f"{plan.origin}: no change to {script} gives this plan; after the nearest, {faults[0]}")
    after, changes = editor.read(edits), launch.changes(edits)
    assert after.plan, "a reading without faults has one"
    remarks += [*_broken_elsewhere(rivals, changes, target.job), *editor.remarks(), *notes.assumptions]
    remarks += [f"Also mend this, which {dialect.title} would reject: {violation}." for violation in audit.violations]
    if unknown := [readable(key) for key in audit.unknown if key in Audit(dialect, launch.edited(edits)).unknown]:
        remarks.append(f"These unknown keys stay, and their effect is not priced: {listed(unknown)}.")
    # What the script does not model is said of the script, in place of what the plan remembers.
    of_script = editor.before.notes.unmodelled | after.notes.unmodelled
    remarks = [remark for remark in remarks if not any(setting in remark for setting in of_script)]
    remarks += [f"Not modelled, in {script.name}: {setting}." for setting in after.notes.unmodelled]
    remarks += remarks_on_options(dialect, launch.edited(edits), plan.job, script.name)
    words = [word for change in changes for word in change.new]
    warnings = list(editor.warnings(edits, after))
    remarks = [remark for remark in remarks if remark not in warnings]
    return Difference(words, after.plan, list(dict.fromkeys(remarks)), dialect, str(script), changes, warnings)


def _read_script(
    dialect: Dialect,
    plan: Plan,
    script: Path,
    named: str | None,
    variables: Mapping[str, str],
    arguments: Sequence[str],
    notes: Notes,
) -> tuple[Audit, list[Audit]]:
    """Return the script as one version reads it, the plan's if its keys allow, and as the others that suit it do."""
    version = version_of(*load_config(script, (), dialect, variables, notes, arguments), named)
    planned = dialect.of(plan.job).release
    taken = next((rival for rival in version.rivals if rival.dialect.release == planned), version.audit)
    return taken, [audit for audit in (*version.rivals, version.audit) if audit is not taken]


def _broken_elsewhere(rivals: Sequence[Audit], changes: Sequence[Change], job: Job) -> Iterator[str]:
    """Name the versions that would run the script as it is, and not after the changes."""
    broken = []
    for rival in rivals:
        changed = Audit(rival.dialect, EditableLaunch(rival.dialect, rival.config).changed(changes))
        if (fault := _first_fault(changed, job)) and not _first_fault(rival, job):
            broken.append((rival.dialect, fault))
    if broken:
        newest, fault = broken[-1]
        yield (
            f"The script also suits {newest.title} {describe_versions([dialect for dialect, _ in broken])}, where "
            f"these changes would stop it: in {newest.release.name}, {fault}. --framework-version names yours."
        )


def _first_fault(audit: Audit, job: Job) -> str | None:
    try:
        notes = read(audit.dialect, audit.config, facts_of(job, keeps_nodes=False)).notes
    except InputError as error:
        return str(error)
    lacking = (f"there is no {readable(key)}" for key in audit.refused)
    return next(iter([*audit.violations, *lacking, *notes.violations]), notes.starved)
