"""Reading text as people save it, and writing it so that a failure leaves the old file whole."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.units import MIB

# What editors and web pages leave in a file, and a parser's error does not name.
_CAUSES = {
    r"\A\s*\Z": "the file is empty",
    r"(?m)^```": "remove the lines of ```",
    "\N{NO-BREAK SPACE}": "replace its no-break spaces with plain ones",
    r"(?m)^[ \t]*//": "remove the // comments",
}


def likely_cause(text: str) -> str:
    """A hint to append to a syntax error, or nothing."""
    return next((f"; {hint}" for pattern, hint in _CAUSES.items() if re.search(pattern, text)), "")


def read_text(path: Path, limit_mib: int) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and normalise line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(limit_mib * MIB + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    if len(content) > limit_mib * MIB:
        raise InputError(f"{path}: is larger than the limit of {limit_mib} MiB for this kind of file")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: is not valid Unicode text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path, limit_mib: int) -> dict[str, Any]:
    return parse_json_object(read_text(path, limit_mib), path)


def read_lines(path: Path, limit_mib: int) -> list[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    lines = enumerate(read_text(path, limit_mib).split("\n"), start=1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def parse_json_object(text: str, path: Path, first_line: int = 1) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        has_last_comma = re.search(r",\s*[]}]\Z", text[: error.pos + 1])
        hint = "; remove the comma after the last item" if has_last_comma else likely_cause(text)
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: is not valid JSON ({error.msg}){hint}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {first_line}: is nested too deeply or holds too long a number") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}, line {first_line}: expected a JSON object, {{...}}")
    return value


def check_writable(path: Path) -> None:
    """Refuse an output path before the work that would fill it."""
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a folder; name a file to write")
        if path.exists() and not path.is_file() and os.access(path, os.W_OK):
            return
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: cannot be written, because {folder} is not a writable folder")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    check_writable(path)
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # A pipe or a device must not be replaced.
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name:.48}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from None
    finally:
        draft.unlink(missing_ok=True)
