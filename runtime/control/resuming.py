"""Chooses the checkpoint that a run continues from."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from realplan.planner.errors import InputError
from realplan.runtime.checkpoints.compatibility import Identity, check_identity
from realplan.runtime.checkpoints.folder import CheckpointFolder
from realplan.runtime.checkpoints.manifest import DamagedError, Manifest
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import Workers
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.worker_api import WorkerApi

logger = logging.getLogger("realplan")


class Saved(NamedTuple):
    """Names the state after a step, in a folder or else in the workers' host memory."""

    step: int
    folder: Path | None
    # Without a folder, what the earlier controller knew of the batches in flight.
    in_flight: tuple[PhaseRecord, ...] = ()


def check_resumable(checkpoints: CheckpointFolder, identity: Identity, origin: str) -> None:
    """Refuse a run that cannot continue its checkpoint, as far as is known before any worker starts."""
    for folder in checkpoints.finished().values():
        with suppress(DamagedError):
            check_identity(Manifest.read(folder).identity, identity, folder, origin)
            return


def newest_whole(
    checkpoints: CheckpointFolder, workers: Workers, identity: Identity, origin: str, limit_s: float
) -> Saved | None:
    """Return the newest checkpoint that is whole, or None where there is none.

    Damaged ones are set aside only when an older one is whole.
    """
    damaged: dict[Path, str] = {}
    for folder in checkpoints.finished().values():
        try:
            manifest = _checked(folder, workers, limit_s)
        except DamagedError as error:
            damaged[folder] = str(error)
            continue
        changes = check_identity(manifest.identity, identity, folder, origin)
        for newer, damage in damaged.items():
            aside = checkpoints.set_aside(newer).name
            logger.warning("%s is damaged: %s. It is now %s, and %s is used.", newer, damage, aside, folder.name)
        logger.info("Resuming after step %d, from %s.", manifest.step, folder)
        for change in changes:
            logger.warning("Since that checkpoint, %s.", change)
        return Saved(manifest.step, folder.resolve())
    if damaged:
        problems = "; ".join(f"in {folder.name}, {damage}" for folder, damage in damaged.items())
        raise InputError(
            f"{checkpoints.path}: every checkpoint is damaged: {problems}. Restore one, or remove them all"
        )
    return None


def _checked(folder: Path, workers: Workers, limit_s: float) -> Manifest:
    manifest = Manifest.read(folder)
    request = Request(remote(WorkerApi.find_damage, folder.resolve()), f"while checking {folder}", limit_s)
    if damage := next(filter(None, workers.ask_all(request)), None):
        raise DamagedError(damage)
    return manifest
