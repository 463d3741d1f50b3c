"""The scheduler, against a cache that stores tokens in the place of their keys."""

import random
from collections import deque
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from realplan.runtime.generation.limits import Limits
from realplan.runtime.generation.scheduler import EngineStep, Scheduler

STOP = 0
STATE_SLOTS = st.sampled_from([0, 0, 1, 2, 5, 30])
ROOMY = Limits(pages=999, page_tokens=4, prefill_tokens=99, steps_in_flight=1, mean_response=8, longest_response=8)


def next_token(index, tokens):
    return hash((index, *tokens)) % 12


def drafting(chances, chance):
    """Return a drafter whose drafts have any length, and whose tokens are each right by `chance`."""

    def draft(sequence):
        tokens = list(sequence.tokens)
        for _ in range(chances.randrange(8)):
            tokens.append(next_token(sequence.index, tokens) + (chances.random() >= chance))
        return tokens[len(sequence.tokens) :]

    return draft


def run(prompts, limits, stop_tokens=(STOP,), draft=None, limit=None, answer=None):
    """Return the sequences, and the engine steps that made them.

    `answer(scheduler, sequences)` comes after each step, and says whether any sequence is still parked.
    """
    sequences, is_parked = [list(prompt) for prompt in prompts], False
    scheduler, size = Scheduler(stop_tokens, limits, parks=bool(answer)), limits.page_tokens
    for index, tokens in enumerate(sequences):
        scheduler.add(index, tokens, len(tokens), limit)
    slots, steps = [None] * (limits.pages * size), []
    states = [None] * (limits.state_slots + 1)
    in_flight = deque([EngineStep()] * (limits.steps_in_flight - 1))
    while scheduler.unfinished or is_parked:
        assert len(steps) < 10_000
        steps.append(scheduler.schedule())
        if draft and not steps[-1].prefill_tokens:
            scheduler.append_drafts(steps[-1], [draft(sequence) for sequence in steps[-1].draws.values()], 5)
        in_flight.append(steps[-1])
        done = in_flight.popleft()
        seen = []
        for span in done.spans:
            for position, token in enumerate(span.tokens, span.start):
                slots[span.pages[position // size] * size + position % size] = token
        for target, token in [(target, slots[source]) for source, target in done.copies]:
            slots[target] = token
        for span in done.spans:
            held = [slots[page * size + slot] for page in span.pages for slot in range(size)]
            seen += [held[: span.start + count + 1] for count in range(len(span.tokens))]
        if limits.state_slots:
            assert through_states(states, done) == seen
        assert done.positions == [len(seen[row]) for row in done.draws]
        scheduler.accept(done, [next_token(sequence.index, seen[row]) for row, sequence in done.draws.items()])
        is_parked = answer and answer(scheduler, sequences)
    assert scheduler._pages.free_pages == scheduler._pages.available_pages == limits.pages
    return sequences, steps


def through_states(states, planned):
    """Return what each row sees. A slot holds the tokens that its state has taken in, and the drafts after those."""
    for source, target in planned.state_copies:
        states[target] = states[source]
    assert len({span.slot for span in planned.spans}) == len(planned.spans)
    seen = []
    for span in planned.spans:
        assert not span.replayed or len(span.tokens) - span.drafted == 1, "a prefill cannot take in accepted drafts"
        taken, drafts = states[span.slot] if span.start else ([], [])
        tokens = [*taken, *drafts[: span.replayed], *span.tokens]
        seen += [tokens[: end + 1] for end in range(len(tokens) - len(span.tokens), len(tokens))]
        states[span.slot] = tokens[: len(tokens) - span.drafted], tokens[len(tokens) - span.drafted :]
    return seen


def one_by_one(prompts, longest_response):
    sequences = [list(prompt) for prompt in prompts]
    for index, tokens in enumerate(sequences):
        for _ in range(longest_response):
            tokens.append(next_token(index, tokens))
            if tokens[-1] == STOP:
                break
    return sequences


@settings(max_examples=600)
@given(
    groups=st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 5)), max_size=6),
    page_tokens=st.sampled_from([1, 2, 4, 32]),
    spare_pages=st.integers(0, 30),
    prefill_tokens=st.integers(9, 20),
    stages=st.integers(1, 4),
    mean_response=st.sampled_from([1, 3.5, 20]),
    states=STATE_SLOTS,
)
def test_any_limits_give_the_same_tokens(
    groups, page_tokens, spare_pages, prefill_tokens, stages, mean_response, states
):
    prompts = [prompt for prompt, count in groups for _ in range(count)]
    limits = Limits(-(-29 // page_tokens) + spare_pages, page_tokens, prefill_tokens, stages, mean_response, 20, states)
    sequences, steps = run(prompts, limits)
    assert sequences == one_by_one(prompts, 20)
    for planned in steps:
        prefilled = sum(len(span.tokens) for span in planned.spans if len(span.tokens) > 1)
        assert prefilled + len(planned.copies) <= prefill_tokens


@settings(max_examples=600)
@given(
    groups=st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 5)), max_size=6),
    page_tokens=st.sampled_from([1, 2, 4]),
    spare_pages=st.integers(0, 30),
    stages=st.integers(1, 4),
    mean_response=st.sampled_from([1, 3.5, 20]),
    limit=st.integers(1, 30),
    chance=st.sampled_from([0, 0.7, 1]),
    states=STATE_SLOTS,
)
def test_any_drafts_give_the_same_tokens(
    groups, page_tokens, spare_pages, stages, mean_response, limit, chance, states
):
    prompts, draft = [prompt for prompt, count in groups for _ in range(count)], drafting(random.Random(0), chance)
    limits = Limits(-(-29 // page_tokens) + spare_pages, page_tokens, 12, stages, mean_response, 20, states)
    sequences, _ = run(prompts, limits, draft=draft, limit=limit)
    assert sequences == one_by_one(prompts, min(limit, 20))


def test_rejected_drafts_give_their_pages_back():
    limits = replace(ROOMY, pages=20, page_tokens=1)
    _, steps = run([[1, 1, 1], [2, 2, 2]], limits, stop_tokens=(), draft=lambda sequence: [99] * 5)
    assert len(steps) == 8


def test_a_group_is_prefilled_once_even_if_it_enters_bit_by_bit():
    _, steps = run([[1, 2, 3, 4, 5, 6]] * 8, replace(ROOMY, pages=11))
    assert max(len(planned.spans) for planned in steps) == 3
    assert [span.tokens for planned in steps for span in planned.spans if len(span.tokens) > 1] == [[1, 2, 3, 4, 5, 6]]


def test_groups_with_a_state_are_prefilled_once_and_in_one_step():
    prompts = [[1, 2, 3, 4, 5, 6]] * 4 + [[7, 8, 9]] * 4
    for slots, first_spans in ((8, 2), (3, 1)):
        _, steps = run(prompts, replace(ROOMY, state_slots=slots))
        assert max(len(planned.spans) for planned in steps) == slots
        prefills = [span.tokens for planned in steps for span in planned.spans if len(span.tokens) > 1]
        assert prefills == [[1, 2, 3, 4, 5], [7, 8]]
        assert len(steps[0].spans) == first_spans


def test_a_prompt_that_nobody_shares_is_prefilled_whole_with_a_state():
    _, steps = run([[1, 2, 3], [4, 5, 6]], replace(ROOMY, state_slots=2))
    assert len(steps[0].draws) == 2
    assert not any(planned.state_copies for planned in steps)


def test_room_is_spent_on_the_mean_length_and_not_the_cap():
    limits = replace(ROOMY, pages=204, page_tokens=1, mean_response=10, longest_response=200)
    _, steps = run([[index, 1, 2] for index in range(40)], limits)
    assert len(steps[0].spans) == 204 // (3 + 10 - 1)


def test_responses_of_the_planned_length_are_never_preempted():
    _, steps = run([[index, 1, 2] for index in range(9)], replace(ROOMY, pages=7), stop_tokens=())
    assert sum(planned.tokens for planned in steps) == 9 * (3 + 8 - 1)


def test_the_newest_is_preempted():
    limits = replace(ROOMY, pages=12, page_tokens=1, mean_response=1)
    _, steps = run([[1, 1], [2, 2]], limits, stop_tokens=())
    assert [span.tokens[0] for planned in steps for span in planned.spans if span.start == 0] == [1, 2, 2]


def test_every_stage_has_an_equal_share():
    _, steps = run([[index] for index in range(12)], replace(ROOMY, steps_in_flight=3), stop_tokens=())
    assert [len(planned.spans) for planned in steps] == [4] * 3 * 8 + [0, 0]
