"""Expands a word of the syntax tree to the arguments that it becomes."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tree_sitter import Node

from realplan.planner.frameworks.shell.arrays import Array
from realplan.planner.frameworks.shell.syntax import adjoins, hidden_arithmetic, text_of
from realplan.planner.frameworks.shell.values import calculate, first_unknown, output_of, unset, without_unset

MAX_VALUE_CHARACTERS = 200_000

# Text, and whether it is safe from splitting at spaces. None parts the items of an array.
Piece = tuple[str, bool] | None

_PARAMETER = re.compile(
    r"\$\{?(?P<prefix>[#!](?=[\w@]))?(?P<name>[A-Za-z_]\w*|\d+|[@*#?$!])(\[(?P<index>[^]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|,,|\^\^|[^}]?)"
)
_ITEM = re.compile(r"([A-Za-z_]\w*)\[([^][]*)\]")
_CHANGED = re.compile(r"([A-Za-z_]\w*)(?:\[[^]]*\])?\s*(?:\+\+|--|[-+*/%]?=(?!=))|(?:\+\+|--)([A-Za-z_]\w*)")
_LONGEST_TRIMMED = 4096


class LimitError(Exception):
    """The script asks for more work than any launch script needs."""


@dataclass
class Words:
    """Expands words. `capture` gives what `$(...)` prints, and `status` is `$?`."""

    capture: Callable[[Node], str]
    variables: dict[str, Array] = field(default_factory=dict)
    status: str = "0"

    def split(self, nodes: Sequence[Node]) -> list[str]:
        words: list[str | None] = []
        for before, node in zip([None, *nodes], nodes, strict=False):
            if before is None or not adjoins(before, node):
                words.append(None)
            for piece in self._pieces(node, quoted=False):
                parts = ["", ""] if piece is None else [piece[0]] if piece[1] else re.split(r"[ \t\n]+", piece[0])
                for index, part in enumerate(parts):
                    words += [None] * (index > 0)
                    if part or (piece and piece[1]):
                        words[-1] = (words[-1] or "") + part
        return _bounded([word for word in words if word is not None])

    def joined(self, node: Node) -> str:
        return _joined(self._pieces(node, quoted=True))

    def scalar(self, name: str) -> str:
        return (self.array(name).get("0") or "") if name in self.variables else unset(name)

    def array(self, name: str) -> Array:
        return self.variables.get(name, Array())

    def assign(self, name: str, items: list[str]) -> None:
        self.store(name, Array.of(items))

    def store(self, name: str, array: Array) -> None:
        _bounded(array.values)
        self.variables[name] = array

    def assign_item(self, name: str, index: str, value: str | None, appends: bool = False) -> None:
        """Set one item of an array. A value of None removes the item."""
        array, key = self.array(name), self._key(name, index)
        self.store(name, array.changed(key, (array.get(key) or "") + (value or "") if appends else value))

    def _key(self, name: str, index: str) -> str:
        if self.array(name).is_associative:
            return index
        key = self._calculate(index)
        return str(self.array(name).end + int(key)) if key.startswith("-") else key

    def arithmetic(self, node: Node) -> str:
        """Return the value of `((...))`, of a quoted expression, or of a bare one."""
        text = self.joined(node).strip()
        text = re.sub(r"^\(\((.*)\)\)$", r"\1", text, flags=re.DOTALL).strip()
        if step := re.fullmatch(r"(\w+)([-+])\2", text):
            before = self._calculate(step[1])
            self.assign(step[1], [self._calculate(f"{before} {step[2]} 1")])
            return before
        text = re.sub(r"^([-+])\1(\w+)$", r"\2 \1= 1", text)
        if change := re.fullmatch(r"(\w+)\s*([-+*/]?)=(?!=)(.*)", text, re.DOTALL):
            name, operator, operand = change.groups()
            self.assign(name, [self._calculate(f"{name} {operator} ({operand})" if operator else operand)])
            return self.scalar(name)
        return self._calculate(text)

    def _calculate(self, text: str) -> str:
        """Calculate an expression.

        A variable that changes within an expression is not followed, and must not keep its old value.
        """
        if first_unknown(text):
            return calculate(text, self.scalar)
        if changed := changed_in(text):
            unknown = output_of(f"$(({text}))")
            self.variables |= {name: self.array(name).changed(unknown, unknown) for name in changed}
            return unknown
        return calculate(_ITEM.sub(lambda item: f"({self.item(item[1], item[2]) or 0})", text), self.scalar)

    def _pieces(self, node: Node, quoted: bool) -> Iterator[Piece]:
        text, size = text_of(node), node.end_byte - node.start_byte
        match node.type:
            case "raw_string" | "ansi_c_string":
                yield text.removeprefix("$")[1:-1], True
            case "string":
                yield from [("", True)] * ("@" not in text)
                yield from self._within(node, text.index('"') + 1, size - 1, quoted=True)
            case "expansion" if expression := hidden_arithmetic(node):
                yield self.arithmetic(expression), True
            case "simple_expansion" | "expansion":
                yield from self._parameter(node, quoted)
            case "command_substitution":
                yield self.capture(node), quoted
            case "word" | "regex" | "extglob_pattern":
                yield re.sub(r"\\(.)", r"\1", text.replace("\\\n", "")), quoted or "\\" in text
            case "string_content":
                yield re.sub(r'\\([$`"\\])', r"\1", text.replace("\\\n", "")), True
            case _:
                yield from self._within(node, 0, size, quoted)

    def _within(self, node: Node, start: int, end: int, quoted: bool) -> Iterator[Piece]:
        """Yield a node's children between two offsets, and the plain text around them."""
        source = node.text or b""
        for child in node.named_children:
            first = child.start_byte - node.start_byte
            if start <= first < end:
                # A child may begin with the spaces before it.
                spaces = len(text_of(child)) - len(text_of(child).lstrip()) if "expansion" in child.type else 0
                if gap := source[start : first + spaces].decode().replace("\\\n", ""):
                    yield gap, quoted
                yield from self._pieces(child, quoted)
                start = child.end_byte - node.start_byte
        if start < end:
            yield source[start:end].decode().replace("\\\n", ""), quoted

    def _parameter(self, node: Node, quoted: bool) -> Iterator[Piece]:
        text = text_of(node)
        if not (match := _PARAMETER.search(text)):
            yield output_of(text), True
            return
        name, operator, index = match["name"], match["operator"], match["index"]
        if match["prefix"] == "!" and not index:
            name = self.scalar(name)
        is_whole, exists = bool({name, index} & {"@", "*"}), bool(self.array(name).items)
        if match["prefix"] == "!" and is_whole:
            items = list(self.array(name).items)
        elif is_whole:
            items = self.array("@" if name == "*" else name).values
        else:
            item = self.item(name, self.index_in(node.named_children[0])) if index else self._plain(name)
            items, exists = [item or ""], exists and item is not None
        is_set = bool(without_unset("".join(items))) or (not operator.startswith(":") and exists)
        operand = self._within(node, len(text[: match.end()].encode()), len(text.encode()) - 1, quoted)
        kind = operator.removeprefix(":") or operator
        if match["prefix"] == "#":
            items = [str(len(items) if is_whole else len(items[0]))]
        elif kind == "=" and not is_set:
            items = [_joined(operand)]
            self.assign_item(name, self.index_in(node.named_children[0]) if index else "0", items[0])
        elif kind == ("+" if is_set else "-"):
            yield from operand
            return
        elif kind == "+":
            items = []
        elif kind not in ("", "-", "=", "?"):
            pattern = _joined(operand)
            if is_whole and operator == ":":
                items = _sliced(items if index else [self.scalar("0"), *items], pattern)
            else:
                items = [_edited(item, operator, pattern) for item in items]
        for position, item in enumerate([" ".join(items)] if "*" in (index, name) else items):
            yield from [None] * (position > 0)
            yield item, quoted

    def _plain(self, name: str) -> str:
        arguments = self.array("@").values
        if name in ("#", "?"):
            return str(len(arguments)) if name == "#" else self.status
        if name.isdecimal() and name != "0":
            return next(iter(arguments[int(name[:9]) - 1 :]), unset(name))
        return self.scalar(name)

    def item(self, name: str, index: str) -> str | None:
        return self.array(name).get(self._key(name, index))

    def index_in(self, subscript: Node) -> str:
        """Return what stands between the brackets of `name[...]`."""
        return self.joined(subscript).partition("[")[2].removesuffix("]")


def changed_in(expression: str) -> list[str]:
    """Return the variables that an arithmetic expression changes."""
    return ["".join(names) for names in _CHANGED.findall(expression)]


def _sliced(items: list[str], extent: str) -> list[str]:
    """Evaluate `${a[@]:start}` and `${a[@]:start:count}`."""
    if not (match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", extent)):
        return [output_of(f"${{...:{extent}}}")]
    return items[int(match[1]) :][: int(match[2] or len(items))]


def _edited(text: str, operator: str, pattern: str) -> str:
    """Evaluate `${x#p}`, `${x%p}`, `${x/p/r}` and changes of case."""
    if operator in (",,", "^^") and not first_unknown(text):
        return text.lower() if operator == ",," else text.upper()
    if operator in ("/", "//") and not re.search(r"[*?[]", pattern):
        old, _, new = pattern.partition("/")
        if len(text) * len(new) < MAX_VALUE_CHARACTERS:
            return text.replace(old, new, 1 if operator == "/" else -1)
    if operator[0] not in "#%" or len(text) > _LONGEST_TRIMMED:
        return output_of(f"${{{text}{operator}{pattern}}}")
    cuts = range(len(text) + 1) if operator in ("#", "%%") else range(len(text), -1, -1)
    halves = ((text[:cut], text[cut:]) if operator[0] == "#" else (text[cut:], text[:cut]) for cut in cuts)
    return next((kept for dropped, kept in halves if fnmatch.fnmatchcase(dropped, pattern)), text)


def _joined(pieces: Iterator[Piece]) -> str:
    return "".join(_bounded([" " if piece is None else piece[0] for piece in pieces]))


def _bounded(items: list[str]) -> list[str]:
    if sum(map(len, items)) + len(items) > MAX_VALUE_CHARACTERS:
        raise LimitError(f"a value grows beyond {MAX_VALUE_CHARACTERS:,} characters")
    return items
