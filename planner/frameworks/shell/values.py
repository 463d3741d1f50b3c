"""Marks text that only running the script could give, and does the arithmetic and tests that need no running."""

import ast
import fnmatch
import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

# Private-use characters bracket what stands for an unset variable, or for a command's output.
_UNSET, _OUTPUT, _END = "\ue000", "\ue001", "\ue002"
# Within the brackets this stands for `${`, which would pass for one of OmegaConf's references.
_BRACE = "\ue003"
_UNKNOWN = re.compile(f"[{_UNSET}{_OUTPUT}]([^{_END}]*){_END}")
_UNSET_ONLY = re.compile(f"{_UNSET}[^{_END}]*{_END}")

_LARGEST = 2**63
_LONGEST_SEQ = 128
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b), ast.Mod: lambda a, b: a - b * int(a / b),
    ast.Pow: lambda a, b: a ** min(b, 64), ast.LShift: lambda a, b: a << min(b, 64), ast.RShift: operator.rshift,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: all, ast.Or: any,
}  # fmt: skip
_NUMERIC_TESTS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def unset(name: str) -> str:
    return f"{_UNSET}${name}{_END}"


def output_of(source: str) -> str:
    text = "\N{NO-BREAK SPACE}".join(readable(source).split())[:60]
    return _OUTPUT + text.replace("${", _BRACE) + _END


def without_unset(text: str) -> str:
    """Return text as the shell sees it, where an unset variable is empty."""
    return _UNSET_ONLY.sub("", text)


def first_unknown(text: str) -> str | None:
    match = _UNKNOWN.search(text)
    return readable(match[1]) if match else None


def readable(text: str) -> str:
    return _UNKNOWN.sub(r"\1", text).replace("\N{NO-BREAK SPACE}", " ").replace(_BRACE, "${")


def option_for(unknown: str) -> str | None:
    """Return the option that gives an unset variable or argument. None gives a program's output."""
    if re.fullmatch(r"\$\d+", unknown):
        return "--arg VALUE" if unknown == "$1" else "--arg VALUE, once for each argument"
    return f"--env {unknown[1:]}=VALUE" if re.fullmatch(r"\$[A-Za-z_]\w*", unknown) else None


def resolved(folder: str, path: str) -> str:
    """Return a path as seen from a folder. One that begins with something unknown is taken to be absolute."""
    return path if _UNKNOWN.match(path) or path.startswith("~") else os.path.normpath(os.path.join(folder, path))  # noqa: PTH118


def counted(bounds: Sequence[str]) -> str | None:
    """Return what `seq` prints for these arguments, if it is a short list. A longer one is a loop that waits."""
    if not (1 <= len(bounds) <= 3 and all(re.fullmatch(r"0|[1-9][0-9]{0,3}", bound) for bound in bounds)):
        return None
    *start, last = map(int, bounds)
    first, step = [*start, 1, 1][:2]
    if not step or len(numbers := range(first, last + 1, step)) > _LONGEST_SEQ:
        return None
    return "\n".join(map(str, numbers))


def calculate(expression: str, lookup: Callable[[str], str]) -> str:
    """Calculate an expression in whole numbers. What depends on something unknown gives that unknown."""
    if not first_unknown(expression):
        expression = re.sub(r"(?<![\w#])[A-Za-z_]\w*", lambda name: f"({lookup(name[0]) or 0})", expression)
    if unknown := _UNKNOWN.search(expression):
        return unknown[0]
    python = re.sub(r"!(?!=)", " not ", " ".join(expression.split())).replace("&&", " and ").replace("||", " or ")
    try:
        if choice := re.fullmatch(r"([^?]*)\?([^:]*):(.*)", python):
            python = f"({choice[2]}) if ({choice[1]}) else ({choice[3]})"
        return str(_value(ast.parse(python.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ArithmeticError, KeyError, RecursionError, MemoryError):
        return output_of(f"$(({expression}))")


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(result)):
            pass
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            result = _OPERATORS[type(op)](_value(left), _value(right))
        case ast.UnaryOp(unary, operand):
            result = _OPERATORS[type(unary)](_value(operand))
        case ast.BoolOp(joiner, operands):
            result = _OPERATORS[type(joiner)](map(_value, operands))
        case ast.IfExp(condition, then, otherwise):
            result = _value(then if _value(condition) else otherwise)
        case _:
            raise ValueError
    if abs(result) > _LARGEST:
        raise OverflowError
    return int(result)


def holds(words: list[str], guess: Callable[[bool], bool]) -> bool:
    """Evaluate the words of `[ ... ]`. Where they cannot decide, `guess` is told the likelier answer, and gives it."""
    for joiners, join in ((("||", "-o"), any), (("&&", "-a"), all)):
        depth = 0
        for index, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in joiners and not depth and 0 < index < len(words) - 1:
                return join(holds(side, guess) for side in (words[:index], words[index + 1 :]))
    match [without_unset(word) for word in words]:
        case ["!", _, *_]:
            return not holds(words[1:], guess)
        case ["(", *_, ")"]:
            return holds(words[1:-1], guess)
        case [] | ["-n" | "-v", ""]:
            return False
        case [text] | ["-n" | "-v", text]:
            return guess(True) if first_unknown(text) else bool(text)
        case ["-z", text]:
            return guess(False) if first_unknown(text) else not text
        case [_, path]:
            # A test of a file, which is on the cluster and not here.
            return bool(path) and guess(True)
        case [left, test, right] if not first_unknown(left + right):
            if test in _NUMERIC_TESTS:
                return calculate(f"{left} {_NUMERIC_TESTS[test]} {right}", lambda name: "0") == "1"
            if test in ("=", "==", "!="):
                return (left == right or fnmatch.fnmatchcase(left, right)) != (test == "!=")
    return guess("!=" in words or "-ne" in words)
