"""Says how many positions a model has, which caps a serving engine's context length.

They are no part of a `Shape`: variants of one shape differ in them, and neither a profile nor a run depends on them.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from realplan.planner.models.catalog import PUBLISHED_POSITIONS
from realplan.planner.models.families import FAMILIES
from realplan.planner.models.towers import language_config


class Positions(NamedTuple):
    # The config's `max_position_embeddings`.
    configured: int
    # The longest sequence that the config's rope scaling allows.
    scaled: int
    # Whether they were only inferred from the name of a copy or a fine-tune, whose config may have been edited.
    is_guess: bool = False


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
        if count := next((count for pattern, count in PUBLISHED_POSITIONS.items() if re.search(pattern, part)), None):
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
