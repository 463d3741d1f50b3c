"""Answers for all of a node's workers from one process, at once and with made-up results. It runs as a program."""

import os
import pickle
import random
import selectors
import sys
import time
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection

from realplan.planner.program.instructions import Run, Score
from realplan.planner.program.pipeline.fused_schedule import Slot
from realplan.planner.program.pipeline.schedules import lane_of
from realplan.runtime.protocol import Mean, Report
from realplan.runtime.samples.batch import Generated, Scored
from realplan.runtime.samples.group import Drawn

CHARS_PER_TOKEN = "STUB_CHARS_PER_TOKEN"
TRAINER_MEANS = ("loss", "pg_loss", "pg_clipfrac", "ppo_kl", "entropy", "logprob_gap")
SENTENCE = 'So "x" is 3/4 of the whole, and we check that by putting it back into the equation.\n'


class Stubs:
    def __init__(self):
        self._random, self._chars_per_token = random.Random(0), int(os.environ[CHARS_PER_TOKEN])

    def answer(self, device, call):
        match call.function.__name__, call.arguments:
            case "open_program", (setup,):
                self._lengths, self._round_tokens = setup.job.lengths, setup.job.training.partial_rollout_tokens
                self._drawable = [round(self._lengths.response.quantile(at / 1000)) for at in range(1, 1000)]
                self._prose = SENTENCE * (self._lengths.longest * self._chars_per_token // len(SENTENCE) + 1)
            case "execute", (bound,):
                start_s, report = time.time(), self._report(device, bound)
                report.start_s, report.end_s = start_s, time.time()
                return report
        return None

    def _report(self, device, bound):
        item, report = bound.instruction, Report()
        if not isinstance(item, Run | Score):
            return report
        if bound.schedules and bound.wants_tasks_of(device):
            lane, now_s = lane_of(device, item.layout.mesh, len(bound.schedules[0].lanes)), time.time()
            report.tasks = [Slot(task, now_s, now_s) for each in bound.schedules for task, _, _ in each.lanes[lane]]
        for part in item.members if isinstance(item, Run) else [item]:
            replica = part.layout.position(device).replica
            if part.layout.leader(replica) == device:
                self._fill(report, part, bound.assignments[part.label].samples(replica))
        return report

    def _fill(self, report, item, samples):
        call = item.call
        if isinstance(item, Score):
            if self._round_tokens:
                samples = [it for it in samples if self._length(it) <= it.response_tokens + self._round_tokens]
            report.scores[call.scored.name] = {sample.id: self._random.random() for sample in samples}
            report.scored = {sample.id: Scored(str(sample.row), {"even_share": 0.5}) for sample in samples}
        elif call.verb == "generate" and self._round_tokens:
            for sample in samples:
                self._extend(report, sample)
        elif call.verb == "generate":
            report.generated = {
                sample.id: self._generated(sample, self._random.choice(self._drawable)) for sample in samples
            }
        elif call.verb == "train":
            report.metrics |= {f"{call.model}/{name}": self._random.random() for name in ("grad_norm", "lr")}
            report.means |= {f"{call.model}/{name}": Mean(self._random.random(), 10**6) for name in TRAINER_MEANS}
        else:
            for key in (key for key in call.outputs if key.extent == "sample"):
                report.scores[key.name] = {sample.id: self._random.random() for sample in samples}

    def _length(self, sample):
        """Return a response's whole length, which is the same in each of its rounds."""
        return self._drawable[sample.id * 7919 % len(self._drawable)]

    def _extend(self, report, sample):
        tokens = min(self._length(sample), sample.response_tokens + self._round_tokens)
        report.drawn[sample.id] = Drawn(bytes(4 * tokens), bytes(4 * tokens))
        if tokens == self._length(sample):
            report.generated[sample.id] = self._generated(sample, tokens)

    def _generated(self, sample, tokens):
        prompt, response = (self._prose[: count * self._chars_per_token] for count in (sample.prompt_tokens, tokens))
        return Generated(prompt, response, tokens, tokens == self._lengths.response.max)


def main():
    config, stubs, selector = pickle.load(sys.stdin.buffer), Stubs(), selectors.DefaultSelector()
    # Devices that get the same bytes share the work of unpickling them.
    request_in = lru_cache(maxsize=2048)(pickle.loads)
    for device, descriptor in zip(config.world.local_devices, config.sockets, strict=True):
        selector.register(Connection(descriptor), selectors.EVENT_READ, device)
    with suppress(EOFError, OSError):
        while True:
            for (connection, _, _, device), _ in selector.select():
                call = request_in(connection.recv_bytes()).call
                connection.send(pickle.dumps(stubs.answer(device, call)))


if __name__ == "__main__":
    main()
