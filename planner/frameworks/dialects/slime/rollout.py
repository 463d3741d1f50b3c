"""Converts between SGLang's flags and the layout of the rollout's call.

Under DP attention, an engine of 8 GPUs with `--sglang-dp-size 4 --sglang-ep-size 8` is four replicas of TP 2 that share
one set of experts: tp 2, ep 8.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects import drafting, helpers
from realplan.planner.frameworks.dialects.rollout import Context, fraction_of, rollout_entry
from realplan.planner.frameworks.dialects.slime import keys
from realplan.planner.io.documents import Document
from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement

_USUAL_FRACTION = 0.85
# slime sends an engine this many requests at a time, unless it is told otherwise.
_CONCURRENCY, _USUAL_CONCURRENCY = "sglang-server-concurrency", 512
# With any of these, SGLang spreads the experts over all of a stage's GPUs.
_ALL_TO_ALL = ("sglang-moe-a2a-backend", "sglang-enable-deepep-moe", "sglang-enable-ep-moe")
# With speculative decoding, SGLang runs this many requests unless it is told otherwise.
_RUNNING_WITH_DRAFTS = 48


class _Engine(NamedTuple):
    """Holds an engine's degrees as SGLang counts them: `dp` and `ep` each cut the `width` GPUs of one stage."""

    width: int
    pp: int = 1
    dp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, config: Config) -> "_Engine":
        pp, dp, ep = (config.optional(f"sglang-{degree}-size") or 1 for degree in ("pp", "dp", "ep"))
        width = max(1, config.count(keys.ENGINE) // pp)
        return cls(width, pp, dp, width if any(map(config.is_on, _ALL_TO_ALL)) else ep)

    def flags(self) -> Settings:
        degrees = {f"sglang-{name}-size": getattr(self, name) for name in ("pp", "dp", "ep")}
        return {
            keys.ENGINE: self.width * self.pp,
            **{flag: degree if degree > 1 else None for flag, degree in degrees.items()},
            "sglang-enable-dp-attention": self.dp > 1,
        }


def engine_section(config: Config, devices: int, notes: Notes) -> Document:
    """Return what the job's `framework` section says of a rollout on this many GPUs."""
    dp, engines = _Engine.of(config).dp, max(1, devices // config.count(keys.ENGINE))
    usual = _RUNNING_WITH_DRAFTS if config.is_on(keys.of_drafts("algorithm")) else dp * DECODE_BATCH_SEQUENCES
    running = config.optional("sglang-max-running-requests") or usual
    if _started_samples(config) > engines * (concurrency := config.count(_CONCURRENCY)):
        running = min(running, concurrency)
    sizes = (keys.GRAPH_MOST, keys.GRAPH_SIZES, f"{keys.GRAPH_MOST}-decode", f"{keys.GRAPH_SIZES}-decode")
    graphs = helpers.cuda_graphs(config, notes, keys.EAGER, *sizes)
    if config.is_on("sglang-disable-decode-cuda-graph") or config.get("sglang-cuda-graph-backend-decode") == "disabled":
        graphs["cuda_graphs"] = False
    return graphs | {
        "rollout_sleeps": config.flag("offload")
        or config.flag("release-train")
        or not config.flag("no-offload-rollout"),
        "running_sequences": helpers.running_sequences(max(1, running // dp)),
    }


def _started_samples(config: Config) -> int:
    return (config.optional(keys.STARTED) or config.count("rollout-batch-size")) * config.count("n-samples-per-prompt")


def generation(config: Config, job: Job, mesh: range, notes: Notes) -> CallEntry:
    engine, devices, experts = _Engine.of(config), config.count(keys.ENGINE), job.shapes["actor"].experts
    if devices > len(mesh):
        raise ValueError(f"an engine of {devices} GPUs is more than the rollout's {len(mesh)}")
    if idle := len(mesh) % devices:
        notes.assume(f"Engines of {devices} GPUs leave {idle} of the rollout's {len(mesh)} idle.")
    notes.require(devices % engine.pp == 0, f"SGLang's {engine.pp} stages do not divide an engine's {devices} GPUs")
    notes.require(
        engine.dp == 1 or config.flag("sglang-enable-dp-attention"),
        "--sglang-dp-size needs --sglang-enable-dp-attention",
    )
    notes.require(engine.width % engine.dp == 0, f"SGLang's DP {engine.dp} does not divide {engine.width} GPUs")
    ep = 1
    if experts and engine.dp * engine.ep > 1:
        copies = experts.count + (config.optional("sglang-ep-num-redundant-experts") or 0)
        notes.require(engine.width % engine.ep == 0, f"SGLang's EP {engine.ep} does not divide {engine.width} GPUs")
        notes.require(copies % engine.ep == 0, f"SGLang's EP {engine.ep} does not divide {copies} experts")
        ep = math.gcd(engine.width, experts.count)
        if ep > engine.ep:
            notes.assume(f"SGLang cuts the experts by TP as well, which is priced as EP {ep}, with the same weights.")
    if (experts and 1 < ep < engine.width) or (not experts and engine.dp > 1):
        notes.unmodelled[f"MLPs that are shared by all of an engine's GPUs (--{keys.ENGINE})"] = "less rollout memory"
    if config.get(keys.FRACTION) is None:
        notes.assume(f"SGLang chooses its own --{keys.FRACTION}: taken as {_USUAL_FRACTION}.")
    tp = max(1, engine.width // engine.dp)
    layout = CallEntry(devices=mesh[: len(mesh) - idle], tp=tp, pp=engine.pp, ep=ep, engine="sglang")
    if drafts := drafting.sglang_drafts(config, notes, keys.of_drafts):
        layout = helpers.entry(layout, draft_tokens=drafts.tokens)
    context = Context("sglang-context-length", default="positions", refuses="context")
    return rollout_entry(_with_fraction(config), job, notes, keys.FRACTION, layout, context=context)


def _with_fraction(config: Config) -> Config:
    return config.changed({keys.FRACTION: _USUAL_FRACTION}) if config.get(keys.FRACTION) is None else config


def engine_settings(job: Job, rollout: Placement) -> Settings:
    layout, section = rollout.layout, helpers.section_of(job)
    width = math.lcm(layout.tp, layout.ep)
    engine = _Engine(width, layout.pp, width // layout.tp, layout.ep)
    running = engine.dp * helpers.most_running(job)
    return {
        **engine.flags(),
        "sglang-max-running-requests": running,
        _CONCURRENCY: running if running > _USUAL_CONCURRENCY else None,
        keys.EAGER: not section.cuda_graphs,
        keys.GRAPH_MOST: section.cuda_graph_sequences,
        keys.FRACTION: fraction_of(job, rollout),
        **(_draft_settings(job, tokens) if (tokens := rollout.options.draft_tokens) else {}),
    }


def _draft_settings(job: Job, tokens: int) -> Settings:
    return drafting.sglang_settings(drafting.Drafts(helpers.section_of(job).drafter, tokens), keys.of_drafts)


def engine_moves(config: Config, job: Job) -> Iterator[Settings]:
    engine = _Engine.of(config)
    if engine.dp * engine.ep == 1:
        yield from helpers.halved_or_doubled(config, keys.ENGINE)
    if job.shapes["actor"].experts:
        tp, width = max(1, engine.width // engine.dp), engine.width
        # Pairs of attention's TP and an engine's width, whose GPUs share the experts.
        others = [(tp, width), (1, width), (tp // 2, width), (2 * tp, width)]
        others += [(min(tp, other), other) for other in (width // 2, 2 * width) if engine.dp * engine.ep > 1]
        for attention, other in others:
            if attention and other % attention == 0:
                yield _Engine(other, engine.pp, other // attention, other).flags()
    if engine.dp * engine.ep > 1:
        yield _Engine(engine.width, engine.pp).flags()
    if _started_samples(config) > (concurrency := config.count(_CONCURRENCY)):
        yield {_CONCURRENCY: 2 * concurrency}
    yield from helpers.other_fractions(_with_fraction(config), keys.FRACTION)
    yield from ({flag: None} for flag in (keys.EAGER, keys.GRAPH_MOST, keys.GRAPH_SIZES) if config.is_on(flag))
    if job.speculation:
        yield from (_draft_settings(job, tokens) for tokens in drafting.TRIED_TOKENS)
    if config.is_on(keys.of_drafts("algorithm")):
        yield {keys.of_drafts("algorithm"): None}
        yield {"sglang-max-running-requests": 2 * helpers.most_running(job) * engine.dp}
