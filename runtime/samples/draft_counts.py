"""Counts what became of drafted tokens."""

from dataclasses import astuple, dataclass


@dataclass
class DraftCounts:
    """Holds the counts of any number of engine steps and replicas."""

    # The tokens that engine steps verified, and those of them that were kept.
    drafted: int = 0
    accepted: int = 0
    # A trial compares a drafted token with the one that was drawn. A draft has trials up to its first miss.
    trials: float = 0
    hits: float = 0

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def metrics(self) -> dict[str, float]:
        """Return a step's metrics, or none if no batch was small enough for drafts."""
        if not self.trials:
            return {}
        return {
            "speculation/drafted_tokens": self.drafted,
            "speculation/accepted_tokens": self.accepted,
            "speculation/acceptance": self.hits / self.trials,
        }
