"""A row of NeMo RL's summary becomes the plan that it describes. The rows are made up."""

from benchmarks.real_steps.nemo import step_row
from benchmarks.real_steps.runs import run_of

ROW = {"release": "v1", "algorithm": "GRPO", "model": "Qwen3-235B", "gpu": "GB200", "gpus": 64, "precision": "BF16"}
ROW |= {"policy_lag": "On policy", "max_seq_len": 4096, "mean_generated_len": 900, "step_s": 100}
ROW |= {"rollout_batch": 1024, "train_batch": 512, "gen_tp": 8}
ROW |= {"train_tp": 2, "train_cp": 1, "train_ep": 8, "train_pp": 4}


def layouts(run):
    return {each.call.name: each.layout for each in run.plan.program.runs}


def test_a_synchronous_run_has_its_batch_its_layouts_and_both_passes_on_all_gpus():
    run = run_of(step_row(ROW))
    job, placed = run.plan.job, layouts(run)
    assert (job.batch.samples, job.batch.minibatches, job.cluster.nodes) == (1024, 2, 16)
    assert set(placed) == {"actor_generate", "reference_infer", "actor_infer", "actor_train"}
    assert {layout.mesh for layout in placed.values()} == {range(64)}
    trainer = placed["actor_train"]
    assert (placed["actor_generate"].tp, trainer.tp, trainer.ep, trainer.stage_layers) == (8, 2, 8, (23, 24, 24, 23))


def test_an_asynchronous_run_gives_half_its_gpus_to_a_rollout_in_its_precision():
    run = run_of(step_row(ROW | {"policy_lag": "1-step Off", "precision": "FP8", "gpus": 128, "gen_tp": 4}))
    training, placed = run.plan.job.training, layouts(run)
    assert (training.staleness, training.rollout_dtype) == (1, "fp8")
    assert (placed["actor_train"].mesh, placed["actor_generate"].mesh) == (range(64), range(64, 128))
