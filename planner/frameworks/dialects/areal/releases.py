"""Lists AReaL's releases, and what differs between them other than their keys and defaults."""

from dataclasses import dataclass
from typing import Literal

from realplan.planner.frameworks.dialects.base import Release


@dataclass(frozen=True)
class ArealRelease(Release):
    # How roles get their degrees: by `allocation_mode`, as in `sglang.d4+d4` or `sglang:d4+d4`, or each by a `backend`.
    allocation: Literal["dots", "colons", "backends"]
    # How weights may reach a colocated rollout. With none, the trainer and the rollout both stay in memory.
    colocated_updates: tuple[str, ...] = ()
    # A colocated rollout's replica may have several GPUs, under Ray or Slurm.
    groups_colocated_gpus: bool = False
    pipelines_sglang: bool = False
    # The rollout engines whose pipeline must have as many stages as Megatron's, or else one.
    matches_stages: tuple[str, ...] = ()

    @property
    def offloads(self) -> bool:
        return bool(self.colocated_updates)

    @property
    def has_megatron_lora(self) -> bool:
        """Say whether Megatron can train adapters, which came in the same release as the backends."""
        return self.allocation == "backends"


RELEASES = (
    ArealRelease("0.3", "fbe43e42", "dots", is_supported=False),
    ArealRelease("0.4.0", "6ac9304b", "dots", is_supported=False),
    ArealRelease("0.4.1", "a3c5ac2d", "colons", is_supported=False),
    ArealRelease("0.5", "7cdef3c1", "colons", is_supported=False),
    ArealRelease("1.0.0", "99ce5342", "colons"),
    ArealRelease("1.0.1", "6bc0830c", "colons"),
    ArealRelease("1.0.2", "9ca680ba", "colons"),
    ArealRelease("1.0.3", "376ecbb8", "backends", ("disk",)),
    ArealRelease("1.0.4", "4aef98d8", "backends", ("disk",)),
    ArealRelease("2.0.0", "711ca4b5", "backends", ("disk",), pipelines_sglang=True, matches_stages=("sglang", "vllm")),
    # The main branch after the tag of 2.0.0, which still calls itself that.
    ArealRelease(
        "2.0.1.dev",
        "cbff54d6",
        "backends",
        ("disk", "awex"),
        groups_colocated_gpus=True,
        pipelines_sglang=True,
        matches_stages=("sglang",),
    ),
)
