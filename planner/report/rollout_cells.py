"""Writes the figures of rollouts, predicted or measured, for tables and sentences."""

from collections.abc import Mapping

from realplan.planner.cost.step.rounding import rough

_CELLS = {
    "acceptance": ("drafts accepted", ".0%"),
    "kept_share": ("groups kept", ".0%"),
    "groups_started": ("groups started", ",.0f"),
    "rounds": ("rounds", ".2f"),
    "stale_token_share": ("stale tokens", ".0%"),
    "mean_age": ("mean age", ".2f"),
    "max_age": ("age at most", ",.0f"),
    "turns": ("turns", ".1f"),
    "observation": ("tokens of an observation", ",.0f"),
    "trained_tokens": ("trained tokens", ",.0f"),
    "wait_s": ("mean wait, s", ",.1f"),
    "longest_wait_s": ("longest wait, s", ",.1f"),
}


def rollout_cells(figures: Mapping[str, float | None]) -> dict[str, str]:
    """Return a cell for each title. It is empty where there is no such figure."""
    return {
        title: "" if (value := figures.get(name)) is None else format(value, spec)
        for name, (title, spec) in _CELLS.items()
    }


def describe_ages(stale_token_share: float, mean_age: float, max_age: int | None) -> str:
    """Say how stale the tokens are that a step trains on."""
    bound = "" if max_age is None else f", and at most {max_age:,}"
    return (
        f"{stale_token_share:.0%} of the trained tokens come from older weights. Over all tokens, the age is "
        f"{rough(mean_age)} versions on average{bound}"
    )
