"""Recognises the trainers that cannot be checked, so that they are refused by name and never read as another."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from realplan.planner.errors import InputError


class Trainer(NamedTuple):
    title: str
    # Patterns for a command that launches it, and for a key that only it has.
    command: str
    key: str | None = None
    way_out: str = "check reads verl, OpenRLHF, AReaL and slime"


OPENRLHF_WITHOUT_RAY = Trainer(
    "OpenRLHF's trainer without Ray (openrlhf.cli.train_ppo)",
    r"openrlhf[./]cli[./]train_ppo\b|\bdeepspeed .*\btrain_ppo\.py .*--pretrain\b",
    way_out="check reads openrlhf.cli.train_ppo_ray",
)
TRAINERS = (
    OPENRLHF_WITHOUT_RAY,
    Trainer(
        "NeMo-RL",
        r"-m nemo_rl\.|\bexamples/(\w+/)?run_(vlm_)?grpo\w*\.py|\bsbatch .*\bray\.sub\b",
        r"grpo\.num_(prompts_per_step|generations_per_prompt)|policy\.(model_name|(generation|\w+_cfg)\..*)",
    ),
    Trainer("EasyR1", r"-m verl\.trainer\.main(\s|$)", r"worker\.(actor|rollout|critic|ref)\..*"),
    Trainer(
        "TRL",
        r"\btrl (grpo|rloo|ppo|dpo|kto|sft|reward|vllm-serve)\b|-m trl\.|\btrl/scripts/|\bopen_r1[./]grpo\b",
        r"(trl\.)?(num[-_]generations|max[-_]completion[-_]length|vllm[-_]mode|num[-_]ppo[-_]epochs)",
    ),
)


def refuse_unsupported(origin: str, lines: Iterable[str] = (), keys: Iterable[str] = ()) -> None:
    """Raise an InputError if one of these keys, or else of these command lines, is such a trainer's."""
    signs = [(each, re.fullmatch(each.key, key)) for key in keys for each in TRAINERS if each.key]
    signs += [(each, re.search(each.command, line)) for line in lines for each in TRAINERS]
    for trainer, sign in signs:
        if sign:
            raise InputError(
                f"{origin}: '{sign[0]:.60}' shows that this is for {trainer.title}, which is not supported; "
                f"{trainer.way_out}"
            )
