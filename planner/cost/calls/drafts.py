"""Says how many tokens an engine step drafts, what that takes, and how many it gains by them."""

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.limits import LEAST_ACCEPTANCE, draft_length, most_verified_tokens
from realplan.planner.spec.call_entry import MAX_DRAFT_TOKENS, CallEntry

# The host's time to draft in one engine step: once, for each token of a draft's length, and for each sequence. These
# were measured on one core of an AMD EPYC.
_STEP_S, _TOKEN_S, _SEQUENCE_S = 50e-6, 10e-6, 10e-6


def drafts_to_try(costs: CostModel, pin: CallEntry) -> Values:
    """Return the values of `draft_tokens` that a search chooses from."""
    is_open = pin.draft_tokens is None and costs.acceptance is not None and costs.has_native_rollouts
    return np.arange(MAX_DRAFT_TOKENS + 1) if is_open else np.array([pin.draft_tokens or 0])


def drafted_tokens(layouts: LayoutBatch, sequences: Values, draft_tokens: Values) -> Values:
    """Return the length of the drafts in an engine step of so many sequences."""
    costs, most = layouts.costs, layouts.engine.most_drafting_sequences
    if most is not None:
        return draft_tokens * (sequences <= most)
    if (costs.acceptance or 0) < LEAST_ACCEPTANCE:
        return 0 * draft_tokens
    return draft_length(costs.job.cluster.is_cpu, draft_tokens, sequences)


def tokens_gained(costs: CostModel, drafted: Values) -> Values:
    """Return the mean tokens that a sequence gains in a step: one, and its draft up to the first wrong token."""
    acceptance = costs.acceptance or 0.0
    return drafted + 1 if acceptance == 1 else (1 - acceptance ** (drafted + 1)) / (1 - acceptance)


def lookup_s(sequences: Values, drafted: Values) -> Values:
    """Return the host's time to find and check the drafts of one engine step."""
    return (drafted > 0) * (_STEP_S + drafted * _TOKEN_S + sequences * _SEQUENCE_S)


def most_rows(layouts: LayoutBatch, sequences: Values, draft_tokens: Values) -> Values:
    """Return the most tokens that an engine step decodes or verifies, for up to so many sequences."""
    if (most := layouts.engine.most_drafting_sequences) is not None:
        return np.maximum(sequences, np.minimum(sequences, most) * (1 + draft_tokens))
    return np.clip(most_verified_tokens(layouts.costs.job.cluster.is_cpu), sequences, sequences * (1 + draft_tokens))
