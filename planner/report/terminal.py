"""Formats text for a terminal of 80 columns."""

import io

from rich.console import Console, RenderableType

from realplan.planner.cost.step.rounding import rough

WIDTH = 80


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


def describe_ages(stale_token_share: float, mean_age: float, max_age: int | None) -> str:
    """Say how stale the tokens are that a step trains on."""
    bound = "" if max_age is None else f", and at most {max_age:,}"
    return (
        f"{stale_token_share:.0%} of the trained tokens come from older weights. Over all tokens, the age is "
        f"{rough(mean_age)} versions on average{bound}"
    )


def printable(text: str) -> str:
    """Spell out control characters, so that a name in a job cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def as_text(view: RenderableType) -> str:
    page = io.StringIO()
    Console(file=page, width=WIDTH, color_system=None, force_jupyter=False).print(view, crop=False)
    return "\n".join(line.rstrip() for line in page.getvalue().rstrip().split("\n"))
