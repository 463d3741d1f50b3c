import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from realplan.planner.io.documents import parse_yaml, read_document, to_yaml, with_overrides
from tests.planner.spec.samples import refusal, write


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-6", 1e-6), ("1.5E3", 1500.0), (".5", 0.5), ("010", 10), ("32_768", 32768), ("1:30", "1:30"), ("0-7", "0-7")],
)
def test_numbers_are_read_as_decimals(text, value):
    read = parse_yaml(text, "job")
    assert (read, type(read)) == (value, type(value))


def test_anchors_and_merges_work():
    assert parse_yaml("a: &x {tp: 2, pp: 2}\nb: {<<: *x, pp: 4}", "job")["b"] == {"tp": 2, "pp": 4}


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 10}]}}\n" for n in range(12))
REFUSED = {
    "empty": ("# nothing\n", "is empty"),
    "a list": ("- a\n", "expected lines of 'key: value'"),
    "a repeated key": ("a: 1\nb:\n  c: 1\n  c: 2\n", "line 4: 'c' repeats line 3"),
    "a tab": ("a:\n\tb: 1\n", "indent with spaces"),
    "a code fence": ("```yaml\na: 1\n```\n", "remove the lines of ```"),
    "a no-break space": ("a:\xa01\nb: 2\n", "no-break spaces"),
    "an open bracket": ("a: 1\nb: [1\n", "is not valid YAML"),
    "two documents": ("a: 1\n---\nb: 1\n", "line 2"),
    "a list as a key": ("[a]: 1\n", "a key must be a single word"),
    "a Python object": ("a: !!python/name:math.pi\n", "line 1: is not valid YAML"),
    "a tag that does not fit": ("a: 1\nb: !!bool 3\n", "line 2: is not valid YAML"),
    "a number of 5,000 digits": (f"a: {'9' * 5000}\n", "line 1"),
    "a control character": ("a: \x01\n", "is not valid YAML"),
    "aliases that multiply": (ALIAS_BOMB, "limit of 100,000 values"),
    "merges that multiply": (MERGE_BOMB, "limit of 100,000 values"),
    "an alias inside itself": ("a: &a [*a]\n", "limit of 32 levels"),
    "deep nesting": ("a:\n" + "- " * 2000 + "x\n", "limit of 32 levels"),
    "a large file": ("#" * 2**20 + "\n", "limit of 1 MiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_document_is_refused_by_name(tmp_path, case):
    text, expected = REFUSED[case]
    message = refusal(read_document, write(tmp_path / "job.yaml", text))
    assert message.startswith(str(tmp_path / "job.yaml"))
    assert expected in message


lookalikes = st.sampled_from(["1e3", "010", "08", "no", "null", "1_0", "0-7", "<<", "1:30", "~", ".5"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | lookalikes
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(lookalikes, inner))


@given(values)
def test_what_is_written_reads_back_the_same(value):
    assert parse_yaml(to_yaml({"key": value}), "plan") == {"key": value}


def test_overrides_reach_into_sections_shorthands_and_gaps():
    document = {"algorithm": "ppo", "cluster": {"nodes": 1, "device": "h100"}, "lengths": {"response": 64}}
    before = copy.deepcopy(document)
    overrides = ["cluster.nodes=2", "cluster.nodes=4", "algorithm.kl_coef=1e-3", "lengths.response.mean=8"]
    assert with_overrides(document, [*overrides, "sampling.stop=[a=b]"]) == {
        "algorithm": {"name": "ppo", "kl_coef": 0.001},
        "cluster": {"nodes": 4, "device": "h100"},
        "lengths": {"response": {"max": 64, "mean": 8}},
        "sampling": {"stop": ["a=b"]},
    }
    assert document == before


def test_an_override_leaves_an_alias_of_its_section_alone():
    document = parse_yaml("a: &x {tp: 2}\nb: *x", "job")
    assert with_overrides(document, ["b.tp=4"]) == {"a": {"tp": 2}, "b": {"tp": 4}}


@pytest.mark.parametrize("override", ["nodes", "=4", "cluster..nodes=4", "cluster.nodes.more=1", "cluster.nodes=[1"])
def test_a_bad_override_is_quoted(override):
    assert refusal(with_overrides, {"cluster": {"nodes": 1}}, [override]).startswith(f"--set {override}")
