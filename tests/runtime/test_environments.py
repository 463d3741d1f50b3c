"""The user's environments and tools: what they are given, and what becomes of their answers and their failures."""

import json
from contextlib import ExitStack, closing

import psutil
import pytest

import realplan
from realplan.runtime.agents import host
from realplan.runtime.agents.dialogue import TurnTokens
from realplan.runtime.agents.environments import Environments
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.preflight import prepare
from tests import tiny
from tests.runtime.chat_formats import TEMPLATES, tokenizer_with

SOURCE = '''
import asyncio, enum, os, pathlib, re, sqlite3, sys, threading, time

HERE = pathlib.Path(__file__).parent
MEETING, RUNNING = threading.Barrier(3), []


def misbehave(how):
    if how == "raise":
        raise KeyError("x")
    if how == "exit":
        sys.exit(3)
    if how == "crash":
        os.abort()
    if how == "freeze":
        re.match("(a*)*b", "a" * 60)
    while how == "hang":
        time.sleep(0.01)
    if how == "slow":
        time.sleep(0.3)
    if how == "meet":
        RUNNING.append(1)
        MEETING.wait(20)
        count = len(RUNNING)
        MEETING.wait(20)
        RUNNING.pop()
        return count


class Echo:
    def reset(self, word):
        self.word, self.said = word, sqlite3.connect(":memory:")  # Only its own thread may use it.
        self.said.execute("create table said (text)")
        return "an observation" if word == "gym" else None

    def step(self, text):
        self.said.execute("insert into said values (?)", [text])
        said = ",".join(text for text, in self.said.execute("select * from said"))
        if text == "pair":
            return said, 1
        return f"{self.word}:{misbehave(text) or said}", float("nan") if text == "nan" else 0.5, text == "end"

    def close(self):
        (HERE / f"closed-{self.word}").touch()


class Awaited:
    def __init__(self):
        self.loop = asyncio.get_running_loop()

    async def reset(self, **row):
        self.row = row

    async def step(self, text):
        await asyncio.sleep(60 if text == "hang" else 0)
        return " ".join(self.row), 1, False


class Unit(enum.Enum):
    METRE = "m"


def add(numbers: list[int], unit: Unit = Unit.METRE) -> dict:
    """Add lengths.

    Args:
        numbers: The lengths.
        unit: Their unit.
    """
    return {unit.name: sum(numbers)}


def act(how: str) -> str:
    """Do something.

    Args:
        how: What.
    """
    return misbehave(how) or how


async def nap(seconds: float) -> str:
    """Wait.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "awake"


def bare(x: int): ...
def many(*parts: int): ...
class Stepless:
    def reset(self): ...
class Needy(Echo):
    def reset(self, secret): ...
class Built(Echo):
    def __init__(self, size): ...
class Mute(Echo):
    def step(self): ...
'''
TOOLS = ["add", "act", "nap"]
TOKENIZER = tokenizer_with(TEMPLATES["tagged_json"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "user.py").write_text(SOURCE)
    (folder / "rewards.py").write_text(tiny.REWARD_SOURCE)
    TOKENIZER.save_pretrained(tiny.save_model(folder / "actor", vocab_size=len(TOKENIZER)))
    tiny.write_lines(folder / "plain.jsonl", [{"prompt": "Go.", "Word": word} for word in ("a", "b", "c", "gym")])
    tiny.write_lines(folder / "chat.jsonl", [{"prompt": [{"role": "user", "content": "Go."}]}])
    tiny.write_lines(folder / "own.jsonl", [{"prompt": [{"role": "user", "content": "Go."}], "tools": [{"name": "x"}]}])
    return folder


def job_of(folder, names, data=None, **keys):
    """`names` is a class, or a list of tools."""
    is_class = isinstance(names, str)
    code = {"class": f"{folder}/user.py:{names}"} if is_class else {"tools": [f"{folder}/user.py:{n}" for n in names]}
    return tiny.job(
        folder,
        algorithm={"name": "grpo", "kl_coef": 0},
        models={"actor": str(folder / "actor"), "reward": f"{folder}/rewards.py:even_share"},
        batch={"prompts": 1, "samples_per_prompt": 2},
        lengths={"prompt": 2000, "response": 40, "turns": 2, "observation": 4},
        sampling={},
        data=str(folder / (data or ("plain.jsonl" if is_class else "chat.jsonl"))),
        environment={**code, "max_turns": 9, **keys},
    )


def turn(text):
    return TOKENIZER.encode(text + "<eos>", add_special_tokens=False)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Player:
    def __init__(self, job):
        job = realplan.load_job(job)
        self.environments, self._data = Environments(job, TOKENIZER, {0}, {}), Dataset(job.data, job, TOKENIZER)

    def open(self, key, row=0, turns=()):
        return self.environments.open(key, f"sample {key}", self._data, row, turns).result(30)

    def send(self, key, text):
        return self.environments.step(key, turn(text))

    def say(self, key, text):
        reply = self.send(key, text).result(30)
        return reply._replace(tokens=TOKENIZER.decode(reply.tokens))


@pytest.fixture
def play(folder):
    before = set(psutil.Process().children())
    with ExitStack() as stack:

        def start(names, **keys):
            player = Player(job_of(folder, names, **keys))
            stack.enter_context(closing(player.environments))
            return player

        yield start
    assert set(psutil.Process().children()) <= before


def test_each_sample_has_an_environment_of_its_own_until_it_is_done(play, folder):
    player = play("Echo", max_turns=3)
    assert player.open(0, row=0)
    assert player.open(1, row=1)
    assert player.say(0, "x")[:3] == ("a:x", 0.5, False)
    assert player.say(1, "y")[:3] == ("b:y", 0.5, False)
    assert player.say(0, "z")[:3] == ("a:x,z", 0.5, False)
    assert player.say(0, "the last turn")[:3] == player.say(1, "end")[:3] == ("", 0.5, True)

    assert player.open(2, row=2, turns=[TurnTokens(turn("x"), turn("c:x")[:-1])])
    assert player.say(2, "y").tokens == "c:x,y"
    assert not player.open(2, row=2, turns=[TurnTokens(turn("x"), turn("c:other")[:-1])])
    assert not player.open(2, row=2, turns=[TurnTokens(turn("raise"), [])])
    player.environments.close()
    assert sorted(path.name for path in folder.glob("closed-*")) == ["closed-a", "closed-b", "closed-c"]


def test_coroutines_are_awaited_and_cancelled(play):
    player = play("Awaited", timeout_s=0.3, on_error=-1)
    assert player.open(0)
    assert player.open(1)
    hung = player.send(0, "hang")
    assert player.say(1, "x")[:3] == ("prompt Word", 1.0, False)
    reply = hung.result(30)
    assert (reply.reward, reply.done, reply.failures) == (-1, True, ("timed_out",))


def test_exactly_as_many_calls_as_allowed_run_at_once(play):
    player = play("Echo", concurrency=3)
    for key in range(9):
        player.open(key)
    replies = [player.send(key, "meet") for key in range(9)]
    assert {TOKENIZER.decode(reply.result(30).tokens) for reply in replies} == {"a:3"}


def test_a_failing_environment_ends_the_run_and_is_named_with_its_sample(play, caplog):
    player = play("Echo", timeout_s=0.5)
    for text, problem in {
        "raise": "KeyError: 'x'",
        "exit": "SystemExit: 3",
        "pair": r"expected \(observation: str, reward: finite number, done: bool\), not \('x,pair', 1\)",
        "nan": "expected .* not .*nan",
        "hang": "it took longer than timeout_s, 0.5 s",
        "crash": "its process was killed by signal 6",
    }.items():
        player.open(7, row=1)
        player.say(7, "x")
        with pytest.raises(realplan.RunError, match=rf"^Echo.step failed on sample 7 \(.*line 2\), turn 2: {problem}"):
            player.say(7, text)
    assert "0.5 s\n" in caplog.text
    assert "in misbehave" in caplog.text.partition("0.5 s\n")[2]
    player.open(8, row=3)
    with pytest.raises(realplan.RunError, match=r"Echo\.reset failed on sample 8 .* expected None from reset"):
        player.say(8, "x")


@pytest.mark.parametrize("how", ["crash", pytest.param("freeze", marks=pytest.mark.slow)])
def test_only_the_sample_that_takes_the_process_down_fails(play, how, monkeypatch):
    monkeypatch.setattr(host, "_REPORTING_S", 0.5)
    player = play("Echo", timeout_s=2, on_error=-1)
    for key in range(3):
        player.open(key, row=key)
        player.say(key, "x")
    beside, culprit = player.send(0, "slow"), player.send(1, how)
    assert culprit.result(30)[1:3] == (-1, True)
    assert TOKENIZER.decode(beside.result(30).tokens) == "a:x,slow"
    assert [player.say(key, "y").tokens for key in (0, 2)] == ["a:x,slow,y", "c:x,y"]


def results_in(reply):
    return [part.partition("</result>")[0] for part in reply.tokens.split("<result>")[1:]]


def test_tools_get_typed_arguments_and_every_failure_is_an_observation(play, caplog):
    player = play(TOOLS, timeout_s=0.5, max_turns=3)
    player.open(0)
    reply = player.say(0, call("add", numbers=[1, "2"], unit="m") + call("add", numbers="[4]") + call("nap", seconds=0))
    assert results_in(reply) == ["{'METRE': 3}", "{'METRE': 4}", "awake"]
    assert (reply.done, reply.tool_calls, reply.failures) == (False, 3, ())
    expected = {
        call("sub"): ("malformed", "there is no tool 'sub', only add, act, nap"),
        call("add"): ("malformed", "missing a required argument: 'numbers'"),
        call("add", numbers=3): ("malformed", "argument 'numbers': Input should be a valid list"),
        call("act", how="x", why=1): ("malformed", "got an unexpected keyword argument 'why'"),
        "<tool_call>[]</tool_call>": ("malformed", "a call is an object with the tool's name"),
        call("act", how="raise"): ("raised", "KeyError: 'x'"),
        call("act", how="hang"): ("timed_out", "it took longer than timeout_s, 0.5 s"),
        call("act", how="crash"): ("raised", "its process was killed by signal 6 (Aborted)"),
    }
    reply = player.say(0, "".join(expected) + call("act", how="fine"))
    assert results_in(reply) == [*(f"Error: {text}" for _, text in expected.values()), "fine"]
    assert reply.failures == tuple(kind for kind, _ in expected.values())
    assert caplog.text.count("act failed on sample 0 (") == 4
    assert player.say(0, call("act", how="crash")) == ("", 0.0, True, 0.0, 0, ())  # The last turn's are not made.
    player.open(1)
    assert player.say(1, "It is 3.")[:3] == ("", 0.0, True)


def test_a_file_is_read_once(play, folder):
    player = play("Echo", on_error=0)
    (folder / "user.py").write_text("broken")
    try:
        assert player.open(0)
        assert player.say(0, "x").tokens == "a:x"
    finally:
        (folder / "user.py").write_text(SOURCE)


def prepared(folder, job):
    return prepare(realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}}), folder / "run" / "draft")


def test_the_prompt_shows_the_tools_and_the_preview_what_follows_a_turn(folder, caplog):
    caplog.set_level("INFO", "realplan")
    setup = prepared(folder, job_of(folder, ["add"])).setup
    prompt = TOKENIZER.decode(Dataset(setup.job.data, setup.job, TOKENIZER, setup.tool_schemas).tokens(0).prompt)
    (schema,) = json.loads(prompt.split("\n")[1].removesuffix("<eos>"))
    assert schema["function"]["parameters"]["properties"]["numbers"] == {
        "type": "array",
        "items": {"type": "integer"},
        "description": "The lengths.",
    }
    assert r'between turns  "\n<go>user\n<result>OBSERVATION</result><eos>\n<go>assistant\n"' in caplog.text


@pytest.mark.parametrize(
    ("names", "data", "problem"),
    [
        ("Eco", None, "defines no class 'Eco'"),
        ("add", None, "is not a class"),
        ("Stepless", None, "has no method 'step'"),
        ("Built", None, "is made without arguments.*'size'"),
        ("Mute", None, "step gets only the turn's text"),
        ("Needy", None, r"reset cannot be called with the columns of .* \(prompt, Word\).*'secret'"),
        (["Echo"], None, "is not a function"),
        (["bare"], None, "a tool needs a type hint for each argument, and a docstring"),
        (["many"], None, "which 'parts' cannot take"),
        (["add"], "plain.jsonl", "line 1: is plain text.*data.as_messages"),
        (["add"], "own.jsonl", "line 1: has tools of its own"),
    ],
)
def test_bad_code_or_data_is_refused_before_a_worker_starts(folder, names, data, problem):
    with pytest.raises(realplan.InputError, match=problem):
        prepared(folder, job_of(folder, names, data))


def test_a_model_whose_template_drops_tools_is_refused_before_a_worker_starts(folder):
    job = job_of(folder, ["add"])
    job["data"] = {"path": job["data"], "chat_template_kwargs": {"chat_template": tiny.CHAT_TEMPLATE}}
    with pytest.raises(realplan.InputError, match="environment: the chat template does not show the tool 'add'"):
        prepared(folder, job)


RECORDING_REWARD = """
import json, pathlib

def record(completions):
    with open(pathlib.Path(__file__).with_name("completions.jsonl"), "a") as file:
        file.writelines(json.dumps(messages) + "\\n" for messages in completions)
    return [len(messages) for messages in completions]
"""


def test_a_run_calls_the_tools_that_the_model_names(folder, train, tmp_path):
    """A random model draws whole calls, since they are tokens of its vocabulary."""
    calls = [call("add", numbers=[index, 100]) for index in range(20)]
    calls += [call(name, how="raise") + " " * n for name in ("act", "nap") for n in range(6)]
    tokenizer = tokenizer_with(TEMPLATES["tagged_json"])
    tokenizer.add_tokens(calls)
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "actor", vocab_size=len(tokenizer), initializer_range=0.02))
    (tmp_path / "rewards.py").write_text(RECORDING_REWARD)
    job = job_of(folder, ["add", "act"], max_turns=3) | {
        "models": {"actor": str(tmp_path / "actor"), "reward": f"{tmp_path}/rewards.py:record"},
        "batch": {"prompts": 1, "samples_per_prompt": 6},
        "lengths": {"prompt": 800, "response": 300},
        "sampling": {"stop": [{"text": "</tool_call>"}]},
        "training": {"steps": 1},
    }
    run = train(job, {"default": {"devices": 0}})

    results = []
    for messages in tiny.read_lines(tmp_path / "completions.jsonl"):
        for asking, answer in zip(messages[:-1:2], messages[1::2], strict=True):
            name, arguments = asking["tool_calls"][0]["function"].values()
            expected = {"act": "Error: KeyError: 'x'", "nap": "Error: there is no tool 'nap', only add, act"}
            assert answer["content"] == (expected.get(name) or str({"METRE": sum(arguments["numbers"])}))
            results.append(name)
    assert set(results) == {"add", "act", "nap"}
    (metrics,) = tiny.read_lines(run / "metrics.jsonl")
    counted = [metrics[f"environment/{name}"] for name in ("tool_calls", "errors/raised", "errors/malformed")]
    assert counted == [len(results), results.count("act"), results.count("nap")]
    assert all('"name": "add"' in line["prompt"] for line in tiny.read_lines(run / "rollouts.jsonl"))
