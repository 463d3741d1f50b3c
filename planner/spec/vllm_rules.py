"""Says what vLLM cannot do inside realplan's runtime. A search leaves that out, and `run` refuses it."""

from collections.abc import Iterator

from realplan.planner.models.families import FAMILIES
from realplan.planner.models.shape import Shape
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job

# The families that run, with vLLM's name for each one's model.
ARCHITECTURES = {name: family.vllm_model for name, family in sorted(FAMILIES.items()) if family.vllm_model}
VOCAB_MULTIPLE = 64


def padded_vocab(shape: Shape) -> int:
    """Return the rows of vLLM's embedding, which its TP ranks then share evenly."""
    return -(-shape.vocab // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


def vllm_obstacle(job: Job, call: Call, entry: CallEntry) -> str | None:
    """Say why vLLM cannot run a call with these keys, whatever engine they name. An open key is no obstacle."""
    lacking = next(_lacking(job, call, entry), None)
    return f"engine vllm does not run {lacking}" if lacking else None


def is_ruled_out(job: Job, call: Call, pin: CallEntry, **keys: object) -> bool:
    """Say whether these keys would keep `run` from executing a call that is pinned to vLLM, and otherwise could run."""
    if pin.engine != "vllm" or job.framework or vllm_obstacle(job, call, pin):
        return False
    return bool(vllm_obstacle(job, call, pin.model_copy(update=keys)))


def _lacking(job: Job, call: Call, entry: CallEntry) -> Iterator[str]:
    shape, model = job.shapes[call.model], job.models.model(call.model)
    if call != job.dataflow.generator:
        yield "any call but the first that generates, since a worker holds one vLLM"
    if job.fp8_weights(call.model) or model.quantization:
        yield "quantized weights"
    if shape.family not in ARCHITECTURES or not shape.runnable:
        yield f"{shape.family} models, only {', '.join(ARCHITECTURES)}"
    if shape.experts and (shape.experts.shared or shape.experts.dense_layers):
        yield f"{shape.family} models with shared experts or dense layers"
    if shape.lora:
        yield "with training.lora"
    if (positions := model.positions) and not positions.is_guess and positions.scaled < job.lengths.longest:
        yield f"beyond the model's {positions.scaled:,} positions, and lengths allow {job.lengths.longest:,} tokens"
    if (entry.stages or 1) > 1:
        yield "with pp above 1"
    if (entry.ep or 1) > 1:
        yield "with ep above 1"
    if padded_vocab(shape) % (entry.tp or 1):
        yield f"with tp {entry.tp}, which does not divide its padded vocabulary of {padded_vocab(shape):,}"
    if entry.tail:
        yield "with a tail"
