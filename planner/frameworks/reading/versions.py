"""Infers which version of a framework a config was written for."""

from dataclasses import dataclass

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.base import Dialect, describe_versions
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.report.terminal import listed

FORK = "+fork"
_MOST_NAMED = 3


@dataclass(frozen=True)
class Version:
    """Holds the version that is taken, the config as it reads it, and the others that the keys suit as well."""

    audit: Audit
    reason: str
    rivals: tuple[Audit, ...] = ()

    @property
    def dialect(self) -> Dialect:
        return self.audit.dialect

    @property
    def config(self) -> Config:
        return self.audit.config


def version_of(dialect: Dialect, config: Config, named: str | None = None) -> Version:
    """Return the named version, or else the newest of those that the keys suit best."""
    if named is not None:
        dialect = dialect.at(named.strip().removesuffix(FORK))
        audit = Audit(dialect, dialect.reread(config), is_stock=not named.strip().endswith(FORK))
        return Version(audit, "--framework-version names it")
    audits = [Audit(each, each.reread(config)) for each in dialect.versions()]
    objections = [_objections(audit) for audit in audits]
    scores = [(len(found), len(audit.unknown)) for found, audit in zip(objections, audits, strict=True)]
    *rivals, taken = (audit for audit, score in zip(audits, scores, strict=True) if score == min(scores))
    rivals = [rival for rival in rivals if rival.dialect.release.is_supported]
    if taken is not audits[-1]:
        following = audits[audits.index(taken) + 1]
        ours = {*_objections(taken), *_unread(taken)}
        against = [each for each in (*_objections(following), *_unread(following)) if each not in ours]
        reason = f"{following.dialect.release.name} does not suit it: {listed([*dict.fromkeys(against)][:_MOST_NAMED])}"
    elif rivals:
        reason = f"its keys suit {describe_versions([each.dialect for each in (*rivals, taken)])} alike"
    else:
        reason = "no other version suits its keys as well"
    return Version(taken, reason, tuple(rivals))


def _objections(audit: Audit) -> list[str]:
    lacking = (f"it has no {key}" for key in audit.refused)
    return [*lacking, *audit.faults, *audit.dialect.signs_against(audit.config)]


def _unread(audit: Audit) -> list[str]:
    return [f"it has no {key}" for key in audit.unknown]
