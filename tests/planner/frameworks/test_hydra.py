import pytest

from realplan.planner.frameworks.config import Notes, Written
from realplan.planner.frameworks.dialects.verl import Verl
from realplan.planner.frameworks.reading.command_line import written_in
from realplan.planner.frameworks.reading.hydra import refusals

EXISTING = {"a.n": 1, "a.off": False, "a.unset": None, "a.needed": "???", "a.open": {}, "b": "${a.unset}"}


def refused(*words):
    found = refusals(written_in(Verl(), words, Notes()), EXISTING, groups=["engine"])
    return [each.key for each in found.absent], found.faults


@pytest.mark.parametrize(
    "words",
    [
        "a.n=2 ++a.n=3 ++c=1 c=2 +b=1 +a.unset=1 +a.needed=1",
        "+a.open.x=1 a.open.x=2 +a.n=[1] +a={n:2}",
        "a.unset={x:1} a.unset.x=2",
        "~a.n +a.n=2 ~a.off=false a.n=null +a.n=3",
        "engine=other hydra.run.dir=/tmp",
    ],
)
def test_overrides_that_compose(words):
    assert refused(*words.split()) == ([], [])


@pytest.mark.parametrize(
    ("words", "key"),
    [("c=1", "c"), ("a.open.x=1", "a.open.x"), ("a={n:2,x:1}", "a.x"), ("~a.n a.n=2", "a.n"), ("c=1 +c=1", "c")],
)
def test_a_plain_override_needs_its_key(words, key):
    assert refused(*words.split()) == ([key], [])


@pytest.mark.parametrize(
    "words", ["+a.n=2", "+a.off=True", "+c=1 +c=2", "a.unset=1 +b=2", "+a=1", "~c", "~a.unset", "~a.n=2", "++engine=x"]
)
def test_a_prefix_that_does_not_suit_the_key_is_a_fault(words):
    absent, [fault] = refused(*words.split())
    assert not absent
    assert words.split()[-1] in fault


@pytest.mark.parametrize(
    "text", ["", "a b", "[a, 'b,c', [1]]", "{x: [1,2], y:z}", "'a=(b)'", r"a\=b", "${a.n}/x", "s3://a"]
)
def test_values_in_the_grammar(text):
    assert refused(f"a.unset={text}") == ([], [])


@pytest.mark.parametrize("text", ["a,b", "[a,b", "[a,]", "lr=1", "run(1)", "~/data", "a#b", "'a'b", "größe", "{a}"])
def test_values_outside_the_grammar(text):
    assert len(refused(f"a.unset={text}")[1]) == 1


def test_a_file_adds_keys():
    found = refusals([Written("c", 1), Written("c", "2", "", "c=2"), Written("c", "3", "+", "+c=3")], {})
    assert not found.absent
    assert len(found.faults) == 1
