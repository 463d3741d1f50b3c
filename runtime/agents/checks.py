"""Finds what is wrong with a job's environment or tools before a worker starts. It calls none of them."""

from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from realplan.planner.errors import InputError
from realplan.planner.spec.functions import name_of
from realplan.planner.spec.job import Job
from realplan.runtime.agents.dialogue import Vocabulary
from realplan.runtime.agents.user_code import Tool, import_class, reset_arguments
from realplan.runtime.data.dataset import Dataset


def load_environment(job: Job) -> tuple[dict[str, Any], ...]:
    """Import a job's class or tools, and return the tools' JSON schemas."""
    spec = job.environment
    if spec and spec.class_:
        import_class(spec.class_)
    return tuple(map(_schema_of, spec.tools or ())) if spec else ()


def check_dialogues(job: Job, dataset: Dataset, vocabulary: Vocabulary) -> str | None:
    """Check that every row can be played, and return what the chat template puts after a turn of the first."""
    assert job.environment
    spec = job.environment
    if spec.class_:
        try:
            reset_arguments(import_class(spec.class_), dict.fromkeys(dataset.names))
        except TypeError as error:
            raise InputError(
                f"{spec.class_}: reset cannot be called with the columns of {dataset.table.path} "
                f"({', '.join(dataset.names)}): {error}"
            ) from None
    tools, checked = spec.tool_names, {}
    for row, _, _ in dataset.usable_lengths():
        if (dialogue := vocabulary.dialogue(dataset, row)) in checked:
            continue
        try:
            checked[dialogue] = dialogue.check(tools)
        except ValueError as error:
            advice = "; choose a model that was trained to call tools, or write a class" if tools else ""
            raise InputError(f"{job.origin.label}: environment: {error}{advice}") from None
    return next(iter(checked.values()))


def _schema_of(reference: str) -> dict[str, Any]:
    function = Tool(reference).function
    try:
        schema: dict[str, Any] = get_json_schema(function)
    except Exception as error:  # transformers raises two of its own, and whatever a docstring's `choices` cause.
        raise InputError(
            f"{reference}: a tool needs a type hint for each argument, and a docstring that describes each under "
            f"'Args:' ({error})"
        ) from None
    schema["function"]["name"] = name_of(reference)
    return schema
