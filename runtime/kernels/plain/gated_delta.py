"""Computes the inner part of a gated delta layer: a short causal convolution, and then a recurrence.

Each value head has a state S of [key_dim, value_dim] in fp32. With queries and keys of unit length, a token does

    S = decay * S
    S = S + outer(key, strength * (value - key @ S))
    output = query @ S / sqrt(key_dim)

See "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024), which also derives the form in chunks.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.limits import DELTA_CHUNK_TOKENS, GATHERED_STATES
from realplan.runtime.kernels.interface import DeltaInputs, DeltaWeights, StateBatch, StateSpan, Tile

UNIT_EPSILON = 1e-6


def causal_conv(rows: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Return the SiLU of each channel's convolution over time, which never reaches before a sequence's start.

    `positions` are those of the last rows. Any rows before those are only looked back on.
    """
    tokens, taps = len(positions), weight.shape[1]
    padded = functional.pad(rows, (0, 0, tokens + taps - 1 - len(rows), 0))
    total = padded[taps - 1 :] * weight[:, -1].float()
    for tap in range(taps - 1):
        is_seen = (positions >= taps - 1 - tap)[:, None]
        total = total.addcmul(padded[tap : tap + tokens].where(is_seen, 0), weight[:, tap].float())
    return functional.silu(total).to(rows.dtype)


def delta_inputs(convolved: Tensor, rows: Tensor, weights: DeltaWeights) -> DeltaInputs:
    """Return the rule's inputs, from some projected rows and their convolution."""
    heads = len(weights.log_rate)
    query, key, value = convolved.split([weights.key_width, weights.key_width, weights.value_width], dim=-1)
    writing, forgetting = rows[..., -2 * heads :].float().chunk(2, dim=-1)
    return DeltaInputs(
        query.unflatten(-1, (-1, weights.key_dim)),
        key.unflatten(-1, (-1, weights.key_dim)),
        value.unflatten(-1, (heads, -1)),
        -weights.log_rate.float().exp() * functional.softplus(forgetting + weights.decay_bias),
        writing.sigmoid(),
    )


def delta_rule(inputs: DeltaInputs, tile: Tile, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return a tile's outputs and the state after it, given the state before it if its first sequence continues.

    A decay of zero at each sequence's start empties the state, so chunks need not end where sequences do.
    """
    tokens = len(tile.positions)
    inputs = inputs._replace(log_decay=inputs.log_decay.masked_fill(tile.positions[:, None] == 0, -torch.inf))
    query, key, value, log_decay, strength = map(_in_chunks, _prepared(inputs))
    # What is left at token i of what token j wrote, and of the state before the chunk. Differences of running sums
    # would lose digits, and make a sequence's rounding depend on its neighbours.
    size = log_decay.shape[2]
    fading = log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(dim=2).exp().tril()
    carried = log_decay.cumsum(dim=2).exp()

    # Each token's write depends on the earlier ones. Solved, it is `written - erased @ state before the chunk`.
    identity = torch.eye(size, device=key.device).expand_as(fading)
    solved = torch.linalg.solve_triangular(
        key @ key.mT * (fading * strength), identity, upper=False, unitriangular=True
    )
    written, erased = (solved * strength.mT) @ value, (solved * (strength * carried).mT) @ key

    before, state = _scan(key.mT * fading[:, :, -1:], written, erased, carried[:, :, -1], state)
    output = (query @ before) * carried + (query @ key.mT * fading) @ (written - erased @ before)
    return output.transpose(1, 2).flatten(0, 1)[:tokens].to(inputs.value.dtype), state


def _scan(keys: Tensor, written: Tensor, erased: Tensor, kept: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the state before each chunk, and after the last. This alone goes chunk by chunk, at one GEMM each."""
    additions, transitions = keys @ written, torch.diag_embed(kept.expand(-1, -1, keys.shape[2])) - keys @ erased
    states = [torch.zeros_like(additions[0]) if state is None else state]
    for addition, transition in zip(additions.unbind(), transitions.unbind(), strict=True):
        states.append(torch.baddbmm(addition, transition, states[-1]))
    return torch.stack(states[:-1]), states[-1]


def _prepared(inputs: DeltaInputs) -> tuple[Tensor, ...]:
    """Return the inputs in fp32, each with a vector for every value head, and with queries and keys scaled."""
    key_heads, key_dim = inputs.key.shape[-2:]

    def unit(vectors: Tensor, length: float) -> Tensor:
        vectors = vectors.float()
        vectors = vectors * ((vectors.square().sum(dim=-1, keepdim=True) + UNIT_EPSILON).rsqrt() * length)
        return vectors.repeat_interleave(inputs.value.shape[-2] // key_heads, dim=-2)

    scalars = inputs.log_decay[..., None], inputs.strength[..., None]
    return unit(inputs.query, key_dim**-0.5), unit(inputs.key, 1), inputs.value.float(), *scalars


def _in_chunks(values: Tensor) -> Tensor:
    """Return [chunks, heads, tokens, width]. The padding neither writes nor forgets."""
    size = min(len(values), DELTA_CHUNK_TOKENS)
    padded = functional.pad(values, (0, 0, 0, 0, 0, -len(values) % size))
    return padded.reshape(-1, size, *values.shape[1:]).transpose(1, 2).contiguous()


def delta_step(rows: Tensor, weights: DeltaWeights, states: Tensor, recent: Tensor, batch: StateBatch) -> Tensor:
    """Convolve an engine step's short spans, and apply the rule token by token to their slots of a layer's `states`.

    `recent` has each slot's last projected rows, at their positions modulo its length. Other spans get zeros.
    """
    output = rows.new_zeros(len(rows), len(weights.log_rate), len(weights.norm))
    alike: dict[tuple[int, ...], list[StateSpan]] = defaultdict(list)
    for span in batch.spans:
        if span.tokens <= batch.most_stepped:
            alike[span.tokens, span.replayed, span.drafted].append(span)
    for spans in alike.values():
        for first in range(0, len(spans), GATHERED_STATES):
            _step_alike(rows, weights, states, recent, spans[first : first + GATHERED_STATES], output)
    return output


def _step_alike(
    rows: Tensor, weights: DeltaWeights, states: Tensor, recent: Tensor, spans: Sequence[StateSpan], output: Tensor
) -> None:
    (channels, taps), (_, tokens, _, _, replayed, drafted) = weights.conv.shape, spans[0]
    first_rows, _, starts, slots, _, _ = torch.tensor(spans, device=rows.device).T
    own = first_rows[:, None] + torch.arange(tokens, device=rows.device)
    earlier = starts[:, None] + torch.arange(1 - taps - replayed, 0, device=rows.device)
    past = recent[slots[:, None], earlier % recent.shape[1]].where(earlier[..., None] >= 0, 0)
    window = torch.cat([past, rows[own]], dim=1)
    convolved = (window[..., :channels].unfold(1, taps, 1) * weights.conv.float()).sum(dim=-1)
    inputs = _prepared(delta_inputs(functional.silu(convolved).to(rows.dtype), window[:, taps - 1 :], weights))
    state = states[slots].masked_fill_((starts == 0)[:, None, None, None], 0)
    for offset in range(-replayed, tokens):
        query, key, value, log_decay, strength = (values[:, replayed + offset, :, None] for values in inputs)
        state *= log_decay.exp()
        state.addcmul_(key.mT, strength * (value - key @ state))
        if offset >= 0:
            output[own[:, offset]] = (query @ state)[:, :, 0].to(output.dtype)
        if offset == tokens - drafted - 1:
            states[slots] = state


def store_recent(rows: Tensor, recent: Tensor, batch: StateBatch) -> None:
    """Put each span's last rows into its slot of `recent`, at their positions modulo its length."""
    length = recent.shape[1]
    places = [
        (span.row + offset, span.slot, (span.start + offset) % length)
        for span in batch.spans
        for offset in range(max(0, span.tokens - length), span.tokens)
    ]
    sources, slots, indices = torch.tensor(places, device=rows.device).T
    recent[slots, indices] = rows[sources]
