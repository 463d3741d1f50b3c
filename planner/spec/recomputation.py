"""Adds to a plan, or drops from it, the call that recomputes log-probabilities.

Partial rollouts, staleness, `importance_cap` and `recompute_logprobs` need that call, so setting one changes which
calls a plan must have.
"""

from collections.abc import Mapping, Sequence

from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.dataflow import RECOMPUTED_LOGPROBS
from realplan.planner.spec.job import Job

_NAMES = ("actor_infer", "actor_infer_recomputed")
_LAYOUT = ("devices", "dp", "tp", "pp", "ep", "cp", "stage_layers", "engine")


def with_recomputation_of(
    job: Job, entries: Mapping[str, CallEntry], order: Sequence[str]
) -> tuple[dict[str, CallEntry], tuple[str, ...]]:
    """Return the entries and order with that call if the job has it, and else without. An empty order stays empty.

    A new one takes the layout of the actor's trainer, whose weights it then shares, and runs just before it.
    """
    dataflow = job.dataflow
    gone = set(_NAMES) - set(dataflow.names)
    kept = {name: entry for name, entry in entries.items() if name not in gone}
    names = [name for name in order if name not in gone]
    call = next((call for call in dataflow.calls if RECOMPUTED_LOGPROBS in call.outputs), None)
    if not (call and (trainer := dataflow.trainer("actor"))) or call.name in kept:
        return kept, tuple(names)
    if trainer.name in kept and "default" not in kept:
        kept[call.name] = CallEntry().model_copy(update={key: getattr(kept[trainer.name], key) for key in _LAYOUT})
    if trainer.name in names and call.name not in names:
        pairs = ({name, entry.fuse_with} for name, entry in kept.items() if entry.fuse_with)
        fused = next((pair for pair in pairs if trainer.name in pair), {trainer.name})
        names.insert(next(index for index, name in enumerate(names) if name in fused), call.name)
    return kept, tuple(names)
