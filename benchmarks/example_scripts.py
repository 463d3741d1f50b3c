"""Checks every PPO and GRPO launch script under some folders, such as the examples of verl and OpenRLHF.

    python -m benchmarks.example_scripts 0.10=VERL/examples 0.11=OPENRLHF/examples [--device h100] [--verbose]

With --lora it takes only the examples with adapters, AReaL's YAML files among them.
The scripts are read from the folder above theirs, and never run. Without a version, each one's is inferred.
A script counts if it is text-only and its model is known by name.
"""

import argparse
import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from realplan import InputError
from realplan.planner.frameworks.check import check

LAUNCH = re.compile(
    r"^[^#\n]*(verl\.trainer\.main_ppo|openrlhf\.cli\.train_ppo_ray|\btrain(_async)?\.py)", re.MULTILINE
)
LORA = re.compile(r"^[^#\n]*(lora[._](rank|adapter_path)|use_lora: true)", re.MULTILINE)
UNKNOWN_MODEL = re.compile(r"give its shape with --set")
TARGET = 0.9


def outcome(
    script: Path, device: str, version: str | None, variables: dict[str, str], overrides: list[str]
) -> tuple[str, str]:
    try:
        verdict = check(
            script, device=device, framework_version=version, variables=variables, overrides=overrides, advise=False
        )
    except InputError as error:
        return "unknown model" if UNKNOWN_MODEL.search(str(error)) else "not read", str(error)
    notes = verdict.reading.notes
    if any("vision" in setting for setting in notes.unmodelled):
        return "not text-only", ""
    if verdict.violations:
        return "invalid", "; ".join(verdict.violations)
    if not verdict.valid:
        return "a fork's or an old version's", "; ".join([verdict.dialect.version, *verdict.unknown_keys])
    if verdict.fits is None:
        doubts = [setting for setting, effect in notes.unmodelled.items() if effect != "time"]
        return "undecided", "; ".join([*verdict.limits, *doubts])
    return ("fits", "") if verdict.fits else ("does not fit", "; ".join(verdict.limits))


def examples_in(folder: Path, only_lora: bool) -> Iterator[Path]:
    for path in sorted([*folder.rglob("*.sh"), *(folder.rglob("*.yaml") if only_lora else ())]):
        text = path.read_text(errors="replace")
        if (path.suffix == ".yaml" or LAUNCH.search(text)) and (not only_lora or LORA.search(text)):
            yield path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="[VERSION=]FOLDER")
    parser.add_argument("--device", default="h100")
    parser.add_argument("--verbose", action="store_true", help="also list the scripts that do not count")
    parser.add_argument("--lora", action="store_true", help="only the examples with adapters")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every job")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="for every script")
    arguments = parser.parse_args()
    variables = dict(each.split("=", 1) for each in arguments.env)
    os.environ["HF_HUB_OFFLINE"] = "1"
    kinds, missed = ("fits", "undecided", "does not fit", "invalid", "a fork's or an old version's", "not read"), False
    for version, _, path in (each.rpartition("=") for each in arguments.folders):
        folder = Path(path).absolute()
        counts: Counter[str] = Counter()
        for script in examples_in(folder, arguments.lora):
            with contextlib.chdir(folder.parent):
                kind, detail = outcome(script, arguments.device, version or None, variables, arguments.set)
            counts[kind] += 1
            if kind in kinds[1:] or (arguments.verbose and kind != "fits"):
                print(f"{script.relative_to(folder)}: {kind}: {detail}")
        total = sum(counts[kind] for kind in kinds)
        missed |= total - counts["not read"] < TARGET * total
        print(f"== {folder}: read {total - counts['not read']} of {total}; {dict(counts)}\n")
    sys.exit(missed)


if __name__ == "__main__":
    main()
