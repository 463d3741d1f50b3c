"""The keys of verl and TRL are taken or answered, and the table of defaults is true."""

import re
from pathlib import Path

import pytest

from realplan import InputError, load_job, load_plan
from realplan.planner.io.documents import parse_yaml, with_overrides
from realplan.planner.io.overrides import value_at
from realplan.planner.spec.job import Job
from realplan.planner.spec.other_trainers.names import EXPLAINED, RENAMED, VALUES
from realplan.planner.spec.other_trainers.translation import _unknown_keys
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal

GRPO = samples.job(algorithm="grpo", batch={"prompts": 8, "samples_per_prompt": 4}, data="train.jsonl")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("algorithm.beta=0.04", "algorithm.kl_coef=0.04"),
        ("algorithm.beta=0", "algorithm.kl_coef=0"),
        ("sampling.top_k=-1", "sampling.top_k=null"),
        ("sampling.top_k=0", "sampling.top_k=null"),
        ("training.lora={rank: 8, targets: [all-linear]}", "training.lora.rank=8"),
        ("training.checkpoint_every=-1", "training.checkpoint_every=null"),
    ],
)
def test_a_key_with_one_meaning_is_taken(theirs, ours):
    assert load_job(GRPO, [theirs]) == load_job(with_overrides(GRPO, [theirs])) == load_job(GRPO, [ours])


def test_beta_and_kl_coef_are_one_key_except_in_dpo(tmp_path):
    load_plan(samples.plan(job=GRPO)).save(tmp_path / "plan.yaml")
    assert load_plan(tmp_path / "plan.yaml", ["algorithm.beta=0.04"]).job.algorithm.kl_coef == 0.04
    with_beta = GRPO | {"algorithm": {"name": "gspo", "beta": 0.04}}
    assert load_job(with_beta, ["algorithm.kl_coef=0.5"]).algorithm.kl_coef == 0.5
    assert "keep one of them" in refusal(load_job, with_overrides(with_beta, ["algorithm.kl_coef=0.5"]))
    assert load_job(samples.job(algorithm={"name": "dpo", "beta": 0.3})).algorithm.beta == 0.3
    assert "'algorithm.beta'" in refusal(load_job, samples.job(algorithm="dpo", beta=0.3))
    assert "top_k" in refusal(load_job, GRPO, ["sampling.top_k=-2"])


@pytest.mark.parametrize("section", ["", "algorithm.", "training.", "sampling.", "batch.", "data.", "models."])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("clip_ratio_c", "algorithm.dual_clip"),
        ("num_generations", "batch.samples_per_prompt"),
        ("epsilon_high", "algorithm.clip_high"),
        ("entropy_coeff", "algorithm.entropy_coef"),
        ("max_completion_length", "lengths.response.max"),
        ("actor_rollout_ref.actor.optim.lr", "training.learning_rate"),
        ("critic.optim.lr", "training.critic_learning_rate"),
        ("actor_rollout_ref.rollout.temperature", "sampling.temperature"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "validation.samples_per_prompt"),
        ("actor_rollout_ref.model.lora_rank", "training.lora.rank"),
        ("peft_config.lora_alpha", "training.lora.alpha"),
        ("lora_target_modules", "training.lora.targets"),
        ("use_peft", "training.lora.rank"),
        ("kl_ctrl.kl_coef", "algorithm.kl_coef"),
        ("rollout.tensor_model_parallel_size", "pin.actor_generate.tp"),
    ],
)
def test_any_other_is_answered_in_whichever_section(section, theirs, ours):
    message = refusal(load_job, GRPO, [f"{section}{theirs}=3"])
    assert f"'{section}{theirs}'" in message
    assert ours in message.partition(";")[2]


def test_a_pasted_config_gets_all_its_answers_at_once():
    pasted = {"trainer": {"save_freq": 5, "nnodes": 2}, "algorithm": {"name": "grpo", "kl_estimator": "low_var_kl"}}
    with pytest.raises(InputError, match=r"(?s)training\.checkpoint_every.*cluster\.nodes.*write k3 for low_var_kl"):
        load_job(GRPO | pasted)


def test_the_users_own_keys_are_not_theirs():
    models = {"actor": "qwen3-0.6b", "reward": {"function": "r.py:f", "kwargs": {"beta": 1}}}
    assert "batch.prompts" in refusal(load_job, GRPO | {"models": models, "batch": {}})


def test_every_answer_names_keys_that_exist():
    named = re.findall(
        r"\b[a-z]+(?:\.[a-z_]+)+", " ".join([*RENAMED.values(), *EXPLAINED, *EXPLAINED.values(), *VALUES])
    )
    ours = {key for key in named if key not in EXPLAINED and not key.startswith("pin.")}
    assert len(ours) > 50
    assert [
        *_unknown_keys((Job,), with_overrides({}, [f"{key}=1" for key in sorted(ours, key=len, reverse=True)]), "")
    ] == []


def test_the_table_of_defaults_has_ours_right():
    page = (Path(__file__).parents[3] / "docs/defaults.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([a-z]+\.[a-z_.]+)` \| ([^|]+) \|", page.partition("## Their")[0], re.MULTILINE)
    assert len(rows) > 30
    held_out = {"validation": {"data": "test.jsonl"}}
    jobs = {name: load_job(GRPO | held_out | {"algorithm": name}).to_document(Path()) for name in ("grpo", "ppo")}
    jobs["grpo"]["batch"] = load_job(samples.job()).batch.model_dump()
    for key, cell in rows:
        assert not [*_unknown_keys((Job,), with_overrides({}, [f"{key}=1"]), "")]
        if cell == "required":
            assert refusal(load_job, GRPO, [f"{key}=null"])
            continue
        for part in cell.split("; "):
            text, _, name = part.partition(" in ")
            stated = None if text == "none" else parse_yaml(text.strip("`"), key)
            assert value_at(jobs[name or "grpo"], key) == stated, key


@pytest.mark.parametrize(("theirs", "ours"), [("n", "validation.samples_per_prompt"), ("top_p", "validation.greedy")])
def test_a_key_of_validation_is_not_answered_with_one_that_changes_training(theirs, ours):
    assert ours in refusal(load_job, GRPO | {"validation": {"data": "test.jsonl", theirs: 4}})


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("training.lora=true", "as in {rank: 32}"),
        ("training.lora=16", "as in {rank: 32}"),
        ("training.lora={rank: 8, targets: []}", "leave it out for all"),
        ("training.warmup_steps=-1", "or 0 without a warm-up, for -1"),
        ("speculation=ngram", "as in {acceptance: 0.5}"),
    ],
)
def test_a_value_as_other_trainers_write_it_is_answered_with_ours(override, hint):
    assert hint in refusal(load_job, GRPO, [override])
