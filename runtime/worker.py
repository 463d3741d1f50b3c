"""A worker with a program open: it executes each instruction that names its device."""

import time
from collections.abc import Iterable
from functools import partial

import torch

from realplan.planner.program.instructions import (
    AwaitReallocation,
    Copy,
    Discard,
    Free,
    Load,
    Move,
    Offload,
    Reload,
    Run,
    Save,
    Score,
    StartReallocation,
)
from realplan.planner.program.lowering import WEIGHTS
from realplan.planner.program.transfers import transfers_of
from realplan.planner.spec.entry import PARTS
from realplan.runtime.algorithms.learning_rate import learning_rate
from realplan.runtime.calls.generate import generate
from realplan.runtime.calls.infer import infer
from realplan.runtime.calls.train import train
from realplan.runtime.device import torch_dtype
from realplan.runtime.exchange import Exchange
from realplan.runtime.messages import Order, Report, Setup
from realplan.runtime.model import compat
from realplan.runtime.model.gpt import Model
from realplan.runtime.model.held import HeldCopy
from realplan.runtime.model.optimizer import Optimizer
from realplan.runtime.model.weights import load_weights, save_weights
from realplan.runtime.packing import Assignment, Sample
from realplan.runtime.process import Process
from realplan.runtime.prompts import Prompts, load_tokenizer
from realplan.runtime.reallocation import Reallocation
from realplan.runtime.rewards import Reward
from realplan.runtime.store import Columns, Store, dtype_of


def open_program(process: Process, setup: Setup) -> None:
    process.state = Worker(process, setup)


def execute(process: Process, order: Order) -> Report:
    start_s = time.time()
    report: Report = process.state.execute(order) or Report()
    process.device.synchronize()
    report.start_s, report.end_s = start_s, time.time()
    return report


def close_program(process: Process) -> None:
    process.state.close()
    process.state = None


class Worker:
    def __init__(self, process: Process, setup: Setup) -> None:
        self.setup, self.job, self.device = setup, setup.job, process.device
        self.exchange = Exchange(self.device, process.groups.transfers)
        self.store = Store(self.exchange)
        self.groups = {copy: process.groups.of_layout(copy.layout) for copy in setup.program.copies}
        self.prompts = Prompts(setup.data, self.job.lengths.prompt.max, load_tokenizer(setup.sources["actor"].folder))
        self.reward = Reward(self.job.reward_function) if self.job.reward_function else None
        self.copies: dict[Copy, HeldCopy] = {}
        self.in_flight: dict[Copy, Reallocation] = {}
        self.transfers = {}
        for item in setup.program.body:
            if isinstance(item, StartReallocation):
                shape, node = self.job.shapes[item.source.model], self.job.cluster.devices_per_node
                self.transfers[item] = transfers_of(
                    shape, item.source.layout, item.target.layout, node, self.device.index
                )
                if self.device.index in item.target.layout.mesh:
                    self.copies[item.target] = HeldCopy(self._build(item.target), self.device)
                    self.copies[item.target].release(WEIGHTS, write_back=False)

    def close(self) -> None:
        """Megatron's hooks form cycles that the collector cannot see, so memory is released by hand."""
        for held in self.copies.values():
            held.release(PARTS, write_back=False)

    def execute(self, order: Order) -> Report | None:
        step = order.step
        match instruction := order.instruction:
            case Load(copy, trained):
                self._load(copy, trained)
            case Save(copy):
                return Report(files=save_weights(self.copies[copy].model, self.exchange, self.setup.actor_draft))
            case Free(copy):
                self.copies[copy].release(WEIGHTS, write_back=False)
            case Offload(copy, parts, write_back):
                self.copies[copy].release(parts, write_back)
            case Reload(copy, parts):
                self.copies[copy].restore(parts)
            case StartReallocation(source, target):
                if target in self.copies:
                    self.copies[target].restore(WEIGHTS)
                old, new = (self.copies[copy].model if copy in self.copies else None for copy in (source, target))
                self.in_flight[target] = Reallocation(self.exchange, self.transfers[instruction], old, new)
            case AwaitReallocation(_, target):
                self.in_flight.pop(target).finish()
            case Move(producer=producer, consumer=consumer):
                self.store.move(instruction, step, order.assignments[producer.name], order.assignments[consumer.name])
            case Discard(call):
                del self.store.outputs[step, call.name]
            case Run(call):
                return self._run(instruction, step, order.assignments[call.name])
            case Score(call):
                return self._score(instruction, step, order.assignments[call.name])
        return None

    def _build(self, copy: Copy) -> Model:
        shape, numerics = self.job.shapes[copy.model], self.setup.sources[copy.model].numerics
        return Model(shape, numerics, copy.layout, self.groups[copy], self.device, torch_dtype(self.job.dtype))

    def _load(self, copy: Copy, trained: bool) -> None:
        model = self._build(copy)
        load = partial(load_weights, model, self.setup.sources[copy.model], self.job.training.seed)
        if not trained:
            load()
        self.copies[copy] = HeldCopy(model, self.device, Optimizer(model, self.job.training, load) if trained else None)

    def _run(self, run: Run, step: int, assignment: Assignment) -> Report | None:
        call, held = run.call, self.copies[run.copy]
        model, replica = held.model, held.model.position.replica
        inputs = self.store.inputs.pop((step, call.name), {})
        compat.apply_options(model, run.options)
        model.train(call.verb == "train")
        with compat.as_global_groups(model.groups):
            if call.verb == "train" and held.optimizer:
                rate = learning_rate(self.job.training, call.model, step, self.setup.steps)
                report = Report(metrics=train(model, held.optimizer, run, assignment, inputs, self.job, rate))
            elif call.verb == "generate":
                self.store.outputs[step, call.name], report = self._generate(
                    model, run, step, assignment.samples(replica)
                )
            else:
                outputs = infer(model, run, assignment.minibatches[0][replica], inputs, self.job.sampling.temperature)
                self.store.outputs[step, call.name], report = outputs, Report()
                for key in (key for key in call.outputs if key.extent == "sample"):
                    report.samples = {sample: {key.name: float(value)} for sample, value in outputs[key.name].items()}
        return report if run.layout.leader(replica) == self.device.index else None

    def _generate(self, model: Model, run: Run, step: int, samples: Iterable[Sample]) -> tuple[Columns, Report]:
        prompts = {sample: self.prompts.tokens(sample.row) for sample in samples}
        rollouts = generate(model, run, prompts, self.setup.stop_tokens, self.job, step)
        columns = {
            key.name: {
                rollout.sample.id: torch.tensor(
                    rollout.tokens if key.extent == "sequence" else rollout.logprobs, dtype=dtype_of(key)
                )
                for rollout in rollouts
            }
            for key in run.call.outputs
            if key != run.call.scored
        }
        samples_seen = {
            rollout.sample.id: {
                "prompt": self._text(prompts[rollout.sample]),
                "response": self._text(rollout.response),
                "response_tokens": len(rollout.response),
            }
            for rollout in rollouts
        }
        return columns, Report(samples=samples_seen)

    def _score(self, score: Score, step: int, assignment: Assignment) -> Report | None:
        call, replica = score.call, score.layout.position(self.device.index).replica
        if self.reward is None or call.scored is None or score.layout.leader(replica) != self.device.index:
            return None
        outputs, report = self.store.outputs[step, call.name], Report()
        rewards = outputs[call.scored.name] = {}
        for sample in assignment.samples(replica):
            response = outputs[call.outputs[0].name][sample.id][sample.prompt_tokens :].tolist()
            label = f"sample {sample.id} of step {step}, from line {self.prompts.line(sample.row)} of the data"
            values = self.reward(self.prompts.row(sample.row), self.prompts.key, self._text(response), response, label)
            rewards[sample.id] = torch.tensor([values["score"]])
            report.samples[sample.id] = {call.scored.name: values.pop("score"), "reward_extra": values}
        return report

    def _text(self, tokens: list[int]) -> str:
        return str(self.prompts.tokenizer.decode(tokens, skip_special_tokens=True))
