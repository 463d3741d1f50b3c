"""Defines what views are made of.

Each block shows itself in a terminal and as HTML, and takes all that it is given as text.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal, Protocol

import rich.table
from rich import box
from rich.console import Group, RenderableType
from rich.text import Text

from realplan.planner.report.terminal import Prose, as_text, printable

# Colours are left to the notebook's theme.
_STYLE = """<style>
.realplan p, .realplan h3 {margin: .5em 0; max-width: 60em; overflow-wrap: anywhere; white-space: pre-line}
.realplan h3 {margin-top: 1.2em}
.realplan img {display: block; max-width: 100%; height: auto; margin: .8em 0}
.realplan .wide {overflow-x: auto}
.realplan table {border-collapse: collapse; margin: .8em 0; font-variant-numeric: tabular-nums; table-layout: auto}
.realplan td, .realplan th {padding: .25em .6em; text-align: right; white-space: pre; border-bottom: 1px solid #8884}
.realplan tr > :first-child, .realplan .note {text-align: left}
.realplan .note {white-space: normal; min-width: 14em}
.realplan .swatch {display: inline-block; width: .8em; height: .8em; margin-right: .5em}
.realplan .title {font-weight: bold; font-size: 1.2em}
.realplan .alarm {font-weight: bold; color: #d55e00}
</style>"""


def _html(text: str) -> str:
    return escape(printable(text))


class Block(ABC):
    @abstractmethod
    def in_terminal(self) -> RenderableType: ...

    @abstractmethod
    def in_html(self) -> str: ...


@dataclass(frozen=True)
class Paragraph(Block):
    text: str
    kind: Literal["plain", "title", "alarm"] = "plain"

    def in_terminal(self) -> RenderableType:
        return Prose(self.text, style={"plain": "", "title": "bold", "alarm": "red"}[self.kind])

    def in_html(self) -> str:
        return f'<p class="{self.kind}">{_html(self.text)}</p>'


@dataclass(frozen=True)
class Heading(Block):
    text: str

    def in_terminal(self) -> RenderableType:
        return Prose(f"\n{self.text}", style="bold")

    def in_html(self) -> str:
        return f"<h3>{_html(self.text)}</h3>"


@dataclass(frozen=True)
class Code(Block):
    """Holds lines to paste, which are never broken."""

    lines: Sequence[str]

    def in_terminal(self) -> RenderableType:
        return Text("\n".join(map(printable, self.lines)), no_wrap=True, overflow="ignore")

    def in_html(self) -> str:
        lines = "\n".join(map(_html, self.lines))
        return f'<pre class="wide">{lines}</pre>'


@dataclass(frozen=True)
class Row:
    """Holds one row of a table.

    A note is a last column on a page. A terminal has no room for one, and lists it below by the row's first word.
    """

    cells: Sequence[str]
    colour: str = ""
    note: str = ""


@dataclass(frozen=True)
class Table(Block):
    titles: Sequence[str]
    rows: Sequence[Row]

    def in_terminal(self) -> RenderableType:
        table = rich.table.Table(box=box.SIMPLE, collapse_padding=True, pad_edge=False)
        for index, title in enumerate(self.titles):
            table.add_column(Text(printable(title)), justify="right" if index else "left", overflow="fold")
        for row in self.rows:
            first, *others = map(printable, row.cells)
            table.add_row(Text(first, style=row.colour), *map(Text, others))
        notes = (f" {row.cells[0].split()[0]} {row.note}" for row in self.rows if row.note)
        return Group(table, *map(Prose, notes))

    def in_html(self) -> str:
        has_notes = any(row.note for row in self.rows)
        lines = ["".join(f"<th>{_html(title)}</th>" for title in self.titles) + ("<th></th>" if has_notes else "")]
        for row in self.rows:
            first, *others = map(_html, [*row.cells, *[""] * (len(self.titles) - len(row.cells))])
            swatch = f'<span class="swatch" style="background: {row.colour}"></span>' if row.colour else ""
            cells = "".join(f"<td>{cell}</td>" for cell in (swatch + first, *others))
            lines.append(cells + f'<td class="note">{_html(row.note)}</td>' * has_notes)
        return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


class Image(Protocol):
    """States what a page needs of a figure: its pixels, and its width in inches."""

    def png(self) -> bytes: ...

    def get_figwidth(self) -> float: ...


@dataclass(frozen=True)
class Picture(Block):
    """Holds a figure that is drawn only when a page needs it. A terminal shows `sketch`, if there is one."""

    description: str
    draw: Callable[[], Image]
    sketch: Text | None = None

    def in_terminal(self) -> RenderableType:
        return self.sketch or Group()

    def in_html(self) -> str:
        figure = self.draw()
        image, width = base64.b64encode(figure.png()).decode(), round(96 * figure.get_figwidth())
        return f'<img alt="{_html(self.description)}" width="{width}" src="data:image/png;base64,{image}">'


def bulleted(title: str, items: Iterable[str]) -> list[Block]:
    """Return a list under its heading, or nothing if it has no item."""
    lines = [Paragraph(f" - {item}") for item in items]
    return [Heading(title), *lines] if lines else []


def html_of(blocks: Iterable[Block]) -> str:
    # The second and third classes keep a notebook from reading dollar signs as mathematics.
    opening = '<div class="realplan tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, _STYLE, *(block.in_html() for block in blocks), "</div>"])


def page_of(title: str, blocks: Iterable[Block]) -> str:
    """Return a whole page, which refers to no other file."""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>{_html(title)}</title>\n'
        '<body style="font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em">\n'
        f"{html_of(blocks)}\n</body>\n</html>\n"
    )


class View(ABC):
    """Shows itself through rich, at Python's prompt and in a notebook."""

    @abstractmethod
    def _blocks(self) -> Sequence[Block]: ...

    def __rich__(self) -> RenderableType:
        return Group(*(block.in_terminal() for block in self._blocks()))

    def __repr__(self) -> str:
        return as_text(self.__rich__())

    def _repr_html_(self) -> str:
        return html_of(self._blocks())
