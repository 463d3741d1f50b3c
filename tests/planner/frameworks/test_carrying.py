import shutil

import pytest
import yaml

import realplan
from realplan import InputError
from realplan.planner.frameworks.check import check
from tests.planner.frameworks.test_against import AREAL_FILE, LAUNCHES, A


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Check a launch with some more settings, and return the job in the file that is saved."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(AREAL_FILE)

    def saved(framework, settings, *overrides):
        (tmp_path / "run.sh").write_text(" ".join(f"{LAUNCHES[framework]} {settings}".split()))
        check(tmp_path / "run.sh", device="h100", overrides=overrides, advise=False).save("plan.yaml")
        return yaml.safe_load((tmp_path / "plan.yaml").read_text())["job"]

    return saved


def at(job, key):
    for part in key.split("."):
        job = job.get(part) if isinstance(job, dict) else None
    return job


def left(job):
    return [setting.split()[0] for setting in job["framework"]["source"]["not_carried"]]


REWARD = "reward.custom_reward_function"
CARRIED = {
    "verl": (
        f"""{A}.actor.clip_ratio_high=0.28 {A}.actor.loss_agg_mode=seq-mean-token-mean {A}.actor.kl_loss_type=mse
        algorithm.norm_adv_by_std_in_grpo=False {A}.rollout.temperature=0.7 {A}.rollout.top_k=-1 trainer.total_epochs=15
        data.train_files="['train.parquet']" data.val_files=val.parquet trainer.test_freq=5 data.truncation=left
        +data.apply_chat_template_kwargs.enable_thinking=False {REWARD}.path=rewards.py {REWARD}.name=exact
        +{REWARD}.reward_kwargs.bonus=0.5 {A}.actor.optim.lr_warmup_steps=10""",
        {
            "training.learning_rate": 2e-6,
            "training.warmup_steps": 10,
            "training.epochs": 15,
            "algorithm.clip_high": 0.28,
            "algorithm.loss_aggregation": "sequence_mean",
            "algorithm.kl_estimator": "k2",
            "algorithm.scale_advantages": False,
            "sampling.temperature": 0.7,
            "sampling.top_k": None,
            "data.path": "train.parquet",
            "data.overlong": "cut",
            "data.chat_template_kwargs": {"enable_thinking": False},
            "validation.data.path": "val.parquet",
            "validation.every": 5,
            "models.reward": {"function": "rewards.py:exact", "kwargs": {"bonus": 0.5}},
        },
    ),
    "openrlhf": (
        """--actor.adam.lr 5e-7 --actor.eps_clip 0.1 --actor.policy_loss_type gspo --train.num_episodes 3
        --data.prompt_dataset train.jsonl --data.input_key task --data.apply_chat_template --rollout.top_p 0.9""",
        {
            "training.learning_rate": 5e-7,
            "training.epochs": 3,
            "algorithm.clip_low": 0.1,
            "algorithm.clip_high": 0.1,
            "algorithm.importance_ratio": "sequence",
            "algorithm.loss_aggregation": "sequence_mean",
            "sampling.top_p": 0.9,
            "data.prompt_key": "task",
            "data.as_messages": True,
        },
    ),
    "slime": (
        """--lr 3e-6 --eps-clip 0.3 --lr-warmup-iters 20 --disable-grpo-std-normalization --prompt-data train.jsonl
        --label-key label --apply-chat-template-kwargs '{"enable_thinking":false}' --weight-decay 0.1""",
        {
            "training.learning_rate": 3e-6,
            "training.weight_decay": 0.1,
            "training.steps": 9,
            # A step has two updates.
            "training.warmup_steps": 10,
            "algorithm.clip_high": 0.3,
            "algorithm.loss_aggregation": "sequence_mean",
            "algorithm.scale_advantages": False,
            "data.answer_key": "label",
            "data.chat_template_kwargs": {"enable_thinking": False},
        },
    ),
    "areal": (
        """+actor.optimizer.lr=1.7e-5 +actor.eps_clip=0.4 +total_train_epochs=10 +gconfig.top_k=100000000
        +actor.reward_norm.mean_level=group +actor.reward_norm.std_level=null""",
        {
            "training.learning_rate": 1.7e-5,
            "training.epochs": 10,
            "algorithm.clip_high": 0.4,
            "algorithm.scale_advantages": False,
            "sampling.top_k": None,
        },
    ),
}

MORE = {
    "verl options": (
        f"""{A}.actor.entropy_coeff=0.01 {A}.actor.optim.betas=[0.8,0.9] algorithm.rollout_correction.rollout_is=token
        data.train_files=[a.parquet,b.parquet] data.val_files=[c.parquet,d.parquet] trainer.project_name=demo
        {REWARD}.path=pkg://trl/rewards {REWARD}.name=exact""",
        {
            "algorithm.entropy_coef": 0.01,
            "algorithm.dual_clip": 3,
            "algorithm.kl_clamp": 10,
            "algorithm.importance_cap": 2,
            "training.adam_betas": [0.8, 0.9],
            "data.path": ["a.parquet", "b.parquet"],
            "validation.data.path": ["c.parquet", "d.parquet"],
            "validation.every": None,
            "validation.before_training": True,
            "validation.greedy": True,
            "logging.wandb.project": "demo",
            "models.reward.function": "trl.rewards:exact",
        },
    ),
    "verl cispo": (
        f"""{A}.actor.policy_loss.loss_mode=cispo {A}.actor.clip_ratio_low=10 trainer.test_freq=5
        {A}.rollout.val_kwargs.temperature=1.0 {A}.rollout.val_kwargs.n=8 trainer.val_before_train=False""",
        {
            "algorithm.policy_loss": "cispo",
            "algorithm.clip_low": 1,
            "algorithm.dual_clip": None,
            "validation.samples_per_prompt": 8,
            "validation.before_training": False,
            "logging.wandb": None,
        },
    ),
    "openrlhf options": (
        """--actor.dual_clip 4 --actor.entropy_coef 0.01 --algo.advantage.is_correction_enable
        --algo.advantage.is_correction_threshold 0 3 --data.prompt_dataset OpenRLHF/prompts --eval.dataset a.jsonl,b.csv
        --eval.steps 5 --eval.temperature 1.0 --logger.wandb.key s3cret --logger.wandb.org lab""",
        {
            "algorithm.dual_clip": 4,
            "algorithm.entropy_coef": 0.01,
            "algorithm.importance_cap": 3,
            "training.adam_betas": [0.9, 0.95],
            "data.hub": "OpenRLHF/prompts",
            "validation.data.path": ["a.jsonl", "b.csv"],
            "validation.samples_per_prompt": 4,
            "logging.wandb.entity": "lab",
        },
    ),
    "slime options": (
        """--advantage-estimator cispo --entropy-coef 0.01 --use-tis --adam-beta2 0.98 --adam-eps 1e-15 --use-wandb
        --wandb-project demo --eval-interval 5 --eval-prompt-data a a.jsonl b b.jsonl --n-samples-per-eval-prompt 16
        --rollout-stop '</answer>'""",
        {
            "algorithm.policy_loss": "cispo",
            "algorithm.entropy_coef": 0.01,
            "algorithm.importance_cap": 2,
            "training.adam_betas": [0.9, 0.98],
            "training.adam_epsilon": 1e-15,
            "sampling.stop": ["</answer>"],
            "validation.data.path": ["a.jsonl", "b.jsonl"],
            "validation.before_training": True,
            "validation.samples_per_prompt": 16,
            "logging.wandb.project": "demo",
        },
    ),
    "areal options": (
        """+actor.c_clip=4 +actor.optimizer.beta2=0.95 +recover.mode=auto +recover.freq_secs=600 "+gconfig.stop=[END]"
        ++actor.use_decoupled_loss=true +actor.rejection_sampling.action=clamp +stats_logger.wandb.mode=offline
        +stats_logger.wandb.project=demo""",
        {
            "algorithm.dual_clip": 4,
            "algorithm.importance_cap": 5,
            "training.adam_betas": [0.9, 0.95],
            "training.checkpoint_every_minutes": 10,
            "sampling.stop": ["END"],
            "logging.wandb.mode": "offline",
        },
    ),
}


@pytest.mark.parametrize("case", CARRIED | MORE)
def test_what_means_the_same_is_carried(saved, case):
    settings, expected = (CARRIED | MORE)[case]
    job = saved(case.split()[0], settings)
    assert "s3cret" not in str(job)
    assert {key: at(job, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("framework", "settings", "job_key"),
    [
        ("verl", f"{A}.actor.loss_agg_mode=seq-mean-token-sum", "algorithm.loss_aggregation"),
        ("verl", f"{A}.actor.loss_agg_mode=seq-mean-token-sum-norm", "algorithm.loss_aggregation"),
        ("verl", f"{A}.actor.kl_loss_type=abs", "algorithm.kl_estimator"),
        ("verl", f"{A}.actor.optim.lr_warmup_steps_ratio=0.1", "training.warmup_steps"),
        ("verl", f"{A}.rollout.temperature=0", "sampling.temperature"),
        ("verl", f"{A}.actor.optim.lr=$RATE", "training.learning_rate"),
        ("verl", "data.train_files=[a.parquet,hdfs://b.parquet]", "data"),
        ("verl", "algorithm.rollout_correction.rollout_is=sequence", "algorithm.importance_cap"),
        ("verl", f"{A}.actor.clip_ratio_c=5 {A}.actor.policy_loss.loss_mode=gspo", "algorithm.dual_clip"),
        ("verl", f"{A}.actor.optim.betas=[0.8,0.9] model_engine=megatron", "training.adam_betas"),
        ("verl", f"{A}.rollout.val_kwargs.temperature=0.6 trainer.test_freq=5", "validation.greedy"),
        ("openrlhf", "--algo.advantage.is_correction_enable", "algorithm.importance_cap"),
        ("slime", "--use-tis --tis-clip-low 0.5", "algorithm.importance_cap"),
        ("slime", "--eps-clip-c 4 --advantage-estimator cispo", "algorithm.dual_clip"),
        ("verl", "data.truncation=right data.train_files=a.parquet", "data.overlong"),
        ("verl", "algorithm.adv_estimator=reinforce_plus_plus", "algorithm.scale_advantages"),
        ("openrlhf", "--actor.lr_scheduler cosine_with_min_lr", "training.schedule"),
        ("openrlhf", "--data.prompt_dataset a.jsonl@part", "data"),
        ("slime", "--lr-warmup-iters 7", "training.warmup_steps"),
        ("slime", "--lr-decay-style cosine --min-lr 1e-7", "training.schedule"),
    ],
)
def test_what_means_something_else_is_listed_and_gets_no_default(saved, framework, settings, job_key):
    job = saved(framework, settings)
    assert at(job, job_key) is None
    assert settings.split()[0].partition("=")[0] in left(job)


def test_the_rest_is_listed_by_name_and_the_layouts_settings_are_not(saved, tmp_path):
    job = saved("slime", "--wandb-key s3cret --rm-type math --lr 1e-6")
    assert left(job) == ["--wandb-key", "--rm-type"]
    assert "s3cret" not in (tmp_path / "plan.yaml").read_text()


def test_no_default_of_realplans_is_written_even_after_a_search(saved, tmp_path):
    job = saved("verl", f"{A}.actor.kl_loss_type=abs", "training.seed=7")
    realplan.search("plan.yaml", proposals=1).save("searched.yaml")
    searched = yaml.safe_load((tmp_path / "searched.yaml").read_text())["job"]
    for key in ("training.critic_learning_rate", "training.dtype", "algorithm.kl_estimator", "cluster.memory_margin"):
        assert at(job, key) is at(searched, key) is None
    assert (searched["algorithm"], searched["training"]) == (job["algorithm"], job["training"])
    assert (job["training"]["seed"], job["training"]["learning_rate"]) == (7, 2e-6)


def test_the_plan_opens_elsewhere_and_its_job_is_one_for_our_runtime(saved, tmp_path):
    saved("verl", f"data.train_files=/mnt/none/a.parquet {REWARD}.path=/mnt/none/r.py {REWARD}.name=exact")
    (folder := tmp_path / "a/b/c").mkdir(parents=True)
    moved = shutil.move(tmp_path / "plan.yaml", folder)
    assert realplan.load_plan(moved).predict().fits
    job = realplan.load_job(moved, ["framework=null"])
    assert (str(job.data.path), job.reward_function.function) == ("/mnt/none/a.parquet", "/mnt/none/r.py:exact")
    assert (job.framework, job.training.learning_rate) == (None, 2e-6)


def test_saving_does_not_replace_the_script(saved, tmp_path):
    saved("verl", "")
    with pytest.raises(InputError, match="would be lost"):
        check(tmp_path / "run.sh", device="h100", advise=False).save(tmp_path / "run.sh")
