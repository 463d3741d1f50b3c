"""Reads YAML documents within limits, refuses repeated keys, and applies `--set` overrides."""

import copy
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from realplan.planner.errors import InputError
from realplan.planner.io.files import likely_cause, read_text

Document = dict[str, Any]

MAX_FILE_MIB = 1
MAX_VALUES = 100_000
MAX_DEPTH = 32

# The key that a lone value stands for, as in `algorithm: ppo`.
SHORTHANDS = {
    "algorithm": "name",
    "framework": "name",
    "data": "path",
    "environment": "class",
    "reward": "function",
    "quantization": "format",
    "prompt": "max",
    "response": "max",
    "wandb": "project",
}

# The keys that say where a model comes from. Setting one replaces a model that is given as a lone value.
SOURCES = ("name", "path", "function")

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*$")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9]*)?)([eE][-+]?[0-9]+)?$")


class _Loader(yaml.SafeLoader):
    """Reads numbers as decimals. PyYAML alone takes 1e-6 for text, 010 for eight and 1:30 for ninety."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, ValueError):  # PyYAML trusts a tag, as in `!!bool 3`, to fit its value.
            problem = f"this value cannot be read as {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
    _dialect.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def read_document(path: Path) -> Document:
    document = parse_yaml(read_text(path, MAX_FILE_MIB), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path}: {'is empty; ' if document is None else ''}expected lines of 'key: value'")
    return document


def parse_yaml(text: str, origin: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, origin)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else likely_cause(text)
        raise InputError(f"{origin}{line}: is not valid YAML ({error.problem}){hint}") from None
    except RecursionError:
        raise InputError(f"{origin}: is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: is not valid YAML ({str(error).splitlines()[0]})") from None


def _check_nodes(root: yaml.Node, origin: str) -> None:
    """Walk the document as its aliases expand it, and stop at the limits."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{origin}: is nested deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value], origin)
            pending += [(value, depth + 1) for _, value in node.value]
        if len(pending) > MAX_VALUES:
            break
    raise InputError(f"{origin}: with its aliases expanded it holds more than the limit of {MAX_VALUES:,} values")


def _check_keys(keys: list[yaml.Node], origin: str) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{origin}, line {line}: a key must be a single word")
        if key.value in lines:
            raise InputError(f"{origin}, line {line}: '{key.value}' repeats line {lines[key.value]}; keep one of them")
        lines[key.value] = line


def to_yaml(document: Document) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=116)


def to_one_line(value: Any) -> str:
    """Write a value as it would follow a key, or the equals sign of `--set`."""
    text = yaml.dump(
        [value], Dumper=_Dumper, sort_keys=False, default_flow_style=True, allow_unicode=True, width=math.inf
    )
    return text.strip()[1:-1]


def with_overrides(document: Mapping[str, Any], overrides: Iterable[str]) -> Document:
    """Apply `KEY=VALUE` assignments, where KEY is dotted and VALUE is YAML. A number in KEY picks a list's item."""
    result = dict(document)
    for override in overrides:
        key, equals, text = override.partition("=")
        *parents, last = names = key.strip().split(".")
        if not equals or not all(names):
            raise InputError(f"--set {override}: write KEY=VALUE, as in --set cluster.nodes=4")
        section: Any = result
        for parent, name, inner in zip(["", *parents], parents, names[1:], strict=False):
            slot, is_item = _slot(section, name, override), isinstance(section, list)
            value = section[slot] if is_item else section.get(slot)
            if parent == "models" and isinstance(value, str) and inner in SOURCES:
                value = None
            # Each level is copied, because an alias may share it with another key.
            section[slot] = _as_section(parent if is_item else name, copy.copy(value), inner, override)
            section = section[slot]
        section[_slot(section, last, override)] = parse_yaml(text, f"--set {override}")
    return result


def _slot(section: Document | list[Any], name: str, override: str) -> Any:
    if not isinstance(section, list):
        return name
    if name not in map(str, range(len(section))):
        raise InputError(f"--set {override}: '{name}' is no item of a list of {len(section)}; number them from 0")
    return int(name)


def _as_section(name: str, value: Any, inner: str, override: str) -> Document | list[Any]:
    if value is None or isinstance(value, dict):
        return value or {}
    if name == "dynamic_sampling" and isinstance(value, bool):
        return {}
    if isinstance(value, list) and (inner.isdecimal() or name != "data"):
        return value
    is_reward_model = name == "reward" and ":" not in str(value)
    if name in SHORTHANDS and not is_reward_model:
        return {SHORTHANDS[name]: value}
    raise InputError(f"--set {override}: '{name}' holds a single value and has no keys; set it as a whole")
