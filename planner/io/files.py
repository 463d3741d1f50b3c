"""Reads text and JSON as people save them, and writes files so that a failure leaves the old one whole."""

import json
import os
import re
import shutil
import threading
from collections.abc import Iterator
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
_SPACE = re.compile(r"[\s\ufeff]*")
_TRAILING_COMMA = re.compile(r",\s*[]}]")


def likely_cause(text: str) -> str:
    """Return a hint to append to the message of a syntax error in this text, or an empty string."""
    return next((f"; {hint}" for pattern, hint in _CAUSES.items() if re.search(pattern, text)), "")


def read_text(path: Path, limit_mib: int) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and normalise line ends."""
    try:
        content = _read_within(path, limit_mib)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: is not valid Unicode text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_within(path: Path, limit_mib: int) -> bytearray:
    """Refuse a file by its size, unread. A pipe has no size, and is read no further than the limit."""
    refuse_device(path)
    content = bytearray()
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while max(size, len(content)) <= limit_mib * MIB:
            if not (block := file.read(MIB)):
                return content
            content += block
    raise InputError(f"{path}: is larger than the limit of {limit_mib} MiB for this kind of file")


def refuse_device(path: Path) -> None:
    """Refuse a device such as /dev/zero, which may never end. A terminal and /dev/null do."""
    if (path.is_char_device() or path.is_block_device()) and not path.samefile(os.devnull):
        with path.open("rb") as device:
            if not device.isatty():
                raise InputError(f"{path}: is a device, and may be larger than any limit; name a file or a pipe")


def read_json_object(path: Path, limit_mib: int) -> dict[str, Any]:
    return parse_json_object(read_text(path, limit_mib), path)


def parse_json_object(text: str, path: Path, first_line: int = 1) -> dict[str, Any]:
    """Parse text that holds exactly one JSON object, and that begins at `first_line` of its file."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise _invalid_json(error, path, first_line + error.lineno - 1, likely_cause(text)) from None
    except (RecursionError, ValueError):
        raise _oversized_json(path, first_line) from None
    if not isinstance(value, dict):
        raise InputError(f"{path}, line {first_line}: expected a JSON object, {{...}}")
    return value


def parse_json_values(text: str, path: Path, advice: str) -> Iterator[tuple[int, Any]]:
    """Yield the JSON values that follow one another in a file's text, each with the line on which it begins.

    `advice` ends the error's message where the text does not look like JSON at all.
    """
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An object that a line leaves open fails only on the next line.
            is_one_line = text[start] == "{" and text[start + 1 : start + 2] != "\n"
            hint = "" if text[start] in "[{" else likely_cause(text[start : error.pos + 3]) or f"; {advice}"
            raise _invalid_json(error, path, line if is_one_line else error.lineno, hint) from None
        except (RecursionError, ValueError):
            raise _oversized_json(path, line) from None
        yield line, value


def _invalid_json(error: json.JSONDecodeError, path: Path, line: int, hint: str) -> InputError:
    # Python points at a trailing comma from 3.13 on, and before that at the bracket which follows it.
    comma = _TRAILING_COMMA.match(error.doc, max(0, error.doc.rfind(",", 0, error.pos + 1)))
    if comma and comma.end() > error.pos:
        hint = "; remove the comma after the last item"
    return InputError(f"{path}, line {line}: is not valid JSON ({error.msg.removesuffix(' at')}){hint}")


def _oversized_json(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: is nested too deeply or holds too long a number")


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
    """Write to a path that a user chose: make its folders, follow a link, and raise `InputError` on failure."""
    check_writable(path)
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or a device must not be replaced.
        else:
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, content)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from None


def write_atomically(path: Path, content: bytes) -> None:
    """Put the content on the disk under a hidden name, and then rename it to `path`. A failure raises `OSError`.

    A file that is replaced keeps its permissions. To make the new name outlast a power cut too, `sync` the folder.
    """
    draft = path.with_name(f".{path.name:.48}.{threading.get_native_id()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Put a file's content, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
