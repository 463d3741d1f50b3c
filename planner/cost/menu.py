"""The options that a call can take under given layouts, each with its time and its working memory."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from realplan.planner.cost.generation import generation_time_s
from realplan.planner.cost.grid import Grid
from realplan.planner.cost.memory import generation_bytes, inference_bytes, training_bytes
from realplan.planner.cost.passes import pass_time_s, replica_sequences
from realplan.planner.cost.roofline import Values
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.entry import CallEntry, Recompute
from realplan.planner.spec.placement import Options

# Beyond this a larger micro-batch is no faster on any device.
LARGEST_USEFUL_TOKENS = 131_072
# Prefill runs near its best speed at this size, and leaves memory to the KV cache.
PREFILL_TOKENS = 8192


@dataclass(frozen=True)
class Menu:
    """Arrays have a row for each layout of the grid, and a column for each choice."""

    grid: Grid
    call: Call
    entry: CallEntry
    time_s: Values
    working_bytes: Values
    budget_tokens: Values
    slots: Values
    recompute: list[Recompute]

    def options(self, row: int, column: int) -> Options:
        entry, grid, kv_cache_gib = self.entry, self.grid, self.entry.kv_cache_gib
        if self.call.verb == "generate" and not kv_cache_gib:
            slots = int(self.slots[row, column])
            kv_cache_gib = grid.costs.job.kv_cache_gib(self.call, grid.tp, grid.stage_layers, slots)
        tokens = entry.micro_batch_tokens or int(self.budget_tokens[row, column])
        return Options(
            micro_batch_tokens=None if entry.micro_batch_sequences else tokens,
            micro_batch_sequences=entry.micro_batch_sequences,
            recompute=self.recompute[column],
            sequence_parallel=_sequence_parallel(grid, self.call, entry),
            kv_cache_gib=kv_cache_gib,
        )

    @property
    def ranking(self) -> Values:
        """Each row's columns, the fastest first. Filling a device must gain at least 1% to be preferred."""
        fullness = self.working_bytes / self.grid.costs.memory_bytes
        return np.lexsort((self.working_bytes, self.time_s * (1 + 0.01 * fullness)))

    def fastest_that_fits(self, row: int, free_bytes: float) -> int:
        """The column to take. Where none fits, it is the smallest."""
        working = self.working_bytes[row]
        return next(int(column) for column in self.ranking[row] if working[column] <= max(free_bytes, working.min()))


def menu_of(grid: Grid, call: Call, entry: CallEntry) -> Menu:
    """Keys that the entry gives are fixed, and the others vary."""
    return (_generation_menu if call.verb == "generate" else _pass_menu)(grid, call, entry)


def _ladder(top: float) -> Values:
    """1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32 and so on, up to the first that reaches `top`."""
    rungs = np.concatenate([[1, 2, 3], np.outer(2 ** np.arange(24), [4, 5, 6]).ravel()])
    return rungs[: np.searchsorted(rungs, top) + 1]


def _sequence_parallel(grid: Grid, call: Call, entry: CallEntry) -> bool:
    return grid.tp > 1 and (call.verb == "train" if entry.sequence_parallel is None else entry.sequence_parallel)


def _micro_batches(
    entry: CallEntry, usual: Values, longest: int, mean: float, sequences: Values
) -> tuple[Values, Values]:
    """Token budgets, cut to what the sequences can fill, and how many sequences of mean length each takes."""
    if entry.micro_batch_sequences:
        count = np.minimum(entry.micro_batch_sequences, sequences)
        return count * longest, count
    budgets = np.minimum(entry.micro_batch_tokens or usual, sequences * longest)
    return budgets, np.maximum(1, np.floor(budgets / mean))


def _pass_menu(grid: Grid, call: Call, entry: CallEntry) -> Menu:
    lengths, sequences = grid.costs.job.lengths, replica_sequences(grid, call)
    usual = lengths.longest * _ladder(min(sequences.max(), LARGEST_USEFUL_TOKENS / lengths.longest))
    budgets, counts = _micro_batches(entry, usual, lengths.longest, lengths.mean, sequences)
    sequence_parallel = _sequence_parallel(grid, call, entry)

    recomputes: list[Recompute] = ["none"]
    if call.verb == "train":
        recomputes = [entry.recompute] if entry.recompute else list(get_args(Recompute))
        working = [training_bytes(grid, budgets, sequences * lengths.longest, r, sequence_parallel) for r in recomputes]
    else:
        working = [inference_bytes(grid, budgets)]
    times = [pass_time_s(grid, call, counts, recompute, sequence_parallel) for recompute in recomputes]
    columns = [recompute for recompute in recomputes for _ in range(budgets.shape[1])]
    return Menu(grid, call, entry, np.hstack(times), np.hstack(working), np.tile(budgets, len(times)), None, columns)


def _generation_menu(grid: Grid, call: Call, entry: CallEntry) -> Menu:
    job, sequences = grid.costs.job, replica_sequences(grid, call)
    if entry.kv_cache_gib:
        slots = np.minimum(sequences, job.kv_cache_sequences(call, grid.tp, grid.stage_layers, entry.kv_cache_gib))
    else:
        slots = np.ceil(sequences / _ladder(sequences.max()))
    prompt = job.lengths.prompt
    usual = np.full(slots.shape, max(prompt.max, PREFILL_TOKENS))
    budgets, counts = _micro_batches(entry, usual, prompt.max, prompt.moment(1), slots)
    time_s, working = generation_time_s(grid, call, counts, slots), generation_bytes(grid, call, budgets, slots)
    return Menu(grid, call, entry, time_s, working, budgets, slots, ["none"] * slots.shape[1])
