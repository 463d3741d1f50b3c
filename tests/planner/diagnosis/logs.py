"""Writes small console logs in the shapes that verl, slime and AReaL print them."""

import pprint
import shlex

from realplan.planner.frameworks.check import check

A = "actor_rollout_ref"
RUNNER = "\x1b[36m(TaskRunner pid=7)\x1b[0m "

VERL = {
    f"{A}.model.path": "Qwen/Qwen2.5-7B-Instruct",
    f"{A}.model.use_remove_padding": True,
    f"{A}.actor.ppo_mini_batch_size": 128,
    f"{A}.actor.ppo_micro_batch_size_per_gpu": 8,
    f"{A}.actor.use_kl_loss": True,
    f"{A}.ref.log_prob_micro_batch_size_per_gpu": 8,
    f"{A}.rollout.log_prob_micro_batch_size_per_gpu": 8,
    f"{A}.rollout.name": "vllm",
    f"{A}.rollout.n": 4,
    f"{A}.rollout.enforce_eager": False,
    f"{A}.rollout.gpu_memory_utilization": 0.6,
    f"{A}.rollout.tensor_model_parallel_size": 2,
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 256,
    "data.max_prompt_length": 512,
    "data.max_response_length": 2048,
    "trainer.n_gpus_per_node": 8,
    "trainer.nnodes": 1,
    "trainer.use_v1": False,
}
TIMES_S = {"gen": 40.0, "old_log_prob": 8.0, "ref": 9.0, "update_actor": 30.0, "update_weights": 3.0}
LENGTHS = {"prompt_length/mean": 100, "prompt_length/max": 200, "response_length/mean": 900}

SLIME = (
    "python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 --colocate --hf-checkpoint /models/Qwen3-4B "
    "--rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256 --rollout-max-response-len 4096 "
    "--use-dynamic-batch-size --max-tokens-per-gpu 9216 --rollout-num-gpus-per-engine 2"
)
AREAL = """experiment_name: demo
allocation_mode: sglang.d4p1t1+d4p1t1
cluster: {n_nodes: 1, n_gpus_per_node: 8}
rollout:
  max_head_offpolicyness: 2
gconfig: {n_samples: 4, max_new_tokens: 1024}
actor:
  path: Qwen/Qwen2.5-1.5B-Instruct
  kl_ctl: 0.0
  ppo_n_minibatches: 1
  recompute_logprob: true
  mb_spec: {max_tokens_per_mb: 10240}
train_dataset: {batch_size: 256}
"""


def nested(settings):
    tree = {}
    for key, value in settings.items():
        *sections, leaf = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[leaf] = value
    return tree


def verl_dump(changes=(), prefix=RUNNER):
    return "".join(f"{prefix}{line}\n" for line in pprint.pformat(nested(VERL | dict(changes))).splitlines())


def verl_words(changes=()):
    settings = VERL | dict(changes)
    return ["python3", "-m", "verl.trainer.main_ppo", *(f"{key}={value}" for key, value in settings.items())]


def verl_launch(changes=()):
    return f"+ {shlex.join(verl_words(changes))}\n"


def verl_plan(changes=()):
    return check(None, verl_words(changes), device="h100", advise=False).reading.plan


def verl_step(number, metrics=LENGTHS, **changed_s):
    """Unless it is given, the step is the sum of the stages. A timer that is None is left out."""
    times_s = {name: time_s for name, time_s in (TIMES_S | changed_s).items() if time_s is not None}
    times_s.setdefault("step", sum(time_s for name, time_s in times_s.items() if name != "testing"))
    timers = {f"timing_s/{name}": time_s for name, time_s in times_s.items()}
    metrics = {"training/global_step": number, **metrics, **timers, "perf/time_per_step": times_s["step"]}
    return f"{RUNNER}step:{number} - {' - '.join(f'{name}:{value}' for name, value in metrics.items())}\n"


def verl_steps(count=3, metrics=LENGTHS, **changed_s):
    return "".join(verl_step(number, metrics, **changed_s) for number in range(1, count + 1))


def slime_rollout(number, rollout_s=50.0):
    lengths = {"rollout/response_len/mean": 3000.0, "rollout/response_len/max": 4096, "rollout/truncated_ratio": 0.375}
    return (
        f"(RolloutManager pid=3) [12:00] rollout.py:9 - perf {number}: {lengths | {'perf/rollout_time': rollout_s}}\n"
    )


def slime_training(number, wait_s=58.0):
    lengths = {"rollout/response_lengths": 3000.0, "rollout/total_lengths": 3150.0}
    times_s = {"sleep": 2.0, "update_weights": 4.0, "wake_up": 1.5, "train_wait": wait_s, "log_probs": 6.0}
    timers = {f"perf/{name}_time": time_s for name, time_s in (times_s | {"actor_train": 20.0, "train": 26.0}).items()}
    return f"(Actor pid=4) rollout {number}: {lengths}\n(Actor pid=4) perf {number}: {timers}\n"


def slime_steps(count=3):
    return "".join(slime_rollout(number) + slime_training(number) for number in range(count))


def areal_step(number, rollout_s=0.01):
    cells = {
        "ppo_actor/correct_seq_len/avg": 111,
        "ppo_actor/prompt_len/avg": 100,
        "ppo_actor/seq_len/avg": 400,
        "ppo_actor/seq_len/max": 900,
        "timeperf/eval": 2e-5,
        "timeperf/recompute_logp": 2,
        "timeperf/rollout": rollout_s,
        "timeperf/train_step": 7,
        "timeperf/update_weights": 1,
        "timeperf/clear_batches": 0.5,
    }
    texts = [f" {name:<30} │ {value: .4e} " for name, value in cells.items()]
    table = "".join(f"│{left}│{right}│\n" for left, right in zip(texts[::2], texts[1::2], strict=True))
    return f"20260101-12:00 StatsLogger INFO: Epoch 1/5 Step {number}/9 Train step {number}/45 done.\n{table}"


def areal_steps(count=3, rollout_s=0.01):
    return "".join(areal_step(number, rollout_s) for number in range(1, count + 1))
