"""No key passes unread, and the version is the one that the keys show."""

import pytest

from realplan import InputError
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.dialects.schema import Key, Schema
from realplan.planner.frameworks.reading.audit import nearest_key
from tests.planner.frameworks import launches
from tests.planner.frameworks.configs import VERL_SMALL, A
from tests.planner.frameworks.launches import text_of

LAUNCH = VERL_SMALL.replace("\\", "").split()
# Of verl 0.4.0 to 0.5 alone.
SWAP_SPACE = f"{A}.actor.optim.warmup_style=cosine {A}.rollout.engine_kwargs.vllm.swap_space=4"


def checked(words="", version=None):
    return check(None, [*LAUNCH, *words.split()], device="h100", framework_version=version, advise=False)


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("rollout.tensor_paralel_size", "rollout.tensor_parallel_size"),
        ("rolout.tensor_parallel_size", "rollout.tensor_parallel_size"),
        ("rollout.nmae", "rollout.name"),
        ("rollout_Tensor-parallel.size", "rollout.tensor_parallel_size"),
        ("rollout.n_agent", None),
        ("rollout.game", None),
        ("rolout.tensor_paralel_size", None),
        ("actor.rollout.name", None),
    ],
)
def test_a_slip_is_small_and_in_one_part_of_a_key(key, nearest):
    schema = Schema(dict.fromkeys(("rollout.tensor_parallel_size", "rollout.name", "rollout.agent"), Key("any")))
    assert nearest_key(key, schema) == nearest


@pytest.mark.parametrize("version", [None, "0.10", "0.10+fork"])
def test_a_near_miss_is_invalid_even_in_a_fork(version):
    verdict = checked(f"{A}.rollout.tensor_model_paralel_size=2", version)
    assert (verdict.valid, verdict.exit_status) == (False, 4)
    assert verdict.violations[0].endswith(f"did you mean {A}.rollout.tensor_model_parallel_size?")
    assert "Unknown keys" not in repr(verdict)


def test_a_slip_is_named_beside_the_setting_that_it_leaves_missing():
    words = [word.replace("model.path", "model.pth") for word in LAUNCH]
    with pytest.raises(InputError, match=f"did you mean {A}.model.path"):
        check(None, words, device="h100")


@pytest.mark.parametrize(("version", "valid", "status"), [(None, None, 0), ("0.10+fork", None, 0), ("0.10", False, 4)])
def test_a_forks_keys_are_invalid_only_in_a_release_that_is_named(version, valid, status):
    verdict = checked(f"{A}.rollout.n_agent=5 max_turns=2", version)
    assert (verdict.valid, verdict.exit_status) == (valid, status)
    assert verdict.unknown_keys == [f"{A}.rollout.n_agent", "max_turns"]
    assert text_of(verdict).count("is no key of any known verl") == 2
    assert repr(verdict).lstrip().startswith("Unknown keys") == (valid is None)
    assert "Valid for" not in repr(verdict)


def test_a_key_that_is_let_pass_qualifies_the_verdict():
    verdict = checked("+trainer.max_turns=2")
    assert (verdict.valid, verdict.unknown_keys) == (True, ["trainer.max_turns"])
    assert "Valid for verl 0.10 (1dda039b), which ignores those keys." in text_of(verdict)


def test_another_versions_key_is_named_as_that():
    verdict = checked(f"{A}.rollout.multi_turn.max_turns=3", "0.10+fork")
    assert "max_turns is a key of verl 0.4.0, and not of 0.10" in text_of(verdict)


def test_another_engines_key_is_invalid_with_the_way_to_select_it():
    verdict = checked(f"{A}.actor.strategy=megatron {A}.actor.megatron.tensor_model_parallel_size=2")
    assert verdict.exit_status == 4
    assert "model_engine=megatron" in verdict.violations[0]


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("data.shuffle=maybe", "data.shuffle takes true or false, not 'maybe'"),
        ("trainer.total_epochs=many", "trainer.total_epochs takes a number, not 'many'"),
        (f"{A}.actor.shuffle={{a:1}}", f"{A}.actor.shuffle takes true or false, not '{{a:1}}'"),
        (f"{A}.actor.checkpoint.load_contents={{a:1}}", None),
        ("trainer.total_epochs=many trainer.total_epochs=2", None),
        ("trainer.total_epochs=${trainer.nnodes} data.shuffle=null", None),
    ],
)
def test_the_last_value_of_a_key_must_be_of_its_type(words, fault):
    verdict = checked(words)
    assert (verdict.violations, verdict.unknown_keys) == ([fault] if fault else [], [])


@pytest.mark.parametrize(
    ("name", "words", "faults"),
    [
        ("verl", f"{A}.rollout.top_p=2 {A}.actor.optim.lr=-1", ["at most 1, not 2", "at least 0, not -1"]),
        ("verl", f"{A}.rollout.top_p=1 {A}.actor.optim.lr=0", []),
        ("openrlhf", "--rollout.top_p 0", ["at most 1, not 0"]),
        ("slime", "--rollout-top-p 95 --lr -0.5", ["at most 1, not 95", "at least 0, not -0.5"]),
        ("areal", "gconfig.top_p=2 actor.optimizer.lr=-1", ["at most 1, not 2", "at least 0, not -1"]),
    ],
)
def test_a_value_that_the_engine_or_the_optimizer_refuses_is_invalid(name, words, faults):
    assert [each[each.index("at ") :] for each in launches.checked(name, words).violations] == faults


@pytest.mark.parametrize(
    ("words", "version", "taken", "reason"),
    [
        ("", None, "0.10", "its keys suit 0.4.0 to 0.10 alike"),
        (SWAP_SPACE, None, "0.5", f"in 0.6.0, Hydra refuses {A}.rollout.engine_kwargs.vllm.swap_space"),
        (SWAP_SPACE, "0.4", "0.4.1", "--framework-version names it"),
    ],
)
def test_the_version_is_given_with_its_reason(words, version, taken, reason):
    verdict = checked(words, version)
    assert verdict.to_dict()["framework_version"] == verdict.plan.job.framework.version == taken
    assert f"That version is taken because {reason}" in text_of(verdict)


@pytest.mark.parametrize(
    ("named", "taken"),
    [("0.6", "0.6.1"), ("0.6.0", "0.6.0"), ("v0.6.1.post2", "0.6.1"), ("0.5.0+fork", "0.5"), ("bec9ef74", "0.7.1")],
)
def test_a_version_is_named_by_its_series_its_tag_or_its_commit(named, taken):
    assert checked(version=named).dialect.release.name == taken


@pytest.mark.parametrize("named", ["0.3", "0.11", "7", "latest", ""])
def test_a_version_that_is_not_supported_is_refused_with_those_that_are(named):
    with pytest.raises(InputError, match=r"not a supported version; those are 0\.4\.0 to 0\.10"):
        checked(version=named)


def test_versions_that_suit_the_keys_alike_and_disagree_are_listed():
    """Up to 0.6, a prefill of 8,192 tokens must hold a prompt and a response."""
    long = "data.max_response_length=8192"
    verdict = checked(long)
    assert (verdict.valid, verdict.exit_status) == (True, 0)
    [other] = verdict.to_dict()["other_versions"]
    assert other.startswith("verl 0.4.0 to 0.6.1: invalid, because")
    assert other in text_of(verdict)
    assert (checked(long, "0.6").exit_status, checked(long, "0.10").disagreements) == (4, [])
    assert checked().disagreements == []


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_every_row_of_a_table_of_keys_has_a_type_that_is_checked(dialect):
    types = {key.type for version in dialect.versions() for key in version.schema().keys.values()}
    assert {name for name in types if "|" not in name} <= {"int", "number", "bool", "flag", "text", "list", "any"}
