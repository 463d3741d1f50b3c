"""Fits the constants of recurrent layers and of latent and sparse attention, and prints their errors.

python -m benchmarks.fit_mixers DATA

DATA is the folder `systems/data` of ai-dynamo/aiconfigurator (NVIDIA, Apache-2.0), here at commit 095f58a5. One set of
constants serves every GPU, so each GPU is also predicted from a fit on the others. It needs pandas.
"""

import argparse
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.fit_presets import kernels
from realplan.planner.cost.layers import mixer_kernels
from realplan.planner.cost.layers.mixers import mixer_of
from realplan.planner.models.parts import Indexer, LatentAttention, Recurrence
from realplan.planner.models.shape import Shape

GPUS = ("a100", "h100", "h200", "b200")
# Below this the tables time Python, and not the kernels. Above that no micro-batch reaches.
FEWEST_TOKENS, MOST_TOKENS = 2048, 131_072
_SIZES = {"layers": 1, "ffn": 1, "vocab": 1, "family": "deepseek_v32", "heads": 1, "kv_heads": 1}
SPARSE_MODELS = {
    "deepseek-ai/DeepSeek-V3.2": Shape(
        **_SIZES,
        hidden=7168,
        head_dim=192,
        latent=LatentAttention(query_rank=1536, kv_rank=512, rope_dim=64, value_dim=128),
        indexer=Indexer(heads=64, head_dim=128, top_k=2048),
    ),
    "zai-org/GLM-5": Shape(
        **_SIZES,
        hidden=6144,
        head_dim=256,
        latent=LatentAttention(query_rank=2048, kv_rank=512, rope_dim=64, value_dim=256),
        indexer=Indexer(heads=32, head_dim=128, top_k=2048),
    ),
}


class Timings(NamedTuple):
    """Holds one shape's measurements on one GPU, and their prediction from the constants of the moment."""

    gpu: str
    measured_s: Any
    predict: Callable[[], Any]


def read(folder: Path, pattern: str) -> pd.DataFrame:
    paths = [(gpu, path) for gpu in GPUS for path in sorted(folder.glob(f"{gpu}_sxm/{pattern}_perf.parquet"))]
    if not paths:
        raise SystemExit(f"{folder} has no tables like h100_sxm/{pattern}_perf.parquet")
    return pd.concat(pd.read_parquet(path).assign(gpu=gpu) for gpu, path in paths)


def recurrent(table: pd.DataFrame, kernel: str, formula: Callable[..., Any], *arguments: str) -> list[Timings]:
    """Return a kernel's timings, each the median over the engines and their versions."""
    rows = table[table.kernel_source.str.fullmatch(kernel)]
    rows = rows[rows.num_tokens.between(FEWEST_TOKENS, MOST_TOKENS) | (rows.phase == "generation")]
    sizes = list(Recurrence.model_fields)
    rows = rows.groupby(["gpu", *sizes, *arguments], as_index=False).latency.median()

    def timings(gpu: str, values: list[int], group: pd.DataFrame) -> Timings:
        given = kernels(gpu), Recurrence(**dict(zip(sizes, map(int, values), strict=True))), 1
        columns = [group[name].to_numpy() for name in arguments]
        return Timings(gpu, group.latency.to_numpy() / 1e3, lambda: formula(*given, *columns))

    return [timings(gpu, values, group) for (gpu, *values), group in rows.groupby(["gpu", *sizes])]


def sparse(folder: Path, phase: str) -> list[Timings]:
    """Return the timings of vLLM's whole attention module in bf16, with its projections."""
    rows = read(folder, f"sparse_attention/vllm/0.24.0/dsa_{phase}_module")
    rows = rows[(rows.kv_cache_dtype == "bfloat16") & (rows.gemm_type == "bfloat16") & (rows.num_heads >= 8)]
    rows = rows[rows.model.isin(SPARSE_MODELS)].assign(tokens=lambda rows: rows.batch_size * rows.isl)
    if phase == "context":
        rows = rows[(rows.step == 0) & (rows.isl >= FEWEST_TOKENS) & (rows.tokens <= MOST_TOKENS)]
    else:
        rows = rows[rows.step >= FEWEST_TOKENS / 4]

    def timings(gpu: str, model: str, heads: int, group: pd.DataFrame) -> Timings:
        shape, times = SPARSE_MODELS[model].model_copy(update={"heads": heads, "kv_heads": heads}), kernels(gpu)
        mixer, tokens = mixer_of(shape, shape.layer_kinds[0], 1), group.tokens.to_numpy()
        rest_s = sum(times.matmul_s(tokens, *gemm) for gemm in mixer.gemms) + times.stream_s(2 * tokens * mixer.traffic)
        lengths = (group.isl if phase == "context" else group.step).to_numpy()
        formula = mixer.forward_s if phase == "context" else mixer.decode_s
        return Timings(gpu, group.latency.to_numpy() / 1e3, lambda: rest_s + formula(times, tokens, lengths, 1))

    return [timings(*key, group) for key, group in rows.groupby(["gpu", "model", "num_heads"])]


def log_errors(all_timings: list[Timings]) -> Any:
    return np.concatenate([np.log(each.predict() / each.measured_s) for each in all_timings])


def fit(names: list[str], all_timings: list[Timings]) -> None:
    def residuals(logs: Any) -> Any:
        mixer_kernels.FITTED = replace(mixer_kernels.FITTED, **dict(zip(names, np.exp(logs).tolist(), strict=True)))
        return log_errors(all_timings)

    start = np.log([getattr(mixer_kernels.FITTED, name) for name in names])
    residuals(least_squares(residuals, start, loss="soft_l1", f_scale=0.05, ftol=1e-4).x)


def summary(errors: Any) -> str:
    return " | ".join(f"{share:.0%}" for share in np.quantile(np.abs(np.expm1(errors)), [0.5, 0.9]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    delta = read(folder, "linear_attention/*/*/gdn").rename(
        columns={"num_k_heads": "key_heads", "num_v_heads": "value_heads", "d_conv": "conv_kernel"}
        | {"head_k_dim": "key_dim", "head_v_dim": "value_dim"}
    )
    mamba = read(folder, "linear_attention/*/*/mamba2").rename(
        columns={"n_groups": "key_heads", "nheads": "value_heads", "d_conv": "conv_kernel"}
        | {"d_state": "key_dim", "head_dim": "value_dim"}
    )

    # The tables time the convolution's update apart, which is little more than a kernel's least time.
    def update_s(times: Any, *arguments: Any) -> Any:
        return mixer_kernels.state_update_s(times, *arguments) - times.preset.kernel_s

    delta_s, mamba_s = (partial(mixer_kernels.scan_s, is_delta=is_delta) for is_delta in (True, False))
    cases = {
        "Convolution": (
            "convolution_passes",
            recurrent(pd.concat([delta, mamba]), "causal_conv1d_fn", mixer_kernels.convolution_s, "num_tokens"),
        ),
        "Gated delta rule, whole sequences": (
            "scan_least_s delta_passes chunk_s",
            recurrent(delta, "chunk_gated_delta_rule", delta_s, "num_tokens", "seq_len"),
        ),
        "Mamba-2, whole sequences": (
            "state_space_passes",
            recurrent(mamba, "mamba_chunk_scan_combined", mamba_s, "num_tokens", "seq_len"),
        ),
        "Gated delta rule, decoding": (
            "update_passes",
            recurrent(delta, "fused_recurrent_gated_delta_rule.*", update_s, "batch_size"),
        ),
        "Sparse attention, decoding": ("latent_share indexer_least_s indexer_key_passes", sparse(folder, "generation")),
        "Sparse attention, whole sequences": (
            "sparse_share indexer_share indexer_query_passes",
            sparse(folder, "context"),
        ),
    }
    print("| Kernel | GPUs | Timings | Median | Nine in ten | GPU left out: median | Nine in ten |")
    print("|---" * 7 + "|")
    in_source = {title: log_errors(all_timings) for title, (_, all_timings) in cases.items()}
    for title, (names, all_timings) in cases.items():
        gpus, left_out = sorted({each.gpu for each in all_timings}), []
        for gpu in gpus if len(gpus) > 1 else ():
            fit(names.split(), [each for each in all_timings if each.gpu != gpu])
            left_out.append(log_errors([each for each in all_timings if each.gpu == gpu]))
        fit(names.split(), all_timings)
        errors = summary(in_source[title]), summary(np.concatenate(left_out)) if left_out else " | "
        print(f"| {title} | {', '.join(gpus)} | {len(in_source[title]):,} | {' | '.join(errors)} |")
    print("\nFor FITTED in planner/cost/layers/mixer_kernels.py:")
    print(*(f"    {name}={value:.3g}," for name, value in asdict(mixer_kernels.FITTED).items()), sep="\n")


if __name__ == "__main__":
    main()
