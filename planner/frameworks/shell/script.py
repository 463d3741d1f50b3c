"""Collects the commands that a script would run, in place of running them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from realplan.planner.errors import InputError
from realplan.planner.frameworks.shell.arrays import Array
from realplan.planner.frameworks.shell.assignments import Assignments
from realplan.planner.frameworks.shell.control_flow import ControlFlow, JumpError
from realplan.planner.frameworks.shell.syntax import source_of
from realplan.planner.frameworks.shell.values import counted, first_unknown, output_of, readable, resolved
from realplan.planner.frameworks.shell.words import LimitError
from realplan.planner.io.files import read_text

MAX_SCRIPT_MIB = 1

_SHELLS = ("bash", "sh", "zsh")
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
    except JumpError as jump:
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


class _Reader(ControlFlow):
    """Runs the builtins and functions of a script, follows the scripts that it names, and notes its programs."""

    def __init__(self, path: Path, variables: Mapping[str, str], arguments: Sequence[str]) -> None:
        self.script = Script()
        # What the script printed last, which may say why it gives up.
        self._said = ""
        super().__init__(path, variables, arguments, self.script.doubts)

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

    def note_exit(self, name: str, jump: JumpError) -> None:
        stop = f"{name} exits at line {jump.line}" + (f", after '{self._said}'" if self._said else "")
        self.script.stop = self.script.stop or stop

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
                raise JumpError(name, node.start_point[0] + 1, self._status_of(node, name, arguments))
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
            self._said = readable(printed)[:200]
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
        except JumpError as jump:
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
