"""Writes the queue of groups into a checkpoint, and reads it back. The files say nothing of any plan."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from realplan.planner.program.admission import Counts
from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.control.group_queue import GroupQueue, QueueState
from realplan.runtime.samples.batch import Generated, Scored, Tally
from realplan.runtime.samples.group import Drawn, Group, Response
from realplan.runtime.samples.sample import Turn, VersionSpan

# The second has each response's tokens and then its log-probabilities, in the order in which the first lists them.
_INDEX_NAME, _TOKENS_NAME = "buffer.json", "buffer.bin"


def save_queue(queue: GroupQueue, folder: Path) -> list[StateFile]:
    contents: list[bytes] = []

    def entry(response: Response) -> list[Any]:
        sample, drawn, text, scored = response
        contents.extend((drawn.tokens, drawn.logprobs))
        return [sample.response_tokens, sample.versions, drawn.reward, text, scored, *sample.turns]

    def section(step: int, groups: Sequence[Group], tally: Tally, extras: dict[str, list[float]]) -> dict[str, Any]:
        entries = [[group.number, group.step, [*map(entry, group.responses)]] for group in groups]
        return {"step": step, "groups": entries, "tally": asdict(tally), "reward_extras": extras}

    state, batches = queue.state, queue.batches.items()
    index = {
        "batches": [section(step, it.groups, it.tally, it.reward_extras) for step, it in batches if it.tally],
        "queue": section(state.step, state.groups, state.tally, state.reward_extras),
        "returned": state.returned,
        "counts": state.counts,
    }
    return [
        StateFile.write(folder / _INDEX_NAME, json.dumps(index).encode(), "controller"),
        StateFile.write(folder / _TOKENS_NAME, b"".join(contents), "controller"),
    ]


def restore_queue(queue: GroupQueue, folder: Path) -> None:
    index, contents = json.loads((folder / _INDEX_NAME).read_bytes()), io.BytesIO((folder / _TOKENS_NAME).read_bytes())

    def response(empty: Response, entry: list[Any]) -> Response:
        tokens, spans, reward, text, scored, *turns = entry
        text, scored, versions = text and Generated(*text), scored and Scored(*scored), map(VersionSpan._make, spans)
        sample = empty.sample._replace(
            response_tokens=tokens, versions=tuple(versions), truncated=bool(text and text.truncated)
        ).with_turns(map(Turn.from_json, turns))
        return Response(sample, Drawn(contents.read(4 * tokens), contents.read(4 * tokens), reward), text, scored)

    def groups(section: dict[str, Any]) -> list[Group]:
        empty = queue.new_groups([number for number, _, _ in section["groups"]], section["step"])
        return [
            Group(number, step, tuple(map(response, group.responses, entries)))
            for group, (number, step, entries) in zip(empty, section["groups"], strict=True)
        ]

    for batch in index["batches"]:
        queue.batches[batch["step"]].fill(queue.call, groups(batch), Tally(**batch["tally"]), batch["reward_extras"])
    rest = index["queue"]
    tally, counts = Tally(**rest["tally"]), Counts(*index["counts"])
    queue.state = QueueState(rest["step"], tally, rest["reward_extras"], groups(rest), index["returned"], counts)
