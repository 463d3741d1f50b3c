"""Collects the job's keys that a config gives, and the settings that mean something else than any of them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from realplan.planner.cost.engine_table import resumes_responses
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.shell.values import first_unknown
from realplan.planner.io.documents import Document, parse_yaml
from realplan.planner.spec.job import Job

KL_ESTIMATORS = {"k1": "k1", "kl": "k1", "k2": "k2", "mse": "k2", "k3": "k3", "low_var_kl": "k3"}
KL_CLAMP = 10
# These say why a setting is not carried, where several frameworks have it.
OTHER_WARMUP = "realplan counts warm-up in steps"
OTHER_FILTER = "realplan drops the groups whose rewards are all equal"
OTHER_REWARD = "realplan calls a reward function with other arguments"
OTHER_IMPORTANCE = "realplan only caps each token's weight, from above"
_DATA_FILE = re.compile(r".*\.(parquet|jsonl?|csv)", re.IGNORECASE)


@dataclass
class Carrier:
    """Holds what has been carried so far. `values` are by dotted job key, and `sources` name the settings of each."""

    dialect: Dialect
    config: Config
    job: Job
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)
    # Settings that hold, as written or by default, and that realplan would not follow; each with the reason.
    differences: dict[str, str] = field(default_factory=dict)

    def key(self, *names: str) -> str:
        """Return the one of a setting's names, in different versions, that this config has."""
        keys = [self.dialect.older_names.get(name, name) for name in names]
        written = (key for key in keys if key in self.config.given)
        return next(written, None) or next((key for key in keys if self.get(key) is not None), keys[0])

    def get(self, key: str) -> Any:
        """Return a setting, or else the version's default. One that only running would give is None."""
        try:
            value = self.config.get(key)
        except InputError:
            return None
        return None if first_unknown(str(value)) else value

    def number(self, key: str) -> float:
        try:
            return self.config.number(key)
        except InputError:
            return 0.0

    def is_on(self, key: str) -> bool:
        return self.get(key) is not None and self.config.is_on(key)

    def is_since(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.dialect.release.name))) >= version

    def set(self, job_key: str, value: Any, *keys: str) -> None:
        self.values[job_key], self.sources[job_key] = value, [*keys]

    def take(self, job_key: str, *keys: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
        """Carry the first of some settings that has a value, unless `convert` makes None of it."""
        for key in keys:
            if (value := self.get(key)) is not None:
                if (converted := convert(value)) is not None:
                    self.set(job_key, converted, key)
                return
            if first_unknown(str(self.config.given.get(key))):
                return

    def take_count(self, job_key: str, key: str) -> None:
        """Carry a count, of which 0 and -1 mean none."""
        if self.get(key) is not None:
            self.set(job_key, self.get(key) if self.number(key) > 0 else None, key)

    def take_choice(self, job_key: str, key: str, choices: Mapping[str, Any]) -> None:
        if (value := self.get(key)) is not None and str(value) not in choices:
            self.differs(key, f"realplan has no {value}")
        self.take(job_key, key, convert=lambda value: choices.get(str(value)))

    def take_schedule(self, key: str, decays_to_zero: bool) -> None:
        """Carry the learning rate's schedule. `decays_to_zero` says that no other setting reshapes a decay."""
        if decays_to_zero or self.get(key) in (None, "constant"):
            self.take_choice("training.schedule", key, {name: name for name in ("constant", "linear", "cosine")})
        else:
            self.differs(key, "realplan's rate decays to 0, over the whole run")

    def take_section(self, job_key: str, section: str) -> None:
        """Carry the keys below a section, as keyword arguments."""
        for key in (key for key in self.config.given if key.startswith(f"{section}.")):
            value = self.get(key)
            if value is not None:
                self.set(job_key + key.removeprefix(section), as_data(value), key)

    def take_length_of_run(self, steps: str, epochs: str) -> None:
        if self.number(steps) > 0:
            self.take("training.steps", steps)
        elif not first_unknown(str(self.config.given.get(steps))):
            self.take("training.epochs", epochs)

    def take_validation(self, files: Any, every: str, *keys: str) -> None:
        """Carry held-out files, which `keys` name, and the steps between validations."""
        if files:
            self.set("validation.data", files, *keys)
            self.take_count("validation.every", every)

    def take_validation_sampling(self, samples: str, temperature: str) -> None:
        """Carry how held-out prompts are sampled, which realplan does greedily or as in training."""
        if "validation.data" not in self.values:
            return
        is_set = self.get(temperature) is not None
        if is_set and not self.number(temperature):
            self.set("validation.greedy", True, temperature)
            return
        self.take("validation.samples_per_prompt", samples)
        if is_set and self.number(temperature) != as_data(self.values.get("sampling.temperature")):
            self.differs(temperature, "realplan validates greedily, or at the temperature of training")
        else:
            self.set("validation.greedy", False, temperature)

    def take_pair(self, job_key: str, *keys: str) -> None:
        """Carry two numbers, from one setting or from two."""
        if all(self.get(key) is not None for key in keys):
            self.set(job_key, [as_data(item) for key in keys for item in items_of(self.get(key))], *keys)

    def take_wandb(self, switch: str, project: str, **names: str) -> None:
        """Carry the settings of Weights & Biases, given by our names for them, if they have a project."""
        if self.get(project) is not None:
            self.set("logging.wandb.project", str(self.get(project)), switch, project)
            for name, key in names.items():
                self.take(f"logging.wandb.{name}", key, convert=items_of if name == "tags" else str)

    def take_cispo(self, *keys: str) -> None:
        """Carry CISPO's loss. A weight is never negative, so a clip beyond 1 below is a clip of 1."""
        self.set("algorithm.policy_loss", "cispo", *keys)
        if isinstance(low := as_data(self.values.get("algorithm.clip_low")), int | float):
            self.values["algorithm.clip_low"] = min(low, 1)

    def take_kl_clamp(self) -> None:
        """Carry the bound that a framework always puts on k3."""
        if self.values.get("algorithm.kl_estimator") == "k3":
            self.set("algorithm.kl_clamp", KL_CLAMP)

    def differs(self, key: str, reason: str) -> None:
        self.differences[key] = reason

    def note_partial_rollouts(self, key: str) -> None:
        """Note partial rollouts that follow the clock, for which no count of tokens stands."""
        if self.job.framework and resumes_responses(self.job, self.job.framework):
            self.differs(key, "realplan interrupts responses by a count, training.partial_rollout_tokens")

    def note_place_of_kl(self, key: str, is_in_loss: bool) -> None:
        """Note a KL term that realplan's algorithm of this name has elsewhere."""
        name = self.job.algorithm.base
        if self.job.algorithm.kl_coef and is_in_loss != (name == "grpo"):
            self.differs(key, f"realplan's {name} has its KL term in the {'reward' if is_in_loss else 'loss'}")


def as_data(value: Any) -> Any:
    """Return a command line's text as the number, list or mapping that it spells."""
    try:
        return parse_yaml(value, "a setting") if isinstance(value, str) else value
    except InputError:
        return value


def items_of(value: Any) -> list[str]:
    """Return the items of a list, as Hydra or a flag has it."""
    items = value if isinstance(value, list) else re.split(r"[\s,]+", str(value).strip("[]() "))
    return [str(item).strip("'\"") for item in items]


def data_files(value: Any) -> str | list[str] | None:
    """Return the data file or files that a setting names, unless one is a folder, a URL or a hub's data set."""
    is_list = isinstance(value, list) or "," in str(value) or str(value).startswith("[")
    files = items_of(value) if is_list else [str(value)]
    if not files or not all(_DATA_FILE.fullmatch(file) and "://" not in file for file in files):
        return None
    return files if len(files) > 1 else files[0]


def nested(values: Mapping[str, Any]) -> Document:
    document: Document = {}
    for key, value in values.items():
        *parents, last = key.split(".")
        section = document
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return document
