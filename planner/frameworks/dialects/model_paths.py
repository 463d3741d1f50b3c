"""Finds the shape behind the path that a config names, which is usually on a cluster and not here."""

import os
import re
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.shell.values import first_unknown, option_for, readable
from realplan.planner.io.documents import Document
from realplan.planner.models.catalog import SHAPES, built_in_shape, has_vision_tower
from realplan.planner.models.hf_config import model_on_hub
from realplan.planner.models.quantization import Quantization

# Other names for the built-in shapes.
_SAME_SHAPE = {
    **{f"qwen2-{size}": f"qwen2.5-{size}" for size in ("0.5b", "1.5b", "7b", "72b")},
    **{name.replace("qwen", "qwen-"): name for name in SHAPES if name.startswith("qwen2.5")},
    **{f"r1-distill-qwen-{size}": f"qwen2.5-{size}" for size in ("1.5b", "7b", "14b", "32b")},
    **{f"r1-distill-llama-{size}": f"llama-3.1-{size}" for size in ("8b", "70b")},
    **{f"llama3-{size}": f"llama-3-{size}" for size in ("8b", "70b")},
    "llama-3.3-70b": "llama-3.1-70b",
    "qwq-32b": "qwen2.5-32b",
    **dict.fromkeys(("deepseek-r1", "deepseek-v3.1"), "deepseek-v3"),
    "minimax-m2.1": "minimax-m2",
}
_VISION = re.compile(r"vl|omni|vision")
# Words that make it another model than the rest of its name says.
_OTHER_SHAPE = re.compile(r"next|distill|air|\d+(layers?)?|a?[\d.]+b")
_QUANTIZED = re.compile(r"[-_]((nv|mx)?fp4|int[48]|awq|gptq)(\b|_)")
_FP8 = re.compile(r"[-_]fp8(\b|_)")
# The makers who scale their FP8 checkpoints by blocks. Others' are called dynamic.
_FP8_IN_BLOCKS = re.compile(r"(qwen|deepseek|kimi|minimax|glm-5)(?!.*dynamic)")
# Their makers publish them with fewer than 16 bits, under a name that does not say so. Users often convert them.
_PUBLISHED_NARROW = re.compile(r"(deepseek-(v3|r1(?!-distill))|kimi-k2|minimax-m2|gpt-oss)(?!.*(bf16|int4|fp4|qwen))")
_RELEASE_DATE = re.compile(r"\d{4}")


def shape_name(path: str) -> str | None:
    """Return the built-in model that a path's last telling part is named after, as Qwen2.5-Math-7B-Instruct is."""
    names = {name: name for name in SHAPES} | _SAME_SHAPE
    for part in reversed(readable(path).lower().split("/")):
        words = [word for word in re.split(r"[-_]+", part) if not _RELEASE_DATE.fullmatch(word)]
        for name in sorted(names, key=len, reverse=True):
            wanted = name.split("-")
            others = [word for word in words if word not in wanted]
            if set(wanted) <= set(words) and not any(map(_OTHER_SHAPE.fullmatch, others)):
                return names[name]
    return None


def model_behind(path: Any, role: str, origin: str, notes: Notes) -> Any:
    """Return what a job's `models` should say for the path that a config names."""
    way_out = f"give its shape with --set models.{role}=NAME (a built-in model, a hub id or a config.json)"
    if isinstance(path, dict):
        return path
    if not isinstance(path, str) or not path:
        raise InputError(f"{origin}: names no {role} model; {way_out}")
    name = readable(path)
    if any(map(_VISION.fullmatch, re.split(r"[-_/]", name.lower()))):
        notes.unmodelled[f"images and the vision tower of {name}"] = "more memory"
    if _QUANTIZED.search(name.lower()):
        notes.unmodelled[f"the quantized weights of {name}"] = "less weights"
    if has_config(path):
        return {"path": path}
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if is_hub_id and built_in_shape(name):
        return {"name": name, **_quantization_by_name(name, role, notes)}
    if known := shape_name(name):
        notes.assume(f"By its name, the {role} {name} has the shape of {known} (--set models.{role}=...).")
        return model_like(known, name, role, notes)
    if is_hub_id and "/" in name:
        try:
            return {"name": name, **model_on_hub(name)}
        except ValueError as error:
            raise InputError(f"{origin}: the {role}: {error}; or {way_out}") from None
    unknown = first_unknown(path.rstrip("/").rpartition("/")[2])
    cause = "is no folder here, and is named after no built-in model"
    if unknown:
        cause = f"depends on {unknown} ({option_for(unknown) or 'which only running gives'})"
    raise InputError(f"{origin}: the {role}, {name}, {cause}; {way_out}")


def has_config(path: str) -> bool:
    return os.path.isfile(os.path.join(os.path.expanduser(path), "config.json"))  # noqa: PTH111, PTH113, PTH118 (Path's raise)


def model_like(known: str, path: str, role: str, notes: Notes) -> Document:
    """Return the model at a path that is not here, as one with the shape of a built-in model."""
    # Unlike its base, DeepSeek's distilled 1.5B does not tie its embeddings.
    untied = {"tied_embeddings": False} if re.search(r"r1[-_]+distill", path.lower()) else {}
    towers = {"towers": ["vision"]} if has_vision_tower(known) else {}
    shape = SHAPES[known].model_copy(update=untied)
    return {"name": path, "shape": shape, **towers, **_quantization_by_name(path, role, notes)}


def _quantization_by_name(path: str, role: str, notes: Notes) -> Document:
    name, way_out = path.rstrip("/").rpartition("/")[2].lower(), f"--set models.{role}=FOLDER reads its config.json"
    if _FP8.search(name):
        notes.assume(f"By its name, the {role} is an FP8 checkpoint ({way_out}).")
        return {"quantization": Quantization(format="fp8", in_blocks=bool(_FP8_IN_BLOCKS.match(name)))}
    if role == "actor" and _PUBLISHED_NARROW.match(name):
        notes.assume(f"The actor is taken as a 16-bit checkpoint, though it is published with fewer bits ({way_out}).")
    return {}
