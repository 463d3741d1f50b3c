"""Plays one replica's agents event by event. It takes only the time of an engine step from the cost model."""

import heapq
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from realplan.planner.cost.calls.engine_step import one_token_s, stage_times

_BATCHES, _CONTEXTS = np.arange(1, 1025), np.array([1, 2**16])
_PASSES = 2 ** np.arange(0, 20, 0.25)


@dataclass(eq=False)
class Agent:
    """`turns` has the tokens that each turn still draws, and `held` those in the cache."""

    turns: deque
    tokens: int
    held: int = 0
    limit: float = np.inf
    waits_s: deque = field(default_factory=deque)


class Replica:
    def __init__(self, layouts, cache_tokens, draft_tokens=0):
        job = layouts.costs.job
        self.cache_tokens, self.observation = cache_tokens, int(job.lengths.observation or 0)
        self.environment = job.environment
        self.decode_s = one_token_s(layouts, _BATCHES[:, None], _CONTEXTS, draft_tokens)
        self.prefill_s = stage_times(layouts, "block_prefill_s", _PASSES[:, None], _CONTEXTS, 1).latency_s

    def _pass_s(self, tokens, context):
        return np.interp(context, _CONTEXTS, [np.interp(tokens, _PASSES, each) for each in self.prefill_s.T])

    def round_s(self, agents):
        """Returns the time until every agent has ended or reached its limit."""
        now, running, parked, waiting = 0.0, [], {}, deque(agents)
        answers, free_at = [], [0.0] * self.environment.concurrency
        while running or waiting or answers:
            if not (running or waiting):
                now = max(now, answers[0][0])
            while answers and answers[0][0] <= now:
                agent = parked.pop(heapq.heappop(answers)[1])
                agent.tokens += self.observation * bool(agent.turns)
                if agent.turns and agent.tokens < agent.limit:
                    running.append(agent) if agent.held else waiting.appendleft(agent)
            self._make_room(running, parked, waiting)
            if not running:
                continue
            now += self._prefill_s(running)
            step_s = np.interp(np.mean([each.tokens for each in running]), _CONTEXTS, self.decode_s[len(running) - 1])
            steps = min(32, *(min(each.turns[0], each.limit - each.tokens) for each in running))
            steps = max(1, int(min(steps, np.ceil((answers[0][0] - now) / step_s) if answers else steps)))
            now += steps * step_s
            for agent in list(running):
                agent.turns[0] -= steps
                agent.held = agent.tokens = agent.tokens + steps
                if not agent.turns[0] or agent.tokens >= agent.limit:
                    running.remove(agent)
                if not agent.turns[0]:
                    agent.turns.popleft()
                    if agent.turns or self.environment.class_:
                        answered = max(now, heapq.heappop(free_at)) + agent.waits_s.popleft()
                        heapq.heappush(free_at, answered)
                        heapq.heappush(answers, (answered, id(agent)))
                        parked[id(agent)] = agent
        return now

    def _make_room(self, running, parked, waiting):
        active = sum(each.tokens for each in running)
        while active > self.cache_tokens:
            waiting.appendleft(running.pop())
            active, waiting[0].held = active - waiting[0].tokens, 0
        while waiting and active + 1.1 * waiting[0].tokens <= self.cache_tokens:
            active += waiting[0].tokens
            running.append(waiting.popleft())
        for agent in parked.values():
            agent.held *= active + agent.held <= self.cache_tokens
            active += agent.held

    def _prefill_s(self, running):
        """Returns what prefill adds to the next engine step."""
        if not (tokens := sum(each.tokens - each.held for each in running)):
            return 0.0
        context = sum(each.tokens**2 - each.held**2 for each in running) / tokens
        return self._pass_s(len(running) + tokens, context) - self._pass_s(len(running), context)
