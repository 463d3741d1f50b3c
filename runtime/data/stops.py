"""Finds what ends a response."""

from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.io.files import read_json_object
from realplan.planner.models.hf_config import MAX_CONFIG_MIB
from realplan.planner.spec.job import Job


def stop_tokens(job: Job, folder: Path, tokenizer: Any) -> frozenset[int]:
    """Return the tokens that end a response: the model's own, and the job's."""
    stops = {tokenizer.eos_token_id}
    for path in (folder / "config.json", folder / "generation_config.json"):
        ends = read_json_object(path, MAX_CONFIG_MIB).get("eos_token_id") if path.exists() else None
        stops.update(ends if isinstance(ends, list) else [ends])
    for stop in job.sampling.stop:
        tokens = [stop] if isinstance(stop, int) else tokenizer.encode(stop, add_special_tokens=False)
        if len(tokens) != 1 or not 0 <= tokens[0] < job.shapes["actor"].vocab:
            raise InputError(f"{job.origin.label}: sampling.stop: {stop!r} is not one token of the actor's vocabulary")
        stops.add(tokens[0])
    return frozenset(stops - {None})
