"""Data from several files and from the hub, and what a checkpoint remembers of it."""

import json
import os
import pickle
import shutil
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import realplan
from realplan.runtime.checkpoints.compatibility import check_identity
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.preflight import prepare
from tests import tiny

ROWS = [{"question": f"w{number}", "answer": f" w{number}"} for number in range(1, 7)]


@pytest.fixture
def prepared(inputs, tmp_path):
    def prepared(data, run="run", **changes):
        job = tiny.job(inputs, algorithm="sft", batch={"prompts": 2}, sampling={}, data=data)
        job |= {"models": {"actor": str(inputs / "actor")}, **changes}
        return prepare(realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}}), tmp_path / run / "draft")

    return prepared


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A data set's repository with two configs, as a folder."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "sums"
    for name, rows in (("main", ROWS), ("other", ROWS[::-1])):
        (folder / name).mkdir(parents=True)
        tiny.write_lines(folder / name / "train.jsonl", rows[:4])
        tiny.write_lines(folder / name / "test.jsonl", rows[4:])
    configs = [{"config_name": name, "data_dir": name} for name in ("main", "other")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return str(folder)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    return str(tiny.write_lines(path, rows))


def as_a_worker_reads(prepared, held_out=False):
    job = pickle.loads(pickle.dumps(prepared.setup)).job
    return Dataset(job.validation.data if held_out else job.data, job, prepared.tokenizer)


def test_each_file_of_a_list_has_its_own_format_and_columns(prepared, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[:2]), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("prompt,completion,label\nw7, w8,yes\n")
    run = prepared([str(tmp_path / "a.parquet"), str(tmp_path / "b.csv")])
    dataset = as_a_worker_reads(run)
    assert [dataset.example(row)[:2] for row in range(3)] == [("w1", (" w1",)), ("w2", (" w2",)), ("w7", (" w8",))]
    assert [dataset.ground_truth(row) for row in range(3)] == [" w1", " w2", "yes"]
    assert [dataset.table.where(row) for row in (1, 2)] == [f"{tmp_path}/a.parquet, row 2", f"{tmp_path}/b.csv, line 2"]
    assert run.inputs[:2] == [tmp_path / "a.parquet", tmp_path / "b.csv"]


def test_held_out_rows_go_by_their_data_source_or_their_file(prepared, tmp_path):
    def sources(*names):
        paths = [write(tmp_path / name, [ROWS[0], ROWS[1] | {"data_source": "aime"}]) for name in names]
        return prepared(paths[0], validation={"data": paths}).held_out_sources

    assert sources("a.jsonl") == {1: "aime"}
    assert sources("x/a.jsonl", "b.jsonl") == {0: "a", 1: "aime", 2: "b", 3: "aime"}
    assert sources("x/test.jsonl", "y/test.jsonl") == {0: "x/test", 1: "aime", 2: "y/test", 3: "aime"}


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("a.jsonl", {"path": "../a.jsonl"}),
        (["a.jsonl"], {"path": "../a.jsonl"}),
        (["a.jsonl", "run/b.csv"], {"path": ["../a.jsonl", "b.csv"]}),
        ({"hub": "openai/gsm8k", "name": "main"}, {"hub": "openai/gsm8k", "name": "main"}),
        ({"hub": "./run/sums"}, {"hub": "./sums"}),
    ],
)
def test_a_stored_job_names_the_same_data(inputs, tmp_path, given, stored):
    job = realplan.Job.parse(tiny.job(inputs, data=given), "job", tmp_path)
    document = job.to_document(tmp_path / "run")
    assert document["data"] == {**stored, "as_messages": False, "chat_template_kwargs": {}, "overlong": "drop"}
    assert realplan.Job.parse(document, "job", tmp_path / "run").data == job.data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], r"data\.path: is an empty list"),
        (["a.jsonl", 3], r"data\.path\.1: expected a path, not 3"),
        ({"overlong": "cut"}, "data: path is missing"),
        ({"path": "a.jsonl", "hub": "a/b"}, "has both a path and a hub"),
        ({"path": "a.jsonl", "split": "test"}, "split is for a hub data set"),
        ({"hub": "a b"}, r"data\.hub: expected a hub id"),
        ([__file__, "absent.jsonl"], r"absent\.jsonl does not exist"),
    ],
)
def test_a_bad_source_is_refused(prepared, data, message):
    with pytest.raises(realplan.InputError, match=message):
        prepared(data)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_folder_or_a_pipe_is_no_data_file(prepared, tmp_path, make):
    make(tmp_path / "rows")
    with pytest.raises(realplan.InputError, match="rows: is not a regular file"):
        prepared(str(tmp_path / "rows"))


def test_workers_read_the_rows_that_the_controller_downloaded(prepared, hub, monkeypatch):
    held_out = {"data": {"hub": hub, "name": "other", "split": "test"}}
    run = prepared({"hub": hub, "name": "main", "split": "train[1:3]"}, validation=held_out)
    shutil.rmtree(hub)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert as_a_worker_reads(run).table.rows == ROWS[1:3]
    assert as_a_worker_reads(run, held_out=True).table.rows == [ROWS[1], ROWS[0]]
    assert as_a_worker_reads(run).table.where(1) == f"{hub} (main, train[1:3]), row 2"
    assert [path.suffix for path in run.inputs[:2]] == [".parquet"] * 2


def test_messages_of_mixed_shapes_survive_the_library(prepared, hub, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    rows = [ROWS[0] | {"log": [{"role": "user", "content": "12"}, call]}]
    write(tmp_path / "chats" / "train.jsonl", rows)
    assert as_a_worker_reads(prepared({"hub": str(tmp_path / "chats")})).table.rows == rows


def test_a_hub_data_set_that_cannot_be_loaded_says_why(prepared, hub, monkeypatch):
    with pytest.raises(realplan.InputError, match=r"Config name is missing.*'main', 'other'"):
        prepared({"hub": hub})
    with pytest.raises(realplan.InputError, match='Unknown split "dev"'):
        prepared({"hub": hub, "name": "main", "split": "dev"})
    with pytest.raises(realplan.InputError, match=r"validation\.data: split is missing"):
        prepared({"hub": hub, "name": "main", "split": "train"}, validation={"data": {"hub": hub, "name": "main"}})
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(realplan.InputError, match=r"pip install 'realplan\[hub\]'"):
        prepared({"hub": hub})


def changes(earlier, later):
    return check_identity(json.loads(json.dumps(earlier.identity.values)), later.identity, "checkpoint", "job")


def test_data_may_move_and_none_of_it_may_change(prepared, hub, tmp_path):
    first, second = write(tmp_path / "a.jsonl", ROWS[:3]), write(tmp_path / "b.jsonl", ROWS[3:])
    earlier = prepared([first, second])
    assert changes(earlier, prepared([first, write(tmp_path / "moved" / "c.jsonl", ROWS[3:])])) == []
    downloaded = prepared({"hub": hub, "name": "main"})
    assert changes(downloaded, prepared({"hub": str(shutil.copytree(hub, tmp_path / "copy")), "name": "main"})) == []
    for before, data in [
        (earlier, [second, first]),
        (earlier, [first, write(tmp_path / "d.jsonl", ROWS[:3])]),
        (downloaded, {"hub": hub, "name": "other"}),
    ]:
        with pytest.raises(realplan.InputError, match=r"data\.sha256 was"):
            changes(before, prepared(data))


def test_an_agent_resumes_with_other_plans_for_its_turns_but_not_with_another_class(prepared, tmp_path):
    data = write(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "game.py").write_text(
        "class A:\n    def reset(self): ...\n    def step(self, text): ...\nclass B(A): ...\n"
    )

    def agent(name="A", turns=None, **keys):
        environment = {"class": f"{tmp_path}/game.py:{name}", **keys}
        lengths = {"prompt": 16, "response": 8, "turns": turns}
        return prepared(data, algorithm="generate", environment=environment, lengths=lengths)

    earlier = agent()
    assert changes(earlier, agent(turns=2, time_per_turn_s=1, turn_deviation_s=2, timeout_s=9, concurrency=3)) == []
    assert changes(earlier, agent(max_turns=3)) == ["environment.max_turns was absent and is now 3"]
    with pytest.raises(realplan.InputError, match=r"environment\.class was game\.py:A and is now game\.py:B"):
        changes(earlier, agent("B"))


def test_a_run_resumes_only_if_it_reads_its_data_as_before(prepared, tmp_path):
    data = write(tmp_path / "a.jsonl", [row | {"solution": " w9 w9", "level": 1} for row in ROWS])
    earlier = prepared(data)
    assert changes(earlier, prepared({"path": data, "train_on": "last_turn"})) == []
    assert len(changes(earlier, prepared({"path": data, "ignore_columns": ["level"]}))) == 1
    for key, change in [
        ("data.usable_rows", {"ignore_columns": "solution"}),
        ("data.train_on", {"train_on": "all_turns"}),
    ]:
        with pytest.raises(realplan.InputError, match=f"{key} was"):
            changes(earlier, prepared({"path": data, **change}))


def test_a_moved_run_folder_is_no_change(prepared, inputs, tmp_path):
    def grpo(run, rewards=inputs / "rewards.py", **keys):
        models = {"actor": str(inputs / "actor"), "reward": f"{rewards}:even_share"}
        keys |= {"algorithm": "grpo", "batch": {"prompts": 2, "samples_per_prompt": 2}, "models": models}
        return prepared(data, run, validation={"data": [data, data]}, **keys)

    data = write(tmp_path / "a.jsonl", ROWS)
    assert changes(grpo("run"), grpo("moved/far/away")) == []
    (change,) = changes(grpo("run"), grpo("moved/far/away", shutil.copy(inputs / "rewards.py", tmp_path)))
    assert change.startswith("models.reward.function was")


def test_the_optimizer_validation_and_logging_may_change(prepared, tmp_path):
    data = write(tmp_path / "a.jsonl", ROWS)
    later = prepared(
        data,
        training={"adam_betas": [0.9, 0.95], "adam_epsilon": 1e-6},
        validation={"data": data},
        logging={"wandb": "demo"},
    )
    named = {change.split()[0] for change in changes(prepared(data, training={}), later)}
    assert {"training.adam_betas", "training.adam_epsilon", "validation.data.path"} <= named
    assert not any(name.startswith("logging") for name in named)
