"""Lists OpenRLHF's releases, and what each changed apart from its flags and their defaults."""

from dataclasses import dataclass

from realplan.planner.frameworks.dialects.base import Release
from realplan.planner.frameworks.dialects.flags import history


@dataclass(frozen=True)
class OpenRlhfRelease(Release):
    # One flag caps a prompt with its response. Before that, each had a cap of its own.
    caps_the_sum: bool = False
    # One flag offloads both the reference and the reward model.
    offloads_together: bool = True
    needs_bf16_flag: bool = True
    needs_flash_flag: bool = True
    # An entropy coefficient of 0 computes the entropy too.
    logs_entropy: bool = False
    # The DeepSpeed that it pins can offload its state only under ZeRO-3.
    sleeps_only_under_zero3: bool = True
    counts_tp_ranks_as_replicas: bool = True
    oversamples_only_async: bool = False
    # A dynamic batch is dealt out to the actor's ranks even if they do not divide it.
    deals_out_a_rest: bool = False
    group_estimators: tuple[str, ...] = ("rloo", "reinforce_baseline", "group_norm")


RELEASES = history(
    OpenRlhfRelease("0.5", "17bbb313", is_supported=False),
    ("0.6", "ebbe2cb6", {}),
    ("0.7", "22697a1b", {}),
    ("0.8.0", "a542dd98", {"is_supported": True}),
    ("0.8.1", "ba50530d", {"counts_tp_ranks_as_replicas": False}),
    ("0.8.2", "8443a5bc", {}),
    ("0.8.3", "d86779bb", {"logs_entropy": True}),
    ("0.8.5", "5974dfe8", {}),
    ("0.8.6", "f9a1676b", {}),
    ("0.8.7", "2fbe8cbc", {}),
    ("0.8.8", "6eb5724f", {}),
    ("0.8.9", "3c99cb9c", {}),
    ("0.8.10", "f8ec7ca6", {"needs_flash_flag": False}),
    ("0.8.11", "ac3689ec", {"sleeps_only_under_zero3": False}),
    ("0.9.1", "ac18582b", {}),
    ("0.9.2", "7026caaf", {"needs_bf16_flag": False}),
    ("0.9.3", "8b78539c", {}),
    ("0.9.4", "4477f52c", {}),
    ("0.9.7", "7c54c839", {}),
    ("0.9.8", "9c5d2600", {"caps_the_sum": True}),
    ("0.9.9", "3e438ab5", {}),
    ("0.9.10", "6f58d418", {}),
    ("0.10.0", "48406a0b", {"oversamples_only_async": True}),
    ("0.10.2", "64c1cc4f", {"offloads_together": False}),
    (
        "0.11",
        "3c3be623",
        {"group_estimators": ("rloo", "reinforce_baseline", "group_norm", "dr_grpo"), "deals_out_a_rest": True},
    ),
)
