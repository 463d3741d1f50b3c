"""Does a worker's part in a run: from its samples' inputs in the store to their outputs there, and to a report."""

import math

from realplan.planner.errors import RunError
from realplan.planner.program.instructions import Run
from realplan.runtime.algorithms import losses_of
from realplan.runtime.algorithms.learning_rate import learning_rate
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.passes.infer import infer, repack
from realplan.runtime.passes.train import Trainer
from realplan.runtime.passes.train_fused import Trainee, train_together
from realplan.runtime.protocol import BoundInstruction, Mean, Phase, Report
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.sample import Sample
from realplan.runtime.samples.tensors import SampleTensors
from realplan.runtime.user.torch_settings import TorchSettings
from realplan.runtime.worker.context import WorkerContext
from realplan.runtime.worker.generating import RolloutRunner


class CallRunner:
    def __init__(self, context: WorkerContext, rollouts: RolloutRunner) -> None:
        self._context, self._job, self._rollouts = context, context.setup.job, rollouts
        with TorchSettings().applied():
            self._losses = losses_of(self._job.dataflow)

    def run(self, run: Run, bound: BoundInstruction) -> Report | None:
        """Execute a run. Only a replica's leader reports on it."""
        context = self._context
        if context.vllm and run.layout.engine == "vllm":
            report = self._rollouts.generate(context.vllm.model, run, bound)
            return report if context.leads(run.layout) else None
        for member in run.members:
            model = context.copies[member.copy].model
            megatron_compat.apply_options(model, member.options)
            model.config.adapters_off = member.call.adapters_off
            model.train(run.call.verb == "train" and not bound.phase.validates)
        if run.partner:
            return self._train_pair(run, bound)
        perform = {"generate": self._rollouts.generate, "infer": self._infer, "train": self._train}[run.call.verb]
        with megatron_compat.as_global_groups(model.groups):
            report = perform(model, run, bound)
        return report if context.leads(run.layout) else None

    def _infer(self, model: ModelShard, run: Run, bound: BoundInstruction) -> Report:
        context, phase, assignment = self._context, bound.phase, bound.assignments[run.label]
        call, samples_here, report = run.call, context.samples(run.layout, assignment), Report()
        inputs, batches = self._inputs(run, phase, samples_here), assignment.minibatches[0][context.replica(run.layout)]
        if call.model in context.setup.text_readers:
            actor_tokens = inputs[call.tokens.name]
            samples, sequences, cut = context.texts.for_reader(call.model, phase, samples_here, actor_tokens)
            inputs, batches = {call.tokens.name: sequences}, repack(model, run, samples)
            count = assignment.sample_count if run.samples == "all" else call.sequences
            report.means[f"{call.name}/cut_ratio"] = Mean(cut, count)
        outputs = context.store.outputs[phase, run.label] = infer(model, run, batches, inputs, self._job.temperature)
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
        both = Report(tasks=tasks if bound.wants_tasks_of(self._context.device) else [])
        for member, report in zip(run.members, reports, strict=True):
            if self._context.leads(member.layout):
                both.metrics |= report.metrics
                both.means |= report.means
        return both

    def _trainee(self, run: Run, phase: Phase, assignment: Assignment) -> Trainee:
        context = self._context
        held, inputs = context.copies[run.copy], self._inputs(run, phase, context.samples(run.layout, assignment))
        assert held.optimizer is not None
        trainer = Trainer(held.model, run, self._job, self._losses[run.call.name], assignment, inputs, phase.step - 1)
        rate = learning_rate(self._job.training, run.call.model, phase.step, context.setup.steps)
        return Trainee(trainer, held.optimizer, rate)

    def _inputs(self, run: Run, phase: Phase, samples: list[Sample]) -> SampleTensors:
        """Return what other calls sent, and the tokens themselves where the data has the responses."""
        tokens = {} if self._job.dataflow.generator else self._context.texts.sequences(phase, samples)
        return {run.call.tokens.name: tokens} | self._context.store.inputs.pop((phase, run.label), {})
