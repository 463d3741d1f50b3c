"""Rules of the design that import-linter cannot state."""

import ast
from pathlib import Path
from typing import get_args

import grimp
import networkx as nx

from realplan.planner.models.families import FAMILIES
from realplan.planner.spec.framework import FrameworkName
from realplan.planner.spec.layout import Engine

ROOT = Path(__file__).parents[1]


def nodes_in(*folders, but=()):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py") if path.name not in but]
    assert paths
    return [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def comparisons_with(names, nodes):
    return [
        f"{file}:{node.lineno}"
        for file, node in nodes
        if isinstance(node, ast.Compare | ast.MatchValue | ast.Dict)
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("realplan", cache_dir=None)
    imports = nx.DiGraph([(a, b) for a in graph.modules for b in graph.find_modules_directly_imported_by(a)])
    assert len(imports) > 200
    assert [cycle for cycle in nx.strongly_connected_components(imports) if len(cycle) > 1] == []


def test_only_the_table_of_engines_knows_their_names():
    names, formulas = (
        {*get_args(Engine), *get_args(FrameworkName)},
        nodes_in("planner/cost", but=("engine_table.py", "fitted.py")),
    )
    assert comparisons_with(names, formulas) == []
    assert [file for file, node in formulas if isinstance(node, ast.Attribute) and node.attr == "framework"] == []
    assert comparisons_with(names, nodes_in("planner/cost"))


def test_no_code_branches_on_a_familys_name():
    assert comparisons_with(FAMILIES.keys(), nodes_in("planner", "profiler", "runtime", but=("catalog.py",))) == []
