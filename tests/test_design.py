"""Rules of the design that import-linter cannot state."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import get_args

import grimp
import networkx as nx
import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.events import FusedTask
from realplan.planner.cost.step.simulator import simulate
from realplan.planner.models.families import FAMILIES
from realplan.planner.program.checker import check_program
from realplan.planner.program.pipeline.deadlock import ProgramError
from realplan.planner.program.pipeline.schedules import Task
from realplan.planner.spec.framework import FrameworkName
from realplan.planner.spec.layout import Engine
from realplan.runtime.preflight import prepare
from realplan.runtime.protocol import BoundInstruction, Phase
from tests import tiny
from tests.runtime import probes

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
        nodes_in("planner/cost", but=("engine_table.py", "fitted.py", "fitted_steps.py")),
    )
    assert comparisons_with(names, formulas) == []
    # A profile says which framework's log it came from, and refuses the others' jobs.
    asking = {file for file, node in formulas if isinstance(node, ast.Attribute) and node.attr == "framework"}
    assert asking == {"file.py", "discovery.py"}
    assert comparisons_with(names, nodes_in("planner/cost"))


def test_no_code_branches_on_a_familys_name():
    assert comparisons_with(FAMILIES.keys(), nodes_in("planner", "profiler", "runtime", but=("catalog.py",))) == []


def test_an_instruction_that_an_interpreter_does_not_know_is_refused(inputs, pool):
    plan = realplan.load_plan({"job": tiny.job(inputs), "calls": {"default": {"devices": 0}}})
    stranger = FusedTask(Task("actor_train", 0, "forward"), range(1))
    program = replace(plan.program, body=(*plan.program.body, stranger))
    with pytest.raises(ProgramError, match="the checker does not know"):
        check_program(program, plan.job.dataflow)
    with pytest.raises(NotImplementedError, match="the simulator has no price"):
        simulate(CostModel(plan.job), program)
    assert set(probes.ask(pool, execute, prepare(plan, inputs / "draft").setup, stranger)) == {"refused"}


def execute(process, setup, instruction):
    from realplan.runtime.worker.worker import Worker

    worker = Worker(process, setup)
    with pytest.raises(NotImplementedError, match="a worker cannot execute"):
        worker.execute(BoundInstruction(instruction, Phase("body", 1), {}))
    worker.close()
    return "refused"
