"""Formats text for a terminal of 80 columns."""

import io
import re
import textwrap
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

WIDTH = 80

_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(?:ms|s|h|[KMG]iB|GB/s)\b)")
# textwrap does not break a line here, and `printable` leaves none in a text.
_GLUE = "\N{NO-BREAK SPACE}"


def seconds(time_s: float) -> str:
    """Write a measured time. A predicted one has fewer digits, and goes through `rough_seconds`."""
    return f"{time_s:,.1f} s" if time_s >= 10 else f"{time_s:.3g} s"


def gibibytes(size_gib: float) -> str:
    return f"{size_gib:,.1f} GiB" if size_gib >= 1 else f"{size_gib:.2g} GiB"


def short_count(count: int) -> str:
    return _scaled(count, 1000, ("", "K", "M", "B", "T"))


def short_bytes(size_bytes: int) -> str:
    return _scaled(size_bytes, 1024, (" B", " KiB", " MiB", " GiB"))


def _scaled(value: int, base: int, units: tuple[str, ...]) -> str:
    if not value:
        return "0"
    power = max(power for power in range(len(units)) if base**power <= value)
    return f"{float(f'{value / base**power:.3g}'):,g}{units[power]}"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def printable(text: str) -> str:
    """Spell out control characters, so that a name in a job cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


@dataclass(frozen=True)
class Prose:
    """Holds text whose lines break between words, but never between a number and its unit."""

    text: str
    style: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text = printable(self.text)
        if not options.no_wrap:
            wrapper = textwrap.TextWrapper(max(1, options.max_width), break_long_words=False, break_on_hyphens=False)
            text = "\n".join(map(wrapper.fill, _BEFORE_A_UNIT.sub(_GLUE, text).split("\n"))).replace(_GLUE, " ")
        yield Text(text, style=self.style)


def as_text(view: RenderableType) -> str:
    """Return a view as plain text. A word that is longer than a line, such as an override to paste, stays whole."""
    page = io.StringIO()
    console = Console(file=page, width=WIDTH, color_system=None, force_jupyter=False)
    console.print(view, overflow="ignore", crop=False)
    return "\n".join(line.rstrip() for line in page.getvalue().rstrip().split("\n"))
