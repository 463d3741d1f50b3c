"""Configs for forks of a framework, with and without the fork's checkout."""

from pathlib import Path

import pytest
import yaml

from realplan import InputError
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.verl import Verl
from tests.planner.frameworks.configs import OPENRLHF_LONG, A
from tests.planner.frameworks.test_verl_versions import GRPO, checked

OWN_KEY = "trainer.our_own_switch=True"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, settings):
    nested = {}
    for key, value in settings.items():
        *sections, last = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[last] = value
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(yaml.safe_dump(nested))
    return Path(name)


def defaults_of(version):
    dialect = next(each for each in Verl().versions() if each.release.name == version)
    return dialect.schema(dialect.config("", {})).defaults


@pytest.mark.parametrize(
    ("version", "name"),
    [
        ("0.4.0", "verl/trainer/config/ppo_trainer.yaml"),
        ("0.6.1", "verl/verl/trainer/config/_generated_ppo_trainer.yaml"),
    ],
)
def test_a_checkout_decides_among_the_versions_that_the_keys_suit(version, name):
    write(name, defaults_of(version) | {"trainer.our_own_switch": False})
    verdict = checked(OWN_KEY)
    assert (verdict.dialect.release.name, verdict.files) == (version, [name])
    assert verdict.unknown_keys == ["trainer.our_own_switch"]
    assert "checkout" in verdict.version.reason


def test_the_keys_outweigh_a_checkout():
    write("verl/trainer/config/ppo_trainer.yaml", defaults_of("0.4.0"))
    assert checked("algorithm.rollout_is=False").dialect.release.name == "0.6.0"


def test_a_default_that_a_checkout_has_changed_is_priced():
    key = f"{A}.model.enable_gradient_checkpointing"
    write("verl/trainer/config/ppo_trainer.yaml", defaults_of("0.4.0") | {key: False})

    def recompute(*arguments):
        return checked(*arguments).reading.entries["actor_train"].recompute

    assert [recompute(), recompute("", "0.4.0+fork")] == ["none", "none"]
    assert [recompute(f"{key}=True"), recompute("", "0.4.0")] == ["full", "full"]


def test_a_file_that_builds_on_a_composed_config_is_no_whole_one():
    top = {key: value for key, value in defaults_of("0.7.0").items() if not key.startswith((A, "critic", "data"))}
    write("conf/ppo_trainer.yaml", top | {"defaults": [{f"actor@{A}.actor": "dp_actor"}, "_self_"]})
    tasks = {f"tasks.task{index}": index for index in range(100)}
    write("conf/ours.yaml", tasks | {"defaults": ["ppo_trainer"], "trainer.total_epochs": 1, "symbols.@": "wall"})
    words = f"verl.trainer.main_ppo --config-dir=conf --config-name=ours {GRPO} A.rollout.name=vllm"
    verdict = check(None, words.replace("A.", f"{A}.").split(), device="h100", advise=False)
    assert (verdict.dialect.release.name, verdict.files, verdict.fits) == ("0.10", ["conf/ours.yaml"], True)
    assert len(verdict.unknown_keys) == 101
    assert [remark.partition(" is ")[0] for remark in verdict.version.audit.remarks()] == [
        "symbols.@",
        "tasks, with its 100 keys,",
    ]


@pytest.mark.parametrize("word", ["reward_model.reward_kwargs.votes=8", "+trainer.nnodes=1"])
def test_a_forks_files_may_list_other_keys(word):
    assert checked(word).valid is False
    assert checked(f"{word} {OWN_KEY}", "0.7").valid is False
    verdict = checked(f"{word} {OWN_KEY}")
    assert (verdict.valid, verdict.violations) == (None, [])
    assert word.strip("+").partition("=")[0] in verdict.version.audit.remarks()[-1]


def test_a_fork_adds_a_later_key_sooner_than_it_brings_back_a_dropped_one():
    words = f"{OWN_KEY} A.actor.fsdp_config.grad_offload=True trainer.val_before_train=False"
    assert checked(words).dialect.release.name == "0.2"


def test_a_forks_own_keys_speak_against_no_version():
    assert checked(f"{OWN_KEY} +A.rollout.our_budget=4").dialect.release.name == "0.10"


def test_a_key_that_one_version_ignores_and_the_next_refuses_is_the_reason():
    reason = checked("+A.rollout.our_budget=4").version.reason
    assert reason == f"the config has {A}.rollout.our_budget, which 0.6.0 lacks"


def test_a_program_of_the_forks_gets_a_remark():
    remark = "verl.ours.main_mixed is taken to do the work of verl's main_ppo, with its defaults."
    assert remark in checked(program="verl.ours.main_mixed").reading.notes.assumptions
    assert not any("main_ppo" in each for each in checked().reading.notes.assumptions)


def test_easyr1_is_refused_by_name():
    with pytest.raises(InputError, match="EasyR1"):
        check(None, ["python", "-m", "verl.trainer.main", "data.max_prompt_length=512"], device="h100")
    with pytest.raises(InputError, match="EasyR1"):
        check(write("job.yaml", {"worker.rollout.n": 4}), device="h100")


def test_an_assertion_is_not_held_against_a_version_from_before_it():
    Path("run.sh").write_text(OPENRLHF_LONG)

    def is_refused(*words):
        words = ("--micro_rollout_batch_size", "576", *words)
        return "too few samples" in str(check(Path("run.sh"), words, device="h100", advise=False).violations)

    assert is_refused()
    assert not is_refused("--use_kl_estimator_k3")


def test_a_refused_value_is_named_once():
    with pytest.raises(InputError) as error:
        checked("trainer.nnodes=FILL_IN")
    assert str(error.value).count("FILL_IN") == 1
