"""Checks that a job's models read the same tokens."""

from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import role_of
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.data.tokenizer import has_tokenizer, load_tokenizer


def text_readers(job: Job, sources: dict[str, ModelSource], tokenizer: Any) -> dict[str, Any]:
    """Return the tokenizer of each reward model that has its own, or its own template. Others read the actor's ids."""
    if mismatch := job.vocabulary_mismatch():
        raise InputError(f"{job.origin.label}: models: {mismatch}; they must share one")
    readers = {}
    for model, source in sources.items():
        is_elsewhere = source.folder != sources["actor"].folder and has_tokenizer(source.folder)
        its_tokenizer = load_tokenizer(source.folder) if is_elsewhere else tokenizer
        same_ids = job.shapes[model].vocab >= job.shapes["actor"].vocab and (
            its_tokenizer is tokenizer or tokenizer.get_vocab().items() <= its_tokenizer.get_vocab().items()
        )
        same_template = its_tokenizer.chat_template in (None, tokenizer.chat_template)
        if role_of(model) == "reward" and is_elsewhere and not (same_ids and same_template):
            if len(its_tokenizer) > job.shapes[model].vocab:
                raise InputError(f"{source.folder}: its tokenizer has more tokens than the model; check the folder")
            readers[model] = its_tokenizer
        elif not same_ids:
            way_out = "save its tokenizer beside it" if role_of(model) == "reward" else "choose one with its tokenizer"
            raise InputError(f"{job.origin.label}: models.{model}: has another vocabulary than the actor; {way_out}")
    return readers
