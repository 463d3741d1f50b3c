"""Reads a dataflow that a job declares itself, under `algorithm.calls`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, cast

import networkx as nx
from pydantic import Field

from realplan.planner.errors import suggest
from realplan.planner.io.section import Section
from realplan.planner.spec.dataflow import TOKENS, Call, Dataflow, Key, Verb
from realplan.planner.spec.functions import Function
from realplan.planner.spec.models import role_of

MAX_CALLS = 32

_NAME = re.compile(r"([a-z0-9_]+?)_(generate|infer|train)(_[a-z0-9_]+)?")
_VERBS = {
    "actor": ("generate", "infer", "train"),
    "critic": ("infer", "train"),
    "reference": ("infer",),
    "reward": ("infer",),
}
_OUTPUTS = {
    "generate": ((1, 2), "its tokens, and then their log-probabilities if they are needed"),
    "infer": ((1,), "exactly one key"),
    "train": ((0,), "nothing"),
}

Keys = Annotated[tuple[Annotated[str, Field(pattern=r"^\w+$")], ...], Field(max_length=2 * MAX_CALLS)]


class DeclaredCall(Section):
    inputs: Keys = ()
    outputs: Keys = ()
    prepare: Function | None = None
    loss: Function | None = None


class _CallError(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"algorithm.calls.{name}: {problem}")


def declared_calls(declared: Mapping[str, DeclaredCall], models: Collection[str], sequences: int) -> list[Call]:
    """Return the calls in an order that works. Raises ValueError if they make no dataflow that can run."""
    parts = {name: _model_and_verb(name, models) for name in declared}
    keys: dict[str, Key] = {}
    for name, call in declared.items():
        for key in _outputs(name, *parts[name], call):
            if key.name in keys:
                raise _CallError(name, f"'{key.name}' is produced twice; give each output a name of its own")
            keys[key.name] = key
    if all(verb != "generate" for _, verb in parts.values()):
        keys.setdefault(TOKENS.name, TOKENS)  # From the job's data.
    calls = {}
    for name, call in declared.items():
        if unknown := [key for key in call.inputs if key not in keys]:
            raise _CallError(name, f"nothing produces '{unknown[0]}'; {suggest(unknown[0], keys)}")
        inputs, outputs = (tuple(keys[key] for key in dict.fromkeys(names)) for names in (call.inputs, call.outputs))
        calls[name] = Call(name, *parts[name], sequences, inputs, outputs, loss=call.loss, prepare=call.prepare)
    dataflow = Dataflow(tuple(calls[name] for name in _order(Dataflow(tuple(calls.values())))))
    for each in dataflow.calls:
        _check_inputs(each, dataflow)
    _check_training(dataflow)
    return list(dataflow.calls)


def _model_and_verb(name: str, models: Collection[str]) -> tuple[str, Verb]:
    if not (match := _NAME.fullmatch(name)):
        raise _CallError(name, "name a call MODEL_generate, MODEL_infer or MODEL_train, with a suffix if need be")
    model, verb = match[1], match[2]
    if model not in models:
        raise _CallError(name, f"'{model}' is not among the job's models; {suggest(model, models)}")
    if verb not in _VERBS[role_of(model)]:
        raise _CallError(name, f"a {role_of(model)} model can only {' and '.join(_VERBS[role_of(model)])}")
    return model, cast(Verb, verb)


def _outputs(name: str, model: str, verb: Verb, call: DeclaredCall) -> list[Key]:
    counts, description = _OUTPUTS[verb]
    if len(call.outputs) not in counts:
        raise _CallError(name, f"outputs must list {description}")
    if verb == "train" and not call.loss:
        raise _CallError(name, "loss is missing; add it, as FILE.py:NAME")
    if verb != "train" and (call.loss or call.prepare):
        raise _CallError(name, "only a call that trains has a loss or a prepare; remove it")
    if verb == "generate":
        return [Key(call.outputs[0], "sequence"), *(Key(key, "response") for key in call.outputs[1:])]
    return [Key(key, "sample" if role_of(model) == "reward" else "response") for key in call.outputs]


def _order(dataflow: Dataflow) -> list[str]:
    """Order the calls as they were written, wherever the keys allow."""
    try:
        return list(nx.lexicographical_topological_sort(dataflow.graph, key=dataflow.names.index))
    except nx.NetworkXUnfeasible:
        names = [producer for producer, _ in nx.find_cycle(dataflow.graph)]
        cycle = " -> ".join([*names, names[0]])
        raise ValueError(
            f"algorithm.calls: {cycle} is a cycle; no call can read a key that comes from itself"
        ) from None


def _check_inputs(call: Call, dataflow: Dataflow) -> None:
    if call.verb == "generate":
        if call.inputs:
            raise _CallError(call.name, "it reads the job's prompts and no key; remove inputs")
        return
    if not call.inputs or call.inputs[0].extent != "sequence":
        raise _CallError(call.name, "its first input must be the tokens that the model reads")
    if call.verb == "infer" and len(call.inputs) > 1:
        raise _CallError(call.name, f"it reads tokens only; remove '{call.inputs[1].name}'")
    for edge in (edge for edge in dataflow.edges if edge.consumer == call):
        for key in edge.keys:
            if key.extent != "sample" and edge.producer.tokens != call.tokens:
                raise _CallError(
                    call.name, f"'{key.name}' is as long as '{edge.producer.tokens.name}', not '{call.tokens.name}'"
                )


def _check_training(dataflow: Dataflow) -> None:
    trainers = Counter(call.model for call in dataflow.calls if call.verb == "train")
    if "actor" not in (trainers or dataflow.models):
        raise ValueError("algorithm.calls: a run keeps the actor and what it generates; add a call that makes either")
    for call in dataflow.calls:
        trainer = dataflow.trainer(call.model)
        if not trainer or call == trainer:
            continue
        if call.verb == "train":
            raise _CallError(call.name, f"{trainer.name} trains the {call.model} already; join the two losses")
        if call.name not in dataflow.ancestors[trainer.name]:
            raise _CallError(
                trainer.name, f"add '{call.outputs[-1].name}' to its inputs, so that it waits for {call.name}"
            )
