"""States the sizes that bound the runtime's temporary memory, and that the cost model therefore counts."""

from typing import Any

import numpy as np

from realplan.planner.spec.call_entry import MAX_DRAFT_TOKENS
from realplan.planner.units import MIB

# A device packs what it sends into one bucket, and receives into another.
BUCKET_BYTES = 64 * MIB

# Logits exist for this many tokens at a time.
LOGITS_CHUNK_TOKENS = 1024
# On a CPU, the head's weight gradient exists for this many tokens of the vocabulary at a time.
HEAD_GRADIENT_ROWS = 8192

# The most sequences in one engine step.
DECODE_BATCH_SEQUENCES = 1024
# Generation that is to pause counts all replicas' unfinished sequences once in this many engine steps.
STEPS_BETWEEN_COUNTS = 4
# A running sequence claims KV cache for the job's mean response, or for this multiple of what it has generated.
KV_GROWTH_ALLOWANCE = 1.25
# A CPU copies one layer's keys and values out of their pages for this many tokens at a time, or for one sequence.
GATHERED_KV_TOKENS = 2048
# A GPU splits the keys of few sequences into at most this many parts, and holds each one's result in fp32.
ATTENTION_SPLITS = 32
# A CPU copies one layer's recurrent states out of their slots for this many sequences at a time.
GATHERED_STATES = 16
# The delta rule takes this many tokens in one set of GEMMs.
DELTA_CHUNK_TOKENS = 64

# Drafts are verified while the recent acceptance is at least this.
LEAST_ACCEPTANCE = 0.2
# Each rank that drafts keeps a table of n-grams and earlier responses, in host memory of at most these sizes.
DRAFT_TABLE_BYTES, DRAFT_HISTORY_BYTES = 64 * MIB, 128 * MIB


def kv_page_tokens(is_cpu: bool) -> int:
    """Return the size of the KV cache's pages. A CPU gathers token by token, so it need waste none."""
    return 1 if is_cpu else 16


def recurrent_tile_tokens(is_cpu: bool) -> int:
    """Return how many tokens pass a recurrent layer's inner part at a time. The backward pass repeats each tile."""
    return 256 if is_cpu else 4096


def most_stepped_tokens(is_cpu: bool) -> int:
    """Return the longest span that changes a recurrent state token by token. A GPU does all of those in one kernel."""
    return 1 + MAX_DRAFT_TOKENS if is_cpu else 512


def sampling_chunk_tokens(is_cpu: bool, truncates: bool) -> int:
    """Return how many tokens are drawn at a time. Only the fused sampler needs nothing beside the logits."""
    return 128 if is_cpu or truncates else DECODE_BATCH_SEQUENCES


def graph_sequences(sequences: Any) -> Any:
    """Return the size of the CUDA graph that decodes so many. Up to 128, padding hides behind reading the weights."""
    return np.where(sequences <= 128, np.exp2(np.ceil(np.log2(sequences))), np.ceil(sequences / 64) * 64)


def most_verified_tokens(is_cpu: bool) -> int:
    """Return the most tokens in an engine step with drafts. So few cost little beside reading the weights."""
    return 16 if is_cpu else 256


def draft_length(is_cpu: bool, draft_tokens: Any, sequences: Any) -> Any:
    """Return how many tokens are drafted for each sequence of an engine step. Drafts shorten as the batch grows."""
    return np.clip(most_verified_tokens(is_cpu) // sequences - 1, 0, draft_tokens)
