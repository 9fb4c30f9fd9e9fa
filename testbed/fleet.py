"""Replicas of a batching engine behind a router, in virtual time. 2,000 requests take about 20 ms to serve."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from testbed import queues


@dataclass(frozen=True)
class Replica:
    """A step takes `step_s`, and `request_s` more for each request in the batch. A prefill stops the decodes."""

    batch: int = 32
    step_s: float = 0.015
    request_s: float = 0.0005
    prefill_per_s: float = 20_000
    model: str = "m"

    def slower(self, factor):
        times = {"step_s": self.step_s * factor, "request_s": self.request_s * factor}
        return replace(self, **times, prefill_per_s=self.prefill_per_s / factor)

    def capacity(self, prompts, replies):
        """Requests a second with the batch full."""
        return 1 / (
            np.mean(prompts) / self.prefill_per_s + np.mean(replies) * (self.step_s / self.batch + self.request_s)
        )


@dataclass(frozen=True)
class Traffic:
    """`follows` marks a turn that is due `think_s` after the reply to the request before it in the list."""

    arrivals: np.ndarray
    prompts: np.ndarray
    replies: np.ndarray
    models: np.ndarray | None = None
    follows: np.ndarray | None = None
    think_s: np.ndarray | None = None


@dataclass
class _Engine:
    replica: Replica
    now: float = 0.0
    steps: float = 0.0
    waiting: deque = field(default_factory=deque)
    running: list = field(default_factory=list)  # a heap of (the step at which it ends, request)
    prefilling: int | None = None
    next_at: float = math.inf

    @property
    def load(self):
        return len(self.waiting) + len(self.running) + (self.prefilling is not None)

    @property
    def step_s(self):
        return self.replica.step_s + self.replica.request_s * len(self.running)

    def advance(self, now):
        if self.prefilling is None and self.running:
            self.steps += (now - self.now) / self.step_s
        self.now = now

    def plan(self, prompts):
        if self.prefilling is not None:
            return
        if self.waiting and len(self.running) < self.replica.batch:
            self.prefilling = self.waiting.popleft()
            self.next_at = self.now + prompts[self.prefilling] / self.replica.prefill_per_s
        elif self.running:
            self.next_at = self.now + max(self.running[0][0] - self.steps, 0) * self.step_s
        else:
            self.next_at = math.inf


def serve(traffic, replicas, rng, *, router="round-robin", noise=0.05, **columns):
    """The run's requests. `noise` is the spread of each request's work from one run to the next."""
    count = len(traffic.arrivals)
    prompts, replies = ((work * rng.lognormal(0, noise, count)).tolist() for work in (traffic.prompts, traffic.replies))
    follows = np.zeros(count, bool) if traffic.follows is None else traffic.follows
    models = np.full(count, replicas[0].model) if traffic.models is None else traffic.models
    sessions = np.cumsum(~follows) - 1
    engines = [_Engine(replica) for replica in replicas]
    pools = {model: [engine for engine in engines if engine.replica.model == model] for model in set(models)}
    routed, draws = dict.fromkeys(pools, 0), rng.integers(0, 1 << 30, count).tolist()
    due, first, end = np.zeros((3, count))
    coming = sorted((traffic.arrivals[request], request) for request in np.flatnonzero(~follows).tolist())
    while True:
        engine = min(engines, key=lambda engine: engine.next_at)
        if coming and coming[0][0] < engine.next_at:
            now, request = heapq.heappop(coming)
            pool = pools[models[request]]
            routed[models[request]] += 1
            place = {"round-robin": routed[models[request]], "random": draws[request], "session": sessions[request]}
            engine = (
                min(pool, key=lambda each: each.load) if router == "least-loaded" else pool[place[router] % len(pool)]
            )
            engine.advance(now)
            engine.waiting.append(request)
            due[request] = now
        elif engine.next_at == math.inf:
            break
        elif engine.prefilling is not None:
            engine.advance(engine.next_at)
            request, engine.prefilling = engine.prefilling, None
            first[request] = engine.now
            heapq.heappush(engine.running, (engine.steps + replies[request], request))
        else:
            engine.advance(engine.next_at)
            _, request = heapq.heappop(engine.running)
            end[request] = engine.now
            if request + 1 < count and follows[request + 1]:
                heapq.heappush(coming, (engine.now + traffic.think_s[request + 1], request + 1))
        engine.plan(prompts)
    planned = np.round(traffic.arrivals * 1e9).astype(np.int64)
    known = {
        **dict.fromkeys(["planned_ns", "arrival_ns"], planned),
        **dict.fromkeys(["input_tokens", "asked_input_tokens"], traffic.prompts),
        **dict.fromkeys(["output_tokens", "asked_output_tokens", "output_chunks"], traffic.replies),
        "session": sessions,
        "turn": np.arange(count) - np.flatnonzero(~follows)[sessions] + 1,
        "model": models,
    }
    return queues.requests(due, first, end, **known | columns)


def lengths(rng, mean, spread, count):
    return np.maximum(rng.lognormal(math.log(mean) - spread**2 / 2, spread, count), 2).astype(np.int64)


def arrivals(rng, rate, count, shape=lambda share: np.ones_like(share)):
    """Poisson arrivals at a mean `rate`. `shape` gives the relative rate at each share of the trace's length."""
    shares = np.linspace(0, 1, 4001)
    expected = np.cumsum(shape(shares), dtype=float)
    return np.interp(np.sort(rng.uniform(0, expected[-1], count)), expected, shares) * count / rate


def bursts(rng, count, height, duty):
    """A shape with `count` bursts at random times, `height` times the calm rate, for a share `duty` of the time."""
    starts = rng.uniform(0, 1, count)
    return lambda share: 1 + (height - 1) * ((share[:, None] - starts) % 1 < duty / count).any(axis=1)


def conversations(rng, rate, prompts, replies, turns, think_s, reply_s=2.0):
    """Sessions of about `turns` turns that offer `rate` requests a second. A reply took `reply_s` when recorded."""
    count = len(prompts)
    follows = np.r_[False, rng.random(count - 1) > 1 / turns]
    sessions, think = np.cumsum(~follows) - 1, rng.exponential(think_s, count)
    elapsed = np.cumsum(think + reply_s)
    starts = arrivals(rng, rate * (~follows).mean(), sessions[-1] + 1)
    return Traffic(starts[sessions] + elapsed - elapsed[~follows][sessions], prompts, replies, None, follows, think)
