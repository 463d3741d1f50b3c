"""What a diagnosis says of a run whose times are multiples of the predicted ones."""

import pytest

from tests.planner.diagnosis import logs
from tests.planner.diagnosis.logs import LENGTHS, TIMES_S, A, verl_dump, verl_steps

pytestmark = pytest.mark.usefixtures("without_changes")


@pytest.fixture
def findings(diagnosed):
    """Diagnose a run whose stages take these multiples of their prediction, and these further shares of its step."""

    def run(config=(), metrics=LENGTHS, shares=(), **factors):
        stages = diagnosed(verl_dump(config) + verl_steps(3, metrics)).stages
        times_s = {stage: factors.get(stage, 1) * stages[stage]["predicted_s"] for stage in TIMES_S}
        times_s |= {name: share * sum(times_s.values()) for name, share in dict(shares).items()}
        return "\n".join(diagnosed(verl_dump(config) + verl_steps(3, metrics, **times_s)).findings)

    return run


def test_the_first_finding_says_where_the_time_goes(diagnosed):
    assert diagnosed(verl_dump() + verl_steps()).findings[0] == (
        "Of a step's 90.0 s, 44% goes to generation, 33% to the actor's update, 10% to the reference "
        "and 9% to the old log-probabilities."
    )


def test_a_run_that_takes_what_is_predicted_has_no_stage_out_of_line(findings):
    assert "than predicted" not in findings()


def test_slow_stages_are_named_with_the_costliest_first(findings):
    text = findings(gen=3, update_actor=30)
    assert 0 < text.index("the actor's update, at 30.0 times") < text.index("generation, at 3.0 times")


def test_a_fast_stage_casts_doubt_on_what_was_priced(findings):
    assert "Faster than predicted: the actor's update, at 20% of the prediction. Check" in findings(update_actor=0.2)


TAIL = LENGTHS | {"response_length/mean": 150, "response_length/max": 2048, "response_length/clip_ratio": 0.004}
CAUSES = {
    "tail": ({"metrics": TAIL}, "the longest response has 2,048 tokens against a mean of 150, and 0.4% run to the cap"),
    "cut off": ({"metrics": LENGTHS | {"response_length/clip_ratio": 0.3}}, "30% of the responses are cut off"),
    "eager": ({"config": {f"{A}.rollout.enforce_eager": True}}, "without CUDA graphs"),
    "small cache": ({"config": {f"{A}.rollout.gpu_memory_utilization": 0.14}}, "The KV cache is too small"),
    "filtering": ({"gen": 3, "metrics": LENGTHS | {"train/num_gen_batches": 3}}, "generate 3 batches a step"),
    "tools": ({"metrics": LENGTHS | {"timing_s/agent_loop/slowest/tool_calls": 99}}, "spends 99.0 s on its tools"),
    "reference": ({"ref": 9}, "longer than the actor's pass over the same tokens"),
    "small micro-batch": (
        {"config": {f"{A}.actor.ppo_micro_batch_size_per_gpu": 1}, "update_actor": 2},
        "A micro-batch has only about 1,00",
    ),
    "reward": ({"shares": {"reward": 1}}, "The GPUs wait for the reward"),
    "sync": ({"shares": {"update_weights": 1}}, "Moving weights takes"),
    "untimed": ({"shares": {"step": 2}}, "50% of the step. Loading data"),
    "memory": (
        {"config": {f"{A}.actor.ppo_micro_batch_size_per_gpu": 64, f"{A}.model.path": "Qwen3-32B"}},
        "It ran, b",
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_is_named_in_a_run_that_has_it(findings, cause):
    run, words = CAUSES[cause]
    assert words in findings(**run)


def test_no_cause_is_named_in_a_run_that_has_none(findings):
    text = findings(shares={"update_weights": 0.01})
    assert [cause for cause, (_, words) in CAUSES.items() if words in text] == []


def test_an_actor_that_is_its_own_reference_has_both_stages(diagnosed, findings):
    lora = {f"{A}.model.lora_rank": 32}
    whole, adapted = (diagnosed(verl_dump(config) + verl_steps()).stages for config in ({}, lora))
    assert adapted["ref"]["predicted_s"] < adapted["old_log_prob"]["predicted_s"]
    assert adapted["update_weights"]["predicted_s"] < whole["update_weights"]["predicted_s"]
    assert "Compare their micro-batches" in findings(lora, ref=9)


def test_restarts_and_a_last_error_are_told(diagnosed):
    again = verl_dump({f"{A}.rollout.n": 8}) + verl_steps()
    text = f"{verl_dump()}{verl_steps()}KeyError: 'old'\n{again}RuntimeError: NCCL timed out\n"
    assert diagnosed(text).findings[-3:] == [
        "After its last step the log has an error: RuntimeError: NCCL timed out",
        "The run restarted once. Of a step that it repeated, the later one counts.",
        f"A restart changed {A}.rollout.n, so the steps before it are left out.",
    ]


@pytest.mark.parametrize(("wait_s", "words"), [(0.01, "hardly waits"), (10.5, "rollouts: 10.5 s, 50% of the step")])
def test_an_asynchronous_trainer_times_only_its_wait(diagnosed, wait_s, words):
    diagnosis = diagnosed(logs.AREAL + logs.areal_steps(rollout_s=wait_s))
    assert diagnosis.to_dict()["gen_is_wait"]
    assert words in "\n".join(diagnosis.findings)
    assert "than predicted: the wait" not in "\n".join(diagnosis.findings)
