"""Learning from runs with drafts, dropped groups or carried responses, written here by hand but for one."""

import json

import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.rollout_figures import RolloutFigures
from realplan.planner.report.measured import read_run
from realplan.planner.report.profiles import profile_summary
from tests import tiny
from tests.planner.report.test_show import show
from tests.profiler.test_from_run import JOB
from tests.runtime.test_queued_runs import queued_job

CALLS = {"default": {"devices": "0-7", "tp": 2, "micro_batch_tokens": 8192}}
LONG_TAILED = JOB | {"lengths": {"prompt": 100, "response": {"median": 300, "p99": 3000, "max": 4096}}}
FILTERED = LONG_TAILED | {"algorithm": {"name": "grpo", "kl_coef": 0, "dynamic_sampling": {"kept_share": 0.8}}}
PARTIAL = LONG_TAILED | {"training": {"partial_rollout_tokens": 1024}}
DRAFTING = LONG_TAILED | {"speculation": {"acceptance": 0.3}}


def step(rounds_s=(3,), tokens=300, train_s=5, **metrics):
    return {"rounds_s": rounds_s, "tokens": tokens, "train_s": train_s, "metrics": metrics}


def buffered(started=32, age=0, **keys):
    counts = {"rollout/groups_started": started, "rollout/rounds": len(keys.get("rounds_s", "1"))}
    ages = {"rollout/age/max": age, "rollout/age/mean": age / 4, "rollout/stale_token_share": age / 8}
    return step(**keys, **counts, **ages)


def write_run(folder, job, steps, **generation):
    """In each round, device 1 starts a second before device 0, and waits for it."""
    calls = CALLS | {"actor_generate": CALLS["default"] | generation}
    realplan.load_plan({"job": job, "calls": calls}).save(folder / "plan.yaml")
    events, lines, samples = [], [], []
    for number, each in enumerate(steps, start=1):
        runs = [*(("actor_generate", time_s) for time_s in each["rounds_s"]), ("actor_train", each["train_s"])]
        for place, (name, time_s) in enumerate(runs):
            for device in (0, 1):
                when = {"ts": (1000 * number + 100 * place - device) * 1e6, "dur": (time_s + device) * 1e6}
                events.append({"name": name, "cat": "Run", "tid": device, "args": {"step": number}} | when)
        gen_s = sum(each["rounds_s"])
        timers = {"timing_s/gen": gen_s, "timing_s/update_actor": each["train_s"], "timing_s/step": gen_s + 5}
        lengths = {"prompt_length/mean": 100, "response_length/mean": each["tokens"]}
        lines.append({"step": number, **timers, **lengths, **each["metrics"]})
        samples += [{"step": number, "prompt_tokens": 100, "response_tokens": each["tokens"]}] * 10
    (folder / "trace.json").write_text(json.dumps({"traceEvents": events}))
    tiny.write_lines(folder / "metrics.jsonl", lines)
    tiny.write_lines(folder / "rollouts.jsonl", samples)
    return folder


def drafted(acceptance, tokens, **keys):
    return step(**keys, **{"speculation/acceptance": acceptance, "speculation/drafted_tokens": tokens})


def learn(folder):
    return realplan.profile(from_run=folder, out=folder.parent / "profile.json")


def slowdowns(profile):
    return [slowdown.factor for slowdown in profile.observed.slowdowns]


def test_the_acceptance_is_weighed_by_the_drafts_and_outlives_a_run_without_any(tmp_path):
    profile = learn(write_run(tmp_path / "a", DRAFTING, [drafted(0.9, 100), drafted(0.5, 300), step()], draft_tokens=4))
    assert profile.acceptance == pytest.approx(0.6)
    assert "Acceptance of drafted tokens: 0.60" in profile_summary(profile)
    learn(write_run(tmp_path / "b", LONG_TAILED, [step()] * 2))
    assert Profile.load(tmp_path / "profile.json").acceptance == pytest.approx(0.6)


def test_a_search_chooses_drafts_from_the_acceptance_that_a_run_measured(tmp_path):
    def chosen(acceptance):
        folder = write_run(tmp_path / "run", DRAFTING, [drafted(acceptance, 10)] * 2, draft_tokens=4)
        plan = realplan.search(LONG_TAILED, proposals=200, profile=learn(folder))
        return plan.calls["actor_generate"].options.draft_tokens

    assert chosen(0.0) == 0 < chosen(0.8)


@pytest.mark.parametrize(
    ("job", "truth", "metrics", "generation"),
    [
        (DRAFTING, "speculation.acceptance=0.8", {"speculation/acceptance": 0.8}, {"draft_tokens": 4}),
        (FILTERED, "algorithm.dynamic_sampling.kept_share=0.25", {"rollout/kept_share": 0.25}, {"kv_cache_gib": 20}),
    ],
)
def test_a_share_that_was_guessed_wrongly_does_not_pass_for_a_slow_device(tmp_path, job, truth, metrics, generation):
    steps = [step(**metrics)] * 3
    guessed = learn(write_run(tmp_path / "guessed/run", job, steps, **generation))
    known = learn(write_run(tmp_path / "known/run", realplan.load_job(job, [truth]), steps, **generation))
    assert slowdowns(guessed) == pytest.approx(slowdowns(known), rel=1e-3)
    plan = realplan.load_plan(tmp_path / "guessed/run/plan.yaml", profile=guessed)
    assert plan.predict().calls["actor_generate"].time_s == pytest.approx(3)
    assert "Measured: " in repr(plan)


def test_a_kept_share_serves_only_a_job_that_assumes_what_the_runs_did(tmp_path):
    profile = learn(write_run(tmp_path / "run", FILTERED, [step(**{"rollout/kept_share": 0.25})] * 2))

    def priced(*overrides):
        return CostModel(realplan.load_job(FILTERED, overrides), profile).job.algorithm.dynamic_sampling

    assert priced("cluster.nodes=2").kept_share == 0.25
    assert priced("algorithm.dynamic_sampling.kept_share=0.5").kept_share == 0.5
    assert priced("algorithm.dynamic_sampling=false") is None


def test_a_steps_rounds_add_up_and_rare_further_rounds_count(tmp_path):
    rounds_s = [(9, 9, 9), (3,), (3, 6), (3,)]
    folder = write_run(tmp_path / "run", FILTERED, [buffered(rounds_s=each) for each in rounds_s])
    measured = read_run(folder)
    assert (measured.calls_s["actor_generate"], measured.step_s) == (5, 10)
    for profile in (learn(folder), realplan.diagnose(folder).profile):
        predicted = realplan.load_plan(folder / "plan.yaml", profile=profile).predict()
        assert predicted.calls["actor_generate"].time_s == pytest.approx(5)


def test_the_steps_in_which_long_responses_pile_up_teach_nothing(tmp_path, caplog):
    early = [buffered(age=age, tokens=100, rounds_s=(1,)) for age in range(3)]
    folder = write_run(tmp_path / "run", PARTIAL, [*early, buffered(age=3), buffered(age=2)])
    for profile in (learn(folder), realplan.diagnose(folder).profile):
        assert profile.observed.lengths.response.moment(1) == pytest.approx(300, rel=0.01)
        predicted = realplan.load_plan(folder / "plan.yaml", profile=profile).predict()
        assert predicted.calls["actor_generate"].time_s == pytest.approx(3)
    assert "starting up" not in caplog.text
    learn(write_run(tmp_path / "short", PARTIAL, early))
    assert "still starting up" in caplog.text


def test_show_sets_the_measured_rollouts_beside_the_predicted(tmp_path):
    job = FILTERED | {"training": PARTIAL["training"]}
    steps = [buffered(64, min(age, 1), **{"rollout/kept_share": 0.5}) for age in range(4)]
    folder = write_run(tmp_path / "run", job, steps)
    shown = json.loads(show("--run", folder, "--json"))
    ages = {"stale_token_share": 1 / 8, "mean_age": 1 / 4, "max_age": 1}
    assert shown["measured"]["rollouts"] == {"kept_share": 0.5, "groups_started": 64, "rounds": 1, **ages}
    assert shown["measured"]["rollouts"].keys() < shown["rollouts"].keys()
    words = " ".join(show("--run", folder).split())
    assert "groups kept 80% 50% groups started 40 64" in words
    assert "50% of the groups are kept, against 80% assumed." in " ".join(realplan.diagnose(folder).findings)


def test_diagnose_offers_the_levers_only_where_generation_is_slow(tmp_path):
    def levers(gen_s, train_s):
        steps = [step((gen_s,), train_s=train_s, **{"response_length/max": 4096})] * 2
        return realplan.diagnose(write_run(tmp_path / "run", LONG_TAILED, steps)).levers

    partial, drafts = levers(60, 5)
    assert (*partial["settings"], *drafts["settings"]) == ("training.partial_rollout_tokens", "speculation.acceptance")
    assert "changes learning" in partial["proviso"]
    assert levers(1, 60) == []


@pytest.mark.slow
def test_a_real_run_with_every_lever(inputs, train, tmp_path):
    job = queued_job(inputs, tmp_path, "both", steps=6)
    folder = train(job, {"default": {"devices": "0-1"}, "actor_generate": {"devices": "0-1", "draft_tokens": 3}})
    lines = tiny.read_lines(folder / "metrics.jsonl")
    assert lines[0]["rollout/rounds"] > 1
    for brief, line in zip(tiny.read_lines(folder / "call_times.jsonl"), lines, strict=True):
        assert brief["calls_s"]["actor_generate"] == pytest.approx(line["timing_s/gen"])
    measured = read_run(folder)
    of_agents = {"turns", "observation", "trained_tokens", "wait_s", "longest_wait_s"}
    assert measured.rollouts.figures.keys() == set(RolloutFigures._fields) - of_agents
    (folder / "call_times.jsonl").unlink()
    assert read_run(folder).calls_s == pytest.approx(measured.calls_s, rel=1e-2)
    profile = realplan.profile(from_run=folder, out=tmp_path / "profile.json")
    predicted = realplan.load_plan(folder / "plan.yaml", profile=profile).predict()
    assert predicted.calls["actor_generate"].time_s == pytest.approx(measured.calls_s["actor_generate"], rel=1e-2)
    assert predicted.rollouts.acceptance == measured.rollouts.figures["acceptance"]
    assert "age at most" in show("--run", folder)
    assert "of the trained tokens come from older weights" in " ".join(realplan.diagnose(folder).findings)
