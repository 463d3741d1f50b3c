"""Reading steps and configs out of console logs, as they are really saved."""

import gzip
import pprint
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realplan import InputError
from realplan.planner.diagnosis.logs import history, scanning
from realplan.planner.diagnosis.logs.printed_dict import printed_dict
from realplan.planner.diagnosis.logs.reading import read_log
from realplan.planner.frameworks.reading.command_line import flattened
from tests.planner.diagnosis import logs
from tests.planner.diagnosis.logs import LENGTHS, RUNNER, TIMES_S, A, verl_dump, verl_step, verl_steps

BAR = "Training Progress:   3%|█    | 3/105 [06:12<3:30:11, 123.6s/it]\r"
LOGS = {
    "verl": verl_dump() + verl_steps(),
    "slime": f"Running entrypoint for job 1: {logs.SLIME}\n{logs.slime_steps()}",
    "areal": logs.AREAL + logs.areal_steps(),
}


@pytest.fixture
def read(saved):
    return lambda content, name="run.log": read_log(saved(content, name)).reader.history


def contents(found):
    return found.config.settings, found.steps, found.restarts


def times_of(found, stage="gen"):
    return {step.number: step.metrics[stage] for step in found.steps}


def test_a_step_of_verl(read):
    found = read(LOGS["verl"])
    assert [step.metrics for step in found.steps] == [LENGTHS | TIMES_S | {"step": 90}] * 3
    assert [(step.number, step.warms_up) for step in found.steps] == [(1, True), (2, False), (3, False)]
    assert {key: str(value) for key, value in found.config.settings.items()} == {
        key: str(value) for key, value in logs.VERL.items()
    }


def test_verls_numbers_and_timers_of_other_versions(read):
    line = (
        "step:4 - response_length/mean:np.float64(12.5) - response_length_non_aborted/mean:99 - timing_s/gen:2"
        " - timing_s/gen_max:1.5 - timing_s/Role.RefPolicy:1e-05 - timing_s/sync_rollout_weights:0.25"
        " - timing_per_token_ms/gen:7 - timing_s/reward:nan - timing_s/step:5.000\n"
    )
    expected = {"response_length/mean": 12.5, "gen": 3.5, "ref": 1e-5, "update_weights": 0.25, "step": 5}
    assert read(line).steps[0].metrics == expected


def test_a_step_of_slime_is_put_together_from_three_lines(read):
    found = read(LOGS["slime"])
    times_s = {"gen": 50, "update_weights": 4, "sleep_and_wake": 3.5, "old_log_prob": 6, "update_actor": 20, "step": 84}
    lengths = {"response_length/mean": 3000, "response_length/max": 4096, "response_length/clip_ratio": 0.375}
    lengths |= {"prompt_length/mean": 150, "drawn_length/mean": 3000}
    assert [step.metrics for step in found.steps] == [times_s | lengths] * 3
    assert found.config.settings["hf-checkpoint"] == "/models/Qwen3-4B"


def test_slimes_next_rollout_may_end_before_this_training(read):
    rollouts = [logs.slime_rollout(number, 50.0 + number) for number in range(4)]
    found = read(rollouts[0] + "".join(rollouts[number + 1] + logs.slime_training(number) for number in range(3)))
    assert (times_of(found), found.restarts) == ({0: 50, 1: 51, 2: 52}, 0)


def test_megatrons_table_of_arguments_stands_in_for_slimes_command(read):
    arguments = {"hf_checkpoint": "/models/Qwen3-4B", "offload_train": "False", "ref_load": "None", "seed": "3"}
    table = "".join(f"  {name} {'.' * 20} {value}\n" for name, value in arguments.items())
    found = read(f"------ arguments ------\n{table}---- end of arguments ----\n  later .... 1\n{logs.slime_steps()}")
    flags = {"hf-checkpoint": "/models/Qwen3-4B", "offload-train": "False", "no-offload-train": True, "seed": "3"}
    assert found.config.settings == flags


@pytest.mark.parametrize("has_headers", [True, False])
def test_a_step_of_areal_is_the_sum_of_its_timers(read, has_headers):
    lines = LOGS["areal"].splitlines(keepends=True)
    found = read("".join(line for line in lines if has_headers or "StatsLogger" not in line))
    times_s = {"gen": 0.01, "old_log_prob": 2, "update_actor": 7, "update_weights": 1, "testing": 2e-5, "step": 10.51}
    lengths = {"prompt_length/mean": 100, "response_length/mean": 300, "response_length/max": 800}
    assert [step.metrics for step in found.steps] == [pytest.approx(times_s | lengths)] * 3
    assert found.config.settings["actor.mb_spec.max_tokens_per_mb"] == 10240


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: f"\ufeff{text}",
    "no colours": lambda text: text.replace("\x1b[36m", "").replace("\x1b[0m", ""),
    "colours without escapes": lambda text: text.replace("\x1b", ""),
    "bars before lines": lambda text: text.replace("\n(", f"\n{BAR}(").replace(f"\n{RUNNER}", f"\n{BAR}{RUNNER}"),
    "bar into a step": lambda text: text.replace(f"{RUNNER}step:", f"{BAR[:-1]}{RUNNER}step:"),
    "stray bytes": lambda text: b"\xff\xfe\x00 a sample\n" + text.encode() + b"\xe2\x82",
    "rotated in place": lambda text: "\0" * 5000 + "\n" + text,
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("framework", LOGS)
def test_a_log_reads_the_same_however_it_was_saved(read, framework, way):
    assert contents(read(SAVED_AS[way](LOGS[framework]))) == contents(read(LOGS[framework]))


def test_a_packed_log(read):
    packed = gzip.compress(LOGS["verl"].encode())
    assert contents(read(packed, "run.log.gz")) == contents(read(LOGS["verl"]))
    with pytest.raises(InputError, match="cannot be unpacked"):
        read(packed[:-20], "run.log.gz")


@pytest.mark.parametrize("prefix", ["", "2026-01-01T12:00:00Z ", "(main_task pid=7, ip=10.0.0.1) ", f"0: {RUNNER}"])
def test_a_dump_under_any_prefix(read, prefix):
    assert read(verl_dump(prefix=prefix) + verl_steps()).config == read(LOGS["verl"]).config


def test_other_processes_may_write_between_and_into_the_lines_of_a_dump(read):
    other = "\x1b[36m(Worker pid=9)\x1b[0m  'nnodes': 64},\n"
    lines = verl_dump().splitlines()
    noisy = "".join(f"{line}{other}{other}a warning\n" for line in lines)
    assert read(noisy + verl_steps()).config == read(LOGS["verl"]).config


_KEYS = st.text("abc_", min_size=1, max_size=12)
_WORDS = st.text('ab/{}[]:,"', max_size=12)
_LEAVES = st.none() | st.booleans() | st.integers(-9, 9999) | st.just(1e-6) | _WORDS | st.lists(_WORDS, max_size=3)
_TREES = st.recursive(_LEAVES, lambda inner: st.dictionaries(_KEYS, inner, min_size=1, max_size=4), max_leaves=12)


@settings(max_examples=60)
@given(_TREES, st.sampled_from([40, 80, 10_000]))
def test_whatever_pprint_prints_is_read_back(tree, width):
    text = "".join(f"{RUNNER}{line}\n" for line in pprint.pformat({"top": {"key": tree}}, width=width).splitlines())
    found, end = printed_dict(scanning.Hit("'top': {", f"{text}more\n", 0, text.index("\n") + 1))
    expected = {k: str(v) if type(v) in (int, float) else v for k, v in flattened({"top": {"key": tree}})}
    assert (found, end) == (expected, len(text))


@pytest.mark.parametrize("framework", LOGS)
def test_a_log_cut_anywhere_in_its_last_step_has_that_step_right_or_not_at_all(read, framework):
    text = LOGS[framework]
    whole, counts = read(text).steps, set()
    for end in range(len(text) - 300, len(text)):
        steps = read(text[:end]).steps
        counts.add(len(steps))
        for step, expected in zip(steps, whole, strict=False):
            # AReaL's last cell here is a minor timer, which only the step's sum includes.
            assert step.metrics == pytest.approx(expected.metrics, rel=0.05 if framework == "areal" else 0), end
    assert counts == {2, 3}


@pytest.mark.parametrize("block_chars", [61, 997, 4001])
@pytest.mark.parametrize("framework", LOGS)
def test_the_ends_of_blocks_change_nothing(read, monkeypatch, framework, block_chars):
    text = BAR * 100 + LOGS[framework] + BAR * 200
    expected = contents(read(text))
    for name, size in {"_BLOCK_CHARS": block_chars, "_LINE_CHARS": 500, "_AHEAD_CHARS": 3000}.items():
        monkeypatch.setattr(scanning, name, size)
    assert contents(read(text)) == expected


def test_memory_does_not_grow_with_a_line_that_never_ends(saved):
    def peak_bytes(mib):
        path = saved(LOGS["verl"] + "x" * mib * 2**20)
        tracemalloc.start()
        try:
            assert len(read_log(path).reader.history.steps) == 3
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(48) < 1.1 * peak_bytes(16)


def test_only_the_latest_steps_are_kept_and_the_others_counted(read, monkeypatch):
    monkeypatch.setattr(history, "MOST_STEPS", 4)
    found = read(verl_steps(10))
    assert (list(times_of(found)), found.forgotten) == ([7, 8, 9, 10], 6)


@pytest.mark.parametrize("between", ["", verl_dump({"trainer.resume_mode": "auto"})])
def test_of_a_step_that_a_restart_repeats_the_later_counts(read, between):
    found = read(verl_dump() + verl_steps(4) + between + verl_step(3, gen=70) + verl_step(4, gen=41))
    assert (times_of(found), found.restarts, found.changed) == ({1: 40, 2: 40, 3: 70, 4: 41}, 1, [])
    assert [step.number for step in found.steps if step.warms_up] == [1, 3]


def test_a_restart_with_another_config_leaves_out_the_steps_before(read):
    found = read(LOGS["verl"] + verl_dump({f"{A}.rollout.n": 8}) + verl_step(4, gen=80))
    assert (times_of(found), found.changed, found.under_other_configs) == ({4: 80}, [f"{A}.rollout.n"], 3)
    assert found.config.settings[f"{A}.rollout.n"] == "8"


def test_a_restart_that_dies_before_a_step_changes_nothing(read):
    assert contents(read(LOGS["verl"] + verl_dump({f"{A}.rollout.n": 8}))) == contents(read(LOGS["verl"]))


def test_a_line_that_two_loggers_print_is_one_step(read):
    assert contents(read(verl_dump() + "".join(verl_step(n) * 2 for n in (1, 2, 3)))) == contents(read(LOGS["verl"]))


def test_a_cut_dump_gives_way_to_the_launch_command(read):
    found = read(logs.verl_launch() + verl_dump()[:900] + "\n" + verl_steps())
    assert list(found.config.words) == logs.verl_words()[2:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "is empty"),
        (gzip.compress(LOGS["verl"].encode()), "is not UTF-8 text"),
        (LOGS["verl"].encode("utf-16"), "save it as UTF-8"),
        ("epoch 1: loss 0.3\n", "no finished step of a known framework"),
        (verl_dump() + "step:0 - val/score:0.1\n", "config of a run of verl, but no finished step"),
        (verl_dump() + "torch.OutOfMemoryError: CUDA out\x07 of memory\n", r"last error is: OutOfMemoryError: .*\\x07"),
        (f"{logs.SLIME}\n{logs.slime_rollout(0)}", "config of a run of slime, but no finished step"),
    ],
    ids=["empty", "archive", "utf-16", "other", "no step", "crash", "only a rollout"],
)
def test_a_log_that_cannot_be_used_gets_the_cause(read, content, cause):
    with pytest.raises(InputError, match=f"run.log: .*{cause}"):
        read(content)
