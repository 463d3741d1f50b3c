"""What `check`, `search --for` and `export` make of rollouts with turns."""

import pytest

import realplan
from tests.planner.frameworks.configs import A
from tests.planner.frameworks.launches import checked, script_of, text_of
from tests.planner.spec import samples

TURNS = f"{A}.rollout.multi_turn"
TOOLS = f"{TURNS}.enable=True {TURNS}.tool_config_path=mine.yaml"
AGENTS = {
    "verl": f"{TOOLS} {TURNS}.max_assistant_turns=6",
    "openrlhf": "--train.agent_func_path mine.py",
    "slime": "--custom-generate-function-path mine.generate",
    "areal": "+max_turns=6",
}
COUNTED = ("lengths.turns=5", "lengths.observation=100", "environment.time_per_turn_s=30")
QUESTION = "How many turns does a sample take?"


def rollout_devices(plan):
    return len(plan.calls["actor_generate"].layout.mesh)


@pytest.mark.parametrize("launch", AGENTS)
def test_turns_are_asked_for_until_they_are_given_and_are_then_priced(launch):
    plain, asking = (checked(launch, more, "lengths.response.mean=1000") for more in ("", AGENTS[launch]))
    assert not plain.reading.job.environment
    assert QUESTION not in text_of(plain)
    assert QUESTION in text_of(asking)
    assert QUESTION in asking.to_dict()["assumptions"][0]
    assert any(AGENTS[launch].split()[0].strip("+").split("=")[0] in each for each in asking.to_dict()["unmodelled"])

    counted = checked(launch, AGENTS[launch], "lengths.response.mean=1000", *COUNTED)
    assert QUESTION not in text_of(counted)
    assert not counted.to_dict()["unmodelled"]
    assert counted.prediction.calls["actor_generate"].time_s > 4 * 30 > asking.prediction.calls["actor_generate"].time_s


@pytest.mark.parametrize(
    ("launch", "more", "version", "most"),
    [
        ("verl", f"{TOOLS} {TURNS}.max_assistant_turns=8 {TURNS}.max_user_turns=8", None, 8),
        ("verl", f"{TOOLS} {TURNS}.max_assistant_turns=8 {TURNS}.max_user_turns=3", None, 4),
        ("verl", f"{TOOLS} {TURNS}.max_assistant_turns=8 {TURNS}.max_user_turns=3 {A}.rollout.name=sglang", "0.5", 8),
        ("verl", f"{TOOLS} {TURNS}.max_turns=5 {A}.rollout.name=sglang", "0.4.0", 5),
        ("verl", f"{A}.rollout.agent.default_agent_loop=tool_agent", None, None),
        ("verl", "max_turns=2", None, 2),
        ("verl", "+agent.max_steps=50", None, 50),
        ("areal", "+agent_run_args.max_turns=3", None, 3),
        ("areal", "rollout.agent.export_style=concat", None, None),
        ("slime", "--rollout-function-path mine.rollout", None, None),
    ],
)
def test_the_cap_on_turns_is_read(launch, more, version, most):
    assert checked(launch, more, framework_version=version).reading.job.environment.max_turns == most


@pytest.mark.parametrize(
    ("launch", "more"),
    [
        ("verl", f"{TURNS}.enable=False {TURNS}.max_assistant_turns=8"),
        ("verl", f"{A}.rollout.agent.default_agent_loop=partial_single_turn_agent"),
        ("verl", f"{TOOLS} {TURNS}.max_assistant_turns=1"),
        ("areal", "+max_turns=1"),
    ],
)
def test_nothing_is_asked_of_a_config_with_one_turn(launch, more):
    verdict = checked(launch, more)
    assert QUESTION not in text_of(verdict)
    assert not verdict.to_dict()["unmodelled"]


@pytest.mark.parametrize(
    ("launch", "more", "caps"),
    [
        ("verl", "", (512, 4096)),
        ("openrlhf", "--data.max_len 16384 --rollout.max_new_tokens 512", (1024, 15360)),
        ("slime", "--rollout-max-context-len 16384", (1024, 15360)),
        ("slime", "--rollout-max-context-len 16384 --rollout-max-prompt-len 2000", (2000, 14384)),
        ("areal", "gconfig.max_new_tokens=1000", (1024, 6000)),
        ("areal", "gconfig.max_tokens=9000", (1024, 7976)),
        ("areal", "rollout.agent.engine_max_tokens=8000", (1024, 6976)),
    ],
)
def test_a_response_is_capped_by_what_caps_the_whole_trajectory(launch, more, caps):
    lengths = checked(launch, f"{AGENTS[launch]} {more}").reading.job.lengths
    assert (lengths.prompt.max, lengths.response.max) == caps


def test_a_micro_batch_below_an_agents_cap_is_a_doubt_in_areal_and_no_violation():
    verdict = checked("areal", AGENTS["areal"])
    assert verdict.valid is not False
    assert "AReaL stops at the first that does" in text_of(verdict)


def test_turns_can_be_given_where_only_the_entry_script_has_the_agent():
    verdict = checked("areal", "", "lengths.turns=3")
    assert verdict.reading.job.environment
    assert "Tools take no time" in text_of(verdict)


def test_more_turns_than_the_config_allows_are_refused():
    assert "max_turns, 6" in samples.refusal(checked, "verl", AGENTS["verl"], "lengths.turns=7")


# By a price of one short turn, most of these GPUs are wasted on the rollout.
LOPSIDED = "rollout.backend=sglang:d6 actor.backend=fsdp:d2 rollout.max_head_offpolicyness=2 gconfig.max_new_tokens=512"
SHORT = ("lengths.response.mean=200", "lengths.response.max=512")


@pytest.mark.parametrize(
    ("counted", "moves"), [((), False), pytest.param(("lengths.turns=2",), True, marks=pytest.mark.slow)]
)
def test_no_advice_takes_gpus_from_a_rollout_whose_turns_are_not_counted(counted, moves):
    verdict = checked("areal", f"{LOPSIDED} +max_turns=6", *SHORT, *counted, advise=True)
    assert any(rollout_devices(trial.reading.plan) < 6 for trial in verdict.suggestions) == moves
    assert (rollout_devices(realplan.search(verdict.plan, proposals=12)) < 6) == moves


@pytest.mark.parametrize("launch", ["verl", "openrlhf", "slime"])
def test_a_checked_agent_is_exported_as_it_was_and_the_question_is_repeated(launch, tmp_path):
    checked(launch, AGENTS[launch]).save(tmp_path / "plan.yaml")
    exported = realplan.export(tmp_path / "plan.yaml", launch)
    assert set(AGENTS[launch].split()) <= set(exported.words)
    assert not [word for word in exported.words if "tool_agent" in word or "agent." in word or "context-len" in word]
    assert QUESTION in text_of(exported)
    assert "is code" not in text_of(exported)
    assert QUESTION not in text_of(realplan.load_plan(tmp_path / "plan.yaml", ["lengths.turns=3"]))


def agent_job(**environment):
    return samples.job(
        algorithm={"name": "grpo", "kl_coef": 0},
        models={"actor": "qwen3-0.6b", **({} if "class" in environment else {"reward": "r.py:score"})},
        cluster={"device": "h100", "devices_per_node": 2},
        batch={"prompts": 16, "samples_per_prompt": 4},
        lengths={"prompt": 1024, "response": 2048, "turns": 3},
        environment={"max_turns": 5, **environment},
    )


@pytest.mark.parametrize(
    ("framework", "environment", "words", "named"),
    [
        (
            "verl",
            {"tools": "t.py:add"},
            [f"{TURNS}.max_assistant_turns=5", f"{TURNS}.enable=True"],
            "environment.tools",
        ),
        ("verl", {"class": "g.py:Guess", "timeout_s": 9}, [f"{TURNS}.enable=True"], "environment.timeout_s 9"),
        ("openrlhf", {"class": "g.py:Guess"}, ["--train.agent_func_path"], "environment.max_turns 5"),
        ("slime", {"class": "g.py:Guess"}, ["--custom-generate-function-path", "3072"], "environment.max_turns 5"),
        ("areal", {"class": "g.py:Guess"}, ["++gconfig.max_tokens=3072"], "environment.class"),
    ],
)
def test_an_export_has_the_settings_for_turns_and_names_the_rest(framework, environment, words, named):
    plan = realplan.search(agent_job(**environment), framework=framework, proposals=4)
    exported = realplan.export(plan, framework)
    assert set(words) <= set(exported.words)
    assert named in text_of(exported)
    assert "is code" in text_of(exported)
    assert ("max_tool_response_length" in text_of(exported)) == ("tools" in environment)
    assert exported.plan.job.lengths.turns == 3


def test_a_plan_that_kept_its_turns_only_as_a_remark_still_suits_its_script(tmp_path):
    script = script_of(tmp_path, "verl", TOOLS)
    checked("verl", TOOLS).save(tmp_path / "plan.yaml")
    earlier = realplan.load_plan(tmp_path / "plan.yaml", ["environment=null"])
    assert realplan.export(earlier, "verl", against=script).changes == []


def test_a_verl_that_cannot_be_told_its_agent_loop_is_refused():
    job = agent_job(tools="t.py:add") | {"framework": {"name": "verl", "version": "0.5"}}
    assert "which an environment needs" in samples.refusal(realplan.search, job, proposals=4)


@pytest.mark.parametrize(
    ("planned", "script", "reason"),
    [
        (AGENTS["verl"], "", "none of the settings for turns"),
        ("", AGENTS["verl"], "the plan has no environment"),
        (AGENTS["verl"], f"{TOOLS} {TURNS}.max_assistant_turns=9", "max_turns is 6 in the plan and 9 in the script"),
    ],
)
def test_a_script_with_other_turns_is_another_experiment(planned, script, reason, tmp_path):
    path = script_of(tmp_path, "verl", script)
    assert reason in samples.refusal(realplan.export, checked("verl", planned).plan, "verl", against=path)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["framework=slime", "environment.concurrency=4"], "environment.concurrency is not priced"),
        (["environment.time_per_turn_s=400"], "would time out after 300 s"),
    ],
)
def test_a_key_of_the_environment_that_the_price_leaves_out_is_named(overrides, words):
    plan = {"job": agent_job(**{"class": "g.py:Guess"}), "calls": {"default": {"devices": "0-1"}}}
    assert words in text_of(realplan.load_plan(plan, overrides))
    assert words not in text_of(realplan.load_plan(plan, overrides[:-1]))
