"""Says how many positions a model has, which caps a serving engine's context length.

They are no part of a `Shape`: variants of one shape differ in them, and neither a profile nor a run depends on them.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from realplan.planner.models.families import FAMILIES
from realplan.planner.models.towers import language_config


class Positions(NamedTuple):
    # The config's `max_position_embeddings`.
    configured: int
    # The longest sequence that the config's rope scaling allows.
    scaled: int
    # Whether they were only inferred from the name of a copy or a fine-tune, whose config may have been edited.
    is_guess: bool = False


# The published configs' `max_position_embeddings`. The first pattern that is found in a name decides.
_PUBLISHED = {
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
_PUBLISHERS = (
    *("", "qwen", "meta-llama", "mistralai", "google", "deepseek-ai"),
    *("zai-org", "openai", "nvidia", "moonshotai", "minimaxai"),
)
# The configs of these kinds of scaling state the scaled length themselves.
_SCALED_ALREADY = ("default", "llama3", "longrope", "su")


def positions_by_name(name: str) -> Positions | None:
    """Return the positions of the published model that a hub id, or a path's last telling part, is named after."""
    owner = name.lower().rpartition("/")[0]
    for part in reversed(name.lower().replace("_", "-").split("/")):
        if count := next((count for pattern, count in _PUBLISHED.items() if re.search(pattern, part)), None):
            return Positions(count, count, is_guess=owner not in _PUBLISHERS or name.startswith("/"))
    return None


def positions_of_config(config: Mapping[str, Any]) -> Positions | None:
    """Return the positions that a `config.json` states, scaled as vLLM and SGLang scale them."""
    config = language_config(config)
    count = next(filter(None, map(config.get, ("max_position_embeddings", "n_positions", "max_seq_len"))), None)
    if not isinstance(count, int) or count < 1:
        return None
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    family = FAMILIES.get(str(config.get("model_type")))
    if not isinstance(scaling, Mapping) or (family and family.states_scaled_positions):
        return Positions(count, count)
    kind, factor = scaling.get("rope_type") or scaling.get("type"), scaling.get("factor", 0)
    unscaled = scaling.get("original_max_position_embeddings", count) if kind == "yarn" else count
    if kind in _SCALED_ALREADY or not all(isinstance(n, int | float) and 0 < n < 2**31 for n in (factor, unscaled)):
        return Positions(count, count)
    return Positions(count, int(unscaled * factor))
