"""Does a worker's part in a run: from its samples' inputs in the store to their outputs there, and to a report."""

import math
from collections.abc import Mapping

from realplan.planner.errors import RunError
from realplan.planner.program.instructions import Copy, OnCall, Run
from realplan.runtime.algorithms import losses_of
from realplan.runtime.algorithms.learning_rate import learning_rate
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.groups import Groups
from realplan.runtime.model.model_copy import ModelCopy
from realplan.runtime.passes.infer import infer, repack
from realplan.runtime.passes.train import Trainer
from realplan.runtime.passes.train_fused import Trainee, train_together
from realplan.runtime.protocol import BoundInstruction, Mean, Phase, Report, Setup
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.sample import Sample
from realplan.runtime.samples.tensors import SampleTensors
from realplan.runtime.user.torch_settings import TorchSettings
from realplan.runtime.worker.generating import EngineCopy, RolloutRunner
from realplan.runtime.worker.sample_store import SampleStore
from realplan.runtime.worker.sample_text import SampleText


class CallRunner:
    def __init__(
        self,
        setup: Setup,
        device: int,
        copies: Mapping[Copy, ModelCopy],
        store: SampleStore,
        groups: Groups,
        vllm: EngineCopy | None = None,
    ) -> None:
        self._setup, self._job, self._device, self._copies, self._store = setup, setup.job, device, copies, store
        self._texts, self._vllm = SampleText(setup), vllm
        self.rollouts = RolloutRunner(setup, device, copies, store, groups, self._texts, vllm)
        with TorchSettings().applied():
            self._losses = losses_of(setup.job.dataflow)

    def run(self, run: Run, bound: BoundInstruction) -> Report | None:
        """Execute a run. Only a replica's leader reports on it."""
        if self._vllm and run.layout.engine == "vllm":
            report = self.rollouts.generate(self._vllm.model, run, bound)
            return report if self._leads(run) else None
        for member in run.members:
            model = self._copies[member.copy].model
            megatron_compat.apply_options(model, member.options)
            model.config.adapters_off = member.call.adapters_off
            model.train(run.call.verb == "train" and not bound.phase.validates)
        if run.partner:
            return self._train_pair(run, bound)
        perform = {"generate": self.rollouts.generate, "infer": self._infer, "train": self._train}[run.call.verb]
        with megatron_compat.as_global_groups(model.groups):
            report = perform(model, run, bound)
        return report if self._leads(run) else None

    def _replica(self, instruction: OnCall) -> int:
        return instruction.layout.position(self._device).replica

    def _leads(self, instruction: Run) -> bool:
        return instruction.layout.leader(self._replica(instruction)) == self._device

    def _samples_here(self, instruction: OnCall, assignment: Assignment) -> list[Sample]:
        return assignment.samples(self._replica(instruction))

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
