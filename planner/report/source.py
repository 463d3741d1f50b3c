"""Says what a job that was read from another framework's config assumes, and what of that config it leaves out."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from realplan.planner.report.blocks import Block, Heading, Paragraph, View, bulleted
from realplan.planner.spec.job import Job

# How the note on a setting that gives a rollout turns begins.
TURNS = "multi-turn rollouts and tools"
# The note on a rollout engine that the cost model does not know. A plan has `vllm` in its place.
OTHER_ENGINE = "the rollout engine {}, which is priced as vLLM"
# The middle of the note on a key that the framework's version lacks.
NO_KEY_OF = ", which is no key of "
_MOST_UNKNOWN_KEYS = 3


@dataclass(frozen=True, repr=False)
class Saved(View):
    """Says what a config's plan leaves out, and how realplan itself would run its job."""

    job: Job
    path: Path

    def _blocks(self) -> list[Block]:
        assert self.job.source, "only a checked config is saved so"
        needs = {"data": not self.job.data, "models.reward": "models.reward" in self.job.assumed}
        if environment := self.job.environment:
            needs["environment.class"] = not (environment.class_ or environment.tools)
        more = "".join(f" --set {key}=..." for key, is_needed in needs.items() if is_needed)
        search = f"realplan search {shlex.quote(str(self.path))} --set framework=null{more} --out own.yaml"
        return [
            *bulleted(f"Not carried over to {self.path}", self.job.source.not_carried),
            Heading(f"Wrote {self.path}"),
            Paragraph(f"To plan its job for realplan's own runtime, with realplan's defaults for the rest: {search}"),
        ]


def question_of_turns(job: Job) -> str:
    assert job.environment, "only an agent has turns"
    most = job.environment.max_turns
    priced = "" if job.environment.time_per_turn_s else " It is priced as one, so generation may take far longer."
    return (
        f"How many turns does a sample take? The config {f'allows up to {most}' if most else 'does not say'}.{priced} "
        "Until that is known, no suggestion or search takes GPUs from the rollout. Give the means with "
        "--set lengths.turns=N --set lengths.observation=TOKENS --set environment.time_per_turn_s=S. "
        "'realplan diagnose' takes them from a log that prints them."
    )


def engine_priced_as_vllm(unmodelled: Iterable[str]) -> str | None:
    """Return the config's own rollout engine, if one of its notes says that vLLM only stands in for it."""
    matches = (re.match(OTHER_ENGINE.format("(.+?)"), setting) for setting in unmodelled)
    return next((match[1] for match in matches if match), None)


def _shortened(unmodelled: list[str]) -> list[str]:
    """Put one note in place of many on unknown keys."""
    unknown = [setting for setting in unmodelled if NO_KEY_OF in setting]
    if len(unknown) <= _MOST_UNKNOWN_KEYS:
        return unmodelled
    key, _, version = unknown[0].partition(NO_KEY_OF)
    summary = f"{len(unknown)} keys that {version} lacks, such as {key}; the plan's framework.source lists them"
    return [*(setting for setting in unmodelled if setting not in unknown), summary]


def source_remarks(job: Job) -> list[str]:
    if not (source := job.source):
        return []
    unmodelled = [setting for setting in source.unmodelled if not (job.lengths.turns and setting.startswith(TURNS))]
    remarks = [f"Not modelled, from {source.config}: {setting}." for setting in _shortened(unmodelled)]
    if job.environment and any(setting.startswith(TURNS) for setting in unmodelled):
        remarks.append(question_of_turns(job))
    for key, value in job.assumed.items():
        section, _, part = key.partition(".")
        if section == "lengths":
            remarks.append(f"Assumed: a {part} has at most {value:,} tokens. {source.config} has no such cap.")
        elif part == "reward" and job.reward_functions:
            remarks.append(f"Assumed: the reward of {source.config} is a function. The plan has only a placeholder.")
        else:
            remarks.append(f"Assumed: {value} only gives the shape of the {part} of {source.config}.")
    return remarks
