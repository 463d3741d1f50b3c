"""Four ranks over real NCCL against one device, in fp32. With fewer than four GPUs, they share the first."""

import logging

from safetensors.torch import load_file

import realplan
from realplan.runtime.output.health import LARGE_LOGPROB_GAP
from realplan.runtime.run import RunSettings
from tests import tiny

ONE_DEVICE = {"default": {"devices": 0}}
CUT = {"default": {"devices": "0-3", "tp": 2, "pp": 2, "micro_batch_tokens": 20}}
OFFLOADED = {
    "default": {"devices": "0-3", "tp": 2, "offload": True, "recompute": "none"},
    "actor_generate": {"devices": "0-3"},
    "critic_infer": {"devices": "2-3", "pp": 2},
}
_STAGED = {"devices": "0-3", "pp": 2, "micro_batch_sequences": 1}
FUSED = {"default": _STAGED, "critic_train": _STAGED | {"fuse_with": "actor_train", "fused_memory_factor": 2}}
SPLIT = {"default": {"devices": "0-3", "tp": 2, "cp": 2, "recompute": "full"}}
EXPERTS = {"default": {"devices": "0-3", "tp": 2, "ep": 2}, "actor_generate": {"devices": "0-3", "ep": 4}}
DRAFTING = {
    "default": {"devices": "0-3", "pp": 2},
    "actor_generate": {"devices": "0-3", "draft_tokens": 3, "tail": {"samples": 4, "devices": "0-3", "tp": 2}},
}
# A run with several plans stops after a step of each but the last, and resumes under the next.
DENSE_RUNS = {"tp and pp": [CUT], "fused trainers": [FUSED], "offloading, resumed under tp and pp": [OFFLOADED, CUT]}
DENSE_RUNS["cp"] = [SPLIT]


def check(machine, findings):
    logging.getLogger("realplan").setLevel(logging.WARNING)
    inputs = tiny.save_inputs(machine.scratch)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    mixture = {
        "actor": str(tiny.save_model(inputs / "mixture", "mixtral", **experts)),
        "reward": str(tiny.save_model(inputs / "mixture-reward", "mixtral", scores=True, seed=1, **experts)),
    }
    with machine.workers(4) as use:

        def train(name, plans, dtype, **changes):
            job = tiny.job(inputs, cluster=machine.cluster(4), **changes)
            job["training"] = job["training"] | {"dtype": dtype}
            for done, calls in enumerate(plans):
                plan, steps = realplan.load_plan({"job": job, "calls": calls}), done + 1 if plans[done + 1 :] else None
                machine.train(use, plan, name, steps, RunSettings(resumes=bool(done), verifies=True))
            return inputs / name

        partial = {"training": tiny.job(inputs)["training"] | {"partial_rollout_tokens": 6}}
        for kind, changes, runs in (
            ("dense", {}, DENSE_RUNS),
            ("experts", {"models": mixture}, {"ep": [EXPERTS]}),
            ("partial rollouts", partial, {"drafts and a tail's tp, resumed under tp and pp": [DRAFTING, CUT]}),
        ):
            alone = train(kind, [ONE_DEVICE], "fp32", **changes)
            for name, plans in runs.items():
                with findings.guard(f"{kind}, {name}"):
                    _compare(findings, f"{kind}, {name}", train(name, plans, "fp32", **changes), alone)
            with findings.guard(f"{kind} in bf16"):
                run = train(f"{kind} in bf16", next(iter(runs.values())), "bf16", **changes)
                # A step whose first minibatch has only stale tokens records no gap.
                steps = tiny.read_lines(run / "metrics.jsonl")
                gap = max(step["actor/logprob_gap"] for step in steps if "actor/logprob_gap" in step)
                findings.at_most(f"{kind} in bf16, decoder's gap to the trainer", gap, LARGE_LOGPROB_GAP["bf16"])


def _compare(findings, name, run, alone):
    def pairs(file):
        return zip(tiny.read_lines(run / file), tiny.read_lines(alone / file), strict=True)

    others = sum(own["response"] != wanted["response"] for own, wanted in pairs("rollouts.jsonl"))
    findings.at_most(f"{name}: responses that differ from one device's", others, 0)
    norms = ("actor/grad_norm", "critic/grad_norm")
    error = max(abs(own[norm] / wanted[norm] - 1) for own, wanted in pairs("metrics.jsonl") for norm in norms)
    findings.at_most(f"{name}: error of the gradients' norms", error, 1e-3)
    start = _weights(realplan.load_job(run / "plan.yaml").models.actor.path)
    trained, wanted = _weights(run / "actor"), _weights(alone / "actor")
    error = max((trained[key] - wanted[key]).norm() / (wanted[key] - start[key]).norm() for key in wanted)
    findings.at_most(f"{name}: error of the weights, over their change", float(error), 0.01)


def _weights(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}
