"""Follows a script's assignments, branches, loops and functions, and collects its commands in place of running them."""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tree_sitter import Node

from realplan.planner.frameworks.shell.syntax import parse, source_of, text_of
from realplan.planner.frameworks.shell.values import first_unknown, holds, output_of, readable
from realplan.planner.frameworks.shell.words import LimitError, Words
from realplan.planner.spec.errors import InputError
from realplan.planner.spec.files import read_text

MAX_SCRIPT_MIB = 1
MAX_STATEMENTS = 50_000
# A loop that waits for something is left after this many turns.
MAX_TURNS = 256

_SHELLS = ("bash", "sh", "zsh")
_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
_HARMLESS = ("set", "cd", "true", ":", "trap", "ulimit", "mkdir", "sleep", "wait")


@dataclass
class Script:
    """`doubts` are what had to be guessed, and `stop` says where the script gave up, if it did."""

    commands: list[list[str]] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    stop: str | None = None


def read_script(path: Path, variables: Mapping[str, str], arguments: Sequence[str] = ()) -> Script:
    reader = _Reader(path)
    reader.words.variables |= {name: [value] for name, value in variables.items()} | {"@": list(arguments)}
    try:
        reader.run_file(path)
    except _JumpError as jump:
        reader.script.stop = f"it exits at line {jump.line}" + (f", after '{reader.said}'" if reader.said else "")
    except LimitError as error:
        raise InputError(f"{path}: cannot be followed, because {error}") from None
    except RecursionError:
        raise InputError(f"{path}: cannot be followed, because it is nested too deeply or calls itself") from None
    return reader.script


class _JumpError(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, line: int) -> None:
        self.kind, self.line = kind, line


@contextmanager
def _until(*kinds: str) -> Iterator[None]:
    try:
        yield
    except _JumpError as jump:
        if jump.kind not in kinds:
            raise


def _set_by(builtin: str, arguments: list[str]) -> list[str]:
    """The variables that get a value which is not followed, and must not keep their old one."""
    if builtin == "let":
        return [name for argument in arguments for name in re.findall(r"[A-Za-z_]\w*", argument)[:1]]
    if builtin == "printf":
        return arguments[1:2] if arguments[:1] == ["-v"] else []
    return [word for word in arguments if word.isidentifier()] if builtin in ("read", "mapfile", "readarray") else []


class _Reader:
    def __init__(self, path: Path) -> None:
        self.script, self.words = Script(), Words(self._capture, {"0": [str(path.absolute())]})
        self.said = ""
        self._path, self._folder = path, str(path.absolute().parent)
        self._functions: dict[str, Node] = {}
        # For each function that is under way, the values that its local variables hide.
        self._hidden: list[dict[str, list[str] | None]] = []
        self._guesses: list[str] = []
        self._printed: list[str] | None = None
        self._statements = self._probing = 0

    def run_file(self, path: Path) -> None:
        outer, self._path = self._path, path
        self.words.assign("BASH_SOURCE", [str(path.absolute())])
        try:
            with _until("return"):
                self._run_text(read_text(path, MAX_SCRIPT_MIB))
        finally:
            self._path = outer

    def _run_text(self, text: str) -> None:
        root = parse(text)
        for statement in [root] if root.is_error else root.named_children:
            before = dict(self.words.variables)
            self._guesses = []
            self._run(statement)
            if self.words.variables != before:
                self.script.doubts += [guess for guess in self._guesses if guess not in self.script.doubts]

    def _run_all(self, nodes: Sequence[Node]) -> bool:
        return [True, *(self._run(node) for node in nodes if node.is_named and node.type != "comment")][-1]

    def _run(self, node: Node) -> bool:
        """Whether the statement succeeds."""
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise LimitError(f"it takes more than {MAX_STATEMENTS:,} steps")
        children = node.named_children
        match node.type:
            case "ERROR":
                raise InputError(f"{self._where(node)}: is not shell syntax that can be read: {source_of(node)!r:.60}")
            case "command":
                return self._command(node)
            case "variable_assignment":
                self._assign(node)
            case "list":
                first, joiner, *rest = node.children
                succeeded = self._run(first)
                return self._run_all(rest) if succeeded == (joiner.type == "&&") else succeeded
            case "negated_command":
                return not self._run_all(children)
            case "test_command" | "compound_statement" if node.children[0].type == "((":
                return self._is_not_zero(node)
            case "test_command":
                return holds(list(self._test_words(node.children[1:-1])), lambda likely: self._guess(node, likely))
            case "if_statement" | "elif_clause":
                return self._branch(node)
            case "case_statement":
                return self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                with _until("break"):
                    for _ in zip(range(MAX_TURNS), self._turns(node), strict=False):
                        with _until("continue"):
                            self._run_all(node.children_by_field_name("body"))
            case "function_definition":
                self._functions[text_of(children[0])] = node.children_by_field_name("body")[0]
            case "unset_command":
                for name in self.words.split(children):
                    self.words.variables.pop(name, None)
            case "pipeline":
                self._run_all(children)
                if self._printed is not None:
                    self._printed[:] = [output_of(f"$({source_of(node)})")]
            case "redirected_statement":
                return self._run_all(node.children_by_field_name("body"))
            case "subshell":
                with self._subshell():
                    return self._run_all(children)
            case "declaration_command" if self._hidden and node.children[0].type == "local":
                for name in (text_of(child).partition("=")[0] for child in children):
                    self._hidden[-1].setdefault(name, self.words.variables.get(name))
                return self._run_all(children)
            case "compound_statement" | "do_group" | "else_clause" | "declaration_command" | "variable_assignments":
                return self._run_all(children)
        return True

    def _where(self, node: Node) -> str:
        return f"{self._path}, line {node.start_point[0] + 1}"

    def _guess(self, node: Node, answer: bool) -> bool:
        outcome = "succeed" if answer else "fail"
        self._guesses.append(f"`{' '.join(source_of(node).split()):.70}` is not run, and is taken to {outcome}.")
        return answer

    def _is_not_zero(self, node: Node) -> bool:
        value = self.words.arithmetic(node)
        return self._guess(node, False) if first_unknown(value) else value != "0"

    def _test_words(self, nodes: Sequence[Node]) -> Iterator[str]:
        for node in nodes:
            yield from self._test_words(node.children) if node.type in _EXPRESSIONS else [self.words.joined(node)]

    def _assign(self, node: Node) -> None:
        name, value = text_of(node.children[0]), node.child_by_field_name("value")
        old = self.words.variables.get(name, []) if node.children[1].type == "+=" else []
        if value and value.type == "array":
            items = [item for item in value.named_children if item.type != "comment"]
            self.words.assign(name, old + self.words.split(items))
        else:
            self.words.assign(name, ["".join(old[:1]) + (self.words.joined(value) if value else "")])

    def _condition(self, nodes: Sequence[Node]) -> bool:
        self._probing += 1
        try:
            return self._run_all(nodes)
        finally:
            self._probing -= 1

    def _branch(self, node: Node) -> bool:
        then = next((index for index, child in enumerate(node.children) if child.type == "then"), 0)
        others = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        if self._condition(node.children[:then]):
            self._run_all([child for child in node.children[then:] if child not in others])
            return True
        taken = any(self._run(other) for other in others)
        return taken or node.type == "if_statement"

    def _case(self, node: Node) -> bool:
        value = self.words.joined(node.children_by_field_name("value")[0])
        if first_unknown(value):
            self._guesses.append(f"`case {readable(value)}` is taken to match no named pattern.")
        for item in (child for child in node.named_children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            texts = [self.words.joined(pattern) for pattern in patterns]
            if any(fnmatch.fnmatchcase("" if first_unknown(value) else value, text) for text in texts):
                return self._run_all([child for child in item.named_children if child not in patterns])
        return True

    def _turns(self, node: Node) -> Iterator[None]:
        fields = node.children_by_field_name
        if node.type == "for_statement":
            for item in self.words.split(fields("value")) if fields("value") else self.words.variables["@"]:
                self.words.assign(text_of(fields("variable")[0]), [item])
                yield
        elif node.type == "while_statement":
            while self._condition(fields("condition")) == (node.children[0].type == "while"):
                yield
        else:
            changes = fields("initializer")
            while [*map(self.words.arithmetic, changes), *map(self.words.arithmetic, fields("condition"))][-1:] == [
                "1"
            ]:
                changes = fields("update")
                yield

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        saved = dict(self.words.variables), self._folder, self._guesses
        try:
            with _until("exit"):
                yield
        finally:
            self.words.variables, self._folder, self._guesses = saved

    def _capture(self, node: Node) -> str:
        outer, self._printed = self._printed, []
        with self._subshell():
            self._condition(node.named_children)
        printed, self._printed = self._printed, outer
        return "\n".join(printed)

    def _command(self, node: Node) -> bool:
        if error := next((child for child in node.children if child.is_error), None):
            return self._run(error)
        words = self.words.split([*node.children_by_field_name("name"), *node.children_by_field_name("argument")])
        name, *arguments = words or [":"]
        if name in self._functions:
            self._call(self._functions[name], arguments)
        elif name == "set" and arguments[:1] == ["--"]:
            self.words.assign("@", arguments[1:])
        elif variables := _set_by(name, arguments):
            self.words.variables |= {variable: [output_of(source_of(node))] for variable in variables}
            return not self._probing or self._guess(node, False)
        elif name in ("exit", "return", "break", "continue"):
            # A guard that only a guess has tripped stops nothing.
            if name != "exit" or not self._guesses:
                raise _JumpError(name, node.start_point[0] + 1)
        elif name in ("source", ".") and arguments:
            self._follow(arguments[0])
        elif name == "eval":
            self._run_text(" ".join(arguments))
        elif name == "shift":
            count = int(arguments[0][:9]) if arguments and arguments[0].isdecimal() else 1
            self.words.assign("@", self.words.variables["@"][count:])
        elif name == "cd" and arguments:
            self._folder = os.path.normpath(Path(self._folder, arguments[-1]))
        elif (printed := self._prints(name, [word for word in arguments if word != "--"])) is not None:
            self.said = readable(printed)[:200]
            if self._printed is not None:
                self._printed.append(printed)
        elif name not in _HARMLESS:
            return name != "false" and self._external(node, words)
        return True

    def _call(self, body: Node, arguments: list[str]) -> None:
        self._hidden.append({"@": self.words.variables["@"]})
        self.words.variables["@"] = arguments
        try:
            with _until("return"):
                self._run(body)
        finally:
            for name, value in self._hidden.pop().items():
                self.words.variables.pop(name, None)
                self.words.variables |= {} if value is None else {name: value}

    def _prints(self, name: str, arguments: list[str]) -> str | None:
        match [name, *arguments]:
            case ["echo", "-n" | "-e", *rest] | ["echo", *rest]:
                return " ".join(rest)
            case ["pwd", *_]:
                return self._folder
            case ["dirname", path]:
                return str(Path(path).parent)
            case ["basename", path]:
                return Path(path).name
            case ["realpath", path] | ["readlink", "-f", path]:
                return path
        return None

    def _external(self, node: Node, words: list[str]) -> bool:
        """A program is taken to succeed, but to fail where the script is only probing for something."""
        self.script.commands.append(words)
        shell = next((index for index, word in enumerate(words[:-1]) if Path(word).name in _SHELLS), None)
        if shell is not None:
            first, *rest = words[shell + 1 :]
            with self._subshell():
                self._run_all([child for child in node.children if child.type == "variable_assignment"])
                self.words.assign("@", rest)
                if re.fullmatch(r"-\w*c", first) and rest:
                    self._run_text(rest[0])
                elif first.endswith(".sh"):
                    self._follow(first)
        is_tested = node.parent is not None and node.parent.type != "command_substitution"
        if self._printed is not None and not (is_tested and self._is_in_a_list(node)):
            self._printed.append(output_of(f"$({source_of(node)})"))
            return True
        return not self._probing or self._guess(node, False)

    @staticmethod
    def _is_in_a_list(node: Node) -> bool:
        parent = node.parent.parent if node.parent and node.parent.type == "redirected_statement" else node.parent
        return parent is not None and parent.type in ("list", "if_statement", "negated_command")

    def _follow(self, file: str) -> None:
        for folder in (Path(self._folder), Path()):
            with suppress(OSError, ValueError):
                if (folder / file).is_file():
                    return self.run_file(folder / file)
        self.script.doubts.append(f"{readable(file)} is not here, and is taken to set nothing that matters.")
        return None
