"""Reads the kernel timings in a checkout of ai-dynamo/aiconfigurator, with the columns of the measurements' tables."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet

from benchmarks.measurements import Row

_DATA = "aic-core/src/aiconfigurator_core/systems/data"
_FOLDERS = {"rtx-pro-6000": "rtx_pro_6000_server"} | {gpu: f"{gpu}_sxm" for gpu in ("h100", "h200", "b200", "b300")}
_NAMES = {
    "latency": "time_ms",
    "batch_size": "batch",
    "isl": "new_tokens",
    "step": "past_tokens",
    "num_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "num_tokens": "tokens",
    "hidden_size": "hidden",
    "inter_size": "expert_ffn",
    "num_experts": "experts",
    "topk": "top_k",
    "moe_tp_size": "tp",
    "moe_ep_size": "ep",
    "distribution": "routing",
    "num_gpus": "gpus",
    "op_name": "op",
    "kernel_source": "impl",
    **dict.fromkeys(("gemm_dtype", "moe_dtype", "kv_cache_dtype", "nccl_dtype", "allreduce_dtype"), "dtype"),
}


@dataclass(frozen=True)
class Timings:
    """Stands for one GPU's tables under one version of vLLM."""

    checkout: Path
    gpu: str
    vllm: str

    def gemms(self, dtype: str = "bfloat16") -> list[Row]:
        rows = self._rows(f"gemm/vllm/{self.vllm}/gemm", dtype)
        return [row for row in rows if min(row["n"], row["k"]) >= 256 and row["m"].bit_count() == 1]

    def experts(self, dtype: str = "bfloat16") -> list[Row]:
        return [row for row in self._rows(f"moe/vllm/{self.vllm}/moe", dtype) if row["tokens"].bit_count() == 1]

    def attention(self, phase: str) -> list[Row]:
        """Return the `context` or the `generation` phase, for heads of 128 without a window."""
        rows = self._rows(f"attention/vllm/{self.vllm}/{phase}_attention", "bfloat16")
        return [row for row in rows if row["head_dim"] == 128 and not row.get("window_size")]

    def collectives(self, nccl: str) -> list[Row]:
        rows = [row | {"impl": "nccl"} for row in self._rows(f"comm/nccl/{nccl}/nccl", "half")]
        rows += self._rows(f"comm/vllm/{self.vllm}/custom_allreduce", "bfloat16")
        return [row | {"bytes": 2 * row["message_size"]} for row in rows]

    def _rows(self, table: str, dtype: str) -> list[Row]:
        path = self.checkout / _DATA / _FOLDERS.get(self.gpu, self.gpu) / f"{table}_perf.parquet"
        if not path.exists():
            sys.exit(f"{path} is missing; docs/benchmarks.md names the commit of aiconfigurator that was fitted")
        read = pyarrow.parquet.read_table(path)
        rows = read.rename_columns([_NAMES.get(name, name) for name in read.column_names]).to_pylist()
        return [row | {"gpu": self.gpu} for row in rows if row["dtype"] == dtype]
