"""Defines calls, the data keys that join them, and the graph that results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import networkx as nx

Verb = Literal["generate", "infer", "train"]


@dataclass(frozen=True)
class Key:
    """Names a tensor of each sample: its token ids, a number for each response token, or a single number."""

    name: str
    extent: Literal["sequence", "response", "sample"]


TOKENS = Key("tokens", "sequence")
RECOMPUTED_LOGPROBS = Key("recomputed_logprobs", "response")


@dataclass(frozen=True)
class Call:
    """Describes one model doing one thing to `sequences` sequences in each step.

    Inputs that no call produces come from the job's data. The first input of a call that does not generate is its
    tokens, and so is the first output of one that does.
    """

    name: str
    model: str
    verb: Verb
    sequences: int
    inputs: tuple[Key, ...] = ()
    outputs: tuple[Key, ...] = ()
    greedy: bool = False
    # The output that the job's reward functions and its environment fill, on this call's hosts.
    scored: Key | None = None
    # A built-in loss, or the user's functions as FILE.py:NAME.
    loss: str | None = None
    prepare: str | None = None
    # The loss compares runs of this many consecutive sequences, so each run stays in one micro-batch.
    together: int = 1
    # Its loss gets `RECOMPUTED_LOGPROBS` from the pass that trains, since its one update comes after that pass.
    recomputes_logprobs: bool = False
    # It is the reference's call on the actor's frozen base, so no training changes what it reads.
    adapters_off: bool = False

    @property
    def role(self) -> str:
        """Return the model that the algorithm asks for. `model` is the one whose weights the call reads."""
        return "reference" if self.adapters_off else self.model

    @property
    def tokens(self) -> Key:
        return self.outputs[0] if self.verb == "generate" else self.inputs[0]

    @property
    def drawn(self) -> tuple[Key, ...]:
        """Return the outputs that the model itself gives."""
        return tuple(key for key in self.outputs if key != self.scored)


class Edge(NamedTuple):
    producer: Call
    consumer: Call
    keys: tuple[Key, ...]


@dataclass(frozen=True)
class Dataflow:
    """Holds the calls of one step, listed in an order that works.

    Generation works `staleness` steps ahead of the others.
    """

    calls: tuple[Call, ...]
    staleness: int = 0
    # The actor trains only adapters, and a copy of it that stays on its devices is sent nothing else.
    keeps_bases: bool = False

    def __getitem__(self, name: str) -> Call:
        return self.calls[self.names.index(name)]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(call.name for call in self.calls)

    @cached_property
    def models(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(call.model for call in self.calls))

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        return tuple(
            Edge(producer, consumer, keys)
            for consumer in self.calls
            for producer in self.calls
            if (keys := tuple(key for key in consumer.inputs if key in producer.outputs))
        )

    @cached_property
    def graph(self) -> nx.DiGraph:
        graph = nx.empty_graph(self.names, nx.DiGraph)
        graph.add_edges_from((edge.producer.name, edge.consumer.name) for edge in self.edges)
        return graph

    @cached_property
    def ancestors(self) -> dict[str, set[str]]:
        """Return, for each call, those that come before it in every order.

        Calls that work ahead come before the others.
        """
        early = {call.name for call in self.calls if self.ahead(call)}
        return {name: nx.ancestors(self.graph, name) | (set() if name in early else early) for name in self.names}

    def ahead(self, call: Call) -> int:
        return self.staleness if call.verb == "generate" else 0

    @property
    def recomputes_logprobs(self) -> bool:
        """Say whether the actor's trainer has log-probabilities under its own weights, from a call or from itself."""
        return any(call.recomputes_logprobs or RECOMPUTED_LOGPROBS in call.outputs for call in self.calls)

    def with_recomputed_logprobs(self, has_one_update: bool = False) -> "Dataflow":
        """Return the dataflow in which the actor's trainer also gets log-probabilities under its own weights.

        With one update a step they take no call, unless the user's `prepare` may want them before the pass.
        """
        trainer = self.trainer("actor")
        if not (self.generator and trainer) or any(RECOMPUTED_LOGPROBS in call.outputs for call in self.calls):
            return self
        if has_one_update and not trainer.prepare:
            recomputing = replace(trainer, recomputes_logprobs=True)
            return replace(self, calls=tuple(recomputing if call == trainer else call for call in self.calls))
        name = "actor_infer_recomputed" if "actor_infer" in self.names else "actor_infer"
        again = Call(name, "actor", "infer", trainer.sequences, (trainer.tokens,), (RECOMPUTED_LOGPROBS,))
        calls = [replace(call, inputs=call.inputs + again.outputs) if call == trainer else call for call in self.calls]
        calls.insert(next(index for index, call in enumerate(calls) if call.verb == "train"), again)
        return replace(self, calls=tuple(calls))

    def with_reference_in_actor(self) -> "Dataflow":
        """Return the dataflow in which the reference's calls run on the actor, with its adapters off.

        As with the actor's other calls, its trainer must wait for them.
        """
        trainer = self.trainer("actor")
        earlier = self.ancestors[trainer.name] if trainer else set()
        calls = (
            replace(call, model="actor", adapters_off=True)
            if call.model == "reference" and call.name in earlier
            else call
            for call in self.calls
        )
        return replace(self, calls=tuple(calls))

    def with_staleness(self, steps: int) -> "Dataflow":
        return replace(self, calls=tuple(sorted(self.calls, key=lambda call: call.verb != "generate")), staleness=steps)

    @cached_property
    def generator(self) -> Call | None:
        """Return the call whose responses a run reports. Without one, responses come from the job's data."""
        return next((call for call in self.calls if call.verb == "generate"), None)

    @cached_property
    def trainers(self) -> tuple[Call, ...]:
        return tuple(call for call in self.calls if call.verb == "train")

    def author(self, call: Call) -> Call | None:
        """Return the call that generates the tokens that this one reads. Until it has, their lengths are unknown."""
        return next((edge.producer for edge in self.edges if edge.consumer == call and call.tokens in edge.keys), None)

    def drawn_logprobs(self, call: Call) -> Key | None:
        """Return the input that holds a call's model's log-probabilities as it drew the tokens, if there is one."""
        author = self.author(call)
        drawn = author.drawn if author and author.model == call.role else ()
        return next((key for key in drawn if key.extent == "response" and key in call.inputs), None)

    def trainer(self, model: str) -> Call | None:
        return next((call for call in self.calls if call.model == model and call.verb == "train"), None)

    def order_obstacle(self, order: Sequence[str]) -> str | None:
        """Say why the calls cannot go in this order, if they cannot."""
        if sorted(order) != sorted(self.names):
            return f"must list each call once: {', '.join(self.names)}"
        for position, name in enumerate(order):
            if late := sorted(self.ancestors[name].difference(order[:position])):
                return f"{name} needs the result of {late[0]}, so it must come after it"
        return None
