"""Manages a run's `checkpoints/` folder. A checkpoint is written under a hidden name, and appears by one rename."""

import re
import secrets
import shutil
from pathlib import Path

from realplan.planner.io.files import sync
from realplan.planner.program.sharding.shard_map import stage_parameters
from realplan.planner.spec.job import Job
from realplan.planner.units import GIB
from realplan.runtime.checkpoints.chunks import BYTES_PER_PARAMETER
from realplan.runtime.checkpoints.manifest import Manifest

_FINISHED = re.compile(r"step-(\d+)")


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Its own name, since the workers of a run that was killed may write for a moment longer.
        self.draft = path.resolve() / f".draft-{secrets.token_hex(4)}"

    def finished(self) -> dict[int, Path]:
        """Return the checkpoints by step, the newest first."""
        names = (_FINISHED.fullmatch(path.name) for path in self.path.glob("step-*"))
        return dict(sorted(((int(name[1]), self.path / name[0]) for name in names if name), reverse=True))

    def shortage(self, job: Job) -> str | None:
        """Say why the disk cannot take one more checkpoint, if so."""
        needed_bytes = sum(state_bytes(job, model) for model in job.shapes if job.dataflow.trainer(model))
        free_bytes = shutil.disk_usage(next(folder for folder in self.draft.parents if folder.exists())).free
        if needed_bytes <= free_bytes:
            return None
        return f"{self.path}: a checkpoint needs {needed_bytes / GIB:.3g} GiB, and {free_bytes / GIB:.3g} are free"

    def commit(self, manifest: Manifest, keep: int) -> None:
        """Make the draft a checkpoint. Older ones go only when the new one is safely on the disk."""
        manifest.write(self.draft)
        sync(self.draft)
        self.draft.rename(self.path / f"step-{manifest.step:06}")
        sync(self.path)
        for old in list(self.finished().values())[keep:]:
            old.rename(old.with_name(f".old-{old.name}"))
        self.tidy()

    def set_aside(self, checkpoint: Path) -> Path:
        return checkpoint.rename(unused(checkpoint.with_name(f"damaged-{checkpoint.name}")))

    def tidy(self) -> None:
        for leftover in [*self.path.glob(".draft-*"), *self.path.glob(".old-*")]:
            shutil.rmtree(leftover, ignore_errors=True)


def state_bytes(job: Job, model: str) -> int:
    shape = job.shapes[model]
    frozen = stage_parameters(shape.with_lora(None), range(shape.layers), 1) if shape.lora else 0
    return (stage_parameters(shape, range(shape.layers), 1) - frozen) * BYTES_PER_PARAMETER


def unused(path: Path) -> Path:
    """Return the path, or else the first free one with a number after its stem."""
    candidate, number = path, 0
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate
