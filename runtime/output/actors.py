"""Keeps a run's saved actors: the newest, those that the job asks for, and the best by validation."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from realplan.planner.io.files import sync, write_text
from realplan.runtime.checkpoints.folder import unused
from realplan.runtime.data.adapter_files import ADAPTERS_NAME
from realplan.runtime.data.weight_files import INDEX_NAME
from realplan.runtime.output.saved_adapters import step_of_adapters

logger = logging.getLogger("realplan")

_MERIT_NAME = "validation.json"


def step_of(model: Path) -> int | None:
    """Return the step whose weights a saved actor has, or None where there is none."""
    if (model / ADAPTERS_NAME).exists():
        return step_of_adapters(model)
    index = model / INDEX_NAME
    return json.loads(index.read_text(encoding="utf-8"))["metadata"].get("step") if index.exists() else None


class SavedActors:
    """Manages their folders. Each is filled under a hidden name, and so is whole whenever it can be seen."""

    def __init__(self, run: Path) -> None:
        self.newest, self.best, self.kept = run / "actor", run / "best-actor", run / "actors"
        self.draft = run.resolve() / ".actor-draft"
        self._unsynced: set[Path] = set()

    def recover(self, after_step: int) -> None:
        """Undo a replacement that was cut short, and set another attempt's actors aside."""
        for earlier in [*map(_earlier, (self.newest, self.best)), *self.kept.glob(".*-earlier")]:
            if earlier.exists() and not (model := earlier.with_name(earlier.name[1 : -len("-earlier")])).exists():
                earlier.rename(model)
            shutil.rmtree(earlier, ignore_errors=True)
        self.drop_draft()
        for folder in (self.newest, self.best, self.kept):
            if not after_step and folder.exists():
                logger.warning("%s of the earlier attempt is now %s.", folder, folder.rename(unused(folder)).name)
        if (best := step_of(self.best) or 0) > after_step:
            logger.warning("%s holds step %d of the earlier attempt, and stays until one beats it.", self.best, best)

    def drop_draft(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    def publish(self) -> None:
        """Make the completed draft the newest."""
        self._put_draft_at(self.newest)

    def keep(self, step: int) -> None:
        """Keep the newest under its step."""
        self.kept.mkdir(exist_ok=True)
        self._draft_newest()
        self._put_draft_at(self.kept / f"step-{step:06}")

    def is_beaten_by(self, merit: dict[str, Any]) -> bool:
        """Say whether a validation's `merit` is above the best actor's, or that was measured in another way."""
        best = self._best_merit()
        return not best or best["measure"] != merit["measure"] or bool(merit["merit"] > best["merit"])

    def keep_as_best(self, merit: dict[str, Any]) -> None:
        if (best := self._best_merit()) and best["measure"] != merit["measure"]:
            aside = self.best.rename(unused(self.best))
            logger.warning("The validation has changed, so the best actor by the earlier one is now %s.", aside)
        self._draft_newest()
        write_text(self.draft / _MERIT_NAME, json.dumps(merit, indent=2))
        self._put_draft_at(self.best)

    def sync(self) -> None:
        while self._unsynced:
            for path in self._unsynced.pop().glob("*"):
                sync(path)

    def _best_merit(self) -> dict[str, Any] | None:
        path = self.best / _MERIT_NAME
        return json.loads(path.read_bytes()) if path.exists() else None

    def _draft_newest(self) -> None:
        shutil.copytree(self.newest, self.draft, copy_function=_share_weights, dirs_exist_ok=True)

    def _put_draft_at(self, model: Path) -> None:
        if model.exists():
            model.rename(_earlier(model))
        self.draft.rename(model)
        shutil.rmtree(_earlier(model), ignore_errors=True)
        self.draft.mkdir()
        self._unsynced.add(model)


def _earlier(model: Path) -> Path:
    return model.with_name(f".{model.name}-earlier")


def _share_weights(source: str, target: str) -> None:
    """Link weights, which then take their room once. Mounted object stores have no links, and get a copy."""
    if source.endswith(".safetensors"):
        with suppress(OSError):
            return Path(target).hardlink_to(source)
    shutil.copy(source, target)
    return None
