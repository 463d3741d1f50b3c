"""Holds the plan that a search starts at, such as the one that `check --out` saved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.io.overrides import key_of
from realplan.planner.plan import Plan, entries_of
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine, Engines
from realplan.planner.spec.plan_file import PlanFile, Source, open_source


@dataclass(frozen=True)
class Start:
    """Holds a plan's calls. Its job's `framework` section is a config's choices, so only the `held` keys must stay."""

    entries: Mapping[str, CallEntry]
    held: frozenset[str] = frozenset()

    def engines(self, job: Job) -> Engines:
        """Return the engines to keep, which are the plan's unless the job pins others."""
        return Engines(self._engine(job, "actor_train"), self._engine(job, "actor_generate"))

    def _engine(self, job: Job, call: str) -> Engine:
        entries = job.pin.get(call), self.entries.get(call, self.entries.get("default"))
        return next((entry.engine for entry in entries if entry and entry.engine), "megatron")

    def plan(self, job: Job, profile: Profile | None) -> Plan | None:
        """Return the calls as a plan, unless `--set` has changed the job so that they no longer suit it."""
        try:
            return Plan(job, PlanFile(job=job, calls=dict(self.entries)).entries(job, "plan"), profile=profile)
        except InputError:
            return None


def start_in(source: Job | Plan | Source, framework: str | None, overrides: Iterable[str] = ()) -> Start | None:
    """Return the start that a source is, if that is a plan for the named framework, or else for any."""
    if isinstance(source, Job):
        return None
    if isinstance(source, Plan):
        section, entries = source.job.framework, entries_of(source)
    else:
        document, origin, folder = open_source(source, "job")
        if "job" not in document:
            return None
        file = PlanFile.parse(document, origin, folder)
        section, entries = file.read_job(origin, folder, ()).framework, file.calls
    if not section or (framework or section.name).strip().lower() != section.name:
        return None
    keys = map(key_of, overrides)
    return Start(entries, frozenset(key.removeprefix("framework.") for key in keys if key.startswith("framework.")))
