"""Defines the `lengths` section of a job: caps, and the distributions that the planner assumes under them."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, SerializerFunctionWrapHandler, ValidationInfo, model_serializer, model_validator

from realplan.planner.io.section import FilePath, Integer, Number, Section, absolute
from realplan.planner.spec.lengths_file import read_lengths, read_turns

MAX_TOKENS = 2**22
DEFAULT_SIGMA = 0.8

_NORMAL = NormalDist()
# The fractions that `percentiles` stand at. They crowd into the tail, or one long outlier would weigh as 1 in 200.
LEVELS = np.concatenate([np.arange(99) / 100, 0.99 + np.arange(9) / 1000, 0.999 + np.arange(10) / 10_000, [1]])
_FORMS: tuple[set[str], ...] = (set(), {"mean", "sigma"}, {"median", "p99"}, {"file", "percentiles"}, {"percentiles"})

Tokens = Annotated[Number, Field(ge=1, le=MAX_TOKENS)]
WholeTokens = Annotated[Integer, Field(ge=1, le=MAX_TOKENS)]


class Length(Section):
    """Describes lengths as a constant, a lognormal clipped at `max`, or the lengths seen in a file."""

    shorthand = "max"

    max: WholeTokens
    mean: Tokens | None = None
    sigma: Annotated[Number, Field(ge=0.001, le=5)] | None = None
    median: Tokens | None = None
    p99: Tokens | None = None
    file: FilePath | None = None
    # A summary of `file`, which lets a saved plan be shown without it, or of what a run saw.
    percentiles: Annotated[tuple[WholeTokens, ...], Field(min_length=len(LEVELS), max_length=len(LEVELS))] | None = None

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        value = super().expand(value, info)
        if isinstance(value, Mapping) and value.get("mean") is not None:
            return {"sigma": DEFAULT_SIGMA, **value}
        if isinstance(value, Mapping) and isinstance(value.get("file"), str | Path):
            path = absolute(value["file"], info)
            if os.path.exists(path) or "percentiles" not in value:  # noqa: PTH110 (Path's raises on a long name)
                return {**value, "percentiles": percentiles_of(read_lengths(path, str(info.field_name)))}
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if {key for key, value in self if value is not None} - {"max"} not in _FORMS:
            raise ValueError("give a number, {mean, max}, {median, p99, max} or {file, max}")
        if max(self.mean or 0, self.median or 0) > self.max:
            raise ValueError(f"the {'mean' if self.mean else 'median'} cannot exceed max, {self.max}")
        if self.median and self.p99 and self.p99 <= self.median:
            raise ValueError("p99 must be above the median")
        if self.percentiles and list(self.percentiles) != sorted(self.percentiles):
            raise ValueError("percentiles must rise")
        return self

    @model_serializer(mode="wrap")
    def _constant_as_number(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return self.max if self.is_at_cap else serialize(self)

    @property
    def is_at_cap(self) -> bool:
        """Say whether only the cap is known, so that every sequence is taken to reach it."""
        return not (self.mean or self.median or self.percentiles)

    def quantile(self, fraction: float) -> float:
        """Return the length that this fraction of the sequences does not exceed, for 0 < fraction < 1."""
        if self.percentiles:
            length = float(np.interp(fraction, LEVELS, self.percentiles))
        elif self._lognormal:
            mu, sigma = self._lognormal
            length = math.exp(mu + sigma * _NORMAL.inv_cdf(fraction))
        else:
            length = self.max
        return min(max(length, 1.0), self.max)

    def moment(self, power: int) -> float:
        """Return the mean of length ** power."""
        if self.percentiles:
            return _sampled_moment(self.percentiles, self.max, power)
        if self._lognormal:
            return max(1.0, _clipped_moment(*self._lognormal, self.max, power))
        return float(self.max**power)

    def between(self, low: float, high: float) -> "Length":
        """Return only the sequences from one fraction of the distribution to another, under the same cap."""
        fractions = np.clip(low + (high - low) * LEVELS, 1e-6, 1 - 1e-6)
        return Length.model_construct(max=self.max, percentiles=tuple(round(self.quantile(at)) for at in fractions))

    @cached_property
    def _lognormal(self) -> tuple[float, float] | None:
        if self.median and self.p99:
            return math.log(self.median), math.log(self.p99 / self.median) / _NORMAL.inv_cdf(0.99)
        if self.mean and self.sigma and self.mean < self.max:
            return _mu_for_clipped_mean(self.mean, self.sigma, self.max), self.sigma
        return None


class Lengths(Section):
    prompt: Length
    # All that follows the prompt, an agent's observations included.
    response: Length
    # Means for planning an agent: the model's turns in a sample, and the tokens that come between two of them.
    turns: Annotated[Number, Field(ge=1, le=MAX_TOKENS)] | None = None
    observation: Annotated[Number, Field(ge=0, le=MAX_TOKENS)] | None = None

    @property
    def parts(self) -> dict[str, Length]:
        return {"prompt": self.prompt, "response": self.response}

    def with_turns(self, turns: float | None, observation: float | None) -> Self:
        """Return the lengths with these means, as far as the mean response has room for them."""
        mean = self.response.moment(1)
        turns = turns and min(turns, mean)
        if observation:
            observation = min(observation, (mean - turns) / (turns - 1)) if turns and turns > 1 else None
        return self.model_copy(update={"turns": turns, "observation": observation})

    @property
    def longest(self) -> int:
        return self.prompt.max + self.response.max

    @property
    def mean(self) -> float:
        return self.prompt.moment(1) + self.response.moment(1)

    @property
    def mean_square(self) -> float:
        return self.prompt.moment(2) + 2 * self.prompt.moment(1) * self.response.moment(1) + self.response.moment(2)


def with_turns_of_file(keys: Mapping[str, Any], info: ValidationInfo) -> Mapping[str, Any]:
    """Return the keys of `lengths`, with the turns and observations of the responses' file unless they give turns."""
    file = keys["response"].get("file") if isinstance(keys.get("response"), Mapping) else None
    if "turns" in keys or not isinstance(file, str | Path) or not os.path.exists(path := absolute(file, info)):  # noqa: PTH110
        return keys
    return {**read_turns(path), **keys}


@lru_cache(maxsize=256)
def _clipped_moment(mu: float, sigma: float, cap: int, power: int) -> float:
    z = (math.log(cap) - mu) / sigma
    below_cap = math.erfc((power * sigma - z) / math.sqrt(2)) / 2
    return math.exp(power * mu + (power * sigma) ** 2 / 2) * below_cap + float(cap**power) * _NORMAL.cdf(-z)


def _mu_for_clipped_mean(mean: float, sigma: float, cap: int) -> float:
    low, high = math.log(mean) - sigma**2, math.log(cap) + 8 * sigma
    for _ in range(60):
        mu = (low + high) / 2
        low, high = (mu, high) if _clipped_moment(mu, sigma, cap, 1) < mean else (low, mu)
    return low


@cache
def _sampled_moment(percentiles: tuple[int, ...], cap: int, power: int) -> float:
    lengths = np.interp(np.linspace(0, 1, 200_001)[1::2], LEVELS, percentiles)
    return float(np.mean(np.minimum(lengths, cap) ** power))


def percentiles_of(lengths: Sequence[int], counts: Sequence[int] | None = None) -> list[int]:
    """Return the length at each of `LEVELS`. `counts` says how often each length was seen, if not once."""
    return list(map(int, np.quantile(np.clip(lengths, 1, MAX_TOKENS), LEVELS, method="inverted_cdf", weights=counts)))
