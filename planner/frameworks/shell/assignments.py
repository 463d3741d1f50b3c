"""Follows the statements that set variables, and the scopes of functions."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import dropwhile

from tree_sitter import Node

from realplan.planner.errors import InputError
from realplan.planner.frameworks.shell.arrays import Array
from realplan.planner.frameworks.shell.syntax import source_of, statements_among, text_of
from realplan.planner.frameworks.shell.words import Words

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_KEYED_ITEM = re.compile(r"\[(.*?)\](\+?)=(.*)", re.DOTALL)


@dataclass
class Assignments:
    """Applies assignments. `where` gives a node's file and line, and `doubts` gains what is not read as bash would."""

    words: Words
    where: Callable[[Node], str]
    doubts: list[str]
    exported: set[str]
    # `set -a` is on.
    exports_all: bool = False
    # For each function that is under way, the values that its local variables hide.
    _hidden: list[dict[str, Array | None]] = field(default_factory=list)

    def assign(self, node: Node) -> None:
        target, value, name = node.children[0], node.child_by_field_name("value"), _name_in(node)
        appends = node.children[1].type == "+="
        if self.exports_all:
            self.exported.add(name)
        if value and value.type == "array":
            self._assign_array(name, statements_among(value.children), appends)
        else:
            index = self.words.index_in(target) if target.type == "subscript" else "0"
            self.words.assign_item(name, index, self.words.joined(value) if value else "", appends)

    def declare(self, node: Node) -> None:
        builtin = node.children[0].type
        options = {letter for child in node.named_children if child.type == "word" for letter in text_of(child)[1:]}
        if builtin != "export" and options & set("inlu"):
            self.doubts.append(f"`{source_of(node):.70}` is read as a plain assignment.")
        is_local = bool(self._hidden) and builtin in ("local", "declare", "typeset") and "g" not in options
        for child in (child for child in node.named_children if child.type != "word"):
            name, is_assignment = _name_in(child), child.type == "variable_assignment"
            if builtin == "export" or "x" in options:
                self.exported.add(name)
            if is_local and name not in self._hidden[-1]:
                self._hide(name)
                if not is_assignment:
                    self.words.variables.pop(name, None)
            if "A" in options and not self.words.array(name).is_associative:
                self.words.variables[name] = Array(is_associative=True)
            if is_assignment:
                self.assign(child)

    def unset(self, targets: list[str]) -> None:
        for target in targets:
            if item := re.fullmatch(r"(\w+)\[([^@*].*)\]", target):
                self.words.assign_item(item[1], item[2], None)
            else:
                self.words.variables.pop(target.partition("[")[0], None)

    def environment(self, command: Node, before: Sequence[str]) -> dict[str, str]:
        """Return the variables that a program gets. `before` are the words ahead of it, which may be `env`'s."""
        own = [child for child in command.children if child.type == "variable_assignment"]
        with self.scope(command, []):
            names = {*self.exported, *map(_name_in, own)} & self.words.variables.keys()
            values = {name: self.words.scalar(name) for name in names}
        after_env = dropwhile(lambda word: word != "env", before)
        return values | {match[1]: match[2] for word in after_env if (match := _ASSIGNMENT.fullmatch(word))}

    @contextmanager
    def scope(self, command: Node, arguments: list[str]) -> Iterator[None]:
        """Open the scope of what a command calls, with its own arguments and the assignments that stand before it."""
        self._hidden.append({})
        try:
            for assignment in (child for child in command.children if child.type == "variable_assignment"):
                self._hide(_name_in(assignment))
                self.assign(assignment)
            self._hide("@")
            self.words.assign("@", arguments)
            yield
        finally:
            for name, value in self._hidden.pop().items():
                self.words.variables.pop(name, None)
                self.words.variables |= {} if value is None else {name: value}

    def _assign_array(self, name: str, items: list[Node], appends: bool) -> None:
        """Assign a whole array. Every item is expanded before any is assigned, since they may name the array itself."""
        old = self.words.array(name)
        kept = old if appends else Array(is_associative=old.is_associative)
        if not old.is_associative and not any(_KEYED_ITEM.fullmatch(text_of(item)) for item in items):
            self.words.store(name, kept.extended(self.words.split(items)))
            return
        matches = [_KEYED_ITEM.fullmatch(self.words.joined(item)) for item in items]
        self.words.store(name, kept)
        for item, keyed in zip(items, matches, strict=True):
            if not keyed:
                raise InputError(f"{self.where(item)}: the items of {name} cannot be read; write each as [KEY]=VALUE")
            self.words.assign_item(name, keyed[1], keyed[3], appends=bool(keyed[2]))

    def _hide(self, name: str) -> None:
        self._hidden[-1].setdefault(name, self.words.variables.get(name))


def _name_in(assignment: Node) -> str:
    return re.split(r"[=+[]", text_of(assignment), maxsplit=1)[0]
