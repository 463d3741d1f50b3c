"""Checks that a job's models read the same tokens, and finds the rows of their vocabularies that are only padding."""

import logging
from dataclasses import replace
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.models.shape import USUAL_PADDING_ROWS
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import role_of
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.data.tokenizer import has_tokenizer, load_tokenizer

logger = logging.getLogger("realplan")


def match_vocabularies(
    job: Job, sources: dict[str, ModelSource], tokenizer: Any
) -> tuple[dict[str, ModelSource], dict[str, Any]]:
    """Return the sources with their padding marked, and the tokenizer of each reward model that reads text.

    Every other model reads the ids of the actor's `tokenizer`, and is refused if they mean something else to it.
    """
    by_folder = {sources["actor"].folder: tokenizer}
    marked, readers = dict(sources), {}
    for model, source in sources.items():
        if source.folder not in by_folder and has_tokenizer(source.folder):
            by_folder[source.folder] = load_tokenizer(source.folder)
        its_tokenizer = by_folder.get(source.folder)
        if role_of(model) == "reward":
            if _reads_text(job, model, source, its_tokenizer, tokenizer):
                readers[model] = its_tokenizer
        elif obstacle := _obstacle(job, model, its_tokenizer, tokenizer):
            raise _refusal(job, model, obstacle)
        elif not job.shapes[model].scalar_head:
            padding_ids = _padding_ids(job, model, tokenizer if its_tokenizer is None else its_tokenizer)
            marked[model] = replace(source, numerics=replace(source.numerics, padding_ids=padding_ids))
    return marked, readers


def _padding_ids(job: Job, model: str, tokenizer: Any) -> tuple[int, ...]:
    """Return the ids that have a row and no token. Added tokens count, and may leave a gap before them."""
    rows, used = job.shapes[model].vocab, set(tokenizer.get_vocab().values())
    padding = tuple(token for token in range(rows) if token not in used)
    if len(padding) > USUAL_PADDING_ROWS:
        logger.warning(
            "%s: models.%s: the tokenizer has no token for %s of its %s ids, which are left out of every softmax. "
            "That is more than usual for padding; check that it is the model's own tokenizer.",
            *(job.origin.label, model, f"{len(padding):,}", f"{rows:,}"),
        )
    return padding


def _refusal(job: Job, model: str, reason: str) -> InputError:
    return InputError(f"{job.origin.label}: models.{model}: has another vocabulary than the actor: {reason}")


def _obstacle(job: Job, model: str, its_tokenizer: Any, tokenizer: Any) -> str | None:
    """Say why a model cannot read the actor's ids, if it cannot. `its_tokenizer` is None if it came without one."""
    rows, actor_rows = job.shapes[model].vocab, job.shapes["actor"].vocab
    if its_tokenizer is None and rows != actor_rows:
        return f"{rows:,} rows against {actor_rows:,}; if only their padding differs, save its tokenizer beside it"
    if its_tokenizer is None or its_tokenizer is tokenizer:
        return None
    if difference := _first_difference(tokenizer, its_tokenizer):
        token, text = difference
        return f"its id {token} is not {text!r}; choose a model with the actor's tokenizer"
    last = max(token for token in tokenizer.get_vocab().values() if token < actor_rows)
    return f"its {rows:,} rows end before the actor's id {last}; choose a model with them all" if last >= rows else None


def _first_difference(tokenizer: Any, other: Any) -> tuple[int, str] | None:
    """Return the first id that has another text in the other tokenizer, or none there, with its text in this one."""
    lacking = tokenizer.get_vocab().items() - other.get_vocab().items()
    return min(((token, text) for text, token in lacking), default=None)


def _reads_text(job: Job, model: str, source: ModelSource, its_tokenizer: Any, tokenizer: Any) -> bool:
    """Say whether a reward model needs its own tokenizer or template."""
    rows = job.shapes[model].vocab
    has_all_rows = rows >= job.shapes["actor"].vocab
    if its_tokenizer is None or its_tokenizer is tokenizer:
        if not has_all_rows:
            raise _refusal(job, model, "it has fewer rows; save its tokenizer beside it")
        return False
    same_template = its_tokenizer.chat_template in (None, tokenizer.chat_template)
    if has_all_rows and same_template and not _first_difference(tokenizer, its_tokenizer):
        return False
    # Gemma 3's text models share a tokenizer with its vision models, and have no row for the token of an image.
    is_for_images = getattr(its_tokenizer, "image_token_id", None) == rows
    if len(its_tokenizer) > (rows + 1 if is_for_images else rows):
        raise InputError(f"{source.folder}: its tokenizer has more tokens than the model; check the folder")
    return True
