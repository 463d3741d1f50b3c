"""Follows a script's branches, loops and functions, and collects its commands in place of running them."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from tree_sitter import Node

from realplan.planner.errors import InputError
from realplan.planner.frameworks.shell.arrays import Array
from realplan.planner.frameworks.shell.assignments import Assignments
from realplan.planner.frameworks.shell.syntax import parse, source_of, statements_among, text_of
from realplan.planner.frameworks.shell.values import counted, first_unknown, holds, output_of, readable
from realplan.planner.frameworks.shell.words import LimitError, Words
from realplan.planner.io.files import read_text

MAX_SCRIPT_MIB = 1
MAX_STATEMENTS = 50_000
# A loop that waits for something is left after this many turns.
MAX_TURNS = 256

_SHELLS = ("bash", "sh", "zsh")
_CLAUSES = ("elif_clause", "else_clause")
_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
_HARMLESS = ("set", "cd", "true", ":", "trap", "ulimit", "mkdir", "sleep", "wait")


@dataclass
class Script:
    """Holds what a script would launch.

    `doubts` are what had to be guessed, and `stop` says where the script gave up, if it did.
    """

    commands: list[list[str]] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    stop: str | None = None


def read_script(path: Path, variables: Mapping[str, str]) -> Script:
    reader = _Reader(path, variables)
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
    """Stands for `exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, line: int, status: str) -> None:
        self.kind, self.line, self.status = kind, line, status


def _set_by(builtin: str, arguments: list[str]) -> list[str]:
    """Return the variables that get a value which is not followed, and must not keep their old one."""
    if builtin == "let":
        return [name for argument in arguments for name in re.findall(r"[A-Za-z_]\w*", argument)[:1]]
    if builtin == "printf":
        return arguments[1:2] if arguments[:1] == ["-v"] else []
    return [word for word in arguments if word.isidentifier()] if builtin in ("read", "mapfile", "readarray") else []


def _is_tested(command: Node) -> bool:
    """Say whether what runs next depends on a command's status."""
    parent = command.parent
    if parent and parent.type == "redirected_statement":
        parent = parent.parent
    return parent is not None and parent.type in ("list", "if_statement", "negated_command")


class _Reader:
    """Walks a script as bash would. Each method that runs something returns whether it succeeds."""

    def __init__(self, path: Path, variables: Mapping[str, str]) -> None:
        given = {**variables, "0": str(path.absolute())}
        self.words = Words(self._capture, {name: Array.of([value]) for name, value in given.items()})
        self.script = Script()
        self.said = ""
        self._path, self._folder = path, str(path.absolute().parent)
        self._functions: dict[str, Node] = {}
        self._assignments = Assignments(self.words, self._where, self.script.doubts)
        self._guesses: list[str] = []
        self._printed: list[str] | None = None
        self._statements = self._probing = 0
        self._failure_status, self._capture_succeeded = "1", True

    def run_file(self, path: Path) -> bool:
        outer, self._path = self._path, path
        self.words.assign("BASH_SOURCE", [str(path.absolute())])
        try:
            return self._until("return", lambda: self._run_text(read_text(path, MAX_SCRIPT_MIB)))
        finally:
            self._path = outer

    def _run_text(self, text: str) -> bool:
        root, succeeded = parse(text), True
        for statement in [root] if root.is_error else statements_among(root.children):
            before = dict(self.words.variables)
            self._guesses = []
            succeeded = self._run(statement)
            if self.words.variables != before:
                self.script.doubts += [guess for guess in self._guesses if guess not in self.script.doubts]
        return succeeded

    def _run_all(self, nodes: Sequence[Node]) -> bool:
        return [True, *map(self._run, statements_among(nodes))][-1]

    def _until(self, kind: str, run: Callable[[], bool]) -> bool:
        try:
            return run()
        except _JumpError as jump:
            if jump.kind != kind:
                raise
            self._failure_status = jump.status
            return jump.status == "0"

    def _run(self, node: Node) -> bool:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise LimitError(f"it takes more than {MAX_STATEMENTS:,} steps")
        self._failure_status = "1"
        if node.next_sibling and node.next_sibling.type == "&":
            self._in_subshell(partial(self._statement, node))
            succeeded = True
        else:
            succeeded = self._statement(node)
        self.words.status = "0" if succeeded else self._failure_status
        return succeeded

    def _statement(self, node: Node) -> bool:
        children = node.named_children
        match node.type:
            case "ERROR":
                raise InputError(f"{self._where(node)}: is not shell syntax that can be read: {source_of(node)!r:.60}")
            case "command":
                return self._command(node)
            case "variable_assignment":
                self._capture_succeeded = True
                self._assignments.assign(node)
                return self._capture_succeeded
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
            case "if_statement":
                return self._branch(node)
            case "case_statement":
                return self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return self._until("break", partial(self._loop, node))
            case "function_definition":
                self._functions[text_of(children[0])] = node.children_by_field_name("body")[0]
            case "unset_command":
                self._assignments.unset(self.words.split(children))
            case "pipeline":
                return self._pipeline(node)
            case "redirected_statement":
                return self._run_all(node.children_by_field_name("body"))
            case "subshell":
                return self._in_subshell(partial(self._run_all, children))
            case "declaration_command":
                self._assignments.declare(node)
            case "compound_statement" | "do_group" | "variable_assignments":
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
        """Yield the words of a test. The word after -v becomes empty unless it names something that is set."""
        for before, node in zip([None, *nodes], nodes, strict=False):
            if node.type in _EXPRESSIONS:
                yield from self._test_words(node.children)
            elif before and text_of(before) == "-v":
                name, _, index = self.words.joined(node).removesuffix("]").partition("[")
                yield "" if self.words.item(name, index or "0") is None else name
            else:
                yield self.words.joined(node)

    def _condition(self, nodes: Sequence[Node]) -> bool:
        self._probing += 1
        try:
            return self._run_all(nodes)
        finally:
            self._probing -= 1

    def _branch(self, node: Node) -> bool:
        for clause in (node, *(child for child in node.children if child.type in _CLAUSES)):
            branch_children = [child for child in clause.children if child.type not in _CLAUSES]
            then = next((index for index, child in enumerate(branch_children) if child.type == "then"), 0)
            if self._condition(branch_children[:then]):
                return self._run_all(branch_children[then:])
        return True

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

    def _loop(self, node: Node) -> bool:
        succeeded = True
        for _ in islice(self._turns(node), MAX_TURNS):
            succeeded = self._until("continue", partial(self._run_all, node.children_by_field_name("body")))
        return succeeded

    def _turns(self, node: Node) -> Iterator[None]:
        fields = node.children_by_field_name
        if node.type == "for_statement":
            for item in self.words.split(fields("value")) if fields("value") else self.words.array("@").values:
                self.words.assign(text_of(fields("variable")[0]), [item])
                yield
        elif node.type == "while_statement":
            while self._condition(fields("condition")) == (node.children[0].type == "while"):
                yield
        else:
            changes = fields("initializer")
            while True:
                results = [self.words.arithmetic(each) for each in (*changes, *fields("condition"))]
                if results[-1:] != ["1"]:
                    return
                changes = fields("update")
                yield

    def _in_subshell(self, run: Callable[[], bool]) -> bool:
        saved = dict(self.words.variables), self._folder, self._guesses
        try:
            return self._until("exit", run)
        finally:
            self.words.variables, self._folder, self._guesses = saved

    def _pipeline(self, node: Node) -> bool:
        stages = statements_among(node.children)
        succeeded = [self._stage(stage) for stage in stages][-1]
        if self._printed is not None:
            self._printed[:] = [output_of(f"$({source_of(node)})")]
        # The grammar gives the `!` of a whole pipeline to its first stage.
        return succeeded != source_of(stages[0]).startswith("! ")

    def _stage(self, node: Node) -> bool:
        body = node.child_by_field_name("body") if node.type == "redirected_statement" else None
        if body and body.type == "list":
            # The grammar puts all of `a && b > log` into a pipeline that begins at `b`.
            first, joiner, *_, last = body.children
            return self._run(first) == (joiner.type == "&&") and self._stage(last)
        return self._in_subshell(partial(self._run, node))

    def _capture(self, node: Node) -> str:
        outer, self._printed = self._printed, []
        self._capture_succeeded = self._in_subshell(partial(self._condition, node.named_children))
        printed, self._printed = self._printed, outer
        return "\n".join(printed)

    def _command(self, node: Node) -> bool:
        if error := next((child for child in node.children if child.is_error), None):
            return self._run(error)
        words = self.words.split([*node.children_by_field_name("name"), *node.children_by_field_name("argument")])
        name, *arguments = words or [":"]
        if name in self._functions:
            with self._assignments.scope(node, arguments):
                return self._until("return", partial(self._run, self._functions[name]))
        if name == "set" and arguments[:1] == ["--"]:
            self.words.assign("@", arguments[1:])
        elif variables := _set_by(name, arguments):
            self.words.variables |= dict.fromkeys(variables, Array.of([output_of(source_of(node))]))
            return not self._probing or self._guess(node, False)
        elif name in ("exit", "return", "break", "continue"):
            # A guard that only a guess has tripped stops nothing.
            if name != "exit" or not self._guesses:
                raise _JumpError(name, node.start_point[0] + 1, self._status_of(node, name, arguments))
        elif name in ("source", ".") and arguments:
            return self._follow(arguments[0])
        elif name == "eval":
            return self._run_text(" ".join(arguments))
        elif name == "shift":
            count = int(arguments[0][:9]) if arguments and arguments[0].isdecimal() else 1
            self.words.assign("@", self.words.array("@").values[count:])
        elif name == "cd" and arguments:
            self._folder = os.path.normpath(Path(self._folder, arguments[-1]))
        elif (printed := self._prints(name, [word for word in arguments if word != "--"])) is not None:
            self.said = readable(printed)[:200]
            if self._printed is not None:
                self._printed.append(printed)
        elif name not in _HARMLESS:
            return name != "false" and self._external(node, words)
        return True

    def _status_of(self, node: Node, jump: str, arguments: list[str]) -> str:
        if jump in ("break", "continue"):
            return "0"
        status = arguments[0] if arguments else self.words.status
        return str(int(not self._guess(node, False))) if first_unknown(status) else status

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
            case ["seq", *bounds]:
                return counted(bounds)
        return None

    def _external(self, node: Node, words: list[str]) -> bool:
        """Note a program that the script runs.

        A program is taken to succeed, but to fail where the script is only probing for something.
        """
        self.script.commands.append(words)
        shell = next((index for index, word in enumerate(words[:-1]) if Path(word).name in _SHELLS), None)
        if shell is not None:
            self._in_subshell(partial(self._nested_shell, node, *words[shell + 1 :]))
        if self._printed is not None and not _is_tested(node):
            self._printed.append(output_of(f"$({source_of(node)})"))
            return True
        return not self._probing or self._guess(node, False)

    def _nested_shell(self, node: Node, first: str, *rest: str) -> bool:
        with self._assignments.scope(node, list(rest)):
            if re.fullmatch(r"-\w*c", first) and rest:
                return self._run_text(rest[0])
            return not first.endswith(".sh") or self._follow(first)

    def _follow(self, file: str) -> bool:
        for folder in (Path(self._folder), Path()):
            with suppress(OSError, ValueError):
                if (folder / file).is_file():
                    return self.run_file(folder / file)
        self.script.doubts.append(f"{readable(file)} is not here, and is taken to set nothing that matters.")
        return True
