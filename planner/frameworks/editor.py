"""Finds what to add, change and remove in a script, so that it is read as a plan.

The plan and the script's own reading are both written as settings. Only where those two differ is the script edited,
so whatever it says in its own way stays. The edited script is then read, and must be the plan.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from realplan.planner.errors import InputError
from realplan.planner.frameworks.carrying.carry import carried
from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects.base import LAUNCHER_KEYS, PROGRAM
from realplan.planner.frameworks.dialects.helpers import model_name, section_of
from realplan.planner.frameworks.dialects.model_paths import shape_name
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.environment import other_turns
from realplan.planner.frameworks.launch import EditableLaunch
from realplan.planner.frameworks.lora import describe_lora
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.frameworks.reading.reader import Reading, facts_of, read
from realplan.planner.frameworks.rollout_options import flow_keys
from realplan.planner.frameworks.round_trip import config_of, departures
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.frameworks.stand_ins import LENGTHS, could_be, keys_following, uncapped
from realplan.planner.plan import Plan
from realplan.planner.report.source import engine_priced_as_vllm
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job

# What is not modelled may be taken out of a script only if it is part of a layout, as interleaved stages are.
_OF_A_LAYOUT = re.compile(r"pipeline|parallel|offload")
_CONFIG_NAME = "config-name"
_NO_PLAN = "it would have no plan, since "


@dataclass
class Editor:
    """Works out the edits that turn one launch into one plan."""

    launch: EditableLaunch
    target: Plan

    def __post_init__(self) -> None:
        self.dialect, self.config, self.job = self.launch.dialect, self.launch.config, self.target.job
        self.stated = self.dialect.job(self.config, Notes())
        self.before = read(self.dialect, self.config, facts_of(self.job, self.target.profile, keeps_nodes=False))
        self.following = keys_following(self.dialect, self.job, self.target.calls, self.job.outline())

    def read(self, edits: Settings) -> Reading:
        return read(self.dialect, self.launch.edited(edits), facts_of(self.job, self.target.profile))

    def other_experiments(self, settings: Settings) -> Iterator[str]:
        """Say in what the script's experiment differs from the plan's, as far as that decides the price."""
        ours, theirs = _priced_keys(self.job), _priced_keys(self.before.job)
        lengths = self.dialect.job(config_of(self.dialect, self.job, settings), Notes())["lengths"]
        for key in (key for key in LENGTHS if key not in uncapped(self.config, self.following)):
            part = key.removeprefix("lengths.")
            if self.stated["lengths"][part] != lengths[part]:
                ours[key], theirs[key] = self.job.outline()[key], self.stated["lengths"][part]
        for role in self.job.shapes:
            path, model = self.stated["models"].get(role), self.job.models.model(role)
            if isinstance(path, str) and not could_be(path, model):
                ours[f"the {role}"], theirs[f"the {role}"] = model, readable(path)
        if others := [key for key in ours if ours[key] != theirs[key]]:
            yield "; ".join(f"{key} is {ours[key]} in the plan and {theirs[key]} in the script" for key in others)
        yield from other_turns(self.dialect, self.config, self.job)

    def edits(self) -> Settings:
        """Return the edits where the two writings differ, and as few more as it takes to give the plan."""
        ours, theirs = self._layout_of(self.target), self._layout_of(self.before.plan)
        caps = {key for length in LENGTHS for key in self.following[length]}
        wanted = {key: ours.get(key) for key in ours | theirs if ours.get(key) != theirs.get(key) and key not in caps}
        if not self.faults(edits := self.launch.edits_for(wanted)):
            return edits
        # A setting may have followed one that is changed, or stand in the way of a new one.
        assumed = {key for job_key in self.job.assumed for key in self.following[job_key]}
        further = {key: value for key, value in ours.items() if key not in wanted and key not in assumed}
        edits = self._without_obstacles(self.launch.edits_for(wanted | further), ours)
        for key in [key for key in edits if key not in wanted and key not in self.launch.stranded(edits)]:
            fewer = {other: value for other, value in edits.items() if other != key}
            edits = edits if self.faults(fewer) else fewer
        return edits

    def _layout_of(self, plan: Plan | None) -> Settings:
        """Return a plan's settings, without the experiment's and the models' paths."""
        if not plan:
            return {}
        paths = (key for job_key, keys in self.following.items() if job_key not in LENGTHS for key in keys)
        fixed = {*self.dialect.experiment(plan.job), *paths}
        return {key: value for key, value in self.dialect.settings(plan.job, plan.calls).items() if key not in fixed}

    def _without_obstacles(self, edits: Settings, ours: Settings) -> Settings:
        """Remove each of the script's other settings without which the reading comes nearer to the plan."""
        fixed, faults = {*LAUNCHER_KEYS, *ours, *self.dialect.experiment(self.job)}, self.faults(edits)
        for key in (key for key in self.config.given if key not in fixed or key == _CONFIG_NAME):
            fewer = edits | {key: None}
            is_nearer = faults and _gravity(self.faults(fewer)) < _gravity(faults)
            if is_nearer and (_OF_A_LAYOUT.search(key) or self._unmodelled(edits) <= self._unmodelled(fewer)):
                edits, faults = fewer, self.faults(fewer)
        return edits

    def _unmodelled(self, edits: Settings) -> set[str]:
        try:
            return set(self.read(edits).notes.unmodelled)
        except InputError:
            return set(self.before.notes.unmodelled)

    def faults(self, edits: Settings) -> list[str]:
        """Say in what the edited script is not the plan, is another experiment, or would newly be refused."""
        if _CONFIG_NAME in edits and not self._has_stock_config:
            return [f"{_NO_PLAN}the new backend needs another --{_CONFIG_NAME}, and the script has a config of its own"]
        config = self.launch.edited(edits)
        try:
            reading, stated = self.read(edits), self.dialect.job(config, Notes())
        except InputError as error:
            return [_NO_PLAN + str(error)]
        if stated["lengths"] != self.stated["lengths"] or _priced_keys(reading.job) != _priced_keys(self.job):
            return [f"{_NO_PLAN}its experiment would change"]
        faults = [*_objections(Audit(self.dialect, config)).difference(self._objections), *reading.notes.violations]
        if not reading.plan:
            return [_NO_PLAN + "; ".join(faults)]
        starved = [reading.notes.starved] if reading.notes.starved else []
        return [*faults, *starved, *departures(self.target, reading.plan)]

    @property
    def _has_stock_config(self) -> bool:
        """Say whether Hydra's main config is one of verl's own, which alone can be swapped without a loss."""
        program, name = (
            self.config.given.get(PROGRAM, "main_ppo"),
            str(self.config.given.get(_CONFIG_NAME, "ppo_trainer")),
        )
        has_file = any(each.prefix is None for each in self.config.written)
        return "main_ppo" in program and bool(re.match(r"ppo_(megatron_)?trainer\b", name)) and not has_file

    @cached_property
    def _objections(self) -> set[str]:
        return _objections(Audit(self.dialect, self.config))

    def warnings(self, edits: Settings, after: Reading) -> Iterator[str]:
        """Say what changes besides layouts and budgets."""
        for call, what in (("actor_train", "training backend"), (GENERATE, "rollout engine")):
            old, new = self.before.entries.get(call), after.entries[call]
            if not old and call != GENERATE:
                yield f"The script has no valid layout to compare with. The plan's training backend is {new.engine}."
            elif old and old.engine != new.engine:
                own = call == GENERATE and engine_priced_as_vllm(self.before.notes.unmodelled)
                yield f"This changes the {what} from {own or old.engine} to {new.engine}."
        if self.before.plan and after.plan and (old_count := _devices(self.before.plan)) != _devices(after.plan):
            yield f"This runs on {_devices(after.plan)} GPUs, and the script ran on {old_count}."
        yield from (each for each in after.notes.side_effects if each not in self.before.notes.side_effects)
        if edits and after.fits is None:
            yield "After these changes memory is undecided: what is not modelled could turn the answer."
        config = self.launch.edited(edits)
        restated = self._layout_of(self.before.plan) | self._layout_of(self.target)
        if lost := [self.config.name(key) for key, value in edits.items() if value is None and key not in restated]:
            yield f"The plan leaves no place for {listed(lost)}. Whatever that does is lost."
        was, now = (carried(self.dialect, each, self.before.job).values for each in (self.config, config))
        for key in (key for key in was | now if str(was.get(key)) != str(now.get(key))):
            yield f"This changes the experiment: {key} was {was.get(key)}, and becomes {now.get(key)}."
        for setting in (setting for setting in self.before.notes.unmodelled if setting not in after.notes.unmodelled):
            yield f"This does away with {setting}."

    def remarks(self) -> Iterator[str]:
        """Say where the plan takes for granted what the script does not bear out."""
        if (ours := self.job.algorithm.kl_coef) != (theirs := self.before.job.algorithm.kl_coef):
            yield f"algorithm.kl_coef is {ours:g} in the plan. The script keeps its {theirs:g}, at the same cost."
        for key in (key for key in uncapped(self.config, self.following) if key not in self.job.assumed):
            part, most = key.removeprefix("lengths."), self.job.outline()[key]
            yield f"The script does not cap a {part}, and the plan holds for up to {most:,} tokens."
        for role in (role for role in self.job.shapes if f"models.{role}" not in self.job.assumed):
            path = self.stated["models"].get(role)
            if isinstance(path, str) and not shape_name(path) and path != model_name(self.job, role):
                yield f"The {role}, {readable(path)}, is taken to have the shape of {self.job.models.model(role)}."


def _priced_keys(job: Job) -> dict[str, object]:
    return {
        "the algorithm": job.algorithm.base,
        "the set of models": listed(sorted(job.shapes)),
        "algorithm.update_epochs": job.algorithm.update_epochs,
        **{f"batch.{key}": value for key, value in job.batch},
        "training.lora": describe_lora(job),
        "training.staleness": job.training.staleness,
        "training.rollout_dtype": "fp8" if job.fp8_weights("actor") else "bf16",
        "framework.recompute_logprobs": section_of(job).recompute_logprobs,
        **flow_keys(job),
    }


def _objections(audit: Audit) -> set[str]:
    return {*audit.faults, *(f"{readable(key)} would be refused" for key in audit.refused)}


def _gravity(faults: list[str]) -> tuple[bool, int]:
    return any(fault.startswith(_NO_PLAN) for fault in faults), len(faults)


def _devices(plan: Plan) -> int:
    return len({device for placement in plan.calls.values() for device in placement.layout.mesh})
