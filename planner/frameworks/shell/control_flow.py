"""Follows a script's branches, loops, subshells and pipelines as bash would. script.py does the single commands."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from tree_sitter import Node

from realplan.planner.errors import InputError
from realplan.planner.frameworks.shell.arrays import Array
from realplan.planner.frameworks.shell.assignments import Assignments
from realplan.planner.frameworks.shell.syntax import parse, source_of, statements_among, text_of
from realplan.planner.frameworks.shell.values import first_unknown, holds, output_of, readable
from realplan.planner.frameworks.shell.words import LimitError, Words, changed_in

MAX_STATEMENTS = 50_000
# A loop with a condition is left after this many turns, with a remark.
MAX_TURNS = 1024

_CLAUSES = ("elif_clause", "else_clause")
_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")


class JumpError(Exception):
    """Stands for `exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, line: int, status: str) -> None:
        self.kind, self.line, self.status = kind, line, status


class ControlFlow(ABC):
    """Walks a script's statements. Each method that runs something returns whether it succeeds.

    `doubts` gains the guesses that may have changed a variable, and the loops that were cut short.
    """

    def __init__(self, path: Path, variables: Mapping[str, str], arguments: Sequence[str], doubts: list[str]) -> None:
        self._path, self._folder, self._doubts = path, str(Path.cwd()), doubts
        given = {"PWD": self._folder, **variables, "0": str(path.absolute())}
        self.words = Words(self._capture, {name: Array.of([value]) for name, value in given.items()})
        self.words.assign("@", list(arguments))
        self._functions: dict[str, Node] = {}
        self._assignments = Assignments(self.words, self._where, doubts, {"PWD", *variables})
        self._guesses: list[str] = []
        # What the commands inside a `$(...)` have printed. It is None outside of one.
        self._printed: list[str] | None = None
        self._statements = 0
        # How many conditions are open. A program that is run inside one only probes for something.
        self._probing = 0
        self._failure_status, self._capture_succeeded = "1", True

    @abstractmethod
    def _command(self, node: Node) -> bool:
        """Run one builtin, function or program."""

    def _run_text(self, text: str) -> bool:
        root, succeeded = parse(text), True
        for statement in [root] if root.is_error else statements_among(root.children):
            before = dict(self.words.variables)
            self._guesses = []
            succeeded = self._run(statement)
            if self.words.variables != before:
                self._doubts += self._guesses
        return succeeded

    def _run_all(self, nodes: Sequence[Node]) -> bool:
        return [True, *map(self._run, statements_among(nodes))][-1]

    def _until(self, kind: str, run: Callable[[], bool]) -> bool:
        try:
            return run()
        except JumpError as jump:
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
        self._doubts.append(f"The loop at {where} is not followed to its end, so the numbers it sets are unknown.")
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
