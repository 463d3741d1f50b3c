"""Sets `check` against Hydra itself on mutated verl configs, and composes exports: whole, and as changes to a script.

    python -m benchmarks.hydra_agreement 0.4.1=CHECKOUT 0.7.1=CHECKOUT 0.10=CHECKOUT [--mutations 300] [--seed 0]

It needs hydra-core, which realplan itself does not. Only the checkouts' YAML files are read.
The mutations' keys and values come from what Hydra composes, and never from realplan's table.
"""

import argparse
import contextlib
import io
import itertools
import random
import re
import shlex
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from omegaconf import OmegaConf

import realplan
from realplan import DoesNotFitError, InputError
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.dialects.verl import Verl
from realplan.planner.frameworks.reading.command_line import flattened, written_in
from realplan.planner.frameworks.reading.versions import version_of

Words = list[str]
Keys = dict[str, Any]

PROGRAM = "verl.trainer.main_ppo"
PROPOSALS = 10
ENGINES = ("fsdp", "megatron")
A = "actor_rollout_ref"
COMMON = (
    f"algorithm.adv_estimator=grpo data.train_batch_size=64 {A}.model.path=Qwen/Qwen3-1.7B {A}.rollout.name=vllm "
    f"{A}.rollout.n=4 {A}.actor.ppo_mini_batch_size=32 {A}.actor.use_dynamic_bsz=True"
).split()
VALID = (
    [*COMMON, f"{A}.actor.fsdp_config.param_offload=True"],
    ["--config-name=ppo_megatron_trainer", *COMMON, f"{A}.actor.megatron.tensor_model_parallel_size=2"],
)
VALUES = (
    "", "a b", "a,b", "[a,b]", "[a, 'b,c']", "[a,b", "[a,]", "[[1],[2]]", "'a=b'", "a=b", r"a\=b", "run(1)", "'run(1)'",
    "~/data", "s3://a/b", "a#b", "{a:1}", "{a}", "{}", "${trainer.nnodes}", "größe", "'a'b", "50%", "a;b", "int(3)",
)  # fmt: skip
ENGINE_CHOICES = (
    *(f"model_engine={name}" for name in ("dp", "megatron", "veomni", "torchtitan", "mindspeed", "fsdp")),
    "+model_engine=megatron",
    "++model_engine=megatron",
    "--config-name=ppo_megatron_trainer",
    "--config-name=ppo_trainer",
)


@dataclass(frozen=True)
class Checkout:
    version: str
    folder: Path

    def composed(self, words: Sequence[str]) -> Keys | None:
        """Return the config that Hydra composes of a command line, or None if it refuses that."""
        folder = str((self.folder / "verl/trainer/config").absolute())
        try:
            with contextlib.redirect_stderr(io.StringIO()), hydra.initialize_config_dir(folder, version_base=None):
                arguments = get_args_parser().parse_args(words)
                config = hydra.compose(arguments.config_name or "ppo_trainer", arguments.overrides)
        except (Exception, SystemExit):
            return None
        return dict(flattened(OmegaConf.to_container(config)))


@dataclass(frozen=True)
class Mutator:
    """Draws one further word for a config. `ours` are its keys, and `others` those of any engine and version."""

    draw: random.Random
    ours: Keys
    others: Keys

    def kinds(self) -> dict[str, Callable[[], str]]:
        return {
            "a key of its own": lambda: self._word(self.ours),
            "misspelt": self._misspelt,
            "foreign": lambda: f"{self._prefix()}{self._key().rpartition('.')[0] or 'fork'}.n_agent=2",
            "another version's or engine's": lambda: self._prefix() + self._word(self._lacking()),
            "+": lambda: "+" + self._word(self.ours),
            "++": lambda: "++" + self._word(self.others),
            "~": lambda: "~" + self.draw.choice([self._key(), self._word(self.ours), self._key(self.others)]),
            "grammar": lambda: self.draw.choice(
                [f"trainer.project_name={self.draw.choice(VALUES)}", self._malformed()]
            ),
            "engine": lambda: self.draw.choice(ENGINE_CHOICES),
        }

    def _key(self, keys: Keys | None = None) -> str:
        return self.draw.choice(sorted(keys or self.ours))

    def _lacking(self) -> Keys:
        return {key: value for key, value in self.others.items() if key not in self.ours}

    def _prefix(self) -> str:
        return self.draw.choice(["", "", "+"])

    def _word(self, keys: Keys) -> str:
        value = keys[key := self._key(keys)]
        return f"{key}={value if isinstance(value, int | float) else self.draw.choice(['null', '2'])}"

    def _misspelt(self) -> str:
        key, _, value = self._word(self.ours).partition("=")
        at = self.draw.randrange(1, len(key) - 1)
        slip = self.draw.choice([key[at + 1], key[at + 1] + key[at], key[at] * 2 + key[at + 1]])
        return f"{key[:at]}{slip}{key[at + 2 :]}={value}"

    def _malformed(self) -> str:
        key = self._key()
        return self.draw.choice([key, f"--{key}=1", f"+++{key}=1", f"{key}.deeper=1", f"{key}={{a:1}}", f"{key} =1"])


def says_it_composes(version: str, words: Words) -> bool:
    """Say whether `check` has no objection that it owes to Hydra, as against verl's dataclasses and assertions."""
    dialect = Verl()
    config = dialect.config("the command", {}, words=written_in(dialect, [PROGRAM, *words], Notes()))
    audit = version_of(dialect, config, version).audit
    added = {each.key for each in config.written if each.prefix in ("+", "++")}
    return not (
        set(audit.refused) - added or any(fault.startswith(("Hydra", "model_engine")) for fault in audit.faults)
    )


def is_accepted(version: str, words: Words) -> bool:
    try:
        return bool(check(None, [PROGRAM, *words], device="h100", framework_version=version, advise=False).valid)
    except InputError:
        return False


def compare(checkout: Checkout, others: Keys, mutations: int, seed: int) -> tuple[Counter[str], list[Words]]:
    """Count the agreements, and return the mutated configs that are still valid."""
    draw, counts, valid = random.Random(f"{seed} {checkout.version}"), Counter[str](), []
    mutators = [Mutator(draw, checkout.composed(words) or {}, others) for words in VALID]
    assert all(is_accepted(checkout.version, words) for words in VALID)
    for number in range(mutations):
        words, mutator = draw.choice(list(zip(VALID, mutators, strict=True)))
        kinds = list(mutator.kinds().values())
        # Each kind has its turn, and a fifth of the configs get a second mutation.
        added = [kinds[number % len(kinds)](), *(draw.choice(kinds)() for _ in range(draw.random() < 0.2))]
        words = [*added, *words] if draw.random() < 0.3 else [*words, *added]
        composes = checkout.composed(words) is not None
        agrees, accepted = composes == says_it_composes(checkout.version, words), is_accepted(checkout.version, words)
        counts.update(
            {
                "compose": composes,
                "agree": agrees,
                "called valid, and refused by Hydra": accepted and not composes,
                "compose, and are refused for another cause": composes and agrees and not accepted,
            }
        )
        if not agrees or (accepted and not composes):
            counts["failures"] += 1
            print(f"  {checkout.version}: Hydra {'composes' if composes else 'refuses'} {added}")
        elif accepted:
            valid.append(words)
    return counts, valid


def jobs(version: str) -> Iterator[dict[str, Any]]:
    for algorithm, reward, engine, staleness in itertools.product(
        ("grpo", "ppo"), ("reward.py:score", "Qwen/Qwen2.5-1.5B"), ENGINES, (0, 1)
    ):
        yield {
            "algorithm": {"name": algorithm, "kl_coef": 0.01},
            "models": {"actor": "Qwen/Qwen3-4B", "reward": reward},
            "cluster": {"device": "h100", "nodes": 1 + staleness, "devices_per_node": 8},
            "batch": {"prompts": 96, "samples_per_prompt": 4, "minibatches": 2},
            "lengths": {"prompt": 512, "response": {"mean": 2000, "max": 9000}},
            "training": {"staleness": staleness},
            "framework": {"name": "verl", "version": version},
            "pin": {"actor_train": {"engine": engine}},
        }


def compose_exports(checkout: Checkout) -> Counter[str]:
    counts = Counter[str]()
    for job in jobs(checkout.version):
        try:
            words = realplan.export(realplan.search(job, proposals=PROPOSALS), "verl").words
        except (InputError, DoesNotFitError) as error:
            is_expected = "has no V1 trainer" in str(error)
            counts["refused for their staleness" if is_expected else "failures"] += 1
            if not is_expected:
                print(f"  {checkout.version}: {error}")
            continue
        if checkout.composed(words) is not None and is_accepted(checkout.version, words):
            counts["compose, and are valid"] += 1
        else:
            counts["failures"] += 1
            print(f"  {checkout.version}: {' '.join(words)}")
    return counts


def scripts(checkout: Checkout) -> Iterator[Words]:
    """Yield launches as teams write them, with each engine, with a critic or a reward model, and with fixed counts."""
    fixed = (
        f"{A}.actor.ppo_micro_batch_size_per_gpu=2 {A}.rollout.log_prob_micro_batch_size_per_gpu=4 "
        f"{A}.actor.use_kl_loss=True {A}.ref.log_prob_micro_batch_size_per_gpu=4"
    )
    critic = "algorithm.adv_estimator=gae critic.model.path=Qwen/Qwen3-1.7B critic.ppo_micro_batch_size_per_gpu=2"
    reward = "reward_model.enable=True reward_model.model.path=Qwen/Qwen3-1.7B reward_model.micro_batch_size_per_gpu=4"
    if "reward.reward_model.enable" in (checkout.composed(VALID[0]) or {}):
        reward = "enable=True model_path=Qwen/Qwen3-1.7B rollout.name=vllm"
        reward = " ".join(f"reward.reward_model.{word}" for word in reward.split())
    experts = f"{A}.model.path=Qwen/Qwen3-30B-A3B trainer.nnodes=4 data.max_response_length=4096"
    for words, batches, models in itertools.product(
        VALID, ("", f"{A}.actor.use_dynamic_bsz=False {fixed}"), ("", critic, reward, experts)
    ):
        # As in a script that grew, a key may stand twice, and then the later one holds.
        yield [*words, *batches.split(), *models.split()]


def applied_as_printed(words: Words, page: str) -> Words:
    """Follow the text of `export --against` as a reader would, with no help from realplan."""
    # A flag is printed apart from its value, however the script has it.
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for heading, lines in re.findall(r"^(Add|Change|Remove)\n((?:  .*\n)+)", page, re.MULTILINE):
        for line in lines.splitlines():
            old, _, new = ("", "", line) if heading == "Add" else line.partition("  ->  ")
            old, new = shlex.split(old), shlex.split(new)
            at = next(i for i in range(len(words), -1, -1) if words[i : i + len(old)] == old)
            words = [*words[:at], *new, *words[at + len(old) :]]
    return words


def compose_changes(checkout: Checkout, launches: Iterable[tuple[Words, str]], script: Path) -> Counter[str]:
    """Search from each launch with a training engine, and make the changes that are printed for it."""
    counts, options = Counter[str](), {"device": "h100", "framework_version": checkout.version, "advise": False}
    for words, engine in launches:
        script.write_text(shlex.join(["python3", "-m", PROGRAM, *words]))
        try:
            job = check(script, overrides=[f"pin.actor_train.engine={engine}"], **options).plan.job
            plan = realplan.search(job, proposals=PROPOSALS)
            changes = realplan.export(plan, "verl", against=script, framework_version=checkout.version)
        except (InputError, DoesNotFitError) as error:
            counts["refused"] += 1
            print(f"  {checkout.version}, {[word for word in words if word not in COMMON]} to {engine}: {error}")
            continue
        edited = applied_as_printed(words, repr(changes))
        if checkout.composed(edited) is None:
            fault = "Hydra refuses"
        elif not (verdict := check(None, [PROGRAM, *edited], **options)).valid:
            fault = f"{verdict.violations} in"
        elif verdict.plan.calls != plan.calls:
            fault = "another plan comes of"
        else:
            counts["compose, are valid, and give the plan"] += 1
            continue
        counts["failures"] += 1
        print(f"  {checkout.version}: {fault} {shlex.join(edited)}")
    return counts


def results(checkout: Checkout, others: Keys, mutations: int, seed: int) -> Iterator[tuple[str, Counter[str]]]:
    counts, valid = compare(checkout, others, mutations, seed)
    yield f"{mutations} mutations", counts
    yield "whole exports", compose_exports(checkout)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "run.sh")
        yield "changes to scripts", compose_changes(checkout, itertools.product(scripts(checkout), ENGINES), script)
        yield "changes to valid mutations", compose_changes(checkout, zip(valid, itertools.cycle(ENGINES)), script)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", metavar="VERSION=CHECKOUT")
    parser.add_argument("--mutations", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    checkouts = [Checkout(name, Path(path)) for name, _, path in (each.partition("=") for each in arguments.checkouts)]
    others: Keys = {}
    for checkout, words in itertools.product(checkouts, VALID):
        if (keys := checkout.composed(words)) is None:
            parser.error(f"{checkout.folder} is no checkout of verl")
        others |= keys
    failures = 0
    for checkout in checkouts:
        for title, counts in results(checkout, others, arguments.mutations, arguments.seed):
            print(
                f"verl {checkout.version}, {title}: {'; '.join(f'{n} {what}' for what, n in counts.items())}",
                flush=True,
            )
            failures += counts["failures"]
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
