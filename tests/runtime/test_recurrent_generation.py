"""Generation with a recurrent state, against transformers reading each finished sequence whole."""

from dataclasses import replace
from unittest import mock

import pytest

from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_families import MODELS
from tests.runtime.test_generation import (
    LENGTHS,
    ONE_DEVICE,
    PROMPTS,
    assert_logprobs_match_transformers,
    assert_same_rollouts,
)
from tests.runtime.test_speculation import THREE_STAGES, TP_AND_PP, Case, Scripted, drafted_like_plain, generated

# The third layer alone has attention, so one of these stages has no pages and another no states.
STAGES_OF_ONE_KIND = Layout(range(3), 1, (2, 1, 1))
GROUPS = Case(prompts=tuple(PROMPTS))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return probes.Checkpoint.of(tiny.save_model(tmp_path_factory.mktemp("next"), "qwen3_next", **MODELS["qwen3_next"]))


def generated_within(process, checkpoint, case, slots, tokens):
    """Generate with so many states and cached tokens. Return the outcome, and the tokens shared by each admission."""
    from realplan.runtime.generation import native
    from realplan.runtime.generation.scheduler import Scheduler

    def limited(*arguments):
        limits = limits_of(*arguments)
        return replace(limits, state_slots=slots, pages=limits.pages_for(tokens))

    limits_of = native._limits
    with (
        mock.patch.object(native, "_limits", limited),
        mock.patch.object(Scheduler, "_enter", autospec=True, side_effect=Scheduler._enter) as enter,
    ):
        answer = generated(process, checkpoint, case)
    return answer and (answer[1], [call.args[2] for call in enter.call_args_list])


@pytest.fixture(scope="module")
def roomy(pool, checkpoint):
    ((outcome, shared),) = probes.ask(pool, generated_within, checkpoint, GROUPS, len(PROMPTS), 1000)
    assert shared == [0, 0, 0, 0, 11, 11, 0, 4, 4, 0, 8, 8]
    return outcome.rollouts


def test_logprobs_match_transformers(checkpoint, roomy):
    assert_logprobs_match_transformers(checkpoint, roomy)


@pytest.mark.parametrize(
    ("layout", "draft_tokens"), [(ONE_DEVICE, 0), (STAGES_OF_ONE_KIND, 0), (ONE_DEVICE, 4), (TP_AND_PP, 3)], ids=str
)
@pytest.mark.slow_except("0 dp1 tp1 pp1-.*")
def test_preemption_changes_nothing(pool, checkpoint, roomy, layout, draft_tokens):
    case = replace(GROUPS, layout=layout, draft_tokens=draft_tokens, drafter=Scripted(roomy, 0.7, is_ragged=True))
    for outcome, shared in probes.ask(pool, generated_within, checkpoint, case, 4, 44):
        assert len(shared) > len(PROMPTS)
        assert any(shared)
        assert (0 < outcome.counts.accepted < outcome.counts.drafted) == bool(draft_tokens)
        assert_same_rollouts(outcome.rollouts, roomy)


CASES = {
    "all wrong": (Case(draft_tokens=3), 0),
    "all right, and longer than the convolution": (Case(draft_tokens=15), 1),
    "paused in a pipeline": (Case(THREE_STAGES, 3, pauses_after=8), 0.7),
    "a budget for one sequence": (Case(draft_tokens=2, cache_tokens=1), 0.7),
    "replicas that share experts": (Case(Layout(range(4), 2, (4,), ep=2), 7, is_thrifty=True), 0.7),
}


@pytest.mark.parametrize("name", CASES)
def test_drafts_change_nothing(pool, checkpoint, name):
    case, chance = CASES[name]
    counts = drafted_like_plain(pool, checkpoint, case, chance).counts
    assert counts.drafted
    assert bool(counts.accepted) == bool(chance)


@pytest.mark.slow
def test_fused_kernels_in_graphs_change_nothing(pool, fused_pool, checkpoint):
    """Three sequences are padded to a graph's four rows, which must touch no state."""
    case = Case(draft_tokens=2, prompts=PROMPTS[6:9], longest=6, stop_tokens=())
    outcome = drafted_like_plain(fused_pool, checkpoint, case, 0.6, is_ragged=True, plain_pool=pool)
    assert 0 < outcome.counts.accepted < outcome.counts.drafted
    assert any(span_tokens > 1 for _, span_tokens in outcome.graphs)


def allocated_bytes(process, checkpoint, layout, options):
    from realplan.runtime.generation import decoder, native

    if (model := probes.build(process, checkpoint, layout)) is None:
        return None
    job, kept = probes.job_of(checkpoint.source.folder, lengths=LENGTHS), decoder.Decoder(model)
    native.NativeEngine(Run(job.dataflow["actor_generate"], layout, options=options), job, (), kept).wake(1000)
    states = kept._memory.states
    return kept._memory.cache.store.nbytes + states.states.nbytes + states.recent.nbytes


@pytest.mark.parametrize(("tp", "draft_tokens"), [(1, 0), (4, 5)])
def test_pages_and_states_fill_the_budget_and_no_more(pool, checkpoint, tp, draft_tokens):
    options = Options(kv_cache_gib=1 / 1024, draft_tokens=draft_tokens)
    for size_bytes in probes.ask(pool, allocated_bytes, checkpoint, Layout(range(tp), tp, (4,)), options):
        assert 0.999 * 2**20 < size_bytes <= 2**20
