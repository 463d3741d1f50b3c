"""Follows a script's branches, loops and functions, and collects its commands in place of running them."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from realplan.planner.errors import InputError
from realplan.planner.frameworks.shell.arrays import Array
from realplan.planner.frameworks.shell.assignments import Assignments
from realplan.planner.frameworks.shell.syntax import parse, source_of, statements_among, text_of
from realplan.planner.frameworks.shell.values import counted, first_unknown, holds, output_of, readable, resolved
from realplan.planner.frameworks.shell.words import LimitError, Words, changed_in
from realplan.planner.io.files import read_text

MAX_SCRIPT_MIB = 1
MAX_STATEMENTS = 50_000
# A loop with a condition is left after this many turns, with a remark.
MAX_TURNS = 1024

_SHELLS = ("bash", "sh", "zsh")
_CLAUSES = ("elif_clause", "else_clause")
_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
_ARGUMENT = re.compile(r"\$\{?[1-9@*#](?![A-Za-z_]\w*[\[}])|\bgetopts\b")
_ALL_EXPORT = re.compile(r"(?:^| )([-+])(?:\w*a|\w*o allexport)")
_HARMLESS = ("set", "cd", "true", ":", "trap", "ulimit", "mkdir", "sleep", "wait")


class Command(NamedTuple):
    words: tuple[str, ...]
    # The folder that it runs in.
    folder: str
    environment: frozenset[tuple[str, str]] = frozenset()


@dataclass
class Script:
    """Holds what a script would launch, each command once.

    `doubts` are what had to be guessed, and `stop` says where the script gave up, if it did.
    `lines` are those of all its `files`, without comments.
    """

    commands: list[Command] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    stop: str | None = None
    files: list[Path] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    @property
    def reads_arguments(self) -> bool:
        return any(map(_ARGUMENT.search, self.lines))


def read_script(path: Path, variables: Mapping[str, str], arguments: Sequence[str] = ()) -> Script:
    """Follow a script as if it were started from the current folder."""
    reader = _Reader(path, variables, arguments)
    try:
        reader.run_file(path)
    except _JumpError as jump:
        reader.note_exit("it", jump)
    except LimitError as error:
        raise InputError(f"{path}: cannot be followed, because {error}") from None
    except RecursionError:
        raise InputError(f"{path}: cannot be followed, because it is nested too deeply or calls itself") from None
    script = reader.script
    # A command that is repeated counts where it ran last.
    last = {(command.words, command.folder): index for index, command in enumerate(script.commands)}
    commands = [script.commands[index] for index in sorted(last.values())]
    return replace(script, commands=commands, doubts=[*dict.fromkeys(script.doubts)])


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


def _start_of_script(words: Sequence[str]) -> int | None:
    """Return where a command names another script, or the `-c` before one's text."""
    if words[0].endswith(".sh"):
        return 0
    shell = next((index for index, word in enumerate(words) if Path(word).name in _SHELLS), len(words))
    for index, word in enumerate(words[shell + 1 :], shell + 1):
        if word.endswith(".sh") or (re.fullmatch(r"-\w*c", word) and words[index + 1 :]):
            return index
        if not word.startswith("-") and word != "pipefail":
            break
    return None


def _is_tested(command: Node) -> bool:
    """Say whether what runs next depends on a command's status."""
    parent = command.parent
    if parent and parent.type == "redirected_statement":
        parent = parent.parent
    return parent is not None and parent.type in ("list", "if_statement", "negated_command")


def _assigned_in(node: Node) -> Iterator[str]:
    if node.type == "variable_assignment":
        yield text_of(node.children[0])
    elif node.children and node.children[0].type == "((":
        yield from changed_in(source_of(node))
    for child in node.named_children:
        yield from _assigned_in(child)


def _may_be_many(item: str) -> bool:
    """Say whether an item of a loop's list stands for a list that is not expanded, as `$(ls)` and `{1..8}` do."""
    return first_unknown(item) == readable(item) or bool(re.search(r"\*|\{.*(\.\.|,).*\}", readable(item)))


class _Reader:
    """Walks a script as bash would. Each method that runs something returns whether it succeeds."""

    def __init__(self, path: Path, variables: Mapping[str, str], arguments: Sequence[str]) -> None:
        self._path, self._folder = path, str(Path.cwd())
        given = {"PWD": self._folder, **variables, "0": str(path.absolute())}
        self.words = Words(self._capture, {name: Array.of([value]) for name, value in given.items()})
        self.words.assign("@", list(arguments))
        self.script = Script()
        self.said = ""
        self._functions: dict[str, Node] = {}
        self._assignments = Assignments(self.words, self._where, self.script.doubts, {"PWD", *variables})
        self._guesses: list[str] = []
        self._printed: list[str] | None = None
        self._statements = self._probing = 0
        self._failure_status, self._capture_succeeded = "1", True

    def run_file(self, path: Path) -> bool:
        text = read_text(path, MAX_SCRIPT_MIB)
        if path not in self.script.files:
            self.script.files.append(path)
            self.script.lines += [line for line in text.splitlines() if not line.lstrip().startswith("#")]
        outer, outer_source, self._path = self._path, self.words.array("BASH_SOURCE"), path
        self.words.assign("BASH_SOURCE", [str(path.absolute())])
        try:
            return self._until("return", partial(self._run_text, text))
        finally:
            self._path = outer
            self.words.store("BASH_SOURCE", outer_source)

    def note_exit(self, name: str, jump: _JumpError) -> None:
        stop = f"{name} exits at line {jump.line}" + (f", after '{self.said}'" if self.said else "")
        self.script.stop = self.script.stop or stop

    def _run_text(self, text: str) -> bool:
        root, succeeded = parse(text), True
        for statement in [root] if root.is_error else statements_among(root.children):
            before = dict(self.words.variables)
            self._guesses = []
            succeeded = self._run(statement)
            if self.words.variables != before:
                self.script.doubts += self._guesses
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
        """Run a loop. One that cannot be followed to its end gets a remark, and leaves no number that it sets."""
        succeeded, before = True, dict(self.words.variables)
        turns = self._items(node) if node.type == "for_statement" else self._turns(node)
        for is_counted in turns:
            if not is_counted:
                self._forget_numbers(node, before)
                break
            succeeded = self._until("continue", partial(self._run_all, node.children_by_field_name("body")))
        return succeeded

    def _items(self, loop: Node) -> Iterator[bool]:
        """Yield True for each turn of a loop over a list, and then False if bash would have made other turns."""
        listed = loop.children_by_field_name("value")
        items = self.words.split(listed) if listed else self.words.array("@").values
        for item in items:
            self.words.assign(text_of(loop.children_by_field_name("variable")[0]), [item])
            yield True
        if any(map(_may_be_many, items)):
            yield False

    def _turns(self, loop: Node) -> Iterator[bool]:
        """Yield True for each turn of a loop with a condition, and then False unless it is known to end there."""
        fields, last = loop.children_by_field_name, None
        for turn in range(MAX_TURNS):
            guesses = len(self._guesses)
            if loop.type == "while_statement":
                goes_on = self._condition(fields("condition")) == (loop.children[0].type == "while")
            else:
                for change in fields("update" if turn else "initializer"):
                    self.words.arithmetic(change)
                goes_on = all(map(self._is_not_zero, fields("condition")))
            if not goes_on and len(self._guesses) == guesses:
                return
            # After a turn that changed nothing, every turn is the same.
            if not goes_on or self.words.variables == last:
                break
            last = dict(self.words.variables)
            yield True
        yield False

    def _forget_numbers(self, loop: Node, before: Mapping[str, Array]) -> None:
        where = self._where(loop)
        self.script.doubts.append(
            f"The loop at {where} is not followed to its end, so the numbers it sets are unknown."
        )
        changed = (name for name, value in self.words.variables.items() if before.get(name) != value)
        for name in {*changed, *_assigned_in(loop)} - {"@"}:
            if re.fullmatch(r"-?[\d.]+", " ".join(self.words.array(name).values)):
                self.words.assign(name, [output_of(f"the loop at line {loop.start_point[0] + 1}")])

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
        elif name == "set" and (switch := _ALL_EXPORT.search(" ".join(arguments))):
            self._assignments.exports_all = switch[1] == "-"
        elif variables := _set_by(name, arguments):
            self.words.variables |= dict.fromkeys(variables, Array.of([output_of(source_of(node))]))
            return not self._probing or self._guess(node, False)
        elif name in ("exit", "return", "break", "continue"):
            # A guard that only a guess has tripped stops nothing.
            if name != "exit" or not self._guesses:
                raise _JumpError(name, node.start_point[0] + 1, self._status_of(node, name, arguments))
        elif name in ("source", ".") and arguments:
            return self._source(*arguments)
        elif name == "eval":
            return self._run_text(" ".join(arguments))
        elif name == "shift":
            count = int(arguments[0][:9]) if arguments and arguments[0].isdecimal() else 1
            self.words.assign("@", self.words.array("@").values[count:])
        elif name == "cd" and arguments:
            self._folder = resolved(self._folder, arguments[-1])
            self.words.assign("PWD", [self._folder])
        elif name == "getopts":
            if self.words.array("@").values:
                raise InputError(f"{self._where(node)}: getopts is not followed; give settings after --, not --arg")
            return False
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
                return resolved(self._folder, path)
            case ["seq", *bounds]:
                return counted(bounds)
        return None

    def _external(self, node: Node, words: list[str]) -> bool:
        """Note a program that the script runs.

        A program is taken to succeed, but to fail where the script is only probing for something.
        """
        earlier, start = (len(self.script.commands), self.script.stop), _start_of_script(words)
        environment = self._assignments.environment(node, words[:start])
        if start is not None:
            self._in_subshell(partial(self._nested_shell, environment, *words[start:]))
        # A script that was followed stands for the command that started it.
        if (len(self.script.commands), self.script.stop) == earlier:
            self.script.commands.append(Command(tuple(words), self._folder, frozenset(environment.items())))
        if self._printed is not None and not _is_tested(node):
            self._printed.append(output_of(f"$({source_of(node)})"))
            return True
        return not self._probing or self._guess(node, False)

    def _nested_shell(self, environment: Mapping[str, str], first: str, *rest: str) -> bool:
        outer, is_text = self._assignments, first.startswith("-")
        self._assignments = Assignments(self.words, self._where, self.script.doubts, set(environment))
        self.words.variables = {name: Array.of([value]) for name, value in environment.items()}
        self.words.assign("0", list(rest[1:2]) if is_text else [resolved(self._folder, first)])
        self.words.assign("@", list(rest[2:] if is_text else rest))
        try:
            return self._run_text(rest[0]) if is_text else self._follow(first)
        except _JumpError as jump:
            if not is_text and jump.status != "0":
                self.note_exit(readable(first), jump)
            raise
        finally:
            self._assignments = outer

    def _source(self, file: str, *arguments: str) -> bool:
        """Read a file in this shell. It has the script's arguments, unless it is given its own."""
        if not arguments:
            return self._follow(file)
        outer = self.words.array("@")
        self.words.assign("@", list(arguments))
        try:
            return self._follow(file)
        finally:
            self.words.store("@", outer)

    def _follow(self, file: str) -> bool:
        """Read a script where bash would find it, or else beside the one that names it."""
        for folder in (self._folder, str(self._path.absolute().parent)):
            with suppress(OSError, ValueError):
                if (found := Path(resolved(folder, file))).is_file():
                    return self.run_file(found)
        self.script.doubts.append(f"{readable(file)} is not here, and is taken to set nothing that matters.")
        return True
