"""Lists built-in model shapes, so that planning needs no network. Dimensions are those of the published configs."""

import re
from typing import Any

from realplan.planner.models.parts import Experts, LatentAttention, Recurrence
from realplan.planner.models.shape import Shape


def _shape(family: str, *dimensions: int, tied: bool = False, **more: Any) -> Shape:
    keys = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    return Shape(family=family, tied_embeddings=tied, **dict(zip(keys, dimensions, strict=True)), **more)


def _qwen_hybrid(family: str, *dimensions: int, value_heads: int, **more: Any) -> Shape:
    recurrence = Recurrence(key_heads=16, value_heads=value_heads, key_dim=128, value_dim=128, conv_kernel=4)
    return _shape(family, *dimensions, recurrence=recurrence, layer_pattern="RRRA", **more)


def _experts(count: int, top_k: int, ffn: int, **more: int) -> Experts:
    """Return routed experts with one shared expert beside them."""
    return Experts(count=count, top_k=top_k, ffn=ffn, shared=1, **more)


SHAPES = {
    "llama-2-7b": _shape("llama", 32, 4096, 32, 32, 128, 11008, 32000),
    "llama-2-13b": _shape("llama", 40, 5120, 40, 40, 128, 13824, 32000),
    "llama-2-70b": _shape("llama", 80, 8192, 64, 8, 128, 28672, 32000),
    "llama-3-8b": _shape("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "llama-3-70b": _shape("llama", 80, 8192, 64, 8, 128, 28672, 128256),
    "llama-3.1-8b": _shape("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "llama-3.1-70b": _shape("llama", 80, 8192, 64, 8, 128, 28672, 128256),
    "llama-3.1-405b": _shape("llama", 126, 16384, 128, 8, 128, 53248, 128256),
    "qwen2.5-0.5b": _shape("qwen2", 24, 896, 14, 2, 64, 4864, 151936, tied=True),
    "qwen2.5-1.5b": _shape("qwen2", 28, 1536, 12, 2, 128, 8960, 151936, tied=True),
    "qwen2.5-3b": _shape("qwen2", 36, 2048, 16, 2, 128, 11008, 151936, tied=True),
    "qwen2.5-7b": _shape("qwen2", 28, 3584, 28, 4, 128, 18944, 152064),
    "qwen2.5-14b": _shape("qwen2", 48, 5120, 40, 8, 128, 13824, 152064),
    "qwen2.5-32b": _shape("qwen2", 64, 5120, 40, 8, 128, 27648, 152064),
    "qwen2.5-72b": _shape("qwen2", 80, 8192, 64, 8, 128, 29568, 152064),
    "qwen3-0.6b": _shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, tied=True),
    "qwen3-1.7b": _shape("qwen3", 28, 2048, 16, 8, 128, 6144, 151936, tied=True),
    "qwen3-4b": _shape("qwen3", 36, 2560, 32, 8, 128, 9728, 151936, tied=True),
    "qwen3-8b": _shape("qwen3", 36, 4096, 32, 8, 128, 12288, 151936),
    "qwen3-14b": _shape("qwen3", 40, 5120, 40, 8, 128, 17408, 151936),
    "qwen3-32b": _shape("qwen3", 64, 5120, 64, 8, 128, 25600, 151936),
    "qwen3-30b-a3b": _shape("qwen3_moe", 48, 2048, 32, 4, 128, 0, 151936, experts=Experts(count=128, top_k=8, ffn=768)),
    "qwen3-235b-a22b": _shape(
        "qwen3_moe", 94, 4096, 64, 4, 128, 0, 151936, experts=Experts(count=128, top_k=8, ffn=1536)
    ),
    "qwen3-next-80b-a3b": _qwen_hybrid(
        "qwen3_next", 48, 2048, 16, 2, 256, 0, 151936, value_heads=32, experts=_experts(512, 10, 512)
    ),
    "qwen3.5-27b": _qwen_hybrid("qwen3_5_text", 64, 5120, 24, 4, 256, 17408, 248320, value_heads=48),
    "qwen3.5-35b-a3b": _qwen_hybrid(
        "qwen3_5_moe_text", 40, 2048, 16, 2, 256, 0, 248320, value_heads=32, experts=_experts(256, 8, 512)
    ),
    "qwen3.5-397b-a17b": _qwen_hybrid(
        "qwen3_5_moe_text", 60, 4096, 32, 2, 256, 0, 248320, value_heads=64, experts=_experts(512, 10, 1024)
    ),
    "glm-4.5-air": _shape(
        "glm4_moe", 46, 4096, 96, 8, 128, 10944, 151552, experts=_experts(128, 8, 1408, dense_layers=1)
    ),
    "mistral-7b": _shape("mistral", 32, 4096, 32, 8, 128, 14336, 32000, sliding_window=4096),
    "mixtral-8x7b": _shape("mixtral", 32, 4096, 32, 8, 128, 0, 32000, experts=Experts(count=8, top_k=2, ffn=14336)),
    "gemma-2-2b": _shape("gemma2", 26, 2304, 8, 4, 256, 9216, 256000, tied=True, sliding_window=4096),
    "gemma-2-9b": _shape("gemma2", 42, 3584, 16, 8, 256, 14336, 256000, tied=True, sliding_window=4096),
    "gemma-2-27b": _shape("gemma2", 46, 4608, 32, 16, 128, 36864, 256000, tied=True, sliding_window=4096),
    "gemma-3-1b": _shape("gemma3_text", 26, 1152, 4, 1, 256, 6912, 262144, tied=True, sliding_window=512),
    "gemma-3-4b": _shape("gemma3_text", 34, 2560, 8, 4, 256, 10240, 262144, tied=True, sliding_window=1024),
    "gemma-3-12b": _shape("gemma3_text", 48, 3840, 16, 8, 256, 15360, 262144, tied=True, sliding_window=1024),
    "gemma-3-27b": _shape("gemma3_text", 62, 5376, 32, 16, 128, 21504, 262144, tied=True, sliding_window=1024),
    "deepseek-v3": _shape(
        "deepseek_v3",
        *(61, 7168, 128, 128, 192, 18432, 129280),
        experts=Experts(count=256, top_k=8, ffn=2048, shared=1, dense_layers=3),
        latent=LatentAttention(query_rank=1536, kv_rank=512, rope_dim=64, value_dim=128),
    ),
}

_WORDS_THAT_KEEP_THE_SHAPE = {"meta", "hf", "instruct", "chat", "it", "pt", "base", "v0.1"}

# The published configs' `max_position_embeddings`. The first pattern that is found in a name decides.
PUBLISHED_POSITIONS = {
    r"r1-distill|r1-0528-qwen3": 131072,
    r"deepseek-(v3|r1)": 163840,
    r"llama-?2": 4096,
    r"llama-?3\.[13]": 131072,
    r"llama-?3": 8192,
    r"qwq.*preview": 32768,
    r"qwq": 40960,
    r"qwen-?2.*-1m\b": 1010000,
    r"qwen-?2.*math": 4096,
    r"qwen-?2.*(instruct|coder)|qwen-?2\.5.*-(0\.5|3)b": 32768,
    r"qwen-?2": 131072,
    r"qwen3.*(2507|coder)": 262144,
    r"qwen3.*base": 32768,
    r"qwen3": 40960,
    r"mi[sx]tral": 32768,
    r"gemma-2": 8192,
    r"gemma-3.*-1b": 32768,
    r"gemma-3": 131072,
}


def built_in_shape(name: str) -> Shape | None:
    """Look up `llama-3-8b`, `meta-llama/Meta-Llama-3-8B-Instruct` and the like."""
    words = re.split(r"[-_]", name.lower().split("/", 1)[-1])
    return SHAPES.get("-".join(word for word in words if word not in _WORDS_THAT_KEEP_THE_SHAPE))
