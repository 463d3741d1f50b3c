"""Lists built-in model shapes, so that planning needs no network. Dimensions are those of the published configs."""

import re
from typing import Any

from realplan.planner.models.parts import Experts, FullHeads, Indexer, LatentAttention, Recurrence
from realplan.planner.models.shape import Shape


def _shape(family: str, *dimensions: int, tied: bool = False, **more: Any) -> Shape:
    keys = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    return Shape(family=family, tied_embeddings=tied, **dict(zip(keys, dimensions, strict=True)), **more)


def _experts(count: int, top_k: int, ffn: int, **more: int) -> Experts:
    """Return routed experts with one shared expert beside them."""
    return Experts(count=count, top_k=top_k, ffn=ffn, shared=1, **more)


def _recurrence(key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> Recurrence:
    return Recurrence(key_heads=key_heads, value_heads=value_heads, key_dim=key_dim, value_dim=value_dim, conv_kernel=4)


def _latent(query_rank: int, value_dim: int) -> LatentAttention:
    return LatentAttention(query_rank=query_rank, kv_rank=512, rope_dim=64, value_dim=value_dim)


def _qwen3_5(
    layers: int, hidden: int, heads: int, kv_heads: int, linear_heads: int, mlp: int | Experts, tied: bool = False
) -> Shape:
    family, ffn, experts = ("qwen3_5_text", mlp, None) if isinstance(mlp, int) else ("qwen3_5_moe_text", 0, mlp)
    return _shape(
        *(family, layers, hidden, heads, kv_heads, 256, ffn, 248320),
        tied=tied,
        experts=experts,
        recurrence=_recurrence(16, linear_heads, 128, 128),
        layer_pattern="RRRA",
    )


def _gemma4(layers: int, hidden: int, heads: int, ffn: int, experts: Experts | None = None) -> Shape:
    return _shape(
        *("gemma4_text", layers, hidden, heads, heads // 2, 256, ffn, 262144),
        tied=True,
        sliding_window=1024,
        experts=experts,
        full_heads=FullHeads(kv_heads=heads // 8, head_dim=512, keys_are_values=True),
    )


def _nemotron(pattern: str, hidden: int, heads: int, kv_heads: int, mamba: Recurrence, mlp: int | Experts) -> Shape:
    ffn, experts = (mlp, None) if isinstance(mlp, int) else (0, mlp)
    return _shape(
        *("nemotron_h", len(pattern), hidden, heads, kv_heads, 128, ffn, 131072),
        gated_mlp=False,
        experts=experts,
        recurrence=mamba,
        layer_pattern=pattern,
    )


def _glm5(pattern: str | None = None) -> Shape:
    return _shape(
        *("glm_moe_dsa", 78, 6144, 64, 64, 256, 12288, 154880),
        experts=_experts(256, 8, 2048, dense_layers=3),
        latent=_latent(2048, 256),
        indexer=Indexer(heads=32, head_dim=128, top_k=2048),
        layer_pattern=pattern,
    )


def _gpt_oss(layers: int, experts: int) -> Shape:
    routed = Experts(count=experts, top_k=4, ffn=2880)
    return _shape("gpt_oss", layers, 2880, 64, 8, 64, 0, 201088, sliding_window=128, experts=routed)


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
    "qwen3-coder-480b-a35b": _shape(
        "qwen3_moe", 62, 6144, 96, 8, 128, 0, 151936, experts=Experts(count=160, top_k=8, ffn=2560)
    ),
    "qwen3-next-80b-a3b": _shape(
        *("qwen3_next", 48, 2048, 16, 2, 256, 0, 151936),
        experts=_experts(512, 10, 512),
        recurrence=_recurrence(16, 32, 128, 128),
        layer_pattern="RRRA",
    ),
    "qwen3.5-0.8b": _qwen3_5(24, 1024, 8, 2, 16, 3584, tied=True),
    "qwen3.5-2b": _qwen3_5(24, 2048, 8, 2, 16, 6144, tied=True),
    "qwen3.5-4b": _qwen3_5(32, 2560, 16, 4, 32, 9216, tied=True),
    "qwen3.5-9b": _qwen3_5(32, 4096, 16, 4, 32, 12288),
    "qwen3.5-27b": _qwen3_5(64, 5120, 24, 4, 48, 17408),
    "qwen3.5-35b-a3b": _qwen3_5(40, 2048, 16, 2, 32, _experts(256, 8, 512)),
    "qwen3.5-122b-a10b": _qwen3_5(48, 3072, 32, 2, 64, _experts(256, 8, 1024)),
    "qwen3.5-397b-a17b": _qwen3_5(60, 4096, 32, 2, 64, _experts(512, 10, 1024)),
    "mistral-7b": _shape("mistral", 32, 4096, 32, 8, 128, 14336, 32000, sliding_window=4096),
    "mixtral-8x7b": _shape("mixtral", 32, 4096, 32, 8, 128, 0, 32000, experts=Experts(count=8, top_k=2, ffn=14336)),
    "gemma-2-2b": _shape("gemma2", 26, 2304, 8, 4, 256, 9216, 256000, tied=True, sliding_window=4096),
    "gemma-2-9b": _shape("gemma2", 42, 3584, 16, 8, 256, 14336, 256000, tied=True, sliding_window=4096),
    "gemma-2-27b": _shape("gemma2", 46, 4608, 32, 16, 128, 36864, 256000, tied=True, sliding_window=4096),
    "gemma-3-1b": _shape("gemma3_text", 26, 1152, 4, 1, 256, 6912, 262144, tied=True, sliding_window=512),
    "gemma-3-4b": _shape("gemma3_text", 34, 2560, 8, 4, 256, 10240, 262208, tied=True, sliding_window=1024),
    "gemma-3-12b": _shape("gemma3_text", 48, 3840, 16, 8, 256, 15360, 262208, tied=True, sliding_window=1024),
    "gemma-3-27b": _shape("gemma3_text", 62, 5376, 32, 16, 128, 21504, 262208, tied=True, sliding_window=1024),
    "gemma-4-26b-a4b": _gemma4(30, 2816, 16, 0, _experts(128, 8, 704, shared_ffn=2112)),
    "gemma-4-31b": _gemma4(60, 5376, 32, 21504),
    "deepseek-v3": _shape(
        *("deepseek_v3", 61, 7168, 128, 128, 192, 18432, 129280),
        experts=_experts(256, 8, 2048, dense_layers=3),
        latent=_latent(1536, 128),
    ),
    "deepseek-v3.2": _shape(
        *("deepseek_v32", 61, 7168, 128, 128, 192, 18432, 129280),
        experts=_experts(256, 8, 2048, dense_layers=3),
        latent=_latent(1536, 128),
        indexer=Indexer(heads=64, head_dim=128, top_k=2048),
    ),
    "kimi-k2": _shape(
        *("deepseek_v3", 61, 7168, 64, 64, 192, 18432, 163840),
        experts=_experts(384, 8, 2048, dense_layers=1),
        latent=_latent(1536, 128),
    ),
    "glm-4.5-air": _shape(
        "glm4_moe", 46, 4096, 96, 8, 128, 10944, 151552, experts=_experts(128, 8, 1408, dense_layers=1)
    ),
    "glm-4.5": _shape(
        *("glm4_moe", 92, 5120, 96, 8, 128, 12288, 151552),
        experts=_experts(160, 8, 1536, dense_layers=3),
        has_qk_norm=True,
    ),
    "glm-4.7-flash": _shape(
        *("glm4_moe_lite", 47, 2048, 20, 20, 256, 10240, 154880),
        experts=_experts(64, 4, 1536, dense_layers=1),
        latent=_latent(768, 256),
    ),
    "glm-5": _glm5(),
    "glm-5.2": _glm5("AA" + "ASSS" * 19),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "minimax-m2": _shape("minimax_m2", 62, 3072, 48, 8, 128, 0, 200064, experts=Experts(count=256, top_k=8, ffn=1536)),
    "nemotron-h-56b": _nemotron(
        "RDRDRDRAD" + "RDRDRDRDRAD" * 9 + "RD" * 5, 8192, 64, 8, _recurrence(8, 256, 256, 64), 32768
    ),
    "nemotron-3-nano-30b-a3b": _nemotron(
        "RERERAE" * 5 + "RERERERAE" + "RE" * 4,
        *(2688, 32, 2, _recurrence(8, 64, 128, 64), _experts(128, 6, 1856, shared_ffn=3712)),
    ),
    "nemotron-3-super-120b-a12b": _nemotron(
        "RERERERAE" * 3 + "RERERERERAE" * 4 + "RERERERAE" + "RE" * 4,
        *(4096, 32, 2, _recurrence(8, 128, 128, 64), _experts(512, 22, 2688, shared_ffn=5376, latent=1024)),
    ),
    "nemotron-3-ultra-550b-a55b": _nemotron(
        "RERERERAE" + "RERERAERERERERAERERERERAE" * 3 + "RERERAERERERERAE" + "RE" * 4,
        *(8192, 64, 2, _recurrence(8, 256, 128, 64), _experts(512, 22, 5120, shared_ffn=10240, latent=2048)),
    ),
}

# Later releases, and the language models of vision models, that kept a shape.
_SAME_SHAPES = {
    **{f"qwen3-vl-{size}": f"qwen3-{size}" for size in ("4b", "8b", "32b", "30b-a3b", "235b-a22b")},
    "qwen3-vl-2b": "qwen3-1.7b",
    "qwen3-coder-30b-a3b": "qwen3-30b-a3b",
    **{f"qwen3.6-{size}": f"qwen3.5-{size}" for size in ("27b", "35b-a3b")},
    "deepseek-v3.1": "deepseek-v3",
    **dict.fromkeys(("kimi-k2.5", "kimi-k2.6"), "kimi-k2"),
    **dict.fromkeys(("glm-4.6", "glm-4.7"), "glm-4.5"),
    "glm-5.1": "glm-5",
    **dict.fromkeys(("minimax-m2.5", "minimax-m2.7"), "minimax-m2"),
}
SHAPES |= {name: SHAPES[original] for name, original in _SAME_SHAPES.items()}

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
    r"qwen3.*(2507|coder)|qwen3(\.[5-9]|-next|-vl)": 262144,
    r"qwen3.*base": 32768,
    r"qwen3": 40960,
    r"mixtral-8x22b": 65536,
    r"mi[sx]tral": 32768,
    r"gemma-2": 8192,
    r"gemma-3.*-1b": 32768,
    r"gemma-3|glm-4\.5|gpt-oss|kimi-k2-(instruct|base)$": 131072,
    r"gemma-4-(26|31)b|kimi-k2|nemotron-3-": 262144,
    r"glm-5\.2": 1048576,
    r"glm-(4\.[67]|5)": 202752,
    r"minimax-m2\.7": 204800,
    r"minimax-m2": 196608,
    r"nemotron-h-.*(8k|56b)": 8192,
}

_WITH_VISION = re.compile(r"qwen3(\.[56]|-vl)-|gemma-3-(?!1b)|gemma-4-|kimi-k2\.[56]")
_WORDS_THAT_KEEP_THE_SHAPE = {"meta", "nvidia", "hf", "bf16", "8k", "instruct", "chat", "it", "pt", "base", "v0.1"}


def has_vision_tower(name: str) -> bool:
    """Say whether the built-in model of this name is published with one."""
    return bool(_WITH_VISION.match(_catalogued(name)))


def built_in_shape(name: str) -> Shape | None:
    """Look up `llama-3-8b`, `meta-llama/Meta-Llama-3-8B-Instruct` and the like."""
    return SHAPES.get(_catalogued(name))


def _catalogued(name: str) -> str:
    words = re.split(r"[-_]", name.lower().split("/", 1)[-1])
    return "-".join(word for word in words if word not in _WORDS_THAT_KEEP_THE_SHAPE)
