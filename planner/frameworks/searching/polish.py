"""Improves a plan by single changes to its settings, as a user with `check` would."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.helpers import most_running, section_of, with_keys
from realplan.planner.frameworks.reading.reader import Reading, facts_of, read
from realplan.planner.frameworks.round_trip import changed_experiment, config_of, written
from realplan.planner.frameworks.searching.trials import NEAR_ENOUGH, Trials, engines_of, keeps_pins
from realplan.planner.plan import Plan

# A count above this is a budget, which need not divide anything.
_LARGEST_DEGREE = 64
_DEGREE_FACTORS, _BUDGET_FACTORS = (0.5, 2, 0.25, 4), (0.5, 2, 0.25, 0.75, 1.5, 4)
_FRACTION_STEPS, _LARGEST_FRACTION = (0.1, 0.05, -0.05, -0.2), 0.95
_BISECTIONS = 6


@dataclass
class Polisher:
    """Tries changes until none gains. The engines stay, and so do the `held` keys of the job's `framework` section."""

    trials: Trials
    held: Collection[str]
    is_spent: Callable[[], bool]

    def improvements(self, plan: Plan) -> Iterator[Plan]:
        """Yield plans that are each faster than the one before."""
        dialect, began_with = self.trials.dialect, None
        while plan is not began_with:
            began_with, config, seen = plan, self._config(plan), set()
            further = self._nudges(plan, config), self._first_values(plan), self._other_stages(plan)
            for change in chain(dialect.moves(config, plan.job), *further):
                change = {key: value for key, value in change.items() if config.differs(key, value)}
                if self.is_spent():
                    return
                if not change or repr(change) in seen or not all(dialect.has_key(key, config) for key in change):
                    continue
                seen.add(repr(change))
                if other := self._if_better(plan, config.changed(change)):
                    plan, config = other, self._config(other)
                    yield plan

    def _config(self, plan: Plan) -> Config:
        return config_of(self.trials.dialect, plan.job, written(self.trials.dialect, plan.job, plan.calls))

    def _read(self, plan: Plan, config: Config) -> Reading | None:
        """Read a changed config of a plan's job. Return None unless it is valid."""
        self.trials.evaluated += 1
        try:
            reading = self.trials.plans.shared(read(self.trials.dialect, config, facts_of(plan.job, plan.profile)))
        except InputError:
            return None
        return None if self.trials.objection(reading) else reading

    def _if_better(self, plan: Plan, config: Config) -> Plan | None:
        """Return a changed config's plan as its export would be read, if that gains."""
        reading = self._read(plan, config)
        if not (reading and reading.plan and self._is_better(reading, plan)):
            return None
        back = self.trials.read_back(reading.job, reading.plan.calls)
        return back.plan if back and self._is_better(back, plan) else None

    def _is_better(self, reading: Reading, plan: Plan) -> bool:
        if not (other := reading.plan) or changed_experiment(plan.job, other.job):
            return False
        before, after = section_of(plan.job), section_of(other.job)
        return (
            other.predict().step_s <= plan.predict().step_s * (1 - NEAR_ENOUGH)
            and self.trials.has_room(reading)
            and keeps_pins(other)
            and all(getattr(before, key) == getattr(after, key) for key in (*self.held, "recompute_logprobs"))
            and engines_of(other) == engines_of(plan)
        )

    def _nudges(self, plan: Plan, config: Config) -> Iterator[Settings]:
        """Yield other values for each setting of the plan that is a switch or a number."""
        dialect, job = self.trials.dialect, plan.job
        fixed = dialect.experiment(job) | section_of(job).experiment
        for key, value in dialect.settings(job, plan.calls).items():
            if key in fixed:
                continue
            yield from ({key: other} for other in _values_near(value))
            if isinstance(value, float):
                yield {key: self._fullest(plan, config, key, value, _LARGEST_FRACTION, digits=3)}
            elif isinstance(value, int) and value > _LARGEST_DEGREE:
                yield {key: self._fullest(plan, config, key, value, 2 * value, digits=None)}

    def _fullest(self, plan: Plan, config: Config, key: str, low: float, high: float, digits: int | None) -> float:
        """Return about the largest budget up to `high` that leaves the margin. A gain may lie just under that."""
        value = high
        for _ in range(_BISECTIONS):
            if low == high or self.is_spent():
                break
            reading = self._read(plan, config.changed({key: value}))
            low, high = (value, high) if reading and self.trials.has_room(reading) else (low, value)
            value = round((low + high) / 2, digits)
        return low

    def _first_values(self, plan: Plan) -> Iterator[Settings]:
        """Yield changes to settings that are unset as a rule, and so have no value to nudge."""
        job, running = plan.job, most_running(plan.job)
        for update in (
            {"cuda_graph_sequences": running},
            {"cuda_graph_sequences": 2 * running, "running_sequences": 2 * running},
            {"shard_devices": job.cluster.devices_per_node},
        ):
            changed = with_keys(job, framework=section_of(job).model_copy(update=update))
            yield self.trials.dialect.settings(changed, plan.calls)

    def _other_stages(self, plan: Plan) -> Iterator[Settings]:
        """Yield the pipeline's stages with layers moved between its ends, which takes two settings at once."""
        stages = plan.calls["actor_train"].layout.stage_layers
        for other in _near_even_stages(sum(stages), len(stages)) if len(stages) > 1 else ():
            calls = {
                name: replace(each, layout=replace(each.layout, stage_layers=other))
                for name, each in plan.calls.items()
                if each.layout.stage_layers == stages
            }
            yield self.trials.dialect.settings(plan.job, {**plan.calls, **calls})


def _near_even_stages(layers: int, pp: int) -> Iterator[tuple[int, ...]]:
    for depth in (layers // pp, layers // pp + 1):
        ends = layers - depth * (pp - 2)
        for last in range(max(1, ends // 2 - 2), min(ends, ends // 2 + 2)):
            yield (ends - last, *[depth] * (pp - 2), last)


def _values_near(value: object) -> list[bool | int | float]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [round(value + step, 2) for step in _FRACTION_STEPS if 0 < value + step <= _LARGEST_FRACTION]
    if not isinstance(value, int) or value < 1:
        return []
    if value > _LARGEST_DEGREE:
        return [round(value * factor) for factor in _BUDGET_FACTORS]
    return [other for other in (*(int(value * factor) for factor in _DEGREE_FACTORS), value - 1, value + 1) if other]
