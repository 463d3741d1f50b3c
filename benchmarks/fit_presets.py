"""Fits the cost model's constants to public measurements, and rewrites planner/cost/hardware/fitted.py.

First each kernel's constants come from the operator and collective tables. Then the few that only a whole model shows
come from training steps and generation. Every fit starts from the round figures below.
"""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

import realplan
from benchmarks import measurements
from benchmarks.literals import write_module
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import price_options
from realplan.planner.cost.hardware import fitted
from realplan.planner.cost.hardware.constants import Common, Fp8Kernels, Overheads, Preset
from realplan.planner.cost.hardware.kernels import KernelTimes, experts_in_use
from realplan.planner.cost.hardware.network import Network, intra_node_s
from realplan.planner.cost.model import CostModel
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.devices import DATASHEETS
from realplan.planner.units import GBYTE

GPUS = ("a100", "h100", "h200", "b200")
# Kernels take turns with others in a model, whereas a microbenchmark finds small weights in the cache.
BEYOND_CACHE_BYTES = 2**22
# No share exceeds 1, no kernel moves less than its tensors, and a logit is at least read and written in 16 bits.
PHYSICAL_LIMITS = {"unfused_traffic": (1, 10), "logit_traffic_bytes": (4, 100), "kernel_s": (1e-6, 1e-4)}
# Our own decoding loop does a few microseconds of Python for each sequence. This is an assumption.
OUR_SEQUENCE_S = 10e-6

Rows = list[measurements.Row]
Table = dict[str, Any]
Unknown = tuple[str, str]  # A GPU, an engine or "common", and one of its constants.


def start(gpus: Iterable[str]) -> None:
    rounded = {field.name: 5e-6 if field.name.endswith("_s") else 0.7 for field in fields(Preset)}
    rounded |= {"wave_outputs": 1e5, "epilogue_depth": 100, "attention_ramp_tokens": 300, "expert_padding_tokens": 30}
    fitted.PRESETS = dict.fromkeys(gpus, Preset(**rounded | {"sustained_share": 1, "training_attention_share": 1}))
    fitted.COMMON = Common(20e-6, 0.7, 3e-6, 0.3, 50e-6, 0.5)
    fitted.ENGINES = {
        "megatron": Overheads(1.5, 10.0, exposed_share=0.5),
        "fsdp": Overheads(1.5, 12, exposed_share=0.2),
        "vllm": Overheads(1.5, 24, step_s=1e-3, sequence_s=30e-6, tp_layer_s=20e-6),
    }
    fitted.ENGINES["sglang"] = fitted.ENGINES["vllm"]


def get(owner: str) -> Any:
    return fitted.COMMON if owner == "common" else (fitted.PRESETS | fitted.ENGINES)[owner]


def put(owner: str, **values: float) -> None:
    changed = replace(get(owner), **values)
    if owner == "common":
        fitted.COMMON = changed
    elif owner in fitted.PRESETS:
        fitted.PRESETS[owner] = changed
    else:
        fitted.ENGINES[owner] = changed


def fit(title: str, unknowns: list[Unknown], predict: Callable[[], Any], measured_s: Any, weights: Any = 1.0) -> None:
    """Fit by least squares on the logarithm of the ratio, with errors beyond 5% counted only linearly."""

    def errors(logs: Any) -> Any:
        for (owner, name), value in zip(unknowns, np.exp(logs), strict=True):
            put(owner, **{name: float(value)})
        return np.log(predict() / measured_s)

    def residuals(logs: Any) -> Any:
        error = errors(logs)
        return np.sqrt(weights) * error / (error**2 + 0.05**2) ** 0.25

    logs = np.log([getattr(get(owner), name) for owner, name in unknowns])
    bounds = np.log([PHYSICAL_LIMITS.get(name, (1e-9, 1 if name.endswith("share") else 1e9)) for _, name in unknowns]).T
    solution = least_squares(
        residuals, np.clip(logs, bounds[0] + 0.1, bounds[1] - 0.1), bounds=bounds, ftol=1e-4, diff_step=1e-5
    )
    report(title, errors(solution.x))


def report(title: str, log_errors: Any) -> None:
    error = np.abs(np.expm1(log_errors))
    print(f"{title:34} {len(error):6} rows  median {np.median(error):6.1%}  p90 {np.quantile(error, 0.9):6.1%}")


def of(owner: str, names: str) -> list[Unknown]:
    return [(owner, name) for name in names.split()]


def columns(rows: Iterable[measurements.Row], **wanted: Any) -> Table:
    kept = [row for row in rows if all(row[key] == value for key, value in wanted.items())]
    return {key: np.array([row[key] for row in kept]) for key in kept[0]}


def kernels(gpu: str) -> KernelTimes:
    sheet = DATASHEETS[gpu]
    return KernelTimes(fitted.PRESETS[gpu], fitted.COMMON, sheet.tflops * 1e12, sheet.memory_gbyte_s * GBYTE, 2)


def fit_operators(gpu: str, gemms: Rows, prefills: Rows, decodings: Rows) -> None:
    gemm = columns((row for row in gemms if 2 * row["n"] * row["k"] >= BEYOND_CACHE_BYTES), gpu=gpu)
    unknowns = of(gpu, "kernel_s matmul_share memory_share wave_outputs epilogue_depth")
    fit(
        f"{gpu} GEMMs",
        unknowns,
        lambda: kernels(gpu).matmul_s(gemm["m"], gemm["n"], gemm["k"]),
        gemm["time_ms"] / 1e3,
    )

    whole = columns(prefills, gpu=gpu, past_tokens=0)
    sizes = whole["batch"] * whole["new_tokens"], whole["new_tokens"] / 2, 2 * whole["heads"] * whole["head_dim"]
    unknowns = of(gpu, "attention_kernel_s attention_share attention_ramp_tokens")
    # Prompts of a few tokens are many rows and no job's time.
    weights = np.minimum(1, whole["new_tokens"] / 1024)
    fit(f"{gpu} attention", unknowns, lambda: kernels(gpu).attention_s(*sizes), whole["time_ms"] / 1e3, weights)

    one = columns(decodings, gpu=gpu)
    widths = 2 * one["kv_heads"] * one["head_dim"], 2 * one["heads"] * one["head_dim"]
    keys, weights = one["batch"] * (one["past_tokens"] + 1), np.minimum(1, one["past_tokens"] / 1024)
    unknowns = of(gpu, "decode_kernel_s decode_memory_share decode_matmul_share")
    fit(
        f"{gpu} decoding",
        unknowns,
        lambda: kernels(gpu).decode_attention_s(keys, *widths),
        one["time_ms"] / 1e3,
        weights,
    )


def experts_s(times: KernelTimes, table: Table, fp8: Fp8Kernels | None = None) -> Any:
    skewed = np.where(table["routing"] == "balanced", 1, times.busiest_rank_load(table["experts"], table["ep"]))
    visits = table["tokens"] * table["top_k"] / table["ep"] * skewed
    used = experts_in_use(table["tokens"], table["experts"], table["top_k"]) / table["ep"]
    return times.experts_s(visits, np.maximum(1, used), 3 * table["hidden"] * table["expert_ffn"] / table["tp"], fp8)


def fit_experts(rows: Rows) -> None:
    tables = {gpu: columns(rows, gpu=gpu) for gpu in fitted.PRESETS}
    unknowns = [each for gpu in tables for each in of(gpu, "experts_kernel_s experts_share expert_padding_tokens")]
    measured_s = np.concatenate([table["time_ms"] / 1e3 for table in tables.values()])
    # This table's routing is synthetic, so whole steps later replace its skew.
    unknowns += of("common", "routing_skew")
    fit("experts", unknowns, lambda: np.concatenate([experts_s(kernels(g), t) for g, t in tables.items()]), measured_s)


def fit_collectives(gpu: str, rows: Rows) -> None:
    tables = {op: columns(rows, gpu=gpu, impl="nccl", op=op) for op in ("all_gather", "reduce_scatter", "all_reduce")}
    tables["all_to_all"] = columns(rows, gpu=gpu, impl="nccl", op="alltoall")
    tables["one_shot_all_reduce"] = columns(rows, gpu=gpu, impl="vLLM_custom_graph")

    def predict() -> Any:
        link = fitted.PRESETS[gpu], DATASHEETS[gpu].intra_node_gbyte_s * GBYTE
        return np.concatenate([intra_node_s(*link, op, t["bytes"], t["gpus"]) for op, t in tables.items()])

    unknowns = of(gpu, "link_latency_s link_hop_s link_share all_reduce_share one_shot_latency_s")
    fit(f"{gpu} collectives", unknowns, predict, np.concatenate([t["time_ms"] / 1e3 for t in tables.values()]))


def fit_vidur(folder: Path) -> None:
    sends = columns(measurements.read_table(folder, "comm_vidur"), node="h100_dgx", op="send_recv", gpus_per_node=1)
    moving_s = sends["bytes"] / (DATASHEETS["h100"].inter_node_gbyte_s * GBYTE)

    def send_s() -> Any:
        return fitted.COMMON.inter_node_latency_s + moving_s / fitted.COMMON.inter_node_share

    fit("sends between nodes", of("common", "inter_node_latency_s inter_node_share"), send_s, sends["time_ms"] / 1e3)

    rows = [row for row in measurements.read_table(folder, "ops_vidur_layer") if row["tokens"] >= 1024]
    tables = {gpu: columns(rows, gpu=gpu) for gpu in ("a100", "h100")}
    sizes = {gpu: 2 * t["tokens"] * (7 * t["hidden"] + 3 * t["ffn"] / t["tp"]) for gpu, t in tables.items()}
    parts = ("input_layernorm_ms", "post_attention_layernorm_ms", "add_ms", "mlp_act_ms")
    measured_s = np.concatenate([sum(table[part] for part in parts) / 1e3 for table in tables.values()])

    def stream_s() -> Any:
        return np.concatenate(
            [kernels(gpu).stream_s(size * get("vllm").unfused_traffic) for gpu, size in sizes.items()]
        )

    fit("norms, additions and activations", of("vllm", "unfused_traffic"), stream_s, measured_s)


def fit_calls(title: str, unknowns: list[Unknown], sources: list[list[measurements.Case]]) -> None:
    """Each source weighs the same, however many rows it has. A case is one call, whose options are chosen once."""
    cases = [case for source in sources for case in source]
    plans = [realplan.load_plan(case.plan) for case in cases]

    def call_s(plan: realplan.Plan) -> float:
        [(name, placement)] = plan.calls.items()
        grid = LayoutBatch.of(CostModel(plan.job), "actor", placement.layout)
        return float(price_options(grid, plan.job.dataflow[name], placement.to_entry()).time_s.item())

    weights = np.array([len(cases) / len(source) for source in sources for _ in source])
    fit(title, unknowns, lambda: np.array([*map(call_s, plans)]), np.array([case.step_s for case in cases]), weights)


def fit_steps(folder: Path) -> None:
    put("common", routing_skew=0.3)
    whole_model = "sustained_share training_attention_share"
    unknowns = [each for gpu in ("a100", "h100", "b200") for each in of(gpu, whole_model)]
    unknowns += of("common", "launch_s inter_node_hop_s routing_skew")
    sources = (measurements.simumax, measurements.korthikanti, measurements.nanotron, measurements.mosaic)
    # Megatron's rows are priced with our own head, whose traffic is counted.
    unknowns += of("megatron", "unfused_traffic exposed_share")
    unknowns += of("fsdp", "unfused_traffic logit_traffic_bytes exposed_share")
    fit_calls("training steps", unknowns, [list(source(folder)) for source in sources])
    # The H200 is the H100's chip at the same power.
    put("h200", **{name: getattr(get("h100"), name) for name in whole_model.split()})

    unknowns = of("vllm", "step_s sequence_s tp_layer_s")
    fit_calls("generation", unknowns, [list(measurements.argonne(folder))])
    # No table times the others' generation alone. They are given vLLM's overheads.
    fitted.ENGINES["sglang"] = get("vllm")
    put("megatron", step_s=get("vllm").step_s, tp_layer_s=get("vllm").tp_layer_s, sequence_s=OUR_SEQUENCE_S)


def fit_congestion(folder: Path) -> None:
    """The table has bus bandwidths, which count what each device passes on."""
    rows = [row for row in measurements.read_table(folder, "comm_nanotron_h100_multinode") if row["nodes"] > 1]
    names = {"AllReduce": "all_reduce", "AllGather": "all_gather", "ReduceScatter": "reduce_scatter"}
    passed_on = [(1 + (row["op"] == "AllReduce")) * (1 - 1 / row["gpus"]) * row["size_mb"] * 1e6 for row in rows]

    def time_s(row: measurements.Row) -> Any:
        network = Network(Cluster(device="h100", nodes=row["nodes"], devices_per_node=8), ())
        alone_s = network.collective_s(names[row["op"]], row["size_mb"] * 1e6, row["gpus"], crosses=True)
        return alone_s * network.congestion(row["nodes"])

    measured_s = np.divide(passed_on, [row["bandwidth_gb_s"] * GBYTE for row in rows])
    fit("congestion", of("common", "congestion_exponent"), lambda: np.array([*map(time_s, rows)]), measured_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="the folder of public measurements")
    folder = parser.parse_args().measurements
    start(GPUS)
    operators = [
        measurements.read_table(folder, f"ops_aic_{name}")
        for name in ("gemm_bf16", "attention_prefill", "attention_decode")
    ]
    for gpu in GPUS:
        fit_operators(gpu, *operators)
        fit_collectives(gpu, measurements.read_table(folder, "comm_aic_intranode"))
    fit_experts(measurements.read_table(folder, "ops_aic_moe_bf16"))
    fit_vidur(folder)
    fit_steps(folder)
    fit_congestion(folder)
    constants = {"PRESETS": fitted.PRESETS, "COMMON": fitted.COMMON, "ENGINES: dict[Engine, Overheads]": fitted.ENGINES}
    write_module(fitted, "benchmarks/fit_presets.py", "Common, Overheads, Preset", constants)


if __name__ == "__main__":
    main()
