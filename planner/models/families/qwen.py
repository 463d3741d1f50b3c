"""Describes Qwen 2, which biases q, k and v, and Qwen 3, which norms q and k instead."""

from realplan.planner.models.family import ExpertLayers, Family

# Without `layer_types`, the window begins at the layer `max_window_layers`.
_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}

QWEN2 = Family("qwen2", defaults=_WINDOW, qkv_bias=True, window="opt_in", reads_layer_types=True)

QWEN3 = Family("qwen3", defaults=_WINDOW | {"head_dim": 128}, qk_norm=True, window="opt_in", reads_layer_types=True)

QWEN3_MOE = Family(
    "qwen3_moe", defaults={"sliding_window": 4096}, qk_norm=True, window="opt_in", experts=ExpertLayers()
)
