"""The scheduler with sequences that are parked between turns, against a cache that stores tokens in place of keys."""

import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from realplan.runtime.generation.limits import Limits
from tests.runtime.test_batching import ROOMY, STATE_SLOTS, drafting, next_token, run

STOPS, LONGEST = (0, 1, 2), 30


def observation_after(tokens, prompt):
    """None ends the sequence. An observation may be empty, and may end in a stop token."""
    chances = random.Random(hash(tuple(tokens)))
    observation = chances.choices(range(12), k=chances.choice([0, 1, 2, 5, 14]))
    has_room = len(tokens) + len(observation) < len(prompt) + LONGEST
    return observation if has_room and chances.random() < 0.85 else None


def one_by_one(prompts):
    sequences = [list(prompt) for prompt in prompts]
    for index, (tokens, prompt) in enumerate(zip(sequences, prompts, strict=True)):
        while len(tokens) < len(prompt) + LONGEST:
            tokens.append(next_token(index, tokens))
            if tokens[-1] in STOPS:
                if (observation := observation_after(tokens, prompt)) is None:
                    break
                tokens += observation
    return sequences


class Answers:
    """Answers each turn after `delay()` steps, and sends the sequences in `restarts` back to their prompts once."""

    def __init__(self, prompts, delay, observe=observation_after, restarts=()):
        self.prompts, self.delay, self.observe, self.restarts, self.due = prompts, delay, observe, set(restarts), {}

    def __call__(self, scheduler, sequences):
        self.due = {index: left - 1 for index, left in self.due.items()}
        self.due |= {index: self.delay() for index in scheduler.take_parked()}
        for index in [index for index, left in self.due.items() if not left]:
            del self.due[index]
            tokens, prompt = sequences[index], self.prompts[index]
            if index in self.restarts:
                self.restarts.remove(index)
                tokens[:] = prompt
            elif (observation := self.observe(tokens, prompt)) is None:
                scheduler.release(index)
                continue
            else:
                tokens += observation
            scheduler.resume(index)
        return bool(self.due)


@settings(max_examples=300)
@given(
    groups=st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 5)), max_size=5),
    page_tokens=st.sampled_from([1, 2, 4]),
    spare_pages=st.integers(0, 60),
    stages=st.integers(1, 4),
    mean_response=st.sampled_from([1, 8, 30]),
    states=STATE_SLOTS,
    most_delay=st.sampled_from([1, 4, 40]),
    drafts=st.booleans(),
    restarts=st.sets(st.integers(0, 9), max_size=2),
)
def test_any_limits_and_delays_give_the_same_tokens(
    groups, page_tokens, spare_pages, stages, mean_response, states, most_delay, drafts, restarts
):
    prompts, chances = [prompt for prompt, count in groups for _ in range(count)], random.Random(0)
    limits = Limits(-(-39 // page_tokens) + spare_pages, page_tokens, 10, stages, mean_response, LONGEST, states)
    answers = Answers(prompts, lambda: chances.randrange(most_delay), restarts=restarts)
    sequences, steps = run(prompts, limits, STOPS, drafting(chances, 0.8) if drafts else None, answer=answers)
    assert sequences == one_by_one(prompts)
    assert max((planned.prefill_tokens for planned in steps), default=0) <= 10


def three_turns(limits, delay):
    """Four sequences draw one token a turn, and are answered with two."""
    prompts = [[index, 1, 2] for index in range(4)]
    answers = Answers(prompts, lambda: delay, lambda tokens, _: [7, 7] if len(tokens) < 10 else None)
    return run(prompts, limits, range(12), answer=answers)[1]


def test_with_room_no_token_is_computed_twice():
    for slots in (0, 4):
        assert sum(planned.tokens for planned in three_turns(replace(ROOMY, state_slots=slots), 5)) == 4 * (10 - 1)


def test_without_room_a_parked_sequence_gives_up_its_cache_and_holds_nobody_up():
    for limits in (replace(ROOMY, pages=10, page_tokens=1), replace(ROOMY, state_slots=1)):
        steps = three_turns(limits, 50)
        assert [len(planned.spans) for planned in steps[:5]] == [1, 1, 1, 1, 0]
        assert sum(planned.tokens for planned in steps) > 4 * (10 - 1)
