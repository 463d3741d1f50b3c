"""Infers which version of a framework a config was written for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.base import Dialect, describe_versions
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.report.terminal import listed

FORK = "+fork"
_MOST_NAMED = 3
# How an objection to a version opens, and how all of that kind are worded together.
_OF_KEYS = {
    "it has no ": "the config has {keys}, which {version} lacks",
    "it lists ": "the config lacks {keys}, which a whole config of {version} has",
}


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
    """Return the named version, or else the one that the keys suit best.

    Of several, it is the nearest to the checkout that the launch runs from, or else the newest.
    """
    if named is not None:
        dialect, is_fork = dialect.at(named.strip().removesuffix(FORK)), named.strip().endswith(FORK)
        audit = Audit(dialect, dialect.reread(config), is_stock=not is_fork)
        return Version(_as_checked_out(audit, config) if is_fork else audit, "--framework-version names it")
    audits = [Audit(each, each.reread(config)) for each in dialect.versions()]
    scores = [
        (misfit, _distance(audit, config), len(audit.unknown))
        for misfit, audit in zip(_misfits(audits), audits, strict=True)
    ]
    *rivals, taken = (audit for audit, score in zip(audits, scores, strict=True) if score == min(scores))
    rivals = [rival for rival in rivals if rival.dialect.release.is_supported]
    if config.checkout and sum(score[0] == min(scores)[0] for score in scores) > 1:
        reason = "it is the nearest to the checkout here, of those that the keys suit alike"
    elif taken is not audits[-1]:
        reason = _against(audits[audits.index(taken) + 1], taken)
    elif rivals:
        reason = f"its keys suit {describe_versions([each.dialect for each in (*rivals, taken)])} alike"
    else:
        reason = "no other version suits its keys as well"
    return Version(_as_checked_out(taken, config), reason, tuple(_as_checked_out(rival, config) for rival in rivals))


def _misfits(audits: Sequence[Audit]) -> Iterator[int]:
    """Yield how much speaks against each version, from the oldest on.

    A fork's own keys speak against none. A fork is likelier to add a later version's key than to bring back one that
    was dropped, so those count twice.
    """
    own = set.intersection(*({*audit.unknown} for audit in audits))
    is_fork = any(all(key in audit.refused for audit in audits) for key in own)
    earlier: set[str] = set()
    for audit in audits:
        misfit = len(_objections(audit))
        if is_fork:
            plain = {each.key for each in audit.config.written if each.prefix in ("", "--")}
            listed_now = plain & audit.dialect.schema(audit.config).defaults.keys()
            misfit += len(earlier - listed_now) - len(own.intersection(audit.refused))
            earlier |= listed_now
        yield misfit


def _distance(audit: Audit, config: Config) -> int:
    """Count the keys that only one of a version and the config's checkout lists."""
    return len(audit.dialect.schema(audit.config).defaults.keys() ^ config.checkout.keys()) if config.checkout else 0


def _as_checked_out(audit: Audit, config: Config) -> Audit:
    """Put the defaults that the checkout has changed ahead of the config's own settings."""
    if not (changed := audit.dialect.changed_defaults(audit.config, config.checkout)):
        return audit
    return replace(audit, config=audit.dialect.config(config.origin, changed, config.variables, config.written))


def _against(following: Audit, taken: Audit) -> str:
    """Say why the next version is not taken."""
    ours, theirs = _objections(taken), _objections(following)
    against = [each for each in (*theirs, *_unread(following)) if each not in (*ours, *_unread(taken))]
    # A key that both lack may be ignored by one, and refused by the other.
    against = against or [each for each in theirs if each not in ours] or ["it has dropped one of the config's keys"]
    version, first = following.dialect.release.name, against[0]
    for opening, wording in _OF_KEYS.items():
        if first.startswith(opening):
            keys = dict.fromkeys(each.removeprefix(opening) for each in against if each.startswith(opening))
            return wording.format(keys=listed([*keys][:_MOST_NAMED]), version=version)
    return f"{version} {first.removeprefix('it ')}" if first.startswith("it ") else f"in {version}, {first}"


def _objections(audit: Audit) -> list[str]:
    lacking = (f"it has no {key}" for key in audit.refused)
    return [*lacking, *audit.faults, *audit.dialect.signs_against(audit.config)]


def _unread(audit: Audit) -> list[str]:
    return [f"it has no {key}" for key in audit.unknown]
