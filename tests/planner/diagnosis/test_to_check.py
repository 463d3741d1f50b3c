"""The way from a log to a checked change."""

import json
import shlex

import pytest

import realplan
from realplan import InputError
from tests.planner.diagnosis import logs
from tests.planner.diagnosis.logs import A, verl_dump, verl_launch, verl_steps
from tests.planner.diagnosis.test_diagnose import command

pytestmark = pytest.mark.usefixtures("without_changes")
DYNAMIC = f"{A}.actor.use_dynamic_bsz=True"


@pytest.fixture(autouse=True)
def without_advice(monkeypatch):
    monkeypatch.setattr("realplan.planner.frameworks.check.Adviser.suggestions", lambda _: [])


@pytest.mark.parametrize(
    ("text", "name"),
    [(verl_dump() + verl_steps(), "output.txt"), (verl_launch() + verl_steps(), "RUN.LOG"), (verl_dump(), "died.out")],
    ids=["dump", "launch", "no step"],
)
def test_check_reads_a_logs_config_and_adds_settings(saved, text, name):
    verdict = realplan.check(saved(text, name), device="h100", settings=[DYNAMIC])
    assert verdict.valid
    assert verdict.prediction.step_s == logs.verl_plan({f"{A}.actor.use_dynamic_bsz": True}).predict().step_s


def test_a_script_is_not_taken_for_a_log(saved):
    script = saved(f"N=2\n{shlex.join(logs.verl_words())} trainer.nnodes=$N\n", "launch")
    assert realplan.check(script, device="h100").plan.job.cluster.nodes == 2


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (verl_steps(), {}, "is a log of verl without its whole config; check its launch script"),
        (verl_dump(), {"framework": "slime"}, "is a log of verl, and not of slime"),
        (verl_dump(), {"args": ["1"]}, "takes no --arg"),
    ],
    ids=["no config", "another framework", "an argument"],
)
def test_check_says_why_a_log_will_not_do(saved, text, options, cause):
    with pytest.raises(InputError, match=cause):
        realplan.check(saved(text), device="h100", **options)


@pytest.mark.parametrize(
    ("text", "version"),
    [
        (verl_dump({f"{A}.actor.use_kl_loss": False}) + verl_steps(), "0.10"),
        (f"{logs.SLIME}\n{logs.slime_steps()}", "0.3.2.dev"),
    ],
    ids=["an implied setting", "an implied override"],
)
def test_the_printed_command_checks_the_run_as_it_was_diagnosed(saved, tmp_path, text, version):
    log, profile, plan = saved(text, "my run.log"), tmp_path / "log.json", tmp_path / "plan.yaml"
    line = command("diagnose", log, "--device=h100", "--out", profile).stdout.splitlines()[-1]
    _, _, *words = shlex.split(line.partition("add its settings to: ")[2])
    assert words[words.index("--framework-version") + 1] == version
    checked = json.loads(command("check", "--json", "--out", plan, *words).stdout)
    assert checked["step_s"] == pytest.approx(realplan.diagnose(log, device="h100").to_dict()["corrected_step_s"])
    assert realplan.load_plan(plan).job.framework.version == version


@pytest.mark.parametrize("config", [verl_dump(), verl_launch()], ids=["dump", "launch"])
def test_settings_that_contradict_the_log_are_warned_of_first(diagnosed, config):
    same = [f"{A}.rollout.n=4", f"{A}.actor.use_kl_loss=true"]
    first = diagnosed(config + verl_steps(), settings=[*same, DYNAMIC]).findings[0]
    assert first.startswith(f"The log's config has another {A}.actor.use_dynamic_bsz than")
    assert "realplan check " in first
    assert first.endswith(f"--profile correction.json -- {' '.join(same)} {DYNAMIC}")
    assert diagnosed(config + verl_steps(), settings=same).findings[0].startswith("Of a step's")


@pytest.mark.parametrize(
    ("advice", "same"),
    [
        ("remove --optimizer-cpu-offload", ""),
        ("--max-tokens-per-gpu 8192, and remove --optimizer-cpu-offload", "--max-tokens-per-gpu 8192"),
    ],
)
@pytest.mark.parametrize("name", ["run.log", "run.sh"])
def test_advice_that_removes_a_flag_is_checked_as_printed(saved, name, advice, same):
    def checked(launch, settings):
        return realplan.check(saved(launch + "\n", name), device="h100", settings=settings).prediction.step_s

    offloading = f"{logs.SLIME} --optimizer-cpu-offload"
    assert checked(offloading, advice) == checked(logs.SLIME, same) != checked(offloading, same)
    with pytest.raises(InputError, match="has no flag '--optimizer-cpu-offload' to remove"):
        checked(logs.SLIME, advice)


def test_the_printed_command_always_takes_the_logs_lengths(saved):
    line = command("diagnose", saved(verl_dump() + verl_steps()), "--device=h100").stdout.splitlines()[-1]
    assert "diagnose with --out correction.json" in line
    assert "--profile correction.json" in line


@pytest.mark.parametrize(("total_gib", "warns"), [(79.11, False), (139.8, True)])
def test_a_device_that_the_log_contradicts_is_warned_of_first(diagnosed, total_gib, warns):
    memory = f"Memory-Usage before offload model: {{'gpu': '0', 'total_GB': {total_gib}, 'free_GB': 2.5}}"
    first = diagnosed(f"{logs.SLIME}\n{memory}\n{logs.slime_steps()}").findings[0]
    assert first.startswith("The log's GPUs have 140 GiB, and the h100 that is priced has 79.") == warns


def test_a_dumps_plan_names_no_default_and_counts_its_unknown_keys(saved):
    forks = {f"trainer.of_a_fork_{letter}": 1 for letter in "abcd"}
    dump = verl_dump({"trainer.resume_mode": "auto", "trainer.val_only": True, **forks})
    plan = realplan.check(saved(dump), device="h100").plan
    assert "trainer.val_only" in plan.job.source.not_carried
    assert "trainer.resume_mode" not in plan.job.source.not_carried
    assert repr(plan).count("of_a_fork") == 1


def test_a_log_is_no_script_to_export_against(saved):
    with pytest.raises(InputError, match="is a log, which has no launch to edit"):
        realplan.export(logs.verl_plan({}), "verl", against=saved(verl_dump()))
