"""A script's arguments, its folder, its loops, the files that it names, and trainers that are not supported."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import realplan
from realplan import InputError
from realplan.cli import app
from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.reading.sources import load_config
from realplan.planner.frameworks.shell.script import read_script
from realplan.planner.frameworks.shell.values import first_unknown
from tests.planner.frameworks.configs import AREAL_TOO_FEW, A

VERL = f"python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {A}.actor.use_dynamic_bsz=True"
LAUNCH = f"{VERL} {A}.rollout.name=vllm {A}.rollout.n=4 {A}.model.path=qwen3-0.6b"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path.cwd()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def loaded(text, name="jobs/run.sh", words=(), arguments=()):
    notes = Notes()
    return load_config(write(name, text), words, None, {}, notes, arguments)[1], notes


def test_arguments_reach_the_script_and_its_launch():
    text = f'[ $# -ge 2 ] || exit 1\nn=$1; name=$2; shift 2\n{LAUNCH} trainer.nnodes=$n trainer.name="$name" "$@"'
    config, _ = loaded(text, arguments=["3", "a b", "data.train_batch_size=512"])
    assert [config.get(key) for key in ("trainer.nnodes", "trainer.name", "data.train_batch_size")] == [
        "3",
        "a b",
        "512",
    ]


def test_the_command_and_the_function_take_arguments_and_name_the_files():
    write("jobs/size.sh", "NODES=$1")
    script = write("jobs/run.sh", f'source "$(dirname "$0")/size.sh"\n{LAUNCH} trainer.nnodes=$NODES $2')
    verdict = realplan.check(script, device="h100", args=[2])
    assert verdict.reading.job.cluster.nodes == 2
    assert "jobs/size.sh" in repr(verdict)
    words = f"check {script} --device h100 --arg 1 --arg trainer.n_gpus_per_node=4 --json"
    printed = json.loads(CliRunner().invoke(app, words.split()).stdout)
    assert printed["files"] == ["jobs/run.sh", "jobs/size.sh"]
    assert printed["step_s"] > verdict.prediction.step_s


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (f"[ $# -ge 1 ] || exit 1\n{LAUNCH}", ""),
        (f"{LAUNCH} trainer.nnodes=${{2:?nodes}}", ""),
        (f"{LAUNCH} {A}.model.path=$1", ""),
        (f"{LAUNCH} trainer.experiment_name=$1", "my-run"),
    ],
)
def test_a_script_that_lacks_an_argument_is_told_how_to_get_it(text, settings):
    with pytest.raises(InputError, match="--arg"):
        realplan.check(write("run.sh", text), device="h100", settings=settings)


def test_arguments_are_never_dropped_in_silence():
    assert "--arg changes nothing" in loaded(f"n=${{#A[@]}}; {LAUNCH}", arguments=["4"])[1].assumptions[0]
    with pytest.raises(InputError, match="takes no --arg"):
        loaded(AREAL_TOO_FEW, "areal.yaml", arguments=["4"])
    options = f"N=1; while getopts n: o; do N=$OPTARG; done; {LAUNCH} trainer.nnodes=$N"
    assert loaded(options)[0].count("trainer.nnodes") == 1
    with pytest.raises(InputError, match="getopts is not followed"):
        loaded(options, arguments=["-n", "4"])


def test_the_folder_is_the_current_one_until_the_script_leaves_it(here):
    write("jobs/inner/two.sh", "launch $(dirname $0)")
    text = 'launch $(pwd) $PWD; (cd /); cd "$(dirname $0)"; launch $(pwd) $PWD $(realpath ..); bash inner/two.sh'
    launches = [words[1:] for words, *_ in read_script(write("jobs/run.sh", text), {}).commands if words[0] == "launch"]
    assert launches == [(f"{here}",) * 2, (f"{here}/jobs", f"{here}/jobs", f"{here}"), (f"{here}/jobs/inner",)]


@pytest.mark.parametrize(
    "loop",
    [
        "for ((i = 0; i < 600; i++))",
        "for ((i = 600; i; i--))",
        "while [ $n -lt 600 ]",
        "for i in " + "x " * 600,
    ],
    ids=lambda loop: loop[:24],
)
def test_a_long_loop_is_followed_to_its_end(loop):
    script = read_script(write("run.sh", f"n=0; {loop}; do n=$((n + 1)); done; launch $n"), {})
    assert (script.commands[-1].words, script.doubts) == (("launch", "600"), [])


@pytest.mark.parametrize("step", ["n=$((n + 1))", "((n++))"])
@pytest.mark.parametrize(
    "loop",
    [
        "for ((i = 0; i < 5000; i++))",
        "for ((i = 0; i < $(nproc); i++))",
        "for i in $(seq 600)",
        "for i in {1..8}",
        "for i in data/*.parquet",
        "while [ $n -lt $(nproc) ]",
        "until ray status",
    ],
)
def test_a_loop_that_is_cut_says_so_and_leaves_no_wrong_number(loop, step):
    script = read_script(write("run.sh", f"n=0; m=7\n{loop}; do {step}; done; launch $n $m"), {})
    _, counted, untouched = script.commands[-1].words
    assert (first_unknown(counted), untouched) == ("the loop at line 2", "7")
    assert "run.sh, line 2 is not followed to its end" in script.doubts[0]


def test_each_remark_and_each_launch_counts_once():
    text = f"for i in 1 2 3; do if probe $i; then break; fi; source absent.sh; declare -i n=1; {LAUNCH}; done"
    assert len(loaded(text)[1].assumptions) == 3


@pytest.mark.parametrize(
    ("launch", "file"),
    [
        ("python -m verl.trainer.main_ppo", "verl/trainer/config/mine.yaml"),
        ("python -m recipe.x.main_x --config-path=conf", "recipe/x/conf/mine.yaml"),
        ("python recipe/x/main_x.py --config-path ../conf", "recipe/conf/mine.yaml"),
        ("python -m verl.trainer.main_ppo --config-path $(pwd)/conf", "conf/mine.yaml"),
        ("python -m verl.trainer.main_ppo --config-dir conf", "conf/mine.yaml"),
        ("cd jobs; python -m verl.trainer.main_ppo --config-dir conf", "jobs/conf/mine.yaml"),
    ],
)
def test_a_named_config_is_read_only_where_hydra_finds_it(here, launch, file):
    for decoy in {"mine.yaml", "conf/mine.yaml", "jobs/mine.yaml", "jobs/conf/mine.yaml", "config/mine.yaml"} - {file}:
        write(decoy, "trainer: {nnodes: 5}")
    config, notes = loaded(f"{launch} --config-name mine")
    assert "trainer.nnodes" not in config.given
    assert f"whatever {here / file} sets" in next(iter(notes.unmodelled))

    write(file, "trainer: {nnodes: 3}")
    config, notes = loaded(f"{launch} --config-name mine")
    assert (config.count("trainer.nnodes"), notes.files[-1], notes.unmodelled) == (3, here / file, {})


def test_areals_config_is_found_from_the_folder_of_its_launch():
    write("jobs/math.yaml", AREAL_TOO_FEW)
    with pytest.raises(InputError, match="no such file"):
        loaded("python train_math.py --config math.yaml")
    assert loaded("cd jobs && python train_math.py --config math.yaml")[0].count("cluster.n_gpus_per_node") == 4


def test_another_programs_config_is_not_taken_for_areals():
    write("eval.yaml", "tasks: [gsm8k]")
    assert loaded(f"{LAUNCH}\npython score.py --config eval.yaml")[0].count(f"{A}.rollout.n") == 4
    with pytest.raises(InputError, match="no PPO or GRPO launch"):
        loaded("python score.py --config eval.yaml")


NEMO_YAML = "grpo: {num_prompts_per_step: 8}\npolicy: {model_name: Qwen/Qwen3-8B}"
TRL_YAML = "model_name_or_path: Qwen/Qwen3-8B\nnum_generations: 8"


@pytest.mark.parametrize(
    ("command", "title"),
    [
        ("trl grpo --config absent.yaml", "TRL"),
        ("accelerate launch --config_file zero3.yaml train.py --num_generations 8", "TRL"),
        ("accelerate launch mine.py --config trl.yaml", "TRL"),
        ("uv run examples/run_grpo_math.py --config absent.yaml", "NeMo-RL"),
        ("python mine.py ++policy.generation.backend=vllm", "NeMo-RL"),
        ("python mine.py --config nemo.yaml", "NeMo-RL"),
        ("deepspeed --module openrlhf.cli.train_ppo --pretrain qwen3-8b", "without Ray"),
        ("deepspeed examples/train_ppo.py --pretrain qwen3-8b", "without Ray"),
    ],
)
def test_another_trainer_is_refused_by_name_in_a_command_and_in_a_script(command, title):
    write("trl.yaml", TRL_YAML), write("nemo.yaml", NEMO_YAML)
    for source in ({"settings": shlex.split(command)}, {"script": write("run.sh", f"set -x\n{command} | tee log")}):
        with pytest.raises(InputError, match=f"{title}.*which is not supported"):
            realplan.check(**source, device="h100")


@pytest.mark.parametrize("framework", [None, "verl"])
@pytest.mark.parametrize(
    ("name", "text", "title"),
    [
        ("a.yaml", TRL_YAML, "TRL"),
        ("a.yaml", NEMO_YAML, "NeMo-RL"),
        ("a.yaml", "program: openrlhf.cli.train_ppo\npretrain: qwen3-8b", "without Ray"),
        (
            "a.sh",
            "read -r -d '' c <<EOF\nopenrlhf.cli.train_ppo \\\n --bf16\nEOF\ndeepspeed --module $c",
            "without Ray",
        ),
        ("a.sh", 'COMMAND="uv run mine.py" sbatch --nodes=2 ray.sub', "NeMo-RL"),
    ],
)
def test_another_trainers_file_is_refused_by_name(name, text, title, framework):
    with pytest.raises(InputError, match=f"{title}.*which is not supported"):
        realplan.check(write(name, text), device="h100", framework=framework)


def test_a_supported_launch_is_read_beside_another_trainers():
    assert loaded(f"trl sft --config warm.yaml\n{LAUNCH}")[0].count(f"{A}.rollout.n") == 4


@pytest.mark.parametrize("start", ["bash inner.sh", "bash -eo pipefail -x inner.sh", "./inner.sh", "srun sh inner.sh"])
def test_a_script_that_another_starts_is_the_one_launch(start):
    write("inner.sh", f'{LAUNCH} trainer.nnodes=${{NODES:-3}} data.train_batch_size=$BATCH "$@"')
    config, notes = loaded(f"NODES=2; export BATCH=96\n{start} {A}.rollout.n=6")
    assert [config.count(key) for key in ("trainer.nnodes", "data.train_batch_size", f"{A}.rollout.n")] == [3, 96, 6]
    assert not notes.assumptions


@pytest.mark.parametrize("start", ["bash absent.sh", "./absent.sh", "sbatch --nodes=2 absent.slurm"])
def test_settings_for_a_script_that_was_not_read_are_no_whole_config(start):
    with pytest.raises(InputError, match=r"hands its settings to .*absent\.s\w+, which was not read"):
        loaded(f"{start} {A}.model.path=qwen3-0.6b {A}.rollout.n=6")


def test_an_inner_script_that_gives_up_is_named():
    write("inner.sh", f'[ -n "$DATA" ] || {{ echo "set DATA"; exit 1; }}\n{LAUNCH} "$@"')
    with pytest.raises(InputError, match=r"inner\.sh exits at line 1, after 'set DATA'"):
        loaded(f"bash inner.sh {A}.rollout.n=6\nexit $?")


def test_a_file_sees_the_variables_that_the_script_exports():
    write("job.yaml", AREAL_TOO_FEW + "seed: ${oc.env:A,1}${oc.env:B,1}${oc.env:C,1}\n")
    assert loaded("export A=2; B=3; C=4 python train.py --config job.yaml")[0].get("seed") == "214"


def test_variables_within_a_programs_output_are_no_references():
    config, _ = loaded(f"p=1; n=$(expr ${{p}} + 1)\n{LAUNCH} trainer.nnodes=$n")
    with pytest.raises(InputError, match=r"depends on \$\(expr \$\{p\} \+ 1\), which only running gives"):
        config.count("trainer.nnodes")


@pytest.mark.parametrize("folder", ["$HOME/project", "/on/the/cluster"])
def test_the_current_folder_stands_in_for_one_that_is_not_here(folder):
    write("conf/job.yaml", AREAL_TOO_FEW)
    config, notes = loaded(f"cd {folder}\npython train.py --config conf/job.yaml")
    assert config.count("gconfig.n_samples") == 4
    assert any(f"{folder}, is not here" in each and "conf/job.yaml is read" in each for each in notes.assumptions)


def test_a_file_under_an_unset_variable_names_the_variable():
    with pytest.raises(InputError, match="give --env ROOT=VALUE"):
        loaded("python train.py --config $ROOT/job.yaml")


@pytest.mark.parametrize(("order", "samples"), [("other, _self_", 2), ("other", 2), ("_self_, other", 5)])
def test_a_defaults_list_is_applied_in_its_order(order, samples):
    write("other.yaml", f"{A}: {{rollout: {{n: 5}}}}")
    config, _ = loaded(f"defaults: [{order}]\n{A}: {{rollout: {{n: 2}}}}", "job.yaml")
    assert config.count(f"{A}.rollout.n") == samples


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'if [ "$1" = 0 ]; then\n  {LAUNCH}\nfi', "no branch that is taken reaches it; --arg VALUE"),
        ("sbatch --wrap=\"srun bash -c 'cd /x; bash /x/train.sh a=1'\"", "it starts /x/train.sh, which was not read"),
        ("#!/bin/bash\n\n", "the script is empty"),
        ("python train.py", "name it with --framework"),
    ],
)
def test_a_script_without_a_launch_is_told_why(text, cause):
    with pytest.raises(InputError, match=cause):
        loaded(text)


def test_a_missing_setting_is_put_down_to_the_file_that_is_not_here():
    script = write("run.sh", f"python train.py --config-name ours {A}.rollout.n=4")
    with pytest.raises(InputError, match=r"names no actor model.*config/ours\.yaml sets, because that file is not"):
        realplan.check(script, device="h100")


def test_a_terminal_without_unicode_gets_escapes():
    Path("run.sh").write_text(f"{LAUNCH} {A}.model.path=/zo\N{LATIN SMALL LETTER E WITH DIAERESIS}/Qwen3-0.6B", "utf-8")
    command = [sys.executable, "-c", "from realplan.cli import main; main()", "check", "run.sh", "--device", "h100"]
    ran = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert r"/zo\xeb/Qwen3-0.6B" in ran.stdout


def test_a_launch_that_lacks_a_backslash_is_said_to():
    slime = write("slime.sh", "python3 train.py --actor-num-gpus-per-node 8 --colocate\n  --hf-checkpoint qwen3-4b\n")
    with pytest.raises(InputError, match="backslash is missing after '8 --colocate', so the shell would run --hf-"):
        realplan.check(slime, device="h100")
    notes = Notes()
    _, config = load_config(Path(write("verl.sh", f"{LAUNCH}\n  trainer.nnodes=2\n")), (), None, {}, notes)
    assert "trainer.nnodes" not in config.given
    assert "would run trainer.nnodes=2 as a command" in notes.assumptions[0]
