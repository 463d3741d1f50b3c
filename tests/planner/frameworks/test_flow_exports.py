"""Partial rollouts, dynamic sampling and drafts, from a job to a framework's settings and back."""

import pytest

import realplan
from realplan import InputError
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from realplan.planner.frameworks.search import search_for
from realplan.planner.frameworks.searching.start import start_in
from realplan.planner.plan import Plan
from realplan.planner.search.search import budget_of
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from tests.planner.frameworks.configs import FILTER, LAUNCHES, MTP, NGRAM, A
from tests.planner.frameworks.launches import script_of
from tests.planner.frameworks.test_flows import LENGTHS, checked

EAGLE = "--sglang-speculative-algorithm EAGLE3 --sglang-speculative-num-steps 2"
CASES = [
    ("verl", f"{FILTER} {NGRAM}"),
    ("verl", f"{MTP} {A}.rollout.name=sglang"),
    ("dapo", f"{FILTER} data.gen_batch_size=192 algorithm.filter_groups.max_num_gen_batches=4"),
    ("dapo", f"{FILTER} algorithm.filter_groups.max_num_gen_batches=0"),
    ("fully_async", "async_training.staleness_threshold=0.3 async_training.concurrent_samples_per_replica=8"),
    ("fully_async", "async_training.staleness_threshold=0 async_training.partial_rollout=False"),
    ("one_step_off", ""),
    ("areal", "rollout.max_head_offpolicyness=2 rollout.max_concurrent_rollouts=48"),
    ("slime", f"--partial-rollout --over-sampling-batch-size 96 --dynamic-sampling-filter-path own.filter {EAGLE}"),
    ("openrlhf", "--algo.dynamic_filtering_enable --train.async_enable --train.partial_rollout_enable"),
]


def job(**keys):
    document = {
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "models": {"actor": "qwen2.5-1.5b", "reward": "reward.py:score"},
        "cluster": {"device": "h100", "devices_per_node": 2},
        "batch": {"prompts": 16, "samples_per_prompt": 4},
        "lengths": {"prompt": 128, "response": {"mean": 700, "max": 4096}},
    }
    return Job.parse(document | keys, "job.yaml")


def native(job, trainer="0-1", **generation):
    calls = {name: {"devices": trainer} for name in job.dataflow.names}
    calls["actor_generate"] = {"devices": "0-1"} | generation
    return Plan(job, {name: CallEntry.model_validate(entry) for name, entry in calls.items()})


def searched(name, job, proposals=40):
    return search_for(DIALECTS[name], job, budget_of(1, proposals, 0))[0]


@pytest.mark.parametrize(("name", "words"), CASES)
def test_a_saved_config_is_exported_as_itself(name, words, tmp_path):
    verdict = checked(name, words)
    verdict.save(tmp_path / "plan.yaml")
    plan = realplan.load_plan(tmp_path / "plan.yaml")
    assert plan.predict().step_s == pytest.approx(verdict.prediction.step_s)
    exported = export(verdict.dialect, plan)
    options = {"device": "h100", "framework": verdict.dialect.name, "advise": False}
    again = check(
        None, [*exported.words, *["--reward.remote_url", "r.py"] * (name == "openrlhf")], overrides=LENGTHS, **options
    )
    assert again.valid
    assert again.prediction.step_s == pytest.approx(verdict.prediction.step_s)
    assert again.plan.job.algorithm.dynamic_sampling == plan.job.algorithm.dynamic_sampling
    assert ("own.filter" in words) == ("own.filter" in exported.words)


@pytest.mark.parametrize(("name", "words"), CASES[::2])
def test_a_script_needs_no_change_for_its_own_plan(name, words, tmp_path):
    framework, script = LAUNCHES[name][0], script_of(tmp_path, name, words)
    assert not realplan.export(checked(name, words).plan, to=framework, against=script).changes


def test_against_a_script_drafts_are_an_edit_and_a_filter_is_another_experiment(tmp_path):
    script = script_of(tmp_path, "verl")
    words = realplan.export(checked("verl", NGRAM).plan, to="verl", against=script).words
    assert [word.rpartition(".")[2] for word in words] == ["method=ngram", "num_speculative_tokens=3"]
    with pytest.raises(InputError, match="dynamic_sampling is on in the plan and off in the script"):
        realplan.export(checked("verl", FILTER).plan, to="verl", against=script)


@pytest.mark.parametrize(
    ("name", "version", "word"),
    [
        ("verl", None, "algorithm.filter_groups.enable=True"),
        ("verl", "0.7", "recipe.dapo.main_dapo"),
        ("slime", None, "--dynamic-sampling-filter-path"),
        ("openrlhf", None, "--algo.dynamic_filtering_enable"),
    ],
)
def test_dapo_is_exported_with_its_filter_and_priced_by_its_share(name, version, word):
    plans = (native(job(algorithm={"name": "dapo", "dynamic_sampling": {"kept_share": share}})) for share in (0.9, 0.3))
    most, few = (export(DIALECTS[name], plan, version) for plan in plans)
    assert word in most.words
    assert few.plan.predict().step_s > 1.3 * most.plan.predict().step_s


@pytest.mark.parametrize(("name", "resumes"), [("verl", True), ("areal", True), ("slime", False)])
def test_an_export_says_where_staleness_brings_partial_rollouts_with_it(name, resumes):
    plan = native(job(training={"staleness": 1}), trainer="1", devices="0")
    assert any("go on under newer weights" in remark for remark in export(DIALECTS[name], plan).remarks) == resumes


def test_an_export_says_where_a_frameworks_partial_rollouts_are_lost():
    plan = checked("slime", "--partial-rollout --over-sampling-batch-size 96").plan
    assert "verl draws each response with one version" in " ".join(export(DIALECTS["verl"], plan).remarks)


def test_areal_leaves_the_filter_to_the_entry_script():
    plan = searched("areal", job(algorithm="dapo"))
    assert plan.job.algorithm.dynamic_sampling
    assert "dynamic_filter_fn" in str(export(DIALECTS["areal"], plan))


@pytest.mark.parametrize(
    ("name", "word"), [("verl", "num_speculative_tokens=2"), ("slime", "--sglang-speculative-num-draft-tokens 3")]
)
def test_a_plans_drafts_become_the_engines_n_grams(name, word):
    exported = export(DIALECTS[name], native(job(speculation={"acceptance": 0.5}), draft_tokens=2))
    assert word in " ".join(exported.words)
    assert exported.plan.job.speculation.acceptance == 0.5


@pytest.mark.parametrize(
    ("name", "keys", "generation", "named"),
    [
        ("verl", {"training": {"partial_rollout_tokens": 512}}, {}, "training.partial_rollout_tokens.*staleness=1"),
        ("openrlhf", {}, {"draft_tokens": 2}, "actor_generate.draft_tokens"),
        (
            "verl",
            {},
            {"tail": {"samples": 4, "devices": "0-1", "tp": 2}},
            r"actor_generate.tail.tp|pin.actor_generate: .* remove tail",
        ),
    ],
)
def test_what_a_framework_cannot_be_told_is_refused_by_name(name, keys, generation, named):
    with pytest.raises(InputError, match=named):
        export(DIALECTS[name], native(job(**keys), **generation))
    with pytest.raises(InputError, match=named):
        searched(name, job(**keys, pin={"actor_generate": {"devices": "0-1"} | generation}))


def test_a_search_refuses_a_key_of_another_framework():
    with pytest.raises(InputError, match=r"framework\.started_prompts would be 16, not 32"):
        searched("verl", job(framework={"name": "verl", "started_prompts": 32}))


@pytest.mark.slow
def test_a_search_drafts_only_where_it_pays_and_no_pin_forbids_it():
    def drafted(acceptance, **keys):
        return (
            searched("slime", job(speculation={"acceptance": acceptance}, **keys), 80)
            .calls["actor_generate"]
            .options.draft_tokens
        )

    assert drafted(0.8) > 1
    assert not drafted(0.0)
    assert not drafted(0.8, pin={"actor_generate": {"draft_tokens": 0}})
    assert drafted(0.0, pin={"actor_generate": {"draft_tokens": 4}}) == 4


def test_a_search_for_areal_gains_from_a_second_step_of_staleness():
    once, twice = (searched("areal", job(training={"staleness": steps})).predict().step_s for steps in (1, 2))
    assert twice < 0.9 * once


@pytest.mark.parametrize(
    ("name", "words", "key"),
    [
        ("fully_async", "", "async_training.partial_rollout"),
        ("areal", "rollout.max_head_offpolicyness=1", "rollout.max_head_offpolicyness"),
        ("slime", "--partial-rollout --over-sampling-batch-size 96", "--partial-rollout"),
    ],
)
def test_partial_rollouts_by_the_clock_are_not_carried_as_a_count(name, words, key):
    job = checked(name, words).plan.job
    assert not job.training.partial_rollout_tokens
    assert any(each.startswith(key) and "partial_rollout_tokens" in each for each in job.source.not_carried)


@pytest.mark.parametrize(
    "keys", [{"speculation": {"acceptance": 0.9}}, {"algorithm": "dapo", "training": {"staleness": 1}}]
)
@pytest.mark.slow
def test_a_searchs_bound_lies_below_its_plan(keys):
    plan, summary = search_for(DIALECTS["verl"], job(**keys), budget_of(1, 80, 0))
    assert 0 < summary.lower_bound_s < plan.predict().step_s


def test_a_search_lifts_a_configs_cap_on_prompts_and_so_does_its_bound():
    capped = checked("fully_async", "async_training.concurrent_samples_per_replica=1").plan
    plan, summary = search_for(DIALECTS["verl"], capped.job, budget_of(1, 80, 0), start=start_in(capped, "verl"))
    assert plan.job.framework.replica_prompts > 1
    assert 0 < summary.lower_bound_s < plan.predict().step_s


def test_dropping_the_slowest_groups_is_said_to_change_learning_and_is_never_advised():
    plain, dropping = checked("slime", advise=True), checked("slime", "--over-sampling-batch-size 128")
    assert dropping.prediction.step_s < 0.9 * plain.prediction.step_s
    assert "over-sampling" not in str(plain.to_dict()["suggestions"])
    for verdict in (plain, dropping):
        said = verdict.to_dict()["assumptions"], realplan.export(verdict.plan, "slime").remarks, repr(verdict.plan)
        assert {"changes learning" in " ".join(str(each).split()) for each in said} == {verdict is dropping}
