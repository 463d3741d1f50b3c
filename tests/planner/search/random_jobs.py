"""Small random jobs whose memory is tight and whose links are slow, and random plans for them."""

from functools import cache

import numpy as np

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.search.bound.branch_and_bound import new_proof_state, refute
from realplan.planner.search.bound.relaxation import relax
from realplan.planner.search.space.candidates import mesh_starts
from realplan.planner.search.space.space import Space
from realplan.planner.search.space.tables import CHOICE


def random_job(seed, algorithm, nodes=None, node=None, **changes):
    rng = np.random.default_rng(seed)
    has_lora = isinstance(algorithm, str) and algorithm.endswith(" with lora")
    algorithm = algorithm.removesuffix(" with lora") if has_lora else algorithm

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def model():
        config = {"num_hidden_layers": pick(4, 6, 9), "hidden_size": pick(1024, 2048), "num_attention_heads": 8}
        config |= {"num_key_value_heads": pick(1, 2, 8), "intermediate_size": 4096, "vocab_size": 8000}
        experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 1024}
        return config | {"tie_word_embeddings": pick(True, False)} | pick({}, {}, experts)

    cluster = {
        "device": pick("a100", "h100"),
        "nodes": nodes or pick(1, 2, 3),
        "devices_per_node": node or pick(2, 4, 6),
    }
    if algorithm == "ppo on racks":
        algorithm = "ppo"
        cluster |= {"nodes": pick(3, 4, 5, 6), "devices_per_node": pick(2, 4), "nvlink_domain_nodes": pick(2, 3)}
    devices = cluster["nodes"] * cluster["devices_per_node"]
    room_gib = pick(5, 8, 14, 60) if algorithm == "ppo" else pick(1, 2, 4, 30)
    cluster |= {"memory_gib": 3.5 + room_gib / devices**0.5, "inter_node_gbyte_s": pick(1, 25)}
    job = {
        "algorithm": algorithm,
        "models": {"actor": model(), **({"critic": model()} if algorithm == "ppo" else {})},
        "cluster": cluster,
        "batch": {"prompts": pick(8, 30, 128), "minibatches": pick(1, 2)},
        "lengths": {"prompt": pick(64, 512), "response": pick(32, {"mean": 100, "max": 1000})},
    }
    if algorithm == "long ppo":
        job |= {"algorithm": "ppo", "models": {"actor": model(), "critic": model()}}
        job["lengths"]["response"] = pick(20_000, {"mean": 3000, "max": 35_000})
        cluster["memory_gib"] = pick(9, 12, 16, 40)
    if algorithm == "stale remax":
        job |= {"algorithm": "remax", "training": {"staleness": pick(1, 2)}}
    if algorithm == "grpo with turns":
        answers = pick({"class": "game.py:Game"}, {"tools": "tools.py:add"})
        job["environment"] = answers | {"time_per_turn_s": pick(0, 0.002, 0.02, 1), "concurrency": pick(8, 256, 256)}
        job["lengths"] = (changes.pop("lengths", None) or job["lengths"]) | {
            "turns": pick(1.5, 4),
            "observation": pick(0, 8),
        }
    if algorithm in ("grpo with levers", "grpo with turns"):
        job |= {"algorithm": {"name": "grpo", "kl_coef": 0, "dynamic_sampling": pick(None, {"kept_share": 0.4})}}
        job["training"] = {"partial_rollout_tokens": pick(None, 8, 30, 30), "staleness": pick(0, 0, 1)}
        job["speculation"] = pick(None, *({"acceptance": chance} for chance in (0.1, 0.3, 0.6, 1)))
    if algorithm == "grpo in fp8":
        job |= {"algorithm": "grpo", "training": {"rollout_dtype": "fp8"}}
        cluster["device"] = "h100"
    if "grpo" in str(algorithm):
        job["batch"]["samples_per_prompt"], job["models"]["reward"] = 4, "rewards.py:score"
    if has_lora:
        lora = {"rank": pick(4, 64, 256), "targets": pick(None, ["q_proj", "v_proj"], ["o_proj"])}
        job["training"] = job.get("training", {}) | {"lora": lora}
        cluster["memory_gib"] = 3.5 + room_gib / 2 / devices**0.5
    return realplan.load_job(job | changes)


def space_of(job):
    return Space.with_fsdp(CostModel(job))


@cache
def random_space(seed, algorithm):
    """Pricing takes most of a test's time, so tests share these and must not change them."""
    return space_of(random_job(seed, algorithm))


def outcome(space, step_s):
    """Says whether the relaxed problem reaches this step time."""
    problem = relax(space)
    return refute(problem, new_proof_state(problem), step_s, 10**6)[0]


def random_plan(space, rng):
    calls, plan, done = space.tables.calls, np.zeros(len(space.tables.calls), CHOICE), 0
    for index, call in enumerate(calls):
        plan[index]["row"] = rng.integers(call["first_row"], call["end_row"])
        size = space.tables.rows[plan[index]["row"]]["size"]
        plan[index]["first_device"] = rng.choice(mesh_starts(space.job.cluster, size))
        plan[index]["offload"] = rng.choice([parts for parts in range(8) if call["offloads"] >> parts & 1])
        # Left to chance, a reallocation would seldom overlap a call, and two calls seldom share a copy.
        rows = space.rows_of(index)
        if len(plain := np.flatnonzero(rows["replica_share"] == 1 / space.job.cluster.devices)) and rng.random() < 0.3:
            plan[index]["row"], plan[index]["first_device"] = call["first_row"] + rng.choice(plain), 0
        for other in range(index):
            wanted = space.tables.rows[plan[other]["row"]]
            same = np.flatnonzero((space.rows_of(index)[["size", "cut"]]) == wanted[["size", "cut"]])
            if calls[other]["model"] == call["model"] and len(same) and rng.random() < 0.4:
                plan[index]["row"], plan[index]["first_device"] = (
                    call["first_row"] + same[0],
                    plan[other]["first_device"],
                )
    for position in range(len(calls)):
        ready = [index for index, call in enumerate(calls) if not done >> index & 1 and not call["ancestors"] & ~done]
        plan[position]["runs"] = rng.choice(ready)
        done |= 1 << int(plan[position]["runs"])
    return plan


def random_options(job, call, tp, stage_layers, rng):
    """Draws any micro-batch, KV budget, draft and recomputation that a plan can state."""

    def between(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(max(low, high)))))

    if rng.random() < 0.3:
        keys = {"micro_batch_sequences": call.together * int(between(1, 32))}
    else:
        keys = {"micro_batch_tokens": int(job.longest_input(call) * between(1, 64))}
    if call.verb == "generate":
        least_gib = job.kv_cache_gib(call, tp, stage_layers, sequences=1)
        keys["kv_cache_gib"] = between(least_gib, min(least_gib * call.sequences, job.cluster.memory_gib or 80))
        if job.speculation or job.training.partial_rollout_tokens:
            keys["draft_tokens"] = int(between(1, 17)) - 1
    return keys | ({"recompute": str(rng.choice(["none", "selective", "full"]))} if call.verb == "train" else {})


def a_little_larger(options, rng):
    factor = rng.uniform(1, 1.3)
    if options.kv_cache_gib:
        return {"kv_cache_gib": options.kv_cache_gib * factor}
    return {"micro_batch_tokens": int(options.micro_batch_tokens * factor)} if options.micro_batch_tokens else {}


def improved_by_hand(plan, rng, tries):
    """Yields the plans that fit, of a walk that rewrites one call's options at a time and keeps what gains."""
    job = plan.job
    for _ in range(tries):
        call = job.dataflow.calls[rng.integers(len(job.dataflow.calls))]
        layout = plan.calls[call.name].layout
        keys = random_options(job, call, layout.tp, layout.stage_layers, rng)
        if rng.random() < 0.5:
            keys = a_little_larger(plan.calls[call.name].options, rng)
        if (changed := plan.with_call(call.name, **keys)).predict().fits:
            yield changed
            plan = min(plan, changed, key=lambda each: each.predict().step_s)
