"""Pairs each published run's measured stages with the plan that `check` reads from its launch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.measurements import Row, read_table
from benchmarks.real_steps.launches import completed, dialect_of, launch_of, version_for
from realplan.planner.correction import repriced
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.model_sizes import model_sizes
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.diagnosis.correction import correction_of, with_lengths
from realplan.planner.diagnosis.length_fit import fitted_length
from realplan.planner.diagnosis.rollouts import acceptance_of
from realplan.planner.diagnosis.stages import comparable, predicted_stages
from realplan.planner.errors import InputError
from realplan.planner.frameworks.check import check
from realplan.planner.plan import Plan
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Lengths

# The columns of the stages that are judged. A reward function's time is the user's to state.
COLUMNS = {
    "gen": "gen_s",
    "update_weights": "weight_sync_s",
    "old_log_prob": "old_log_prob_s",
    "ref": "ref_s",
    "values": "values_s",
    "update_critic": "update_critic_s",
    "update_actor": "update_actor_s",
    "step": "step_s",
}
# Where a row has no mean prompt, it takes that of the rows on the same data.
ASSUMED_PROMPT_TOKENS = 160
# The mean square of sequences' lengths over their squared mean, as for the usual lognormal under a cap.
_SQUARE_RATIO = 1.5

# Devices without a preset of their own. A log's MFU cannot tell an H100 from an H800 or an H200.
_DEVICES = {
    "A800-40GB": ("a100-40gb", "cluster.intra_node_gbyte_s=200"),
    "H100/H800": ("h100",),
    "H100/H800/H200": ("h100",),
}


@dataclass(frozen=True)
class Run:
    """Holds a published run. It has no plan if `check` refuses its launch, and `refusal` then says why."""

    row: Row
    plan: Plan | None = None
    lengths: Lengths | None = None
    refusal: str = ""

    @property
    def source(self) -> str:
        """Return the owner of the repository, since one author's two repositories share their machines."""
        return self.row["source_repo"].partition("/")[0]

    @property
    def is_steady(self) -> bool:
        """Say whether it was timed after its warm-up, which is not priced and in a fit would pass for an overhead."""
        return "dominated by warm-up" not in (self.row["notes"] or "")

    @property
    def measured_s(self) -> dict[str, float]:
        """Return the stages that time what the plan has."""
        row = self.row
        stages_s = {stage: row[column] for stage, column in COLUMNS.items() if row[column]}
        if "rounds unknown" in (row["notes"] or ""):
            return {stage: stages_s[stage] for stage in ("old_log_prob", "update_actor") if stage in stages_s}
        if "gen_s is the trainer's wait" in (row["notes"] or ""):
            del stages_s["gen"]
        elif row["generate_only_s"] and "update_weights" in stages_s:
            # These runs' timer of generation has the weight sync inside it.
            stages_s["gen"] -= stages_s["update_weights"]
        return stages_s

    def prediction(self) -> Prediction:
        return self._priced().predict()

    def predicted_s(self, correction: Profile | None = None) -> dict[str, float]:
        """Return the measured stages as the constants now predict them, under another run's correction if given."""
        stages_s = comparable(self.all_stages_s(correction), self.measured_s)
        return {stage: stages_s[stage] for stage in self.measured_s}

    def all_stages_s(self, correction: Profile | None = None) -> dict[str, float]:
        """Return every stage that is predicted, whether or not the run timed it."""
        return predicted_stages(self._priced(correction))

    def correction(self) -> Profile:
        """Return what `diagnose` would learn from this run's log."""
        return correction_of(self.plan, self.lengths, self.measured_s)

    def _priced(self, correction: Profile | None = None) -> Plan:
        assert self.plan, f"{self.row['id']} is refused: {self.refusal}"
        as_run = with_lengths(self.plan, self.lengths, correction and correction.logged)
        return (
            repriced(as_run, as_run.profile.model_copy(update={"models": correction.models})) if correction else as_run
        )


def read_runs(folder: Path, table: str, with_tails: bool = True) -> list[Run]:
    """Read a table's runs. Without `with_tails` only the mean lengths are used, as a user without a log gives them."""
    return [run_of(row, with_tails) for row in read_table(folder, table)]


def further_syncs(steps: Iterable[Run], swept: Iterable[Run]) -> list[Run]:
    """Return, as runs with no other stage, the weight syncs that are not among the steps' stages.

    A sync takes as long whatever was generated, and only these are of large models.
    """
    runs = [*(run for run in steps if "update_weights" not in run.measured_s), *swept]
    others = dict.fromkeys({*COLUMNS.values(), "generate_only_s", "notes"} - {"weight_sync_s"})
    return [replace(run, row=run.row | others) for run in runs if run.row["weight_sync_s"]]


def grouped(runs: Iterable[Run], key: Callable[[Run], Any]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def run_of(row: Row, with_tails: bool = True) -> Run:
    row = completed(row)
    device, *overrides = _DEVICES.get(row["gpu"], (row["gpu"].lower(),))
    if row["ref_model"]:
        overrides.append("models.reference=qwen2.5-32b")
    if row["accept_length"]:
        overrides.append(f"speculation.acceptance={acceptance_of(row['accept_length'], row['draft_tokens'])}")
    if row["has_old_log_prob"]:
        overrides.append("framework.recompute_logprobs=true")
    try:
        verdict = check(
            None,
            launch_of(row),
            device=device,
            framework=dialect_of(row),
            framework_version=version_for(row),
            overrides=overrides,
            advise=False,
        )
    except InputError as error:
        return Run(row, refusal=str(error))
    if not (plan := verdict.reading.plan):
        return Run(row, refusal=verdict.reading.notes.violations[0])
    return Run(row, plan, _lengths(row, plan.job, with_tails))


def counted_length(row: Row, job: Job) -> float:
    """Return the mean sequence from verl's count of an update's FLOPs, which is its logged MFU times its time.

    verl counts 6 for each token and active parameter, and 12 for each pair of tokens and each value of a query.
    """
    shape, device_s = job.shapes["actor"], row["gpus"] * row["update_actor_s"]
    flops = row["mfu_logged"] * device_s * job.cluster.datasheet.tflops * 1e12 / job.batch.samples
    linear = 6 * model_sizes(job, {})["actor"].active_parameters
    square = 12 * _SQUARE_RATIO * shape.layers * shape.heads * shape.head_dim
    return (math.sqrt(linear**2 + 4 * square * flops) - linear) / (2 * square)


def _lengths(row: Row, job: Job, with_tails: bool) -> Lengths | None:
    if not (row["response_mean"] or row["seq_mean"] or row["mfu_logged"]):
        return None
    response = row["response_mean"] or (row["seq_mean"] or counted_length(row, job)) - ASSUMED_PROMPT_TOKENS
    prompt = row["prompt_mean"] or (row["seq_mean"] - response if row["seq_mean"] else ASSUMED_PROMPT_TOKENS)
    tail = (row["response_max"], row["response_at_cap"]) if with_tails else ()
    return Lengths(
        prompt=fitted_length(prompt, job.lengths.prompt.max, job.batch.prompts),
        response=fitted_length(response, job.lengths.response.max, job.batch.samples, *tail),
    )
