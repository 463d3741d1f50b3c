"""Reward functions written for verl or TRL, and reward models with a tokenizer of their own."""

import json
import math
import re
import sys
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import realplan
from realplan.runtime.samples.batch import Scored
from tests import tiny
from tests.runtime.scoring import PLAIN, scoring
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run

VERL = [
    {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": f"{index} + 0?"}],
        "reward_model": {"style": "rule", "ground_truth": str(index)},
        "extra_info": {"index": index},
    }
    for index in range(3)
]


@pytest.fixture
def score(inputs, tmp_path):
    def score(source, rows=PLAIN, **options):
        with scoring(inputs, tmp_path, source, rows, **options) as scores:
            return scores()

    return score


@pytest.mark.parametrize("rows", [PLAIN, VERL, [row | {"reward_model": str(row["reward_model"])} for row in VERL]])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verls_signature(score, rows, kind):
    source = f"""
    {kind} f(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        right = np.bool_(solution_str == ground_truth)
        number = extra_info.get("level") or extra_info["index"] + 1
        return {{"score": right + bonus, "acc": right, "pred": "7", "n": number}}
    """
    scores = score(source, rows, kwargs={"bonus": 0.5})
    assert (scores.rewards, scores.extras) == ([1.5, 1.5, 0.5], {"acc": [1, 1, 0], "n": [1, 2, 3]})


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_trls_signature_gets_the_batch_and_the_columns(score, kind):
    source = f"""
    {kind} f(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **kwargs):
        assert (prompts, completion_ids, trainer_state.global_step) == (["q0", "q1", "q2"], [[0], [1], [2]], 3)
        log_metric("batch", len(prompts))
        log_extra("parsed", completions)
        return np.array([(c == a) * level for c, a, level in zip(completions, answer, kwargs["level"])])
    """
    scores = score(source)
    assert (scores.rewards, scores.extras) == ([1, 2, 0], {"batch": [3]})


def test_trls_completions_are_messages_where_the_prompts_are(score):
    assert score("def f(completions, **_): return [int(c[0]['content']) for c in completions]", VERL).rewards == [
        0,
        1,
        7,
    ]


def test_a_missing_ground_truth_is_said_aloud(score, caplog):
    rows = [{"prompt": "q", "target": "1"}] * 3
    assert score("def f(solution_str, ground_truth): return ground_truth is None", rows).rewards == [1, 1, 1]
    assert "set data.answer_key" in caplog.text


def test_a_function_cannot_change_the_data(score):
    """It is called again for each sample, to find the one that fails."""
    source = """
    def f(completions, extra_info, **_):
        return [1 / (info.pop("index") - 2) for info in extra_info]
    """
    with pytest.raises(realplan.RunError, match=r"sample 2 .*ZeroDivisionError"):
        score(source, VERL)


def test_coroutines_run_concurrently(score):
    source = """
    all_here = asyncio.Barrier(3)
    async def f(solution_str):
        await all_here.wait()
        return 1
    """
    assert score(source, timeout_s=20).rewards == [1, 1, 1]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def f(solution_str): return 1 / (int(solution_str) - 1)", "ZeroDivisionError"),
        ("def f(completions): return [1 / (int(c) - 1) for c in completions]", "ZeroDivisionError"),
        ("async def f(completions): return [1 / (int(c) - 1) for c in completions]", "ZeroDivisionError"),
        ("def f(solution_str): return float('nan') if solution_str == '1' else 0", "finite number.*not nan"),
        ("def f(completions): return [np.inf if c == '1' else 0 for c in completions]", "finite number.*not inf"),
        ("def f(solution_str): return {'reward' if solution_str == '1' else 'score': 0}", "as 'score'"),
        ("def f(solution_str): return __import__('sys').exit(3) if solution_str == '1' else 0", "SystemExit"),
    ],
)
def test_a_failure_names_the_sample(score, source, problem):
    with pytest.raises(realplan.RunError, match=rf"f failed on sample 1 \(.*d\.jsonl, line 2\): .*{problem}"):
        score(source)


SEVERAL = """
def f(solution_str, ground_truth):
    return None if solution_str == "7" else {"score": solution_str == "1", "acc": 0.5}

def g(completions, log_metric, scale=1, **_):
    log_metric("acc", scale)
    return [scale * int(text) if text != "1" else None for text in completions]
"""


def test_functions_are_summed_by_weight_without_those_that_return_none(score):
    functions = [{"function": "own.py:f", "weight": 3}, {"function": "own.py:g", "weight": -0.5}]
    scores = score(SEVERAL, functions=[*functions, {"function": "own.py:g", "kwargs": {"scale": 10}, "weight": 0}])
    assert scores.rewards == [0, 3, -3.5]
    assert scores.scored == [
        Scored("0", {"f": 0, "f/acc": 0.5, "g": 0, "g_2": 0}),
        Scored("1", {"f": 1, "f/acc": 0.5, "g": None, "g_2": None}),
        Scored("2", {"f": None, "g": 7, "g_2": 70}),
    ]
    assert scores.extras == {"f/acc": [0.5, 0.5], "g/acc": [1], "g_2/acc": [10]}


def test_a_sample_is_left_out_when_every_function_returns_none(score):
    source = SEVERAL + "def h(solution_str): return {'score': None}"
    assert score(source, functions=["own.py:f", "own.py:h"]).rewards == pytest.approx([0, 1, math.nan], nan_ok=True)


def test_an_extra_does_not_replace_the_function_of_its_name(score):
    assert score("def f(solution_str): return {'score': 1, 'f': 2}").scored[0].parts == {"f": 1, "f/f": 2}


def test_a_function_cannot_change_what_the_next_one_gets(score):
    source = """
    def f(completion_ids, extra_info):
        return [tokens.pop() + info.pop("index") for tokens, info in zip(completion_ids, extra_info)]
    """
    assert score(source, VERL, functions=["own.py:f"] * 2).rewards == [0, 4, 8]


@pytest.mark.parametrize(
    "source",
    [
        "def f(solution_str): return 1 if solution_str != '1' else 1 / 0",
        "def f(solution_str): return 1 if solution_str != '1' else 'one'",
        "def f(solution_str): return 1 if solution_str != '1' else np.nan",
        "def f(solution_str):\n if solution_str == '1': raise BaseException\n return 1",
        "def f(completions): return [1 if c != '1' else 1 / 0 for c in completions]",
        "def f(completions): return [1 if c != '1' else np.inf for c in completions]",
        "def f(completions): return [1 for c in completions if c != '1']",
        "async def f(completions): return [1 if c != '1' else 1 / 0 for c in completions]",
        "async def f(solution_str):\n if solution_str == '1': raise asyncio.CancelledError\n return 1",
    ],
)
def test_on_error_stands_in_for_just_the_sample_that_fails(score, source):
    scores = score(source, on_error=-1, weight=2)
    assert scores.rewards == [2, -2, 2]
    assert scores.scored[:2] == [Scored("0", {"f": 1}), Scored("1", {"f": -1}, errors=1)]


def test_what_a_spoilt_call_logged_is_not_counted_twice(score):
    source = """
    def f(completions, log_extra):
        log_extra("seen", [int(text) for text in completions])
        return [1 / (int(text) - 1) for text in completions]
    """
    assert score(source, on_error=0).extras == {"seen": [0, 1, 7]}


def test_the_first_error_of_each_kind_is_logged_with_its_traceback(inputs, tmp_path, caplog):
    source = "def f(solution_str): return {}['key'] if solution_str == '7' else 1 / 0"
    with scoring(inputs, tmp_path, source, on_error=0) as scores:
        assert scores().rewards == scores().rewards == [0, 0, 0]
    first, second = caplog.messages
    assert re.match(r'(?s)f failed on sample 0 .*own.py", line 2, in f.*ZeroDivisionError: division by zero$', first)
    assert re.match(r'(?s)f failed on sample 2 .*own.py", line 2, in f.*KeyError', second)


def test_any_ground_truth_can_be_written_as_json(score, tmp_path):
    truth = {"day": date(2024, 2, 29), "values": [1.5, math.nan]}
    pq.write_table(pa.Table.from_pylist([{"prompt": "q", "answer": truth}] * 3), tmp_path / "d.parquet")
    scores = score("def f(solution_str, ground_truth): return ground_truth['day'].day", [tmp_path / "d.parquet"])
    assert scores.rewards == [29] * 3
    assert json.dumps(scores.scored[0].ground_truth) == '{"day": "2024-02-29", "values": [1.5, null]}'


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package that imports its members on first use, as trl.rewards does."""
    package = tmp_path / "site/graders"
    package.mkdir(parents=True)
    (package / "digits.py").write_text("def value(completions, **_): return [int(text) for text in completions]")
    (package / "broken.py").write_text("import absent_dependency")
    (package / "__init__.py").write_text(
        "__all__ = ['value']\n"
        "def __getattr__(name):\n"
        "    if name != 'value': raise AttributeError(name)\n"
        "    from .digits import value\n"
        "    return value"
    )
    monkeypatch.syspath_prepend(package.parent)
    yield
    for name in ("graders", "graders.digits"):
        sys.modules.pop(name, None)


def test_a_function_may_come_from_an_installed_module(score, installed):
    functions = ["graders:value", {"function": "graders.digits:value", "timeout_s": 60}]
    assert score("", functions=functions).rewards == [0, 2, 14]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("graders:valeu", "graders: defines no function 'valeu'; did you mean 'value'"),
        ("graders.broken:f", "graders.broken: cannot be imported .*'absent_dependency'"),
        ("my_rewards:f", "my_rewards: is not installed; .* as in my_rewards.py:f"),
        ("math:log", "a reward function takes"),
    ],
)
def test_a_module_that_does_not_serve_is_refused(score, installed, function, message):
    with pytest.raises(realplan.InputError, match=message):
        score("", functions=[function])


def test_a_failure_of_the_batch_alone_says_so(score):
    with pytest.raises(realplan.RunError, match=r"3 samples together.*a reward for each completion"):
        score("def f(completions): return [0]")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(text): ...", "as in verl, or .* as in TRL"),
        ("def f(completions, solution): ...", r"\(question, Answer, level\).*'solution'"),
        ("def f(:", "cannot be imported .SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_beforehand(score, source, message):
    with pytest.raises(realplan.InputError, match=message):
        score(source)


def test_each_file_has_its_own_ground_truth(score, tmp_path):
    first = tiny.write_lines(tmp_path / "a.jsonl", [{"question": "q", "answer": "4"}])
    second = tiny.write_lines(
        tmp_path / "b.jsonl", [{"prompt": "q", "solution": str(n), "question": n} for n in (5, 6)]
    )
    source = "def f(solution_str, ground_truth, question): return int(ground_truth) + (question == 6)"
    assert score(source, [first, second]).rewards == [4, 5, 7]


def test_a_run_records_weighted_functions_that_abstain_fail_and_crash_under_any_plan(inputs, train, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\n"
        "def words(solution_str):\n"
        "    count = len(solution_str.split())\n"
        "    return os._exit(1) if count == 5 else 1 / 0 if count == 4 else None if count < 4 else count\n"
        "def long(completions, **_): return [len(text.split()) > 6 or None for text in completions]"
    )
    rewards = [
        {"function": f"{tmp_path}/own.py:words", "timeout_s": 60, "on_error": -2, "weight": 0.5},
        {"function": f"{tmp_path}/own.py:long", "weight": 10},
    ]
    job = tiny.job(
        inputs,
        algorithm="grpo",
        models={"actor": str(inputs / "actor"), "reward": rewards},
        batch={"prompts": 6, "samples_per_prompt": 4},
    )
    run = train(job, ONE_DEVICE, steps=1)
    lines = tiny.read_lines(run / "rollouts.jsonl")
    counts = [len(line["response"].split()) for line in lines]
    assert {2, 4, 5, 6, 10} <= set(counts)
    expected = [None if n < 4 else -1 if n < 6 else n / 2 + 10 * (n > 6) for n in counts]
    assert [line["reward"] for line in lines] == expected
    assert lines[counts.index(5)]["reward_parts"] == {"words": -2, "long": None}
    (metrics,) = tiny.read_lines(run / "metrics.jsonl")
    assert (metrics["reward/left_out"], metrics["reward/errors"]) == (expected.count(None), expected.count(-1))
    with_tail = {
        "default": {"devices": "0-1"},
        "actor_generate": {"devices": "0-1", "tail": {"samples": 20, "devices": 0}},
    }
    assert_same_run(train(job, with_tail, steps=1, verifies=True), run)


def test_verls_parquet_trains_with_verls_function(inputs, train, tmp_path):
    pq.write_table(pa.Table.from_pylist(VERL), tmp_path / "train.parquet")
    (tmp_path / "own.py").write_text(
        "def f(solution_str, ground_truth, **_): return len(solution_str) + 100 * int(ground_truth)"
    )
    job = tiny.job(
        inputs,
        algorithm="grpo",
        models={"actor": str(tiny.save_chat_model(tmp_path / "actor")), "reward": f"{tmp_path}/own.py:f"},
        batch={"prompts": 3, "samples_per_prompt": 2},
        lengths={"prompt": 16, "response": 6},
        sampling={},
        data=str(tmp_path / "train.parquet"),
    )
    for line in tiny.read_lines(train(job, {"default": {"devices": "0-1"}}) / "rollouts.jsonl"):
        assert (line["prompt"], line["reward"]) == (
            f"u:{line['row']} + 0?a:",
            len(line["response"]) + 100 * line["row"],
        )


def test_a_reward_model_reads_text_through_its_own_template(inputs, train, tmp_path, caplog):
    job = tiny.job(inputs, lengths={"prompt": 40, "response": 10})
    job["models"]["reward"] = str(tiny.save_chat_model(tmp_path, scores=True, pad_token_id=0))
    run, tokenizer = train(job, ONE_DEVICE), tiny.chat_tokenizer()
    model, too_long = AutoModelForSequenceClassification.from_pretrained(tmp_path), []
    for line in tiny.read_lines(run / "rollouts.jsonl"):
        tokens = tokenizer.encode(f"u:{line['prompt']}<eos>a:{line['response']}<eos>")
        too_long.append(len(tokens) > 50)
        assert line["reward"] == pytest.approx(model(torch.tensor([tokens[-50:]])).logits.item(), abs=1e-4)
    assert 0 < sum(too_long[:7]) < 7
    assert tiny.read_lines(run / "metrics.jsonl")[0]["reward_infer/cut_ratio"] == sum(too_long[:7]) / 7
    assert caplog.text.count("lose their beginning") == 1
    calls = {"default": {"devices": "0-1"}, "reward_infer": {"devices": "0-3", "pp": 2, "micro_batch_tokens": 50}}
    assert_same_run(train(job, calls), run)


def test_a_reward_model_with_shared_experts_and_its_own_tokens(inputs, train, tmp_path):
    """Seven samples leave the last replica one micro-batch short."""
    job = tiny.job(inputs, algorithm="generate", lengths={"prompt": 80, "response": 10})
    experts = {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    job["models"]["reward"] = str(tiny.save_chat_model(tmp_path, scores=True, pad_token_id=0, **experts))
    runs = [
        train(job, calls)
        for calls in (ONE_DEVICE, {"default": {"devices": "0-3", "ep": 2, "micro_batch_sequences": 1}})
    ]
    alone, shared = ([line["reward"] for line in tiny.read_lines(run / "rollouts.jsonl")] for run in runs)
    assert shared == pytest.approx(alone, abs=1e-4)
