"""Describes how a call of the user's code failed, and tells a reward from a value that is none."""

import math
import traceback
from typing import Any, NamedTuple


class Failure(NamedTuple):
    """Says why a function gave no result. `kind` is the name of an exception's class, unless none was raised."""

    kind: str
    description: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = type(error).__name__
        return cls(kind, f"{kind}: {error}", "".join(traceback.format_exception(error)))

    @classmethod
    def after(cls, timeout_s: float, stack: str = "") -> "Failure":
        return cls("time-out", f"it took longer than timeout_s, {timeout_s:g} s", stack)

    @classmethod
    def crash(cls, fate: str) -> "Failure":
        return cls("crash", f"its process {fate}")

    @classmethod
    def unexpected(cls, expected: str, returned: object) -> "Failure":
        return cls("bad return value", f"expected {expected}, not {returned!r:.60}")

    @property
    def is_timeout(self) -> bool:
        return self.kind == "time-out"

    @property
    def is_crash(self) -> bool:
        return self.kind == "crash"


def finite(value: Any) -> float | None:
    """Return a value as a float, or None unless it is a finite number."""
    try:
        return float(value) if not isinstance(value, str | bytes) and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
