"""Says whether a framework can train a job's adapters, and whether two jobs train the same ones."""

from collections.abc import Iterator

from realplan.planner.errors import InputError
from realplan.planner.frameworks.dialects import adapters
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.plan import Plan
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine


def training_engines(dialect: Dialect, job: Job) -> list[Engine]:
    """Return the engines that can train this job's actor."""
    return [each for each in dialect.training_engines if not (job.training.lora and dialect.lora_obstacle(job, each))]


def check_lora(dialect: Dialect, job: Job) -> None:
    """Refuse adapters that none of a framework's engines can train."""
    if not training_engines(dialect, job):
        raise InputError(
            f"{job.origin.label}: training.lora: {dialect.title} {dialect.release.name} cannot train these adapters: "
            f"{dialect.lora_obstacle(job, dialect.training_engines[0])}"
        )


def describe_lora(job: Job) -> str:
    """Return a text that is the same for two jobs just if they train the same adapters."""
    if not (lora := job.training.lora):
        return "off"
    return f"rank {lora.rank} with alpha {adapters.alpha_of(job):g} on {listed(adapters.projections_of(job))}"


def remarks_on_lora(plan: Plan) -> Iterator[str]:
    """Say how an exported plan's adapters are not quite the job's."""
    job = plan.job
    if not (job.training.lora and job.framework):
        return
    is_megatron = plan.calls["actor_train"].layout.engine == "megatron"
    if is_megatron and (fused := adapters.fused_among(adapters.megatron_targets(job))):
        yield (
            f"Under Megatron the projections within {listed(fused)} share an adapter's first matrix, "
            "where peft and realplan give each its own."
        )
    if folder := job.models.actor.adapter:
        yield f"The job starts from the adapters in {folder}, so the launch must name that folder."
    if job.framework.merges_adapters:
        yield "The rollout gets the adapters merged into 16-bit weights, which rounds small updates away."
