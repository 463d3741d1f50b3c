"""Reads a framework's config as a plan."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.adapters import priced_targets
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect
from realplan.planner.frameworks.dialects.helpers import SOME_REWARD_FUNCTION, section_of
from realplan.planner.frameworks.dialects.model_paths import model_behind
from realplan.planner.frameworks.dialects.pools import Pool, meshes_of, node_devices_for
from realplan.planner.frameworks.effects import could_fit, could_overflow
from realplan.planner.frameworks.environment import has_uncounted_turns
from realplan.planner.frameworks.rollout_options import check_fp8
from realplan.planner.io.documents import Document, with_overrides
from realplan.planner.io.overrides import value_at
from realplan.planner.plan import Plan
from realplan.planner.report.source import TURNS
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.job_file import JobFile
from realplan.planner.spec.job_reading import parse_job
from realplan.planner.spec.other_trainers.translation import with_our_keys
from realplan.planner.spec.placement import layout_of


class Facts(Protocol):
    """Completes a job's keys with what no config can tell, and has the profile that prices it, if any."""

    @property
    def profile(self) -> Profile | None: ...

    @property
    def job_file(self) -> JobFile | None: ...

    def __call__(self, document: Document, notes: Notes) -> Document: ...


@dataclass(frozen=True)
class Reading:
    """Holds what a config was read as. There is no plan where a violation leaves no layout to price."""

    job: Job
    entries: dict[str, CallEntry]
    notes: Notes
    plan: Plan | None

    @property
    def fits_as_priced(self) -> bool:
        return bool(self.plan and self.plan.predict().fits and not self.notes.starved)

    @property
    def fits(self) -> bool | None:
        """Say whether it fits. It is None without a plan, or if what is not modelled could turn the answer."""
        if not self.plan:
            return None
        prediction, effects = self.plan.predict(), self.notes.unmodelled.values()
        if self.fits_as_priced:
            return None if could_overflow(prediction, effects) else True
        return None if could_fit(prediction, self.notes.starved_by, effects) else False


def read(dialect: Dialect, config: Config, facts: Facts, notes: Notes | None = None) -> Reading:
    """Read a config. What its framework would refuse becomes a violation, and what cannot be read an InputError."""
    notes = notes or Notes()
    job, pools = _read_job(dialect, config, facts, notes)
    meshes = meshes_of(pools, job.cluster.devices_per_node)
    if homeless := [model for model in job.shapes if model not in meshes]:
        raise InputError(f"{config.origin}: gives no GPUs to a {homeless[0]} model; add it to the config, not by --set")
    if obstacle := _pools_obstacle(job, pools, max(mesh.stop for mesh in meshes.values())):
        notes.violations.append(obstacle)
        return Reading(job, {}, notes, None)
    name = "layout"
    try:
        calls = dialect.calls(config, job, meshes, notes)
        entries = {name: calls[name] for name in job.dataflow.names if name in calls}
        for name, entry in entries.items():
            layout_of(job, name, entry)
    except ValueError as error:
        notes.violations.append(f"{name}: {error}")
        return Reading(job, {}, notes, None)
    missing = len(entries) < len(job.dataflow.names)
    notes.require(not missing, f"{dialect.title} cannot run all of {', '.join(job.dataflow.names)}")
    return Reading(job, entries, notes, None if missing else Plan(job, entries, None, facts.profile, config.origin))


def _read_job(dialect: Dialect, config: Config, facts: Facts, notes: Notes) -> tuple[Job, list[Pool]]:
    document, pools = dialect.job(config, notes), dialect.pools(config, notes)
    config.note_unmodelled(notes, dialect.unmodelled)
    if agent := dialect.agent(config, notes):
        document["environment"] = {"max_turns": agent.max_turns}
    document["framework"] |= {"name": dialect.name, "version": dialect.release.name}
    lora, document = document["training"].get("lora"), facts(document, notes)
    if value_at(document, "training.lora") != lora:
        raise InputError(f"--set training.lora: give {dialect.title}'s own settings for LoRA instead, after --")
    if not isinstance(document["framework"], dict) or document["framework"].get("name") != dialect.name:
        raise InputError(f"--set framework: this is {dialect.title}'s config; --framework names another")
    _add_cluster(document, pools, notes)
    if lora:
        document = _with_priced_targets(document, config.origin, notes)
    job = parse_job(document, (), config.origin, None)
    if job.training.lora and not lora:
        raise InputError(f"{config.origin}: the actor is a folder of adapters; name their base, and turn LoRA on")
    check_fp8(dialect, job)
    if agent and has_uncounted_turns(job, facts.profile):
        notes.unmodelled[f"{TURNS} ({config.name(agent.key)})"] = "time"
    node = job.cluster.devices_per_node
    spread = {role: pool.nodes for pool in pools if pool.is_spread(node) for role in pool.roles}
    experiment = section_of(job).experiment | _beyond_the_job(dialect, config, job)
    if agent:
        experiment |= agent.settings
    section = {**document["framework"], "pool_nodes": spread, "experiment": experiment}
    return Job.parse(document | {"framework": section}, config.origin, file=facts.job_file), pools


def _with_priced_targets(document: Document, origin: str, notes: Notes) -> Document:
    """Return a job's keys with those of the config's targets for adapters that its actor has."""
    training = document["training"]
    actor = parse_job(document | {"training": training | {"lora": None}}, (), origin, None).shapes["actor"]
    targets = priced_targets(actor, training["lora"]["targets"], notes)
    return document | {
        "training": training | {"lora": training["lora"] | {"targets": targets.of_blocks}},
        "framework": document["framework"] | {"expert_targets": targets.of_experts},
    }


def _add_cluster(document: Document, pools: list[Pool], notes: Notes) -> None:
    if not isinstance(cluster := document["cluster"], dict):
        return
    if "devices_per_node" not in cluster:
        cluster["devices_per_node"] = node_devices_for(pools)
        if len(pools) > 1:
            notes.assume(f"A node has {cluster['devices_per_node']} GPUs (--set cluster.devices_per_node=N).")
    node = cluster["devices_per_node"]
    if "nodes" not in cluster and isinstance(node, int) and node > 0:
        needed = math.ceil(max(mesh.stop for mesh in meshes_of(pools, node).values()) / node)
        cluster["nodes"] = max(needed, *(pool.nodes or 1 for pool in pools))


def _pools_obstacle(job: Job, pools: list[Pool], needed: int) -> str | None:
    cluster = job.cluster
    if needed > cluster.devices:
        shares = ", ".join(f"{pool.devices} for the {pool.roles[0]}" for pool in pools)
        return f"it needs {needed} GPUs ({shares}), and the cluster has {cluster.devices}"
    for pool in pools:
        if pool.nodes and (pool.nodes > cluster.nodes or pool.devices > pool.nodes * cluster.devices_per_node):
            return f"the {pool.roles[0]} needs {pool.nodes} nodes of {pool.devices // pool.nodes} GPUs, not {cluster}"
    return None


def _beyond_the_job(dialect: Dialect, config: Config, job: Job) -> Settings:
    """Return the experiment's settings that the job alone would not give back."""
    kept: Settings = {}
    for key, derived in dialect.experiment(job).items():
        if key == PROGRAM or config.get(key) is None:
            continue
        readers: dict[type, Callable[[str], Any]] = {bool: config.flag, int: config.optional, float: config.number}
        value = readers.get(type(derived), config.get)(key)
        if isinstance(derived, int) and value is None:
            value = 0
        if value != derived:
            kept[key] = value if isinstance(value, int | float) else str(value)
    return kept


@dataclass
class GivenFacts:
    """Holds what a user adds to a config: the device, `--set`, and a profile."""

    origin: str
    device: str | None
    overrides: Iterable[str]
    profile: Profile | None = None
    job_file = None
    _models: dict[tuple[str, str], tuple[Any, Notes]] = field(default_factory=dict)

    def __call__(self, document: Document, notes: Notes) -> Document:
        named = document["models"]
        # A model that is the actor follows it, if --set replaces the actor.
        named = {role: path for role, path in named.items() if role in ("actor", "reward") or path != named["actor"]}
        cluster = document.get("cluster", {}) | ({"device": self.device} if self.device else {})
        document = with_overrides(document | {"models": named, "cluster": cluster}, self.overrides)
        document = with_our_keys(document, self.overrides, self.origin)
        if value_at(document, "lengths.turns") is not None and document.get("environment") is None:
            document["environment"] = {}  # An entry script or the data may choose an agent that the config lacks.
        if isinstance(models := document["models"], dict):
            document["models"] = models | {
                role: self._model(role, path, notes)
                for role, path in named.items()
                if role in models and models[role] is path and path != SOME_REWARD_FUNCTION
            }
        return document

    def _model(self, role: str, path: Any, notes: Notes) -> Any:
        """Look up a model and remember it, since that may ask the hub and a config is read many times."""
        if (key := (role, str(path))) not in self._models:
            found = Notes()
            self._models[key] = model_behind(path, role, self.origin, found), found
        model, found = self._models[key]
        for assumption in found.assumptions:
            notes.assume(assumption)
        notes.unmodelled |= found.unmodelled
        return model


@dataclass(frozen=True)
class _JobFacts:
    job: Job
    profile: Profile | None
    keeps_nodes: bool

    @property
    def job_file(self) -> JobFile | None:
        return self.job.origin.file

    def __call__(self, document: Document, notes: Notes) -> Document:
        job, cluster = self.job, self.job.cluster.given
        if not self.keeps_nodes:
            cluster = {key: value for key, value in cluster.items() if key != "nodes"} | document.get("cluster", {})
        models = {role: job.models.model(role) for role in document["models"]}
        if document["models"]["reward"] == SOME_REWARD_FUNCTION:
            document["models"]["reward"] = job.models.reward if job.reward_functions else SOME_REWARD_FUNCTION
            del models["reward"]
        kept = {key: getattr(job, key) for key in ("lengths", "data", "sampling", "validation", "logging", "pin")}
        kept["environment"] = job.environment
        kept["speculation"] = job.speculation or document.get("speculation")
        algorithm = document["algorithm"]
        if algorithm.get("dynamic_sampling") is not None and job.algorithm.dynamic_sampling:
            algorithm = algorithm | {"dynamic_sampling": job.algorithm.dynamic_sampling}
        if algorithm["name"] == job.algorithm.base:
            algorithm = job.algorithm.given | algorithm | {"name": job.algorithm.name}
        if not algorithm.get("kl_coef") or algorithm.get("kl_estimator", "k3") != "k3":
            algorithm = algorithm | {"kl_clamp": None}
        inherited = {"source": job.source, "experiment": section_of(job).experiment} if job.source else {}
        # A search may stop drafting, and come back to it.
        drafter = {"drafter": job.framework.drafter} if job.framework and job.speculation else {}
        training = job.training.given | document["training"] | {"dtype": None}
        if job.training.rollout_dtype == "bf16" and not training["rollout_dtype"]:
            training["rollout_dtype"] = "bf16"  # No config has a word for it.
        return document | kept | {
            "algorithm": algorithm,
            "framework": drafter | document["framework"] | inherited,
            "models": document["models"] | models,
            "cluster": cluster,
            "training": training,
        }  # fmt: skip


def facts_of(job: Job, profile: Profile | None = None, *, keeps_nodes: bool = True) -> Facts:
    """Return the facts of a job that the config was written from. Without its nodes, the config has its own."""
    return _JobFacts(job, profile, keeps_nodes)
