"""The reported bound against plans with options that the search never tries, priced by the simulator."""

import math
from contextlib import suppress

import numpy as np
import pytest

import realplan
from realplan import load_job
from realplan.planner import rules
from realplan.planner.cost.calls.option_costs import price_options
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import reserved_bytes
from realplan.planner.search.space.candidates import LEAST_CP_TOKENS, Pricing, layout_batches, usual_degrees
from realplan.planner.search.space.floors import floors_of
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.placement import balanced_stages
from tests.planner.search.random_jobs import improved_by_hand, random_job, random_options

GRPO, LEVERS, TURNS = {"name": "grpo", "kl_coef": 0}, "grpo with levers", "grpo with turns"
LONG = {"prompt": {"mean": 200, "max": 500}, "response": {"mean": 1000, "max": 3000}}
# The KV cache limits generation here, and a few more GiB of it save a wave.
SHORT_OF_CACHE = {
    "algorithm": GRPO,
    "models": {"actor": "qwen3-30b-a3b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "nodes": 2, "devices_per_node": 8},
    "batch": {"prompts": 128, "samples_per_prompt": 16, "minibatches": 8},
    "lengths": {"prompt": {"mean": 400, "max": 2048}, "response": {"mean": 8000, "max": 24_000}},
}


def test_floors_of_a_case_worked_by_hand():
    """The choice of 3 bytes is beaten, that of 4 is all but as fast as that of 5, and that of 9 does not fit."""
    time_s, working = np.array([[5.0, 1.0, 8.0, 7.0, 5.0001]]), np.array([[5.0, 9.0, 3.0, 2.0, 4.0]])
    assert floors_of(time_s, working, np.array([[6.0]]), None).options.tolist() == [(5.0, 4.0), (7.0, 2.0)]
    assert floors_of(time_s, working, np.array([[1.0]]), None).options.tolist() == [(7.0, 2.0)]


def slack_of_floors(job, engines, rng, draw=random_options, verb=None):
    """Yields, for random layouts and options that fit, the time over that of the best floor that is no larger."""
    costs = CostModel(job)
    for call in (call for call in job.dataflow.calls if verb in (None, call.verb)):
        batches = list(layout_batches(costs, call, usual_degrees(job, call, engines[call.verb == "generate"])))
        for layouts in (batches[index] for index in rng.integers(len(batches), size=3)):
            pricing = Pricing(costs)
            rows, (floors,) = pricing.price(layouts, call, CallEntry()), pricing.floors
            for _ in range(8):
                keys = draw(job, call, layouts.tp, layouts.stage_layers, rng)
                prices = price_options(layouts, call, CallEntry(**keys))
                for row, time_s, working in zip(rows, prices.time_s[:, 0], prices.working_bytes[:, 0], strict=True):
                    held = row["weights"] + row["gradients"] + row["optimizer"]
                    if rules.fits(held + working, row["overhead"] + reserved_bytes(costs), costs.memory_bytes):
                        own = floors.options[row["first_floor"] : row["end_floor"]]
                        yield time_s / own["time_s"][own["working"] <= working * (1 + 1e-9)].min()


@pytest.mark.parametrize("engines", [("megatron", "megatron"), ("fsdp", "vllm")], ids=" ".join)
def test_every_option_that_fits_has_a_floor_under_it(engines):
    rng = np.random.default_rng(0)
    jobs = [random_job(seed, ("ppo", "dpo", GRPO, "long ppo")[seed % 4]) for seed in range(12)]
    jobs += [random_job(seed, "grpo with lora") for seed in range(2)]
    slack = np.array([each for job in (*jobs, load_job(SHORT_OF_CACHE)) for each in slack_of_floors(job, engines, rng)])
    assert len(slack) > 500
    assert slack.min() >= 1 - 1e-9
    assert np.mean(slack < 1.005) > 0.15, "the floors come near enough for an error in them to show"


@pytest.mark.parametrize("engine", ["megatron", "vllm"])
def test_drafts_and_carried_responses_have_floors_under_them(engine):
    rng = np.random.default_rng(0)
    jobs = [random_job(seed, LEVERS) for seed in range(16)]
    for changes in ({"speculation.acceptance": 0.7}, {"training.partial_rollout_tokens": 4096}):
        jobs.append(load_job(SHORT_OF_CACHE, changes))

    def draw(*arguments):
        """Leaves the prefill open half of the time, since a small one is far above any floor."""
        keys = random_options(*arguments)
        return keys if rng.random() < 0.5 else {key: keys[key] for key in keys if not key.startswith("micro_batch")}

    slack = np.array([each for job in jobs for each in slack_of_floors(job, ("", engine), rng, draw, "generate")])
    assert len(slack) > 500
    assert slack.min() >= 1 - 1e-9
    assert np.mean(slack < 1.02) > 0.05, "the floors come near enough for an error in them to show"


@pytest.mark.parametrize("engine", ["megatron", "vllm"])
@pytest.mark.slow
def test_agents_have_floors_under_them(engine):
    rng, jobs = np.random.default_rng(0), [random_job(seed, TURNS) for seed in range(16)]
    for time_s, acceptance in ((0, None), (5, 0.7), (100, None)):
        changes = {"environment": {"time_per_turn_s": time_s}, "speculation.acceptance": acceptance}
        jobs.append(load_job(SHORT_OF_CACHE, changes | {"lengths.turns": 10, "lengths.observation": 400}))
    slack = np.array([each for job in jobs for each in slack_of_floors(job, ("", engine), rng, verb="generate")])
    assert len(slack) > 500
    assert slack.min() >= 1 - 1e-9
    assert np.mean(slack < 1.02) > 0.05, "the floors come near enough for an error in them to show"


def test_an_fp8_rollout_has_floors_under_it():
    jobs, rng = (random_job(seed, "grpo in fp8") for seed in range(6)), np.random.default_rng(0)
    slack = np.array([each for job in jobs for each in slack_of_floors(job, ("fsdp", "vllm"), rng, verb="generate")])
    assert len(slack) > 50
    assert slack.min() >= 1 - 1e-9


def written_by_hand(job, rng):
    """Returns a plan's calls, drawn without the search's own code."""
    node, calls = job.cluster.devices_per_node, {}
    meshes = [range(first, first + size) for size in (1, 2) for first in range(0, job.cluster.devices, size)]
    meshes += [range(node * nodes) for nodes in range(1, job.cluster.nodes + 1)] * len(meshes)
    for call in job.dataflow.calls:
        mesh, tp, pp = meshes[rng.integers(len(meshes))], *rng.choice([1, 1, 2], size=2).tolist()
        tp, pp = (1, 1) if len(mesh) % (tp * pp) else (tp, pp)
        offloads = ([], ["gradients"], ["gradients", "optimizer"], True) if call.verb == "train" else (False, True)
        calls[call.name] = {"devices": mesh, "tp": tp, "pp": pp, "offload": offloads[rng.integers(len(offloads))]}
        if call.verb != "generate" and job.lengths.longest > 2 * LEAST_CP_TOKENS and len(mesh) % (2 * tp * pp) == 0:
            calls[call.name]["cp"] = int(rng.choice([1, 2, 2]))
        calls[call.name] |= random_options(job, call, tp, balanced_stages(job, call.model, pp), rng)
    return calls


@pytest.mark.parametrize(
    "algorithm",
    ["ppo", "dpo", GRPO, "stale remax", LEVERS, "long ppo", "grpo with lora", TURNS],
    ids=["ppo", "dpo", "grpo", "stale", "levers", "long", "lora", "turns"],
)
@pytest.mark.slow
def test_no_plan_written_by_hand_passes_the_bound(algorithm):
    checked = beat_the_search = 0
    for seed in range(12 if algorithm == TURNS else 8):  # Fewer of an agent's random plans fit.
        rng, changes = np.random.default_rng(seed), {"cluster.memory_margin": seed % 2 / 10}
        if algorithm == "long ppo":
            job = random_job(seed, algorithm, node=4)
        else:
            job, changes["batch.prompts"] = random_job(seed, algorithm, lengths=LONG), 1024
        job = load_job({"job": job, "calls": {}}, changes)
        with suppress(realplan.DoesNotFitError):
            searched = realplan.search(job, proposals=50_000)
            drawn = [realplan.load_plan({"job": job, "calls": written_by_hand(job, rng)}) for _ in range(10)]
            plans = [*(plan for plan in drawn if plan.predict().fits), *improved_by_hand(searched, rng, tries=30)]
            best_s = min((plan.predict().step_s for plan in plans), default=math.inf)
            assert searched.search.lower_bound_s <= best_s * (1 + 1e-9)
            checked += len(plans)
            beat_the_search += best_s < searched.predict().step_s * (1 - 1e-6)
    assert checked >= 100
    assert beat_the_search, "some of these plans are faster than any that the search can reach"


@pytest.mark.slow
def test_no_kv_budget_passes_the_bound_and_none_gains_much_on_the_search():
    gains = []
    for memory_gib in (70, 73, 76, 79):
        job = load_job(SHORT_OF_CACHE, [f"cluster.memory_gib={memory_gib}", "cluster.memory_margin=0"])
        searched = realplan.search(job, proposals=50_000)
        budgets = searched.calls["actor_generate"].options.kv_cache_gib * np.linspace(1, 1.2, 40)
        predictions = [searched.with_call("actor_generate", kv_cache_gib=gib).predict() for gib in budgets.tolist()]
        assert not predictions[-1].fits
        fastest_s = min(each.step_s for each in predictions if each.fits)
        assert searched.search.lower_bound_s <= fastest_s
        gains.append(searched.predict().step_s / fastest_s - 1)
    assert 0 < max(gains) < 0.03


def test_single_sequences_in_a_deep_pipeline_beat_the_search_but_not_its_bound():
    pins = {"actor_train": {"devices": "0-15", "pp": 8}}
    job = SHORT_OF_CACHE | {"models": SHORT_OF_CACHE["models"] | {"actor": "qwen2.5-7b"}, "pin": pins}
    job["batch"] = {"prompts": 16, "samples_per_prompt": 8, "minibatches": 8}
    searched = realplan.search(job, proposals=50_000)
    by_hand = searched.with_call("actor_train", micro_batch_sequences=1).predict()
    assert by_hand.fits
    assert searched.search.lower_bound_s <= by_hand.step_s < 0.99 * searched.predict().step_s


def test_a_framework_has_no_plan_under_its_bound():
    job = SHORT_OF_CACHE | {"models": SHORT_OF_CACHE["models"] | {"actor": "qwen2.5-7b"}}
    job["cluster"] = {"device": "h100", "devices_per_node": 4}
    searched = realplan.search(job, framework="verl", proposals=5)
    times_s = [plan.predict().step_s for plan in improved_by_hand(searched, np.random.default_rng(0), tries=60)]
    assert 0.8 * min(times_s) < searched.search.lower_bound_s <= min(times_s)


def test_the_report_claims_nothing_of_a_budget_that_is_pinned():
    job = SHORT_OF_CACHE | {"pin": {"actor_generate": {"kv_cache_gib": 4}}}
    pinned, free = (realplan.search(each, proposals=5000) for each in (job, SHORT_OF_CACHE))
    by_hand = pinned.with_call("actor_generate", kv_cache_gib=8).predict()
    assert by_hand.fits
    assert by_hand.step_s < pinned.search.lower_bound_s
    assert "KV budgets that are not pinned" in " ".join(repr(pinned).split())
    assert "pinned" not in repr(free)


def test_responses_of_one_token_have_a_bound_though_they_are_never_decoded():
    job = {
        "algorithm": "grpo",
        "models": {"actor": "qwen2.5-1.5b", "reward": "reward.py:score"},
        "cluster": {"device": "h100", "devices_per_node": 4},
        "batch": {"prompts": 48, "samples_per_prompt": 4},
        "lengths": {"prompt": 128, "response": 1},
    }
    plan = realplan.search(job, proposals=2000)
    assert 0 < plan.search.lower_bound_s <= plan.predict().step_s
