"""Holds the plan that a search starts at, such as the one that `check --out` saved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.plan import Plan, entries_of
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engines
from realplan.planner.spec.plan_file import PlanFile, Source, open_source

_CALLS = ("actor_train", "actor_generate")


@dataclass(frozen=True)
class Start:
    """Holds a plan's calls. Its job's `framework` section is a config's choices, so only the `held` keys must stay."""

    entries: Mapping[str, CallEntry]
    held: frozenset[str] = frozenset()

    def engines(self, job: Job) -> Engines:
        """Return the engines to keep, which are the plan's unless the job pins others."""
        entries = ((job.pin.get(name), self.entries.get(name, self.entries.get("default"))) for name in _CALLS)
        return Engines(*(next((each.engine for each in pair if each and each.engine), "megatron") for pair in entries))

    def plan(self, job: Job, profile: Profile | None) -> Plan | None:
        """Return the calls as a plan, unless `--set` has changed the job so that they no longer suit it."""
        try:
            return Plan(job, PlanFile(job=job, calls=dict(self.entries)).entries(job, "plan"), profile=profile)
        except InputError:
            return None


def start_in(source: Plan | Source, framework: str, overrides: Iterable[str] = ()) -> Start | None:
    """Return the start that a source is, if that is a plan for this framework."""
    if isinstance(source, Plan):
        section = source.job.framework
        return Start(entries_of(source)) if section and section.name == framework.lower() else None
    document, origin, folder = open_source(source, "job")
    if "job" not in document:
        return None
    file = PlanFile.parse(document, origin, folder)
    section = file.read_job(origin, folder, ()).framework
    keys = (override.partition("=")[0].strip() for override in overrides)
    held = frozenset(key.removeprefix("framework.") for key in keys if key.startswith("framework."))
    return Start(file.calls, held) if section and section.name == framework.lower() else None
