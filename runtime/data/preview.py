"""Shows what a run will train on: what each column is used as, and one example as the model sees it."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from realplan.planner.report.terminal import printable
from realplan.planner.spec.job import Job
from realplan.runtime.data.columns import Columns
from realplan.runtime.data.dataset import Dataset

_CHARACTERS_SHOWN = 400
_PARTS_SHOWN = 8
_NAMES_SHOWN = 12


def describe_columns(title: str, dataset: Dataset, job: Job) -> str:
    """Describe the columns of each file. Files that are read alike share their lines."""
    files: dict[str, list[str]] = defaultdict(list)
    for file, columns in zip(dataset.table.files, dataset.columns_by_file, strict=True):
        files[_lines(_uses(file.names, columns, job))].append(f"{file.label} ({_count(len(file.rows))})")
    return "\n".join(f"{title}: {_one_line(', '.join(labels))}\n{lines}" for lines, labels in files.items())


def describe_example(dataset: Dataset, job: Job, tokenizer: Any, between_turns: str | None = None) -> str:
    """Show the first row that is used, or else the first with several turns to learn, by decoding its tokens."""
    masks = dataset.loss_masks()
    row = next(iter(masks), dataset.usable_lengths()[0][0])
    prompt, responses = dataset.tokens(row)
    parts = [("prompt", prompt)]
    if len(responses) == 2:
        parts += zip(("trained, chosen", "trained, rejected"), responses, strict=True)
    elif responses:
        edges = [0, *(edge for span in masks.get(row, ()) for edge in (span.start, span.stop)), len(responses[0])]
        for index, (start, stop) in enumerate(pairwise(edges)):
            parts.append(("not trained" if index % 2 else "trained", responses[0][start:stop]))
    shown = [(name, f'"{_one_line(tokenizer.decode(tokens))}"') for name, tokens in parts if tokens]
    if len(shown) > _PARTS_SHOWN:
        shown[_PARTS_SHOWN - 2 : -1] = [("...", f"{len(shown) - _PARTS_SHOWN + 1} more parts")]
    if job.environment:
        observation = f'"{_one_line(between_turns)}"' if between_turns else "its observation, as it is"
        shown += [("trained" if job.dataflow.trainers else "generated", "each of the actor's turns")]
        shown += [("between turns", observation)]
    elif not responses and job.dataflow.trainers:
        shown.append(("trained", "the response that the actor generates"))
    return f"Example: {_one_line(dataset.table.where(row))}\n{_lines(shown)}"


def _uses(names: list[str], columns: Columns, job: Job) -> list[tuple[str, str]]:
    is_whole = columns.responses_needed and not columns.responses
    responses = ("chosen", "rejected") if columns.responses_needed == 2 else ("response",)
    uses = {
        "system message": columns.system,
        "prompt and response" if is_whole else "prompt": columns.prompt,
        **dict(zip(responses, columns.responses, strict=False)),
        "tools": columns.tools,
        "template arguments": columns.template_kwargs,
        "ground truth": columns.truth if job.reward_functions else None,
    }
    lines = [(use, _quoted([name])) for use, name in uses.items() if name]
    if others := [name for name in names if name not in uses.values()]:
        has_class = job.environment and job.environment.class_
        use = "for the environment" if has_class else "only for the reward" if job.reward_functions else "ignored"
        lines.append((use, _quoted(others)))
    return lines


def _quoted(names: list[str]) -> str:
    more = f", and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(_one_line(f"'{name:.60}'") for name in names[:_NAMES_SHOWN]) + more


def _count(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"


def _lines(pairs: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in pairs)
    return "\n".join(f"  {name:{width}}  {text}" for name, text in pairs)


def _one_line(text: str) -> str:
    """Keep both ends of a long text, and spell out its line breaks and control characters."""
    half = _CHARACTERS_SHOWN // 2
    if len(text) > _CHARACTERS_SHOWN + 50:
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
    return printable(text).replace("\n", "\\n")
