import pytest

import realplan
from realplan import load_plan
from realplan.planner.program.instructions import Free, Move, Offload, Reload, Run, StartReallocation
from tests.planner.spec import samples

GRPO = samples.job(algorithm={"name": "grpo", "kl_coef": 0}, batch={"prompts": 8, "samples_per_prompt": 2})


def body(calls, job=None, order=None):
    return load_plan(samples.plan(calls, job=job or samples.job(), order=order)).program.body


def kinds(instructions, *wanted):
    return [type(item) for item in instructions if isinstance(item, wanted)]


def test_calls_with_one_layout_share_their_weights():
    assert not kinds(body({}), StartReallocation, Free, Offload, Reload)


def test_another_layout_is_filled_from_the_trainer_and_freed_after_its_call():
    instructions = body({"actor_generate": {"devices": "0-7", "tp": 2}}, GRPO)
    assert kinds(instructions, StartReallocation, Run, Free) == [StartReallocation, Run, Free, Run, Run]
    assert (instructions[0].source.layout.tp, instructions[0].target.layout.tp) == (1, 2)


def test_only_the_weights_of_an_offloaded_trainer_come_back_for_generation():
    instructions = body({"actor_train": {"devices": "0-7", "offload": True}}, GRPO)
    assert [item.parts for item in instructions if isinstance(item, Reload)] == [
        ("weights",),
        ("gradients", "optimizer"),
    ]


def test_frozen_weights_are_not_written_back():
    instructions = body({"default": {"devices": "0-7", "offload": True}})
    written = {item.copy.model: item.write_back for item in instructions if isinstance(item, Offload)}
    assert written == {"actor": True, "critic": True, "reference": False, "reward": False}


def test_calls_on_disjoint_meshes_get_their_inputs_before_either_starts():
    instructions = body({"reward_infer": {"devices": "0-3"}, "reference_infer": {"devices": "4-7"}})
    moves = {item.consumer.name: at for at, item in reversed(list(enumerate(instructions))) if isinstance(item, Move)}
    runs = {item.call.name: at for at, item in enumerate(instructions) if isinstance(item, Run)}
    assert max(moves["reward_infer"], moves["reference_infer"]) < min(runs["reward_infer"], runs["reference_infer"])


def test_runs_follow_the_order_of_the_plan():
    order = ["actor_generate", "critic_infer", "reference_infer", "reward_infer", "critic_train", "actor_train"]
    assert [item.call.name for item in body({}, order=order) if isinstance(item, Run)] == order


def body_of(calls, **changes):
    job = {
        "algorithm": "ppo",
        "models": {"actor": "qwen3-0.6b"},
        "cluster": {"device": "h100", "devices_per_node": 4},
        "batch": {"prompts": 64},
        "lengths": {"prompt": 128, "response": 128},
    }
    plan = realplan.load_plan({"job": job | changes, "calls": calls})
    return plan, [str(instruction) for instruction in plan.program.body]


@pytest.mark.parametrize(
    ("reference", "overlaps"),
    [({"devices": "0-3"}, True), ({"devices": "0-3", "tp": 2}, False), ({"devices": "0-1"}, False)],
)
def test_a_reallocation_goes_on_beside_a_call_that_uses_no_group(reference, overlaps):
    calls = {"default": {"devices": "0-3"}, "reference_infer": reference, "critic_train": {"devices": "0-3", "pp": 2}}
    plan, body = body_of(calls)
    start = next(index for index, line in enumerate(body) if line.startswith("start reallocating critic"))
    assert body[start + 1].startswith("run reference_infer") == overlaps
    predicted = plan.predict()
    waited_s = sum(e.end_s - e.start_s for e in predicted.timeline if "Reallocation" in type(e.instruction).__name__)
    assert waited_s < predicted.reallocation_s / 2 if overlaps else waited_s == pytest.approx(predicted.reallocation_s)


def test_loading_needs_no_more_memory_than_a_step():
    """The actor's weights are away while the reference runs, so they must be while it loads."""
    tiny = {"devices": "0-3", "micro_batch_sequences": 1}
    calls = {
        "default": tiny | {"offload": True},
        "actor_generate": tiny | {"pp": 4, "offload": True},
        "actor_train": tiny | {"pp": 4, "offload": ["gradients", "optimizer"]},
    }
    models = {"actor": "qwen3-0.6b", "reference": "qwen3-8b"}
    predicted = body_of(calls, models=models)[0].predict()
    assert predicted.peak_memory_gib == max(call.peak_memory_gib for call in predicted.calls.values())


def test_stale_generation_runs_beside_training():
    calls = {"default": {"devices": "2-3"}, "actor_generate": {"devices": "0-1"}}
    plan, body = body_of(calls, training={"staleness": 2})
    assert [run.ahead for run in plan.program.prologue if hasattr(run, "options")] == [0, 1]
    assert {run.call.name: run.ahead for run in plan.program.runs if run.ahead} == {"actor_generate": 2}
    assert "move recomputed_logprobs from actor_infer to actor_train" in body
    predicted = plan.predict()
    generation_s, *others_s = (call.time_s for call in predicted.calls.values())
    assert predicted.step_s == pytest.approx(max(generation_s, sum(others_s)) + predicted.reallocation_s, rel=0.01)


def test_staleness_needs_generation_and_training():
    with pytest.raises(realplan.InputError, match=r"training\.staleness: applies only where"):
        body_of({"default": {"devices": 0}}, algorithm="dpo", training={"staleness": 1})
