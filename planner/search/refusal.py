"""Says why a search has no plan, and finds out what would give one."""

import math

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.models.lora import Lora
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status
from realplan.planner.search.fusion.fuse import is_pinned
from realplan.planner.search.margin import describe_tight_fit
from realplan.planner.search.mcmc.chains import CHAINS, SearchBudget, run_chains
from realplan.planner.search.mcmc.kernel import DOES_NOT_FIT
from realplan.planner.search.space.space import Space
from realplan.planner.spec.cluster import MAX_DEVICES, Cluster
from realplan.planner.spec.job import Job

_PROBE = SearchBudget(seed=0, proposals=CHAINS * 8000)
_TRIAL_RANK = 32


def refusal(plan: Plan, whole: Plan, status: Status) -> str:
    """Say why the search has no plan, and what would give one. `whole` is `plan` before any pinned fusion."""
    job, predicted = plan.job, plan.predict()
    if whole.predict().leaves_margin:
        opening = "pin: with the calls fused as pinned"
        if predicted.fits:
            return f"{opening}, {describe_tight_fit(predicted)}. To keep the margin, unpin the fusion"
        return f"{opening}, no plan found fits: {predicted.shortfall()}. Without fusion one does; loosen the pins"
    status("Finding out how many devices would do")
    advice = _advice_on_size(job, plan.profile, " with the job's margin" if predicted.fits else "")
    if predicted.fits:
        return f"on {job.cluster}, {describe_tight_fit(predicted)}. {advice}"
    advice = _advice_on_lora(job, plan.profile) + advice
    return f"no plan found fits on {job.cluster}. In the smallest, {predicted.shortfall()}. {advice}"


def _probe(job: Job, profile: Profile | None) -> float:
    """Return the best score of a short search."""
    space = Space.with_fsdp(CostModel(job, profile)).executable()
    return run_chains(space.tables, [], None, _PROBE, lambda state: None).score


def _advice_on_lora(job: Job, profile: Profile | None) -> str:
    uses_vllm = any(pin.engine == "vllm" for pin in job.pin.values())
    if job.training.lora or uses_vllm or is_pinned(job) or not job.dataflow.trainer("actor"):
        return ""
    training = job.training.model_copy(update={"lora": Lora(rank=_TRIAL_RANK)})
    if _probe(job.model_copy(update={"training": training}), profile) >= DOES_NOT_FIT:
        return ""
    return f"It fits with LoRA, which trains adapters in place of the weights: --set training.lora.rank={_TRIAL_RANK}. "


def _advice_on_size(job: Job, profile: Profile | None, condition: str) -> str:
    """Double the cluster until a short search finds a plan that leaves the margin, then bisect."""

    def grown(nodes: int) -> Cluster:
        return job.cluster.model_copy(update={"nodes": nodes})

    def probe(nodes: int) -> float:
        return _probe(job.model_copy(update={"cluster": grown(nodes)}), profile)

    too_few = enough = job.cluster.nodes
    most, stalls, score = MAX_DEVICES // job.cluster.devices_per_node, 0, math.inf
    while score >= DOES_NOT_FIT:
        too_few, enough, before = enough, min(2 * enough, most), score
        if enough == too_few or stalls == 2:
            ways_out = "shorten the sequences, loosen a pin, or take devices with more memory"
            return f"More devices do not help{condition}: {ways_out}."
        score = probe(enough)
        stalls = stalls + 1 if score - DOES_NOT_FIT > 0.98 * (before - DOES_NOT_FIT) else 0
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if probe(middle) < DOES_NOT_FIT else (middle, enough)
    unfused = " without the pinned fusion" if is_pinned(job) else ""
    return f"{grown(enough).devices:,} devices would do{condition}{unfused}: --set cluster.nodes={enough}"
