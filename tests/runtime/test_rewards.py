"""Reward functions written for verl or TRL, and reward models with a tokenizer of their own."""

import textwrap
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import realplan
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.user.rewards import Response, Reward
from tests import tiny
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run

PLAIN = [{"question": f"q{index}", "Answer": str(index), "level": index + 1} for index in range(3)]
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
    """Scores the responses "0", "1" and "7" with the function `f` of some source."""

    def score(source, rows=PLAIN, **options):
        (tmp_path / "own.py").write_text("import asyncio, time, numpy as np\n" + textwrap.dedent(source))
        models = {"actor": str(inputs / "actor"), "reward": {"function": f"{tmp_path}/own.py:f", **options}}
        job = realplan.load_job(tiny.job(inputs, models=models, data=str(tiny.write_lines(tmp_path / "d.jsonl", rows))))
        dataset = Dataset(job.data, job, None)
        with closing(Reward(job.reward_function, steps=9)) as reward:
            reward.check(dataset)
            return reward(dataset, [Response(f"sample {n}", n, text, [n]) for n, text in enumerate("017")], step=4)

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
        ("def f(completions): return [None if c == '1' else 0 for c in completions]", "finite number.*not None"),
        ("def f(solution_str): return {'reward' if solution_str == '1' else 'score': 0}", "as 'score'"),
        ("def f(solution_str): return __import__('sys').exit(3) if solution_str == '1' else 0", "SystemExit"),
    ],
)
def test_a_failure_names_the_sample(score, source, problem):
    with pytest.raises(realplan.RunError, match=rf"f failed on sample 1 \(.*d\.jsonl, line 2\): .*{problem}"):
        score(source)


@pytest.mark.parametrize(
    "source",
    [
        "def f(solution_str): time.sleep(30 * (solution_str == '1')); return 0",
        "def f(completions): time.sleep(30 * ('1' in completions)); return [0]",
        "async def f(solution_str): await asyncio.sleep(30 if solution_str == '1' else 0); return 0",
        "async def f(solution_str): time.sleep(30 * (solution_str == '1')); return 0",
        "async def f(solution_str):\n try: await asyncio.sleep(30 * (solution_str == '1'))\n"
        " except asyncio.CancelledError: await asyncio.sleep(30)\n return 0",
        "def f(solution_str):\n try: time.sleep(30 * (solution_str == '1'))\n except: pass\n return 0",
    ],
)
def test_a_time_out_names_the_sample(score, source):
    with pytest.raises(realplan.RunError, match=r"f failed on sample 1 .*longer than timeout_s, 0\.3 s"):
        score(source, timeout_s=0.3)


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
