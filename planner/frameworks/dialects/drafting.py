"""Reads and writes speculative decoding, as vLLM and SGLang take it."""

from collections.abc import Callable
from typing import NamedTuple

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import MAX_DRAFT_TOKENS
from realplan.planner.spec.framework import Drafter

# Round assumptions, for a config whose acceptance nobody has given. They make 1.4 and 3.0 tokens of three drafts.
_LOOKUP_ACCEPTANCE, _TRAINED_ACCEPTANCE = 0.3, 0.8
TRIED_TOKENS = (1, 2, 3, 5)
_IN_SGLANG: dict[Drafter, str] = {"ngram": "NGRAM", "eagle": "EAGLE", "eagle3": "EAGLE3", "nextn": "NEXTN"}
_IN_VLLM: dict[Drafter, str] = {"ngram": "ngram", "eagle": "eagle", "eagle3": "eagle3", "nextn": "mtp"}
# What SGLang takes where it is told nothing. For some models it takes a tree of five steps.
_SGLANG_STEPS, _SGLANG_LOOKUP_TOKENS = 3, 12

# Gives a framework's key for one of SGLang's arguments, which is named without its `speculative_`.
KeyOf = Callable[[str], str]


class Drafts(NamedTuple):
    """Says what drafts, and how many tokens for each sequence."""

    drafter: Drafter
    tokens: int


def with_drafts(document: Document, drafts: Drafts | None) -> Document:
    """Return a job's keys with the drafter, and with an acceptance for `--set` or a log to replace."""
    if not drafts:
        return document
    acceptance = _LOOKUP_ACCEPTANCE if drafts.drafter == "ngram" else _TRAINED_ACCEPTANCE
    framework = document["framework"] | {"drafter": drafts.drafter}
    return document | {"framework": framework, "speculation": {"acceptance": acceptance}}


def sglang_drafts(config: Config, notes: Notes, key_of: KeyOf) -> Drafts | None:
    key = key_of("algorithm")
    if not config.is_on(key) or not (drafter := _drafter(config, notes, key, _IN_SGLANG)):
        return None
    if drafter == "ngram":
        # The count includes the token that the draft follows.
        tokens = (config.optional(key_of("num_draft_tokens")) or _SGLANG_LOOKUP_TOKENS) - 1
        width = key_of("ngram_max_bfs_breadth")
        is_tree = config.optional(width) != 1
    else:
        if not config.optional(steps := key_of("num_steps")):
            notes.assume(f"SGLang chooses its own {config.name(steps)}: taken as {_SGLANG_STEPS}.")
        tokens, width = config.optional(steps) or _SGLANG_STEPS, key_of("eagle_topk")
        is_tree = (config.optional(width) or 1) > 1
    if is_tree:
        notes.unmodelled[f"a tree of drafts, which is priced as one chain ({config.name(width)} is not 1)"] = "time"
    return limited(notes, drafter, tokens)


def sglang_settings(drafts: Drafts, key_of: KeyOf) -> Settings:
    lookup = drafts.drafter == "ngram"
    chain = {"ngram_max_bfs_breadth": 1} if lookup else {"num_steps": drafts.tokens, "eagle_topk": 1}
    arguments = {"algorithm": _IN_SGLANG.get(drafts.drafter, "EAGLE"), **chain, "num_draft_tokens": drafts.tokens + 1}
    return {key_of(name): value for name, value in arguments.items()}


def vllm_drafts(config: Config, notes: Notes, section: str) -> Drafts | None:
    """Read the `speculative_config` that lies in a section."""
    if section in config.given and config.get(section) is None:
        return None
    key, tokens = f"{section}.method", config.optional(f"{section}.num_speculative_tokens")
    if not (tokens and config.is_on(key)):
        config.note_unmodelled(notes, {rf"{section}.*": ("speculative decoding with no method or no length", "time")})
        return None
    drafter = "nextn" if config.text(key).endswith("_mtp") else _drafter(config, notes, key, _IN_VLLM)
    return limited(notes, drafter, tokens) if drafter else None


def vllm_settings(drafts: Drafts, section: str) -> Settings:
    return {f"{section}.method": _IN_VLLM[drafts.drafter], f"{section}.num_speculative_tokens": drafts.tokens}


def limited(notes: Notes, drafter: Drafter, tokens: int) -> Drafts | None:
    if tokens > MAX_DRAFT_TOKENS:
        notes.unmodelled[f"drafts of {tokens} tokens, which are priced as {MAX_DRAFT_TOKENS}"] = "time"
    return Drafts(drafter, min(tokens, MAX_DRAFT_TOKENS)) if tokens else None


def _drafter(config: Config, notes: Notes, key: str, names: dict[Drafter, str]) -> Drafter | None:
    name = config.text(key)
    drafter = next((drafter for drafter, known in names.items() if known.lower() == name.lower()), None)
    if not drafter:
        notes.unmodelled[f"speculative decoding by {name:.40} ({config.name(key)})"] = "time"
    return drafter
