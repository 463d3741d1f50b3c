"""Holds what all figures share: their size, their greys, and text that stays text."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from realplan.planner.report.terminal import printable

WIDTH_IN = 10.0
FONT_PT = 9
# Generous for the default font at that size.
CHARACTER_IN, LINE_IN = 0.074, 0.17

Style = dict[str, Any]

# Colour is kept for models, so all else is told apart by grey and hatching.
GREYS: dict[str, Style] = {
    "communication": {"facecolor": "#777777"},
    "data": {"facecolor": "#777777"},
    "bubbles": {"facecolor": "#dddddd", "hatch": "ooo"},
    "tail": {"facecolor": "#dddddd", "hatch": "---"},
    "environment": {"facecolor": "#dddddd", "hatch": "|||"},
    "reallocation": {"facecolor": "#000000"},
    "offload": {"facecolor": "#bbbbbb", "hatch": "//////"},
    "reward function": {"facecolor": "#dddddd", "hatch": "xxxx"},
    "idle": {"facecolor": "#ffffff"},
}
OUTLINE: Style = {"edgecolor": "#444444", "linewidth": 0.4}


class Canvas(Figure):
    """Holds a figure that a notebook shows without pyplot, which would keep it alive and show it twice."""

    def png(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=144)
        return image.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": round(96 * self.get_figwidth())}

    def add_key(self, styles: Mapping[str, Style]) -> None:
        self.add_handles([Patch(**(OUTLINE | style), label=label) for label, style in styles.items()])

    def add_handles(self, handles: Sequence[Artist]) -> None:
        """Add a legend below the axes, with the room that it takes added to the height."""
        longest = max(len(str(handle.get_label())) for handle in handles)
        columns = max(1, min(len(handles), int(WIDTH_IN / (0.7 + CHARACTER_IN * longest))))
        self.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False, fontsize=FONT_PT)
        self.set_figheight(self.get_figheight() + 0.2 * -(-len(handles) // columns))


def new_canvas(height_in: float, width_in: float = WIDTH_IN) -> Canvas:
    return Canvas(figsize=(width_in, height_in), layout="constrained")


def label(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    axes.set_title(literal(title), loc="left", fontsize=FONT_PT + 2)
    axes.set_xlabel(literal(x), fontsize=FONT_PT + 1)
    axes.set_ylabel(y, fontsize=FONT_PT + 1)
    axes.tick_params(labelsize=FONT_PT)
    axes.spines[["top", "right"]].set_visible(False)


def write(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    centred: Style = {"ha": "center", "va": "center", "fontsize": FONT_PT}
    axes.text(x, y, text, **(centred | style))


def that_fits(choices: list[str], width_in: float, height_in: float) -> str:
    """Return the first of these texts that has room in a box, or none."""

    def fits(lines: list[str]) -> bool:
        return (max(map(len, lines)) + 0.35) * CHARACTER_IN <= width_in and len(lines) * LINE_IN <= height_in

    return next((text for text in choices if fits(text.split("\n"))), "")


def literal(text: str) -> str:
    """Escape dollar signs, between which matplotlib would see mathematics."""
    return printable(text).replace("$", r"\$")


def shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 3] + "..."


def paler(colour: str, whiteness: float) -> str:
    return _mixed(colour, 1.0, whiteness)


def darker(colour: str, blackness: float) -> str:
    return _mixed(colour, 0.0, blackness)


def _mixed(colour: str, grey: float, share: float) -> str:
    red, green, blue = (part + (grey - part) * share for part in to_rgb(colour))
    return to_hex((red, green, blue))
