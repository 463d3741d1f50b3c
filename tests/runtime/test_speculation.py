"""Drafts change no token, whether they are right or wrong, and are verified only while that pays."""

import random
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest

from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.draft_counts import DraftCounts
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_generation import ONE_DEVICE, PROMPTS, TOKEN_BYTES, assert_same_rollouts, rollouts_of
from tests.runtime.test_invariance import assert_same_update, responses, weights

VOCAB, LONGEST = 61, 24


class Scripted:
    """Knows what will be drawn. Each of its tokens is right by `chance`, even after a wrong one."""

    def __init__(self, truth, chance, is_ragged=False):
        self._truth, self._chance, self._is_ragged = [tokens for tokens, _ in truth], chance, is_ragged
        self._random = random.Random(0)

    def add(self, rollouts):
        pass

    def finish(self):
        pass

    def draft(self, rollouts, tokens):
        return [self._draft(rollout, tokens) for rollout in rollouts]

    def _draft(self, rollout, tokens):
        tokens = self._random.randrange(2 * tokens) if self._is_ragged else tokens
        right = [*self._truth[rollout.sample.id][len(rollout.tokens) :], *[7] * tokens][:tokens]
        wrong = [(token + self._random.randrange(1, VOCAB)) % VOCAB for token in right]
        return [pair[self._random.random() >= self._chance] for pair in zip(right, wrong, strict=True)]


@dataclass(frozen=True)
class Case:
    layout: Layout = ONE_DEVICE
    draft_tokens: int = 0
    drafter: object = None
    prompts: tuple = tuple(PROMPTS[::2])
    cache_tokens: int = 10_000
    sampling: dict = field(default_factory=dict)
    greedy: bool = False
    stop_tokens: tuple = (3, 4)
    longest: int = LONGEST
    limit: int | None = None
    pauses_after: int | None = None
    # Without it, drafts are verified however bad they are, and in batches as large as a GPU's.
    is_thrifty: bool = False


@dataclass
class Outcome:
    rollouts: list
    counts: DraftCounts
    step_tokens: list
    graphs: list


def generated(process, checkpoint, case):
    """Each replica has a different number of the prompts."""
    from realplan.planner.program import limits
    from realplan.runtime.data.stops import stop_strings
    from realplan.runtime.data.tokenizer import load_tokenizer
    from realplan.runtime.generation import decoder, engine, native, speculation
    from realplan.runtime.kernels.plain import paged_attention
    from realplan.runtime.model import megatron_compat

    class Watched(decoder.Decoder):
        def __call__(self, planned, received, decoding):
            step_tokens.extend([planned.tokens] * bool(decoding))
            return super().__call__(planned, received, decoding)

    model, step_tokens = probes.build(process, checkpoint, case.layout), []
    if model is None:
        return None
    lengths = {"prompt": 12, "response": {"mean": 3, "max": case.longest}}
    job = probes.job_of(checkpoint.source.folder, lengths=lengths, sampling=case.sampling)
    cache_gib = case.cache_tokens * TOKEN_BYTES / 2**30
    options = Options(micro_batch_tokens=12, kv_cache_gib=cache_gib, draft_tokens=case.draft_tokens)
    strings = stop_strings(job, load_tokenizer(checkpoint.source.folder)) if job.sampling.stop else None
    run, watched = Run(job.dataflow["actor_generate"], case.layout, options=options), Watched(model)
    made = [replace(rollout, limit=case.limit) for rollout in rollouts_of(case.prompts)]
    if case.layout.dp > 1:
        made = made[1:] if model.position.replica else made[:1]
    most_tokens = limits.most_verified_tokens(is_cpu=case.is_thrifty)
    with (
        mock.patch.object(paged_attention, "GATHERED_KV_TOKENS", 60),
        mock.patch.object(native, "kv_page_tokens", return_value=4 if model.kernels.can_record else 1),
        mock.patch.object(speculation, "LEAST_ACCEPTANCE", speculation.LEAST_ACCEPTANCE * case.is_thrifty),
        mock.patch.object(limits, "most_verified_tokens", return_value=most_tokens),
        megatron_compat.as_global_groups(model.groups),
    ):
        drafting, left = native.NativeEngine(run, job, case.stop_tokens, watched, strings, case.drafter), made
        if case.pauses_after:
            left = engine.generate(drafting, made, lambda steps, _: steps == case.pauses_after, case.greedy)
            assert left
        engine.generate(drafting, left, greedy=case.greedy)
    rollouts = [(each.tokens, each.logprobs) for each in made]
    return model.position.replica, Outcome(rollouts, drafting.draft_counts, step_tokens, list(watched._graphs))


def outcome_of(pool, checkpoint, case):
    """All replicas' rollouts and counts together, once every rank is seen to agree with its replica."""
    answers = probes.ask(pool, generated, checkpoint, case)
    replicas = dict(answers)
    for replica, outcome in answers:
        assert (outcome.rollouts, outcome.counts) == (replicas[replica].rollouts, replicas[replica].counts)
    rollouts = [rollout for _, outcome in sorted(replicas.items()) for rollout in outcome.rollouts]
    counts = sum((outcome.counts for outcome in replicas.values()), DraftCounts())
    return replace(answers[-1][1], rollouts=rollouts, counts=counts)


def drafted_like_plain(pool, checkpoint, case, chance, is_ragged=False, plain_pool=None):
    """Check a case against one device that neither drafts, pauses nor lacks room."""
    plain = replace(case, layout=ONE_DEVICE, draft_tokens=0, cache_tokens=10_000, pauses_after=None)
    truth = outcome_of(plain_pool or pool, checkpoint, plain).rollouts
    drafter = None if chance is None else Scripted(truth, chance, is_ragged)
    outcome = outcome_of(pool, checkpoint, replace(case, drafter=drafter))
    assert_same_rollouts(outcome.rollouts, truth)
    return outcome


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its last two layers have a window, which is shorter than some drafts."""
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}
    return probes.Checkpoint.of(tiny.save_model(tmp_path_factory.mktemp("windowed"), "qwen3", **window))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return probes.Checkpoint.of(tiny.save_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **experts))


TP_AND_PP, THREE_STAGES = Layout(range(4), 2, (2, 2)), Layout(range(3), 1, (1, 2, 1))
CASES = {
    "one device": Case(draft_tokens=4),
    "longer than the window": Case(draft_tokens=15),
    "tp and pp, preempted": Case(TP_AND_PP, 3, cache_tokens=25),
    "three stages, preempted": Case(THREE_STAGES, 5, cache_tokens=40),
    "paused in a pipeline": Case(THREE_STAGES, 3, pauses_after=8),
    "greedy": Case(draft_tokens=4, greedy=True),
    "top-k and top-p": Case(Layout(range(2), 2, (4,)), 4, sampling={"top_k": 9, "top_p": 0.8, "temperature": 0.7}),
    "a limit": Case(draft_tokens=4, limit=7),
}
DRAFTERS = {"perfect": (1, False), "wrong": (0, False), "partly right, of any length": (0.7, True)}


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_except("one device.*", ".*partly right.*")
def test_drafts_change_nothing(pool, checkpoint, name, drafter):
    outcome = drafted_like_plain(pool, checkpoint, CASES[name], *DRAFTERS[drafter])
    assert outcome.counts.drafted
    assert bool(outcome.counts.accepted) == (drafter != "wrong")
    assert max(len(logprobs) for _, logprobs in outcome.rollouts) <= (CASES[name].limit or LONGEST)


def test_a_stop_string_ends_a_response_inside_a_right_draft(pool, checkpoint):
    case = Case(draft_tokens=9, stop_tokens=(), prompts=PROMPTS[3:4])
    truth = outcome_of(pool, checkpoint, replace(case, draft_tokens=0)).rollouts
    ((tokens, logprobs),) = truth
    stop = " ".join(tiny.WORDS[token] for token in tokens[15:17])
    outcome = outcome_of(pool, checkpoint, replace(case, drafter=Scripted(truth, 1), sampling={"stop": [stop]}))
    assert_same_rollouts(outcome.rollouts, [(tokens[:17], logprobs[:5])])
    assert outcome.step_tokens == [10]


def test_the_engines_own_drafter_follows_a_response_that_repeats(pool, checkpoint):
    case = Case(TP_AND_PP, 3, prompts=PROMPTS[3:6], sampling={"temperature": 0.05}, is_thrifty=True, stop_tokens=())
    assert drafted_like_plain(pool, checkpoint, case, chance=None).counts.accepted


def test_replicas_that_share_experts_draft_differently(pool, mixture):
    case = Case(Layout(range(4), 2, (4,), ep=2), 7, is_thrifty=True)
    assert drafted_like_plain(pool, mixture, case, 0.7).counts.accepted


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(draft_tokens=3, prompts=PROMPTS[6:8], longest=9), id="one device"),
        pytest.param(Case(TP_AND_PP, 4, prompts=PROMPTS[3:7], cache_tokens=25), id="preempted"),
        pytest.param(Case(Layout(range(2), 1, (4,), ep=2), 7, None, PROMPTS[5:9], longest=9, is_thrifty=True), id="ep"),
    ],
)
@pytest.mark.slow
def test_drafts_in_graphs_change_nothing(pool, fused_pool, checkpoint, mixture, case):
    model = mixture if case.layout.ep > 1 else checkpoint
    outcome = drafted_like_plain(fused_pool, model, case, 0.7, is_ragged=True, plain_pool=pool)
    assert 0 < outcome.counts.accepted < outcome.counts.drafted
    assert any(span_tokens > 1 for _, span_tokens in outcome.graphs)


def test_drafts_lengthen_as_the_batch_shrinks(pool, checkpoint):
    """A CPU verifies 16 tokens at once. With perfect drafts, each sequence gets 23 tokens."""
    for sequences, step_tokens in [(9, [9] * 23), (8, [16] * 11 + [8]), (3, [15] * 4 + [9]), (1, [8, 8, 7])]:
        case = Case(draft_tokens=7, prompts=[[9]] * sequences, stop_tokens=(), longest=23, is_thrifty=True)
        assert drafted_like_plain(pool, checkpoint, case, 1).step_tokens == step_tokens


def test_wrong_drafts_are_soon_given_up_and_still_measured(pool, checkpoint):
    case = Case(draft_tokens=3, prompts=[[9]] * 4, stop_tokens=(), is_thrifty=True)
    outcome = drafted_like_plain(pool, checkpoint, case, 0)
    assert outcome.step_tokens == [16] + [4] * 23
    assert outcome.counts.metrics() == {
        "speculation/drafted_tokens": 12,
        "speculation/accepted_tokens": 0,
        "speculation/acceptance": 0,
    }


class Late(Scripted):
    def _draft(self, rollout, tokens):
        self._chance = len(rollout.response) >= 8
        return super()._draft(rollout, tokens)


def test_drafting_resumes_once_guesses_come_true(pool, checkpoint):
    case = Case(draft_tokens=3, prompts=[[9]] * 4, stop_tokens=(), is_thrifty=True)
    truth = outcome_of(pool, checkpoint, replace(case, draft_tokens=0)).rollouts
    outcome = outcome_of(pool, checkpoint, replace(case, drafter=Late(truth, 0)))
    assert outcome.step_tokens == [16] + [4] * 8 + [16] * 3 + [12]
    assert_same_rollouts(outcome.rollouts, truth)


@pytest.mark.slow
def test_the_acceptance_is_a_tokens_chance_and_predicts_the_steps(pool, checkpoint):
    case = Case(draft_tokens=3, prompts=[[9]] * 4, stop_tokens=(), longest=200, is_thrifty=True)
    outcome = drafted_like_plain(pool, checkpoint, case, 0.6)
    acceptance = outcome.counts.metrics()["speculation/acceptance"]
    assert acceptance == pytest.approx(0.6, abs=0.05)
    turns = sum(outcome.step_tokens) - outcome.counts.drafted
    assert 4 * 200 / turns == pytest.approx(sum(acceptance**power for power in range(4)), rel=0.05)


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param({"devices": "0-3", "tp": 2, "tail": {"samples": 5, "devices": "2-3"}}, id="tp and a tail"),
        pytest.param({"devices": "0-3", "pp": 2}, id="pp"),
    ],
)
@pytest.mark.slow
def test_a_run_is_the_same_with_drafts_and_reports_them(inputs, train, entry):
    """Its three steps are three epochs, at a temperature at which responses have much in common."""
    data = inputs / "three_prompts.jsonl"
    tiny.write_lines(data, tiny.read_lines(inputs / "prompts.jsonl")[:3])
    job = tiny.job(
        inputs,
        algorithm="grpo",
        batch={"prompts": 3, "samples_per_prompt": 3},
        data=str(data),
        sampling={"temperature": 0.3, "stop": [2, 3, 4, 5]},
        validation={"data": str(data), "every": 2},
    )
    run = train(job, {"default": {"devices": 0}, "actor_generate": entry | {"draft_tokens": 3}})
    baseline = train(job, {"default": {"devices": 0}})
    assert responses(run) == responses(baseline)
    assert_same_update(run, weights(baseline / "actor"))
    last, plain = (tiny.read_lines(folder / "metrics.jsonl")[-1] for folder in (run, baseline))
    assert 0 < last["speculation/accepted_tokens"] < last["speculation/drafted_tokens"]
    assert last["speculation/acceptance"] > last["speculation/accepted_tokens"] / last["speculation/drafted_tokens"]
    assert "speculation/acceptance" not in plain
