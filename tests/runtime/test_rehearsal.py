"""Rehearsals: against a real run's memory, against the prediction, and with faults planted in the runtime."""

import json
import subprocess
import sys

import pytest

import realplan
from benchmarks import runtime_memory
from realplan import cli
from realplan.planner.cost.hardware import kernel_counts
from realplan.planner.report.rehearsal import Rehearsal
from realplan.runtime.rehearsal import rehearsing
from realplan.runtime.rehearsal.replay import PostedBatch, RecordedMessage, replay
from tests import tiny

pytest.importorskip("triton", reason="Triton exists only for Linux")

SHAPE = {"num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"model_type": "qwen3", "head_dim": 128, "intermediate_size": 4096, "vocab_size": 32_000}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
JOB = {
    "algorithm": "grpo",
    "models": {"actor": SHAPE, "reward": "absent.py:reward"},
    "cluster": {"device": "h100", "devices_per_node": 2},
    "batch": {"prompts": 16, "samples_per_prompt": 4},
    "lengths": {"prompt": 256, "response": 768},
}
STAGED = {"default": {"devices": "0-1", "pp": 2, "micro_batch_tokens": 4096}, "actor_generate": {"devices": "0-1"}}
RECURRENT = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
SPLIT = {"devices": "0-3", "tp": 2, "micro_batch_tokens": 8192}
NEWER_FAMILIES = {
    "gemma3_text": ({"sliding_window": 128, "sliding_window_pattern": 2}, SPLIT | {"tp": 4}),
    "glm4_moe": (EXPERTS, SPLIT | {"ep": 2}),
    "qwen3_5_text": (RECURRENT, SPLIT | {"pp": 2, "recompute": "full"}),
    "qwen3_next": (RECURRENT | EXPERTS, SPLIT | {"ep": 2, "draft_tokens": 3}),
}


@pytest.fixture(autouse=True)
def one_player(monkeypatch):
    """Each further process would take longer to import torch than to play its ranks."""
    monkeypatch.setattr(rehearsing, "_MOST_PLAYERS", 1)


@pytest.mark.slow
def test_the_peak_is_that_of_a_real_run(tmp_path, monkeypatch):
    """The real run is on a CPU, whose allocator is watched through torch's profiler."""
    monkeypatch.setattr(rehearsing, "_MOST_PLAYERS", 2)
    inputs = tiny.save_inputs(tmp_path)
    tiny.write_lines(inputs / "long.jsonl", [{"prompt": "w7 " * 31 + "w8", "completion": " w9" * 95}] * 8)
    actor = tiny.save_model(inputs / "wide", hidden_size=256, head_dim=64, intermediate_size=768)
    job = {"algorithm": "sft", "models": {"actor": str(actor)}, "cluster": {"device": "cpu", "devices_per_node": 2}}
    job |= {"batch": {"prompts": 8}, "lengths": {"prompt": 32, "response": 96}, "data": str(inputs / "long.jsonl")}
    plan = realplan.load_plan({"job": job, "calls": {"default": STAGED["default"] | {"micro_batch_tokens": 256}}})
    measured_gib = runtime_memory.peak_of(runtime_memory.tensor_readings(plan, steps=1)) / 2**30
    assert realplan.rehearse(plan).peak_tensor_gib == pytest.approx(measured_gib, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "calls"),
    [
        ({"training": {"staleness": 1}}, STAGED | {"actor_generate": {"devices": 2}}),
        (
            {"models": JOB["models"] | {"actor": SHAPE | EXPERTS}, "sampling": {"top_p": 0.9}},
            {"default": {"devices": "0-3", "tp": 2, "ep": 2, "offload": True, "micro_batch_tokens": 8192}},
        ),
        ({"algorithm": "dapo", "training": {"partial_rollout_tokens": 256}}, STAGED),
        (
            {"environment": "absent.py:Game", "batch": {"prompts": 2, "samples_per_prompt": 32}},
            STAGED | {"actor_generate": {"devices": "0-3", "tp": 2, "micro_batch_tokens": 4096}},
        ),
        ({"lengths": {"prompt": 256, "response": 8191}}, {"default": {"devices": "0-3", "cp": 4}}),
        ({"training": {"lora": {"rank": 32}}}, STAGED),
        (
            {
                "models": JOB["models"] | {"actor": SHAPE | EXPERTS | {"model_type": "glm4_moe"}},
                "training": {"lora": {"rank": 32}},
            },
            {"default": SPLIT | {"ep": 2, "sequence_parallel": True}},
        ),
        *(
            ({"models": JOB["models"] | {"actor": SHAPE | keys | {"model_type": family}}}, {"default": call})
            for family, (keys, call) in NEWER_FAMILIES.items()
        ),
    ],
    ids=[
        "stages beside a stale generator",
        "experts",
        "a queue of groups",
        "turns",
        "cp",
        "lora",
        "lora beside experts",
        *NEWER_FAMILIES,
    ],
)
@pytest.mark.slow_except("stages .*")
def test_no_call_exceeds_its_prediction(changes, calls):
    job = JOB | changes | {"cluster": {"device": "h100", "devices_per_node": 4}}
    found = realplan.rehearse(realplan.load_plan({"job": job, "calls": calls})).to_dict()
    assert found["fits"]
    assert found["messages"] > 10
    assert 0.85 < found["peak_tensor_gib"] / found["predicted_peak_tensor_gib"] <= 1
    for label, call in found["calls"].items():
        assert call["peak_tensor_gib"] <= call["predicted_peak_tensor_gib"], label


@pytest.mark.slow
def test_fused_trainers_with_cp_keep_one_order_of_messages():
    split = {"devices": "0-3", "cp": 2, "pp": 2, "micro_batch_tokens": 8192}
    job = JOB | {"algorithm": "ppo", "cluster": {"device": "h100", "devices_per_node": 4}}
    calls = {"default": split, "critic_train": split | {"fuse_with": "actor_train"}}
    found = realplan.rehearse(realplan.load_plan({"job": job, "calls": calls})).to_dict()
    assert found["ranks"] == [0, 1, 2, 3]
    assert found["messages"] > 100
    assert found["peak_tensor_gib"] <= found["predicted_peak_tensor_gib"]


@pytest.mark.parametrize(
    "changes", [{"cluster": {"device": "cpu", "devices_per_node": 1}}, {"training": {"dtype": "fp32"}}], ids=str
)
@pytest.mark.slow
def test_plain_attention_holds_no_scores(changes):
    """Those of one sequence would take 8 GiB."""
    job = JOB | {"algorithm": "sft", "batch": {"prompts": 1}, "lengths": {"prompt": 8192, "response": 8192}} | changes
    found = realplan.rehearse(realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}}))
    assert 0.85 < found.peak_tensor_gib / found.predicted_peak_tensor_gib <= 1


@pytest.mark.slow
def test_plain_decoding_is_rehearsed_within_its_prediction():
    job = JOB | {"cluster": {"device": "cpu", "devices_per_node": 1}}
    found = realplan.rehearse(realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}}))
    assert 0.85 < found.peak_tensor_gib / found.predicted_peak_tensor_gib <= 1


@pytest.mark.parametrize(("tensor_gib", "verdict"), [(40, "It fits"), (90, "It does not fit")])
def test_a_prediction_that_is_too_low_is_named(tensor_gib, verdict):
    plan = realplan.load_plan({"job": JOB, "calls": STAGED})
    peaks = {0: dict.fromkeys(plan.program.runs, tensor_gib * 2**30)}
    text = " ".join(str(Rehearsal(plan.predict(), peaks, [0.0], messages=0)).split())
    assert verdict in text
    assert "too low" in text


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(*arguments, **changes):
        (tmp_path / "plan.yaml").write_text(json.dumps({"job": JOB | changes, "calls": STAGED}))
        monkeypatch.setattr(sys, "argv", ["realplan", "rehearse", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.slow
def test_a_plan_that_does_not_fit_is_rehearsed_all_the_same(command):
    status, out, _ = command("--json", "--set", "cluster.memory_gib=2")
    found = json.loads(out)
    assert (status, found["fits"], found["ranks"]) == (3, False, [0, 1])
    assert 0 < found["peak_tensor_gib"] < found["peak_memory_gib"]


def test_a_family_that_does_not_run_is_refused(command):
    status, _, err = command(models=JOB["models"] | {"actor": "gemma-2-2b"})
    assert status == 2
    assert "can be planned but not run or rehearsed" in err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("leak", "device 0 leaks: each step leaves 4,000 more bytes"),
        ("swapped_micro_batches", "messages would be mixed up"),
        ("both_send_first", "would hang"),
        ("wrong_shape", "device 0 failed in 'run reference_infer"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_caught(command, monkeypatch, fault, message):
    monkeypatch.setattr(rehearsing, "PLAYER_MODULE", "tests.runtime.planted_faults")
    monkeypatch.setenv("PLANTED_FAULT", fault)
    status, _, err = command()
    assert status == 1
    assert message in " ".join(err.split())


def together(group, ranks, content="sum"):
    return PostedBatch("call", (RecordedMessage(group, ranks, False, content),))


def transfers(*pairs):
    return PostedBatch("move", tuple(RecordedMessage("all", pair, True, "8 x int32") for pair in pairs))


FIRST_USE = together("all", (0, 1, 2))


def test_sends_that_are_posted_with_their_receives_pass():
    assert replay({rank: [FIRST_USE, transfers((0, 1), (1, 0))] for rank in (0, 1)}) == 3


def test_nobody_waits_for_a_rank_that_was_not_played():
    assert replay({0: [FIRST_USE, transfers((2, 0)), transfers((0, 1))], 1: [FIRST_USE, transfers((0, 1))]}) == 2


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([together("a", (0, 1)), together("b", (0, 1))], [together("b", (0, 1)), together("a", (0, 1))], "would hang"),
        ([together("a", (0, 1), "sum of 4")], [together("a", (0, 1), "sum of 5")], "mixed up"),
        ([FIRST_USE, transfers((0, 1))], [FIRST_USE], "device 0, in 'move', sends 8 x int32 to device 1"),
        ([transfers((0, 1))], [transfers((0, 1))], "first operation needs all its members"),
    ],
    ids=["groups in another order", "other sizes", "a send that nobody receives", "a send opens a group"],
)
def test_what_nccl_cannot_do_is_refused(first, second, message):
    with pytest.raises(realplan.RunError, match=message):
        replay({0: first, 1: second})


@pytest.mark.slow
def test_the_cost_model_has_the_counts_of_the_kernels():
    benchmark = subprocess.run([sys.executable, "-m", "benchmarks.kernel_counts", "--json"], capture_output=True)
    assert benchmark.returncode == 0, benchmark.stderr
    found = json.loads(benchmark.stdout)
    layers = {"dense": ("full", "gated"), "expert": ("full", "experts"), "recurrent": ("gated_delta", "gated")}
    for name, (mixer, mlp) in layers.items():
        kernels = kernel_counts.MIXER_KERNELS[mixer] + kernel_counts.MLP_KERNELS[mlp]
        assert found[f"{name}_layer_kernels"] == kernels + 2, "with two norms"
    passes = [found[f"{name}_bytes"] / 2 for name in ("sampling", "logprobs_forward", "logprobs_backward")]
    expected = (
        kernel_counts.SAMPLING_PASSES,
        kernel_counts.LOGPROBS_FORWARD_PASSES,
        kernel_counts.LOGPROBS_BACKWARD_PASSES,
    )
    assert passes == pytest.approx(expected, rel=0.02)
