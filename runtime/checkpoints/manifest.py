"""Reads and writes the file that describes a checkpoint.

Data position, sampling noise and learning rate all follow from its step.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError, RunError
from realplan.planner.io.files import write_atomically

CHECKPOINT_FORMAT = 1
MANIFEST_NAME = "manifest.json"


class DamagedError(Exception):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class StateFile:
    name: str
    # Or whatever else the file belongs to.
    model: str
    size_bytes: int
    sha256: str
    chunks: list[str]

    @classmethod
    def write(cls, path: Path, content: bytes, model: str, chunks: list[str] | None = None) -> "StateFile":
        try:
            write_atomically(path, content)
        except OSError as error:
            raise RunError(f"{path} cannot be written ({error.strerror})") from error
        return cls(path.name, model, len(content), hashlib.sha256(content).hexdigest(), chunks or [])


@dataclass(frozen=True)
class Manifest:
    step: int
    # The job's keys, and digests of its data and models.
    identity: dict[str, Any]
    files: list[StateFile]

    def write(self, folder: Path) -> None:
        content = {"format": CHECKPOINT_FORMAT, **asdict(self)}
        write_atomically(folder / MANIFEST_NAME, json.dumps(content | {"sha256": digest(content)}, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST_NAME).read_bytes())
        except FileNotFoundError:
            raise DamagedError(f"{MANIFEST_NAME} is missing") from None
        except ValueError:
            raise DamagedError(f"{MANIFEST_NAME} is not valid JSON") from None
        if not isinstance(content, dict) or content.pop("sha256", None) != digest(content):
            raise DamagedError(f"{MANIFEST_NAME} does not match its checksum")
        if content["format"] > CHECKPOINT_FORMAT:
            raise InputError(
                f"{folder}: format {content['format']} was written by a newer realplan; "
                f"this one reads up to {CHECKPOINT_FORMAT}"
            )
        return cls(content["step"], content["identity"], [StateFile(**file) for file in content["files"]])


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
