"""Does a worker's part in a run: from its samples' inputs in the store to their outputs there, and to a report."""

import math
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from realplan.planner.errors import RunError
from realplan.planner.program.instructions import Copy, OnCall, Run, Score
from realplan.planner.program.limits import STEPS_BETWEEN_COUNTS
from realplan.runtime.algorithms import losses_of
from realplan.runtime.algorithms.learning_rate import learning_rate
from realplan.runtime.generation.decoder import Decoder
from realplan.runtime.generation.drafter import drafters_of
from realplan.runtime.generation.engine import GenerationEngine, Rollout, generate
from realplan.runtime.generation.native import NativeEngine
from realplan.runtime.generation.turns import TurnTaker
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.groups import Groups
from realplan.runtime.model.model_copy import ModelCopy
from realplan.runtime.model.weights import Shard
from realplan.runtime.passes.infer import infer, repack
from realplan.runtime.passes.train import Trainer
from realplan.runtime.passes.train_fused import Trainee, train_together
from realplan.runtime.protocol import BoundInstruction, Mean, Phase, Report, Setup
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.sample import Sample, Turn
from realplan.runtime.samples.supply import Supply
from realplan.runtime.samples.tensors import SampleTensors
from realplan.runtime.user.rewards import Rewards, Scores
from realplan.runtime.user.torch_settings import TorchSettings
from realplan.runtime.worker.episodes import Episodes
from realplan.runtime.worker.rollouts import continued, drawn_of, outputs_of, resumed, supplied
from realplan.runtime.worker.sample_store import SampleStore
from realplan.runtime.worker.sample_text import SampleText

if TYPE_CHECKING:
    from realplan.runtime.vllm.model_copy import VllmCopy


class CallRunner:
    def __init__(
        self,
        setup: Setup,
        device: int,
        copies: Mapping[Copy, ModelCopy],
        store: SampleStore,
        groups: Groups,
        vllm: "VllmCopy | None" = None,
    ) -> None:
        self._setup, self._job, self._device, self._copies, self._store = setup, setup.job, device, copies, store
        self._texts, self._reward_settings = SampleText(setup), TorchSettings()
        with self._reward_settings.applied():
            self._rewards = Rewards(setup.job.reward_functions, setup.steps, _child_environment())
        with TorchSettings().applied():
            self._losses = losses_of(setup.job.dataflow)
        self._engines: dict[str, GenerationEngine] = {}
        self._drafters, self._vllm = drafters_of(setup.program, groups), vllm
        has_environment = setup.job.environment is not None
        self._episodes = Episodes(setup, device, self._texts, groups, _child_environment()) if has_environment else None
        # The turns of the responses that wait here to be scored, by their phase and their run's label.
        self._turns: dict[tuple[Phase, str], dict[int, tuple[Turn, ...]]] = {}

    def close(self) -> None:
        if self._episodes:
            self._episodes.close()
        self._engines.clear()
        self._drafters.clear()
        self._rewards.close()

    def run(self, run: Run, bound: BoundInstruction) -> Report | None:
        """Execute a run. Only a replica's leader reports on it."""
        if self._vllm and run.layout.engine == "vllm":
            report = self._generate(self._vllm.model, run, bound)
            return report if self._leads(run) else None
        for member in run.members:
            model = self._copies[member.copy].model
            megatron_compat.apply_options(model, member.options)
            model.config.adapters_off = member.call.adapters_off
            model.train(run.call.verb == "train" and not bound.phase.validates)
        if run.partner:
            return self._train_pair(run, bound)
        perform = {"generate": self._generate, "infer": self._infer, "train": self._train}[run.call.verb]
        with megatron_compat.as_global_groups(model.groups):
            report = perform(model, run, bound)
        return report if self._leads(run) else None

    def score(self, score: Score, phase: Phase, assignment: Assignment) -> Report | None:
        call = score.call
        if call.scored is None or not self._leads(score):
            return None
        outputs = self._store.outputs[phase, score.label]
        samples = sorted(it for it in self._samples_here(score, assignment) if it.id in outputs[call.tokens.name])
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
        samples = self._samples_here(supply, bound.assignments[supply.label]) if bound.responses else []
        prompts = self._texts.prompts(bound.phase, samples)
        self._store.outputs[bound.phase, supply.label] = supplied(supply.call, prompts, bound.responses or {})

    def _replica(self, instruction: OnCall) -> int:
        return instruction.layout.position(self._device).replica

    def _leads(self, instruction: Run | Score) -> bool:
        return instruction.layout.leader(self._replica(instruction)) == self._device

    def _samples_here(self, instruction: OnCall, assignment: Assignment) -> list[Sample]:
        return assignment.samples(self._replica(instruction))

    def _generate(self, model: Shard, run: Run, bound: BoundInstruction) -> Report:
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
            if run.call.scored and self._leads(run):
                self._turns[phase, run.label] = report.turns
        if bound.responses is not None:
            # The queue keeps them all, and only those that have ended stay here, to be scored.
            report.drawn, rollouts = {rollout.sample.id: drawn_of(rollout) for rollout in rollouts}, ended
        self._store.outputs[phase, run.label] = outputs_of(run.call, rollouts)
        return report

    def _turn_taker(
        self, model: Shard, run: Run, phase: Phase, engine: GenerationEngine, rollouts: list[Rollout]
    ) -> TurnTaker | None:
        if not self._episodes:
            return None
        answerer = self._episodes.answerer(run, phase, rollouts)
        return TurnTaker(run, model, engine, answerer, self._texts.has_stopped, self._job.lengths.response.max)

    def _engine(self, run: Run, phase: Phase) -> GenerationEngine:
        """Return the run's engine, which has taken its copy's present weights."""
        stops, strings = self._setup.stop_tokens, self._texts.stop_strings
        if self._vllm and run.layout.engine == "vllm":
            return self._vllm.engine(run, self._job, stops, strings)
        model, drafter = self._copies[run.copy].model, self._drafters.get(run.label)
        engine = self._engines.get(run.label) or NativeEngine(run, self._job, stops, Decoder(model), strings, drafter)
        # Only a step's engines are kept, because only their graphs are in the predicted memory.
        if not phase.validates:
            self._engines[run.label] = engine
        engine.take_weights(model)
        return engine

    def _rollouts(self, run: Run, bound: BoundInstruction) -> list[Rollout]:
        """Return the rollouts to extend: just the prompts, or as far as earlier rounds or a pause left them."""
        phase, samples = bound.phase, self._samples_here(run, bound.assignments[run.label])
        if bound.responses is not None:
            prompts = self._texts.prompts(phase, samples).items()
            return [continued(sample, prompt, bound.responses.get(sample.id), self._job) for sample, prompt in prompts]
        if not run.resumes:
            return [Rollout(sample, list(tokens)) for sample, tokens in self._texts.prompts(phase, samples).items()]
        columns = self._store.inputs.pop((phase, run.label), {})
        return [resumed(sample, run.call, columns) for sample in samples]

    def _infer(self, model: ModelShard, run: Run, bound: BoundInstruction) -> Report:
        phase, assignment = bound.phase, bound.assignments[run.label]
        call, samples_here, report = run.call, self._samples_here(run, assignment), Report()
        inputs, batches = self._inputs(run, phase, samples_here), assignment.minibatches[0][self._replica(run)]
        if call.model in self._setup.text_readers:
            samples, sequences, cut = self._texts.for_reader(call.model, phase, samples_here, inputs[call.tokens.name])
            inputs, batches = {call.tokens.name: sequences}, repack(model, run, samples)
            count = assignment.sample_count if run.samples == "all" else call.sequences
            report.means[f"{call.name}/cut_ratio"] = Mean(cut, count)
        outputs = self._store.outputs[phase, run.label] = infer(model, run, batches, inputs, self._job.temperature)
        for key in (key for key in call.outputs if key.extent == "sample"):
            if self._job.environment and call.model == "reward":
                of_turns = {sample.id: sample.reward_of_turns for sample in samples_here}
                outputs[key.name] = {id_: score.float() + of_turns[id_] for id_, score in outputs[key.name].items()}
            report.scores[key.name] = {sample: float(value) for sample, value in outputs[key.name].items()}
            scores = report.scores[key.name]
            if broken := [sample.slot for sample in samples_here if not math.isfinite(scores.get(sample.id, 0))]:
                raise RunError(f"the {call.model} model's score of sample {broken[0]} is not finite; check its weights")
        return report

    def _train(self, model: ModelShard, run: Run, bound: BoundInstruction) -> Report:
        trainer, optimizer, rate = self._trainee(run, bound.phase, bound.assignments[run.label])
        return trainer.evaluate() if bound.phase.validates else trainer.train(optimizer, rate)

    def _train_pair(self, run: Run, bound: BoundInstruction) -> Report:
        trainees = [self._trainee(member, bound.phase, bound.assignments[member.label]) for member in run.members]
        reports, tasks = train_together(trainees, bound.schedules)
        both = Report(tasks=tasks if bound.wants_tasks_of(self._device) else [])
        for member, report in zip(run.members, reports, strict=True):
            if self._leads(member):
                both.metrics |= report.metrics
                both.means |= report.means
        return both

    def _trainee(self, run: Run, phase: Phase, assignment: Assignment) -> Trainee:
        held, inputs = self._copies[run.copy], self._inputs(run, phase, self._samples_here(run, assignment))
        assert held.optimizer is not None
        trainer = Trainer(held.model, run, self._job, self._losses[run.call.name], assignment, inputs, phase.step - 1)
        rate = learning_rate(self._job.training, run.call.model, phase.step, self._setup.steps)
        return Trainee(trainer, held.optimizer, rate)

    def _inputs(self, run: Run, phase: Phase, samples: list[Sample]) -> SampleTensors:
        """Return what other calls sent, and the tokens themselves where the data has the responses."""
        tokens = {} if self._job.dataflow.generator else self._texts.sequences(phase, samples)
        return {run.call.tokens.name: tokens} | self._store.inputs.pop((phase, run.label), {})


def _add_rewards_of_turns(scores: Scores, samples: list[Sample]) -> None:
    """Count the environment as one more reward function, which applies to every sample."""
    for index, sample in enumerate(samples):
        of_functions = scores.rewards[index]
        scores.rewards[index] = sample.reward_of_turns + (0 if math.isnan(of_functions) else of_functions)
        scores.scored[index].parts["environment"] = sample.reward_of_turns


def _child_environment() -> dict[str, str]:
    """Return the variables that keep a reward's own process to this worker's share of the cores, and to its GPU."""
    environment = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    if torch.cuda.is_initialized():
        index, visible = torch.cuda.current_device(), os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return environment


def _has_reached_tail(model: Shard, run: Run, steps: int, unfinished: int) -> bool:
    """Say whether so few samples are left on all replicas together that they pause. No clock has a say in it."""
    assert run.tail
    return steps % STEPS_BETWEEN_COUNTS == 0 and model.device.total(unfinished, model.groups.dp) <= run.tail.samples
