"""Where drafts come from: the longest matching suffix in a sequence, its group and its prompt's earlier responses."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from realplan.planner.spec.layout import Layout
from realplan.runtime.generation.drafter import SuffixDrafter
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.generation.history import RESPONSES_PER_PROMPT, ResponseHistory
from realplan.runtime.generation.ngrams import SUFFIX_TOKENS, NgramTable, Text
from realplan.runtime.samples.sample import Sample
from tests.runtime import probes


def rollout(sample, prompt, response=()):
    return Rollout(Sample(sample, 0, len(prompt)), [*prompt, *response])


def by_brute_force(texts, tokens):
    for length in SUFFIX_TOKENS:
        for text in reversed(texts):
            for end in reversed(range(len(text))):
                if text[:end][-length:] == tokens[-length:]:
                    return text[end]
    return 0


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=2, max_size=5))
def test_a_draft_is_what_last_followed_the_longest_suffix(texts):
    (tokens, *known), table = texts, NgramTable(2**28)
    table.learn((Text(1, text[:stop]), start) for text in known for start, stop in [(0, 1), (1, len(text))])
    table.learn([(Text(2, [*tokens, 9]), 0)])
    expected = list(tokens)
    for _ in range(4):
        expected.append(by_brute_force(known, expected))
    assert table.extend([Text(1, tokens), Text(2, tokens)], 4)[0] == expected[len(tokens) :]


def test_a_full_table_keeps_the_latest_tokens():
    table, tokens = NgramTable(2**14), list(range(100_000, 130_000))
    table.learn([(Text(1, tokens), 0), (Text(2, [1, 2, 3]), 0)])
    assert table.extend([Text(1, tokens[:-9]), Text(1, tokens[:50])], 3) == [tokens[-9:-6], [0, 0, 0]]


def test_drafts_come_from_the_prompt_the_response_and_the_siblings():
    drafter, prompt = SuffixDrafter(ResponseHistory()), [1, 2, 3, 4]
    own, sibling, stranger = rollout(0, prompt, [2]), rollout(1, prompt, [5, 6]), rollout(2, [9], [6, 9, 9])
    drafter.add([own, sibling, stranger])
    assert drafter.draft([own], 2) == [[3, 4]]
    sibling.tokens += [7, 8]
    own.tokens += [6]
    assert drafter.draft([stranger, own], 2)[1] == [7, 8]
    own.tokens += [10, 11, 10]
    assert drafter.draft([own], 3) == [[11, 10, 11]]


def test_drafts_come_from_an_earlier_call_that_drafted_nothing():
    drafter, again = SuffixDrafter(ResponseHistory()), rollout(1, [1, 2], [5])
    drafter.add([rollout(0, [1, 2], [5, 6, 7])])
    drafter.finish()
    drafter.add([again])
    assert drafter.draft([again], 2) == [[6, 7]]


def test_a_prompt_keeps_its_latest_responses_as_far_as_they_got():
    history = ResponseHistory()
    history.keep(1, [rollout(sample, [1], [sample]) for sample in range(20)])
    history.keep(1, [rollout(19, [1], [19, 5])])
    assert [list(response) for response in history.of(1)] == [[n] for n in range(20 - RESPONSES_PER_PROMPT, 19)] + [
        [19, 5]
    ]


def test_the_history_keeps_to_its_memory():
    tracemalloc.start()
    history = ResponseHistory(most_bytes=2**20)
    for prompt in range(2**60, 2**60 + 5000):
        history.keep(prompt, [rollout(prompt, [1], [7] * (prompt % 100))])
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**19 < held_bytes < 2**20
    assert history.of(2**60 + 4999)
    assert not history.of(2**60)


def drafts_after_moving(process, layout):
    """Each replica answers its own prompt. Then the first has none, and the other two both have the first's."""
    replicas = process.groups.replicas_on_host(layout)
    assert replicas is process.groups.replicas_on_host(layout), "a later plan opens no further connections"
    drafter = SuffixDrafter(ResponseHistory(replicas))
    if process.device.index not in layout.mesh:
        return None
    replica = layout.position(process.device.index).replica
    drafter.add([rollout(replica, [replica], [10 + replica, 20 + replica])])
    drafter.finish()
    moved = [rollout(3 + replica, [0])] if replica else []
    drafter.add(moved)
    return moved and drafter.draft(moved, 2)


def test_earlier_responses_follow_their_prompt_to_other_replicas(pool):
    assert probes.ask(pool, drafts_after_moving, Layout(range(1, 4), 1, (4,))) == [[], [[10, 20]], [[10, 20]]]
