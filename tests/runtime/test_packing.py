import heapq
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from realplan.planner.program.instructions import Run
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.packing import assign, micro_batches
from realplan.runtime.samples.sample import FILLER, Sample

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=24)
BUDGETS = st.sampled_from(
    [Options(micro_batch_tokens=44), Options(micro_batch_sequences=2), Options(micro_batch_sequences=6)]
)


def run_of(verb, dp, options, ep=1, together=1):
    return Run(Call("call", "actor", verb, 0, together=together), Layout(range(dp), 1, (2,), ep), options=options)


@given(LENGTHS, st.integers(1, 5), st.integers(1, 6))
def test_groups_stay_whole_where_equal_counts_allow(prompts, group, dp):
    samples = [
        Sample(row * group + own, row, tokens, group=row) for row, tokens in enumerate(prompts) for own in range(group)
    ]
    assignment = assign(samples, run_of("generate", dp, Options()), 1)
    shares = [assignment.samples(replica) for replica in range(dp)]
    assert assignment.everyone() == samples
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    homes = Counter(row for share in shares for row in {sample.row for sample in share})
    assert sum(count > 1 for count in homes.values()) <= len(prompts) % dp
    tokens = [sum(sample.tokens for sample in share) for share in shares]
    assert max(tokens) - min(tokens) <= group * max(prompts)


@given(LENGTHS, st.sampled_from([2, 4, 6]), st.sampled_from([1, 2]), st.sampled_from([1, 2]), BUDGETS, st.data())
def test_training_keeps_budgets_pairs_and_equal_passes(lengths, dp, ep, together, options, data):
    units = data.draw(st.permutations(lengths * together))
    samples = [Sample(index, index // together, 2, tokens) for index, tokens in enumerate(units)]
    minibatches = data.draw(st.integers(1, len(lengths)))
    assignment = assign(samples, run_of("train", dp, options, ep, together), minibatches)
    alone = assign(samples, run_of("train", 1, options, 1, together), minibatches)
    assert assignment.everyone() == samples
    for index, replicas in enumerate(assignment.minibatches):
        assert sorted(assignment.minibatch(index)) == sorted(alone.minibatch(index))
        assert all(replicas)
        assert ep == 1 or len(set(map(len, replicas))) == 1
        loads = [sum(s.tokens for batch in batches for s in batch if s != FILLER) for batches in replicas]
        assert max(loads) - min(loads) <= 22 * together
        for batch in (batch for batches in replicas for batch in batches if batch != [FILLER]):
            assert sum(sample.tokens for sample in batch) <= (options.micro_batch_tokens or 1000)
            assert len(batch) <= (options.micro_batch_sequences or 1000)
            assert together == 1 or [s.id + 1 for s in batch[::2]] == [s.id for s in batch[1::2]]


def test_inference_pads_only_where_experts_are_shared():
    samples, options = [Sample(index, index, 2, 3) for index in range(3)], Options(micro_batch_sequences=1)
    for ep, passes in ((1, [1, 1, 1, 0]), (2, [1, 1, 1, 1])):
        (replicas,) = assign(samples, run_of("infer", 4, options, ep), 1).minibatches
        assert [len(batches) for batches in replicas] == passes


def packed_plainly(units, budget):
    """Try one count of micro-batches after another, from the least that the tokens allow."""

    def tokens(samples):
        return sum(sample.tokens for sample in samples)

    for count in range(min(len(units), -(-sum(map(tokens, units)) // budget)), len(units) + 1):
        batches = [[] for _ in range(count)]
        for unit in sorted(units, key=tokens, reverse=True):
            min(batches, key=tokens).extend(unit)
        if all(tokens(batch) <= budget or len(batch) == len(units[0]) for batch in batches):
            return batches
    raise AssertionError


@given(st.lists(st.integers(1, 60), min_size=2, max_size=80), st.sampled_from([1, 2]), st.integers(20, 200))
def test_micro_batches_are_the_fewest_that_fit(lengths, together, budget):
    samples = [Sample(index, index, 1, tokens) for index, tokens in enumerate(lengths)]
    units = list(zip(*[iter(samples)] * together, strict=False))
    assert micro_batches(units, Options(micro_batch_tokens=budget)) == packed_plainly(units, budget)


def test_packing_does_not_try_every_count(monkeypatch):
    """Two samples never fit together, so the tokens suggest 1,020 micro-batches where 2,000 are needed."""
    placements, place = [], heapq.heapreplace
    monkeypatch.setattr(heapq, "heapreplace", lambda *arguments: placements.append(place(*arguments)))
    batches = micro_batches([[Sample(index, index, 1, 50)] for index in range(2000)], Options(micro_batch_tokens=100))
    assert len(batches) == 2000 <= len(placements) < 30 * 2000
