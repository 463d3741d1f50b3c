"""Works out each role's backend and whose devices it uses, from `allocation_mode` or from the roles' own sections."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.areal.backends import Backend, faults_of_backend, has_label, parse_backend
from realplan.planner.frameworks.dialects.areal.keys import FRACTIONS, SECTIONS, UPDATE_MODE, has_section, models_in
from realplan.planner.frameworks.dialects.areal.releases import ArealRelease
from realplan.planner.frameworks.dialects.base import PROGRAM
from realplan.planner.frameworks.dialects.pools import Pool

MODE = "allocation_mode"


@dataclass(frozen=True)
class Allocation:
    """Holds how one release places a config's roles. Another release's style is read too, and is among `faults`."""

    release: ArealRelease
    config: Config

    @cached_property
    def models(self) -> list[str]:
        return models_in(self.config)

    @property
    def roles(self) -> list[str]:
        return [*self.models, "rollout"]

    @cached_property
    def backends(self) -> dict[str, Backend]:
        return {role: parse_backend(self.config, *self._source(role), role) for role in self.roles}

    @cached_property
    def uses_mode(self) -> bool:
        """Say whether `allocation_mode` gives the degrees. Before 0.4.1, `actor.backend` was a name with no effect."""
        has_backends = any(letter.isdigit() for letter in self._text("actor.backend"))
        return self.config.is_on(MODE) and not (has_backends and self.release.allocation == "backends")

    @cached_property
    def is_spmd(self) -> bool:
        """Say whether a launcher starts one process a GPU, which holds all trained and frozen models."""
        return PROGRAM in self.config.given or (self.uses_mode and not self.config.is_on("scheduler.type"))

    @cached_property
    def uses_awex(self) -> bool:
        """Say whether awex hands the weights over on the device, which colocates the rollout without being asked."""
        is_chosen = self.config.text(UPDATE_MODE) == "awex" and self.config.text("actor._version") != "v2"
        return is_chosen and "awex" in self.release.colocated_updates

    @property
    def is_colocated(self) -> bool:
        return self.leader("rollout") == "actor"

    def target(self, role: str) -> str | None:
        """Return the section that a role's scheduling strategy asks to be colocated with."""
        strategy = f"{SECTIONS[role]}.scheduling_strategy"
        return self.config.text(f"{strategy}.target") if self.config.text(f"{strategy}.type") == "colocation" else None

    def leader(self, role: str) -> str:
        """Return the role whose devices this one uses."""
        if role == "rollout":
            if self.uses_awex or self.target("actor") == "rollout" or (self.uses_mode and self._shares_in_mode):
                return "actor"
        elif self.is_spmd:
            return "actor"
        earlier = self.roles[: self.roles.index(role)]
        return next((self.leader(other) for other in earlier if SECTIONS[other] == self.target(role)), role)

    def pools(self, notes: Notes) -> list[Pool]:
        groups: dict[str, list[str]] = {}
        for role in self.roles:
            groups.setdefault(leader := self.leader(role), []).append(role)
            size, leaders = self.backends[role].devices, self.backends[leader].devices
            notes.require(
                size == leaders, f"the {role} has {size} GPUs, and is colocated with the {leader}'s {leaders}"
            )
        return [Pool(tuple(roles), self.backends[leader].devices) for leader, roles in groups.items()]

    def with_backends(self, changed: dict[str, Backend]) -> Settings:
        """Return the settings that give some roles other backends, in the config's own style."""
        backends = self.backends | changed
        if not self.uses_mode:
            # A model that is written like the actor on its devices follows it. A reference does so by itself.
            followers = (model for model in self.models[1:] if self.leader(model) == "actor")
            alike = {model: backends["actor"] for model in followers if self.backends[model] == self.backends["actor"]}
            keys = {f"{SECTIONS[role]}.backend": str(backend) for role, backend in (alike | changed).items()}
            follows = {key for key in keys if self.config.given.get(key) == "${actor.backend}"}
            settings = {key: text for key, text in keys.items() if key not in follows}
            return settings | ({MODE: mode_of(backends, False)} if self.is_spmd else {})
        if self.release.allocation != "dots":
            return {MODE: mode_of(backends, self._shares_in_mode)}
        rollout, actor = str(backends["rollout"]).replace(":", "."), str(backends["actor"]).removeprefix("fsdp:")
        return {MODE: f"{rollout}{'|' if self._shares_in_mode else '+'}{actor}"}

    def faults(self) -> Iterator[str]:
        """Describe what this release refuses in how the degrees are written."""
        try:
            yield from self._faults()
        except InputError:
            # Reading the job reports a value that is not known.
            return

    def _faults(self) -> Iterator[str]:
        config, style = self.config, self.release.allocation
        if style == "backends":
            for key in (
                f"{name}.backend" for name in SECTIONS.values() if name == "rollout" or has_section(config, name)
            ):
                if text := self._text(key):
                    yield from (f"{key} {fault}" for fault in faults_of_backend(text, style))
                else:
                    yield f"{key} is missing" + ", and allocation_mode does not stand in for it" * config.is_on(MODE)
        if style != "backends" or PROGRAM in config.given:
            if not self._parts:
                yield "allocation_mode is missing" + ", which the launcher reads" * (style == "backends")
            yield from (f"{MODE} {fault}" for part in self._parts for fault in faults_of_backend(part, style))
            if self._shares_in_mode and self.release.is_supported and not has_label(self._parts[-1]):
                yield "allocation_mode needs names for the parts that | joins, as in sglang[rollout]:d4|fsdp[actor]:d4"

    def _source(self, role: str) -> tuple[str, str]:
        """Return the key that gives a role's backend, and the text for it there."""
        if not self.uses_mode:
            key = f"{SECTIONS[role]}.backend"
            return self._source("actor") if role in self.models[1:] and not self._text(key) else (key, self._text(key))
        parts = (part for part in self._parts if part.startswith(tuple(FRACTIONS)) == (role == "rollout"))
        return MODE, next(parts, "")

    @cached_property
    def _parts(self) -> list[str]:
        return [part for part in re.split(r"\+|\|(?!ffn:)", self._text(MODE)) if part]

    @property
    def _shares_in_mode(self) -> bool:
        return len(self._parts) > 1 and "+" not in self._text(MODE)

    def _text(self, key: str) -> str:
        return self.config.text(key).replace(" ", "")


def mode_of(backends: dict[str, Backend], shares: bool) -> str:
    """Write `allocation_mode`, which has `+` between separate pools, and `|` between the named parts of one."""
    if not shares:
        return f"{backends['rollout']}+{backends['actor']}"
    return "|".join(str(backends[role]).replace(":", f"[{role}]:", 1) for role in ("rollout", "actor"))
