"""`timeout_s` against functions that do all they can to outlast it."""

import subprocess
import textwrap

import psutil
import pytest

import realplan
from tests.processes import is_alive, wait_until
from tests.runtime.scoring import scoring

STUCK = {
    "sleeps": ("def", "time.sleep(600)"),
    "cancels the alarm": ("def", "signal.signal(signal.SIGALRM, signal.SIG_IGN); signal.alarm(0); time.sleep(600)"),
    "swallows all": ("def", "while True:\n try: time.sleep(600)\n except BaseException: pass"),
    "stays in C": ("def", "sum(range(10**15))"),
    "backtracks": ("def", "re.match('(a+)+$', 'a' * 64 + 'b')"),
    "stops itself": ("def", "os.kill(os.getpid(), signal.SIGSTOP)"),
    "awaits": ("async def", "await asyncio.sleep(600)"),
    "blocks the loop": ("async def", "await asyncio.sleep(0); time.sleep(600)"),
    "refuses to be cancelled": (
        "async def",
        "while True:\n try: await asyncio.sleep(600)\n except BaseException: pass",
    ),
}


def on_sample_1(kind, body):
    """A function that runs `body` for the response "1". The other coroutines are under way by then."""
    pause = "await asyncio.sleep(0.01)" if kind == "async def" else ""
    misdeed = textwrap.indent(body, "  ")
    return f"{kind} f(solution_str):\n if solution_str == '1':\n{misdeed}\n {pause}\n return int(solution_str)"


@pytest.mark.slow_except("cancels the alarm", "stays in C", "awaits", "blocks the loop")
@pytest.mark.parametrize("name", STUCK)
def test_on_error_stands_in_for_just_the_sample_that_overruns(inputs, tmp_path, name):
    with scoring(inputs, tmp_path, on_sample_1(*STUCK[name]), timeout_s=0.5, on_error=-1) as score:
        scores = score()
    assert scores.rewards == [0, -1, 7]
    assert [(scored.errors, scored.timeouts) for scored in scores.scored] == [(0, 0), (0, 1), (0, 0)]


@pytest.mark.slow_except("def-.*")
@pytest.mark.parametrize(
    ("kind", "body"),
    [("def", "os.kill(os.getpid(), signal.SIGKILL)"), ("async def", "await asyncio.sleep(0); os._exit(3)")],
)
def test_a_crash_is_an_error_of_its_sample(inputs, tmp_path, kind, body):
    with scoring(inputs, tmp_path, on_sample_1(kind, body), timeout_s=60, on_error=-1) as score:
        assert [(scored.parts["f"], scored.errors) for scored in score().scored] == [(0, 0), (-1, 1), (7, 0)]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def f(completions): time.sleep(600 * ('1' in completions)); return [0]", r"longer than timeout_s, 0\.5 s"),
        (on_sample_1("def", "os._exit(3)"), "its process exited with status 3"),
        (on_sample_1("def", "1 / 0"), "ZeroDivisionError"),
    ],
)
def test_without_on_error_the_run_ends_and_names_the_sample(inputs, tmp_path, source, problem):
    failure = pytest.raises(realplan.RunError, match=rf"f failed on sample 1 .*{problem}")
    with scoring(inputs, tmp_path, source, timeout_s=0.5) as score, failure:
        score()


@pytest.mark.parametrize("timeout_s", [None, 60])
def test_a_functions_own_alarms_work(inputs, tmp_path, timeout_s):
    source = """
    def expire(*_): raise TimeoutError
    def f(solution_str):
        assert signal.getitimer(signal.ITIMER_REAL)[0] == 0
        previous = signal.signal(signal.SIGALRM, expire)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            time.sleep(600)
        except TimeoutError:
            return 1
        finally:
            signal.signal(signal.SIGALRM, previous)
            signal.alarm(600)
    """
    with scoring(inputs, tmp_path, source, timeout_s=timeout_s) as score:
        assert score().rewards == [1, 1, 1]


def test_state_lasts_through_errors_and_sigterm_and_importing_is_not_timed(inputs, tmp_path):
    source = """
    time.sleep(0.6)
    calls = []
    def f(solution_str):
        calls.append(solution_str)
        os.kill(os.getpid(), signal.SIGTERM)
        return len(calls) / (solution_str != "1")
    """
    with scoring(inputs, tmp_path, source, timeout_s=0.5, on_error=0) as score:
        assert [score().rewards, score().rewards] == [[1, 0, 3], [4, 0, 6]]


def test_sigterm_spares_a_process_that_is_still_starting(inputs, tmp_path, monkeypatch):
    start = subprocess.Popen

    def start_and_terminate(*arguments, **options):
        child = start(*arguments, **options)
        child.terminate()
        return child

    with scoring(inputs, tmp_path, "def f(solution_str): return 1", timeout_s=60) as score:
        monkeypatch.setattr(subprocess, "Popen", start_and_terminate)
        assert score().rewards == [1, 1, 1]


def test_a_time_out_ends_what_the_function_started_and_picks_up_no_edit(inputs, tmp_path):
    body = f"""
    import pathlib, subprocess
    pathlib.Path("{tmp_path}/pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    pathlib.Path(__file__).write_text("def f(solution_str): return 99")
    time.sleep(600)
    """
    with scoring(inputs, tmp_path, on_sample_1("def", textwrap.dedent(body)), timeout_s=1, on_error=-1) as score:
        assert score().rewards == [0, -1, 7]
        pid = int((tmp_path / "pid").read_text())
        assert wait_until(lambda: not (psutil.pid_exists(pid) and is_alive(psutil.Process(pid))), 30)


def test_a_thread_that_a_cancelled_coroutine_leaves_does_not_starve_later_calls(inputs, tmp_path):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    pool = ThreadPoolExecutor(1)
    async def f(solution_str):
        await asyncio.wrap_future(pool.submit(time.sleep, 600 * (solution_str == "7")))
        return 1
    """
    with scoring(inputs, tmp_path, source, timeout_s=0.5, on_error=0) as score:
        assert [score().rewards, score().rewards] == [[1, 1, 0]] * 2
