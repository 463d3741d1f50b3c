"""Does a worker's part in making responses: it generates them, scores them, and takes them back from the buffer."""

import math
import os
from functools import partial

import torch

from realplan.planner.program.instructions import Run, Score
from realplan.planner.program.limits import STEPS_BETWEEN_COUNTS
from realplan.runtime.generation.decoder import Decoder
from realplan.runtime.generation.drafter import drafters_of
from realplan.runtime.generation.engine import GenerationEngine, Rollout, generate
from realplan.runtime.generation.native import NativeEngine
from realplan.runtime.generation.turns import TurnTaker
from realplan.runtime.model.groups import Groups
from realplan.runtime.model.weights import Shard
from realplan.runtime.protocol import BoundInstruction, Mean, Phase, Report
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.sample import Sample, Turn
from realplan.runtime.samples.supply import Supply
from realplan.runtime.user.rewards import Rewards, Scores
from realplan.runtime.user.torch_settings import TorchSettings
from realplan.runtime.worker.context import WorkerContext
from realplan.runtime.worker.episodes import Episodes
from realplan.runtime.worker.rollouts import continued, drawn_of, outputs_of, resumed, supplied


class RolloutRunner:
    def __init__(self, context: WorkerContext, groups: Groups) -> None:
        setup, self._reward_settings = context.setup, TorchSettings()
        self._context, self._job, self._store, self._texts = context, setup.job, context.store, context.texts
        with self._reward_settings.applied():
            self._rewards = Rewards(setup.job.reward_functions, setup.steps, _child_environment())
        self._engines: dict[str, GenerationEngine] = {}
        self._drafters = drafters_of(setup.program, groups)
        self._episodes = Episodes(context, groups, _child_environment()) if setup.job.environment else None
        # The turns of the responses that wait here to be scored, by their phase and their run's label.
        self._turns: dict[tuple[Phase, str], dict[int, tuple[Turn, ...]]] = {}

    def close(self) -> None:
        if self._episodes:
            self._episodes.close()
        self._engines.clear()
        self._drafters.clear()
        self._rewards.close()

    def generate(self, model: Shard, run: Run, bound: BoundInstruction) -> Report:
        phase, rollouts = bound.phase, self._rollouts(run, bound)
        engine = self._engine(run, phase)
        greedy = bool(phase.validates and self._job.validation and self._job.validation.greedy)
        must_pause = partial(_has_reached_tail, model, run) if run.pauses else None
        turn_taker = self._turn_taker(model, run, phase, engine, rollouts)
        paused = generate(turn_taker or engine, rollouts, must_pause, greedy)
        unfinished = {rollout.sample.id for rollout in paused}
        report = Report(paused={rollout.sample.id: len(rollout.response) for rollout in paused})
        report.drafts = engine.draft_counts if run.options.draft_tokens else None
        ended = [it for it in rollouts if it.sample.id not in unfinished and self._texts.ending(it)]
        report.generated = {rollout.sample.id: self._texts.describe(rollout) for rollout in ended}
        if turn_taker:
            report.turns = {rollout.sample.id: tuple(rollout.turns) for rollout in rollouts}
            report.restarted = turn_taker.restarted
            report.means["timing_s/idle"] = Mean(turn_taker.idle_s / run.layout.dp, 1)
            if run.call.scored and self._context.leads(run.layout):
                self._turns[phase, run.label] = report.turns
        if bound.responses is not None:
            # The queue keeps them all, and only those that have ended stay here, to be scored.
            report.drawn, rollouts = {rollout.sample.id: drawn_of(rollout) for rollout in rollouts}, ended
        self._store.outputs[phase, run.label] = outputs_of(run.call, rollouts)
        return report

    def score(self, score: Score, phase: Phase, assignment: Assignment) -> Report | None:
        call = score.call
        if call.scored is None or not self._context.leads(score.layout):
            return None
        outputs = self._store.outputs[phase, score.label]
        assigned = self._context.samples(score.layout, assignment)
        samples = sorted(sample for sample in assigned if sample.id in outputs[call.tokens.name])
        if turns := self._turns.pop((phase, score.label), None):
            samples = [sample.with_turns(turns[sample.id]) for sample in samples]
        responses = self._texts.responses(phase, samples, outputs[call.tokens.name])
        with self._reward_settings.applied():
            scores = self._rewards(self._texts.dataset(phase), responses, phase.step)
        if self._job.environment and self._job.environment.class_:
            _add_rewards_of_turns(scores, samples)
        rewards = {sample.id: reward for sample, reward in zip(samples, scores.rewards, strict=True)}
        outputs[call.scored.name] = {sample: torch.tensor([reward]) for sample, reward in rewards.items()}
        report, generator = Report(scores={call.scored.name: rewards}), self._job.dataflow.generator
        if generator and call.name == generator.name:
            report.scored = dict(zip(rewards, scores.scored, strict=True))
            report.reward_extras = dict(scores.extras)
        return report

    def supply(self, supply: Supply, bound: BoundInstruction) -> None:
        """Hold a replica's share of a step's samples, as if it had just generated them."""
        samples = self._context.samples(supply.layout, bound.assignments[supply.label]) if bound.responses else []
        prompts = self._texts.prompts(bound.phase, samples)
        self._store.outputs[bound.phase, supply.label] = supplied(supply.call, prompts, bound.responses or {})

    def _turn_taker(
        self, model: Shard, run: Run, phase: Phase, engine: GenerationEngine, rollouts: list[Rollout]
    ) -> TurnTaker | None:
        if not self._episodes:
            return None
        answerer = self._episodes.answerer(run, phase, rollouts)
        return TurnTaker(run, model, engine, answerer, self._texts.has_stopped, self._job.lengths.response.max)

    def _engine(self, run: Run, phase: Phase) -> GenerationEngine:
        """Return the run's engine, which has taken its copy's present weights."""
        stops, strings = self._context.setup.stop_tokens, self._texts.stop_strings
        if self._context.vllm and run.layout.engine == "vllm":
            return self._context.vllm.engine(run, self._job, stops, strings)
        model, drafter = self._context.copies[run.copy].model, self._drafters.get(run.label)
        engine = self._engines.get(run.label) or NativeEngine(run, self._job, stops, Decoder(model), strings, drafter)
        # Only a step's engines are kept, because only their graphs are in the predicted memory.
        if not phase.validates:
            self._engines[run.label] = engine
        engine.take_weights(model)
        return engine

    def _rollouts(self, run: Run, bound: BoundInstruction) -> list[Rollout]:
        """Return the rollouts to extend: just the prompts, or as far as earlier rounds or a pause left them."""
        phase, samples = bound.phase, self._context.samples(run.layout, bound.assignments[run.label])
        if bound.responses is not None:
            prompts = self._texts.prompts(phase, samples).items()
            return [continued(sample, prompt, bound.responses.get(sample.id), self._job) for sample, prompt in prompts]
        if not run.resumes:
            return [Rollout(sample, list(tokens)) for sample, tokens in self._texts.prompts(phase, samples).items()]
        columns = self._store.inputs.pop((phase, run.label), {})
        return [resumed(sample, run.call, columns) for sample in samples]


def _add_rewards_of_turns(scores: Scores, samples: list[Sample]) -> None:
    """Count the environment as one more reward function, which applies to every sample."""
    for index, sample in enumerate(samples):
        of_functions = scores.rewards[index]
        scores.rewards[index] = sample.reward_of_turns + (0 if math.isnan(of_functions) else of_functions)
        scores.scored[index].parts["environment"] = sample.reward_of_turns


def _child_environment() -> dict[str, str]:
    """Return the variables that keep the user's child processes to this worker's share of the cores, and to its GPU."""
    environment = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    if torch.cuda.is_initialized():
        index, visible = torch.cuda.current_device(), os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return environment


def _has_reached_tail(model: Shard, run: Run, steps: int, unfinished: int) -> bool:
    """Say whether so few samples are left on all replicas together that they pause. It never depends on a clock."""
    assert run.tail
    return steps % STEPS_BETWEEN_COUNTS == 0 and model.device.total(unfinished, model.groups.dp) <= run.tail.samples
