"""A run continues from a checkpoint under any plan, and never from a bad one."""

import json
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import realplan
from realplan.runtime.checkpoints.chunks import Chunk, rectangles
from realplan.runtime.control.controller import Controller
from realplan.runtime.control.resuming import Saved
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.control.timeouts import HangTimeouts, TimeLimits
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.protocol import Phase
from tests import tiny
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_invariance import ONE_DEVICE, PLANS, assert_same_run, responses, weights


def with_training(job, **keys):
    return job | {"training": job["training"] | keys}


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def saved_state(checkpoint):
    """Each chunk's values, by model, kind and chunk."""
    files = checkpoint.glob("*.safetensors")
    return {(path.name.split("-")[0], key): values for path in files for key, values in load_file(path).items()}


@pytest.fixture(scope="module")
def job(inputs):
    return with_training(tiny.job(inputs), checkpoint_every=1, schedule="cosine")


@pytest.fixture(scope="module")
def whole(job, train):
    return train(job, ONE_DEVICE)


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def test_rectangles_tile_any_run_of_a_matrix():
    generator, matrix = random.Random(0), torch.arange(35).view(5, 7)
    for _ in range(200):
        flat = range(*sorted(generator.sample(range(36), 2)))
        parts = list(rectangles(flat, matrix.shape))
        assert [value for run, _ in parts for value in run] == list(flat)
        assert all(
            matrix[list(rows)][:, list(columns)].flatten().tolist() == list(run) for run, (rows, columns) in parts
        )
        assert len(parts) <= 3


@pytest.mark.parametrize(
    "names",
    [
        ("tp and pp", "overlapping meshes", "dp"),
        ("offload with reallocation", "tp above the kv heads", "uneven stages"),
    ],
)
@pytest.mark.slow_except("names0")
def test_each_step_under_another_plan_matches_the_uninterrupted_run(job, train, whole, names):
    run = None
    for step, name in enumerate(names, start=1):
        run = train(job, PLANS[name], steps=step, resume=run)
    assert_same_run(run, whole)
    assert checkpoints(run) == ["step-000002", "step-000003"]
    assert {"plan.yaml", "plan-1.yaml", "plan-2.yaml", "trace.json", "trace-2.json"} <= {p.name for p in run.iterdir()}


def test_a_checkpoint_holds_each_weight_once_under_its_hugging_face_name(job, train):
    run = train(job, {"default": {"devices": "0-3", "pp": 2}, "actor_train": {"devices": "0-3", "tp": 2}}, steps=1)
    trained, counts = weights(run / "actor"), Counter()
    for (model, key), values in saved_state(run / "checkpoints/step-000001").items():
        if model == "actor" and key.startswith("master/"):
            chunk = Chunk.parse(key.removeprefix("master/"))
            assert torch.equal(values, trained[chunk.weight][tuple(slice(s.start, s.stop) for s in chunk.box)])
            counts[chunk.weight] += values.numel()
    assert counts == {name: weight.numel() for name, weight in trained.items() if name != "lm_head.weight"}


@pytest.fixture(scope="module")
def experts(inputs, tmp_path_factory):
    actor = tiny.save_model(tmp_path_factory.mktemp("actor"), "mixtral", num_local_experts=4, num_experts_per_tok=2)
    return job_of(inputs, "sft") | {"models": {"actor": str(actor)}}


@pytest.mark.slow
def test_experts_resume_under_another_ep(experts, train):
    run = train(experts, {"default": {"devices": "0-3", "ep": 2, "offload": True}}, steps=1)
    train(experts, {"default": {"devices": "0-3", "tp": 2, "ep": 2}}, steps=2, resume=run)
    assert_same_run(train(experts, {"default": {"devices": "0-2"}}, resume=run), train(experts, ONE_DEVICE))


@pytest.mark.slow
def test_bf16_resumes_bit_for_bit_from_offloaded_masters(experts, train):
    job, calls = with_training(experts, dtype="bf16"), {"default": {"devices": "0-3", "ep": 2, "offload": True}}
    resumed, uninterrupted = train(job, calls, resume=train(job, calls, steps=1)), train(job, calls)
    states = [saved_state(run / "checkpoints/step-000003") for run in (resumed, uninterrupted)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def walk(pool, job, folder, *legs):
    """Each leg is a plan's calls and its steps, and hands its state to the next. Returns the record of each step."""
    records, saved, buffer = [], None, None
    for calls, steps in legs:
        plan = realplan.load_plan({"job": job, "calls": calls})
        prepared = prepare(plan, folder)
        buffer = buffer or RolloutBuffer(plan.job, prepared.rows, [])
        arguments = prepared, TimeLimits(plan, HangTimeouts()), buffer, records.append, saved

        def work(workers, arguments=arguments, steps=steps):
            controller = Controller(workers, *arguments)
            with controller.opened():
                for step in steps:
                    controller.start_step(step)
                if steps is not legs[-1][1]:
                    controller.run(Phase("handover", steps[-1]))
            return Saved(steps[-1], None, tuple(controller.open_records()))

        saved = pool(work)
    return [record for record in records if record.phase.part == "body"]


@pytest.mark.slow
def test_state_passes_to_another_plan_through_host_memory(job, pool, whole, tmp_path):
    last = walk(pool, job, tmp_path, (PLANS["overlapping meshes"], [1]), (PLANS["offload of shared copies"], [2, 3]))[
        -1
    ]
    expected = tiny.read_lines(whole / "metrics.jsonl")[-1]
    for name in ("actor/grad_norm", "critic/grad_norm"):
        assert last.metrics[name] == pytest.approx(expected[name], rel=1e-4)
    assert not list(tmp_path.iterdir())


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


DAMAGE = {
    "bytes of": lambda folder: (folder / "actor-00000-000.safetensors").write_bytes(b"short"),
    "safetensors does not match its checksum": lambda folder: flip_last_byte(folder / "critic-00000-000.safetensors"),
    "is missing": lambda folder: (folder / "critic-00000-000.safetensors").unlink(),
    "manifest.json does not match": lambda folder: (folder / "manifest.json").write_text(
        json.dumps(json.loads((folder / "manifest.json").read_text()) | {"step": 2})
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(job, train, whole, copy, caplog, words):
    DAMAGE[words](copy / "checkpoints/step-000003")
    with (copy / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 4, "sam')
    train(job, ONE_DEVICE, resume=copy)
    assert words in caplog.text
    assert checkpoints(copy) == ["damaged-step-000003", "step-000002", "step-000003"]
    assert responses(copy) == responses(whole)
    assert [line["step"] for line in tiny.read_lines(copy / "metrics.jsonl")] == [1, 2, 3]
    torch.testing.assert_close(weights(copy / "actor"), weights(whole / "actor"), rtol=0, atol=0)


def test_a_run_whose_checkpoints_are_all_damaged_is_left_alone(job, train, copy):
    for name in checkpoints(copy):
        (copy / "checkpoints" / name / "manifest.json").write_text("{")
    with pytest.raises(realplan.InputError, match="every checkpoint is damaged"):
        train(job, ONE_DEVICE, resume=copy)
    assert len(tiny.read_lines(copy / "metrics.jsonl")) == 3


@pytest.mark.slow
def test_a_disk_that_fills_up_leaves_the_last_checkpoint_whole(job, train, whole, monkeypatch):
    run = train(job, ONE_DEVICE, steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(realplan.RunError, match=r"a checkpoint needs .* GiB"):
            train(job, ONE_DEVICE, resume=run)
    assert checkpoints(run) == ["step-000001"]
    assert_same_run(train(job, ONE_DEVICE, resume=run), whole)


def test_without_a_checkpoint_a_run_starts_again_and_keeps_the_earlier_actor(job, train, whole, copy):
    shutil.rmtree(copy / "checkpoints")
    assert_same_run(train(job, ONE_DEVICE, resume=copy), whole)
    assert (copy / "actor-1/config.json").exists()


def test_a_finished_run_is_done_until_it_gets_more_steps(job, train, copy, caplog):
    before = (copy / "metrics.jsonl").read_text()
    assert (train(job, PLANS["dp"], resume=copy) / "metrics.jsonl").read_text() == before
    train(with_training(job, steps=4, keep_checkpoints=1), ONE_DEVICE, resume=copy)
    assert "training.steps was 3 and is now 4" in caplog.text
    assert checkpoints(copy) == ["step-000004"]


def test_another_job_or_a_second_run_is_refused_before_any_worker_starts(inputs, job, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalWorkers, "__enter__", lambda _: pytest.fail("a worker was started"))
    retrained = str(tiny.save_model(tmp_path / "retrained", seed=9, tie_word_embeddings=False))
    fewer = tiny.write_lines(tmp_path / "fewer.jsonl", tiny.read_lines(inputs / "prompts.jsonl")[1:])
    changes = {
        "batch.prompts was 7 and is now 8": {"batch": {"prompts": 8, "minibatches": 2}},
        "algorithm.gamma was 0.98 and is now 1": {"algorithm": job["algorithm"] | {"gamma": 1}},
        "training.seed was 3 and is now 4": with_training(job, seed=4),
        "models.actor.shape.tied_embeddings was True": {"models": job["models"] | {"actor": retrained}},
        "models.reference.weights was": {"models": job["models"] | {"reference": retrained}},
        "data.sha256 was": {"data": str(fewer)},
    }
    for difference, change in changes.items():
        with pytest.raises(realplan.InputError, match=difference):
            realplan.run({"job": job | change, "calls": ONE_DEVICE}, out=copy, resume=True)
    first = RunFolder(copy, resumes=True)
    first.claim()
    with pytest.raises(realplan.InputError, match=r"is in use by process \d+"):
        realplan.run({"job": job, "calls": ONE_DEVICE}, out=copy, resume=True)
    first.release()
