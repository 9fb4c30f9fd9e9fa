"""The loop's client for a twin: engines behind a router. Waiting takes no time, but moves the clock on."""

import itertools
from array import array
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, cast

from tracekit.content.prefix import CachedPrefix
from tracekit.replayer.plan import Deadlines, Lap, Load, Row
from tracekit.replayer.worker.loop import News
from tracekit.replayer.worker.prefixes import prefix_of, reply_key
from tracekit.replayer.worker.router import Router
from tracekit.replayer.worker.schedule import NEVER, Family, Schedule, Task
from tracekit.run.options import RouterName
from tracekit.sim.batches import batch_ns
from tracekit.sim.engine import Engine
from tracekit.sim.spec import EngineSpec, StepCost
from tracekit.sim.virtual.request import VirtualRequest
from tracekit.wire.apis import BATCH_APIS

_UNKNOWN_REPLY_TOKENS = 256  # as a real replay asks for

STEP_FIELDS = ("decode_step", "start_ns", "count", "first_ns", "growth_ns", "decodes", "context", "prefill")
"""What a replica notes of each row of alike steps. `decode_step` is how many steps had decoded before them."""
SPAN_FIELDS = ("id", "replica", "seq", "tokens", "first_ns", "decode_step")
"""A span is tokens that a request got without being preempted: one as its prefill ends, then one a decode step."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """All that decides a prediction, other than the trace's rows."""

    spec: EngineSpec
    load: Load
    replicas: int = 1
    router: RouterName = "session"
    deadlines: Deadlines = field(default_factory=Deadlines)
    lap: Lap = field(default_factory=Lap)
    model: str | None = None
    live_history: bool = True
    primed: tuple[Row, ...] = ()  # prompts that are in the cache at the start
    warm: Container[int] = ()  # their blocks
    # For a backtest:
    hits_are_known: bool = False  # each row's `cached_tokens` holds, whatever the engine's cache has
    cost_at: Callable[[int], StepCost] | None = None  # in place of the spec's, by the time


def replica_name(number: int) -> str:
    return f"twin-{number + 1}"


class VirtualReplica:
    def __init__(self, number: int, spec: EngineSpec) -> None:
        self.number, self.engine = number, Engine(spec)
        self.start_ns, self.end_ns = 0, NEVER  # of the steps under way
        self.last_arrival_ns = 0
        self.leaving: list[VirtualRequest] = []  # given up on, and taken out when the step under way ends
        self.steps = array("d")  # STEP_FIELDS, row after row


class Cluster:
    def __init__(self, scenario: Scenario, schedule: Schedule) -> None:
        self._scenario, self._spec, self._schedule = scenario, scenario.spec, schedule
        self._longest = scenario.spec.longest_sequence
        self.replicas = [VirtualReplica(number, scenario.spec) for number in range(scenario.replicas)]
        self.spans = array("q")  # SPAN_FIELDS, row after row
        self._router = Router(scenario.router, scenario.replicas, scenario.warm)
        self._now_ns = 0
        self._events: list[tuple[int, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()
        self._in_flight: dict[VirtualRequest, None] = {}
        self._started: News = []
        self._ended: News = []
        for row in scenario.primed:
            self._prime(row)

    def now(self) -> int:
        return self._now_ns

    def send(self, task: Task) -> None:
        if task.row.api in BATCH_APIS:
            self._send_elsewhere(task)
            return
        row, prefix, deadlines = task.row, prefix_of(task, self._scenario.warm), self._scenario.deadlines
        task.server = self._router.choose(task)
        prompt_tokens = max(row.input_tokens or prefix.tokens, 1)
        output_tokens = min(_reply_tokens(row), self._longest - prompt_tokens)
        request = VirtualRequest(
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            prefix=self._with_reply(row, prefix, output_tokens),
            known_hit=row.cached_tokens if self._scenario.hits_are_known else None,
            task=task,
            sent_ns=self._now_ns,
        )
        self._in_flight[request] = None
        replica = self._replica_of(request)  # a short prompt does not overtake a long one in the tokenizer
        replica.last_arrival_ns = max(replica.last_arrival_ns, self._now_ns + self._spec.delay_ns(prompt_tokens))
        self._at(replica.last_arrival_ns, self._arrive, request)
        self._at(self._now_ns + min(deadlines.silence_ns, deadlines.total_ns), self._check_deadline, request)
        if row.status == "cancelled" and not row.output_tokens and row.duration_ns is not None:
            self._at(self._now_ns + row.duration_ns, self._hang_up, request)

    def poll(self, next_due_ns: int) -> bool:
        return bool(self._ended or self._started)

    def take_started(self) -> News:
        started, self._started = self._started, []
        return started

    def take_over(self) -> News:
        return []

    def take_ended(self) -> News:
        ended, self._ended = self._ended, []
        return ended

    def wait(self, until_ns: int) -> None:
        """Run the engines until then, or until there is news that can make a request due."""
        events, has_gate = self._events, self._scenario.load.prefill_concurrency
        if (rows_ns := self._schedule.rows_wanted_ns) > self._now_ns:
            until_ns = min(until_ns, rows_ns)
        while events and events[0][0] <= until_ns:
            self._now_ns, _, happen, subject = heappop(events)
            happen(subject)
            if self._ended or (has_gate and self._started):
                return
        self._now_ns = max(self._now_ns, until_ns)

    def tend(self, now_ns: int) -> bool:
        while self._schedule.coming(NEVER):  # nothing has to be made ready, but the schedule would keep them
            pass
        return False

    def close(self) -> None:
        for replica in self.replicas:
            if steps := replica.engine.steps:  # those that are over by now count
                steps.count = steps.begun_by(self._now_ns - replica.start_ns) - 1
                if steps.count:
                    self._finish(replica)
        for request in list(self._in_flight):
            self._drop(request, "interrupted")

    def addressing(self, task: Task) -> dict[str, Any]:
        name = None if task.server is None else replica_name(task.server)
        model = (name and self._scenario.model) or task.row.model
        return {"id": self._id_of(task.row), "url": name, "replica": name, "model": model, "worker": 0}

    def _send_elsewhere(self, task: Task) -> None:
        """An embedding or a rerank is another server's work, and takes its recorded time or the simulator's."""
        request = VirtualRequest(task.row.input_tokens or 0, 0, task=task, sent_ns=self._now_ns)
        self._in_flight[request] = None
        self._at(self._now_ns + (task.row.duration_ns or batch_ns(request.prompt_tokens)), self._end, request)

    def _replica_of(self, request: VirtualRequest) -> VirtualReplica:
        return self.replicas[request.task.server or 0]

    def _id_of(self, row: Row) -> int:
        return row.id + row.lap * self._scenario.lap.ids

    def _at(self, time_ns: int, happen: Callable[[Any], None], subject: object) -> None:
        heappush(self._events, (time_ns, next(self._order), happen, subject))

    def _with_reply(self, row: Row, prompt: CachedPrefix, output_tokens: int) -> CachedPrefix:
        """With recorded history no later turn has this reply, which then only takes up room in the cache."""
        key = reply_key(prompt.keys, row.id, row.lap) + (not self._scenario.live_history)
        return CachedPrefix([*prompt.keys, key], [*prompt.ends, prompt.tokens + max(output_tokens, 1)])

    def _prime(self, row: Row) -> None:
        engine = self.replicas[row.family % len(self.replicas)].engine
        engine.remember(prefix_of(Task(row, Family(1, 0)), self._scenario.warm))

    def _arrive(self, request: VirtualRequest) -> None:
        if request not in self._in_flight:
            return
        if request.output_tokens < 1:
            self._drop(request, "context_length")
            return
        replica, request.has_arrived = self._replica_of(request), True
        replica.engine.add(request, self._now_ns - replica.start_ns)
        self._plan(replica)

    def _plan(self, replica: VirtualReplica) -> None:
        """Have the engine begin steps if it is idle, and note when those under way end."""
        engine = replica.engine
        if engine.steps is None:
            if not engine.busy:
                return
            if self._scenario.cost_at:
                engine.cost = self._scenario.cost_at(self._now_ns)
            replica.start_ns = self._now_ns
        steps = engine.steps or engine.begin()
        end_ns = replica.start_ns + steps.duration_ns(steps.count)
        if end_ns != replica.end_ns:
            replica.end_ns = end_ns
            self._at(max(end_ns, self._now_ns), self._steps_end, replica)

    def _steps_end(self, replica: VirtualReplica) -> None:
        if replica.end_ns <= self._now_ns:  # otherwise these steps were cut short, and have ended
            self._finish(replica)
            self._plan(replica)

    def _finish(self, replica: VirtualReplica) -> None:
        engine, steps = replica.engine, replica.engine.steps
        assert steps
        timing = (engine.decode_steps, replica.start_ns, steps.count, steps.first_ns, steps.growth_ns)
        replica.steps.extend((*timing, steps.decodes, steps.context_tokens, steps.prefill_tokens))
        replica.end_ns = NEVER
        prefilled, done = cast("tuple[list[VirtualRequest], list[VirtualRequest]]", engine.finish())
        for request in prefilled:
            request.prefill_ends.append((request.generated - 1, self._now_ns, engine.decode_steps))
            if request.first_token_ns is None:
                request.first_token_ns = self._now_ns
                self._started.append((request.task, request))
        for request in done:
            request.fault = "hung_up" if request.task.row.status == "cancelled" else None
            self._end(request)
        while replica.leaving:
            request = replica.leaving.pop()
            if request in self._in_flight:
                self._drop(request, request.fault)

    def _check_deadline(self, request: VirtualRequest) -> None:
        if request not in self._in_flight:
            return
        last_ns = (request.sent_ns or 0) + self._scenario.deadlines.total_ns
        if self._now_ns >= last_ns:
            self._give_up(request, "too_long")
        elif request.first_token_ns is None:
            self._give_up(request, "timeout")
        else:
            self._at(last_ns, self._check_deadline, request)

    def _hang_up(self, request: VirtualRequest) -> None:
        if request in self._in_flight:
            self._give_up(request, "hung_up")

    def _give_up(self, request: VirtualRequest, fault: str) -> None:
        replica = self._replica_of(request)
        if request not in replica.engine.running:
            self._drop(request, fault)
            if replica.engine.waiting:  # the next in line may fit
                replica.engine.cut_short(self._now_ns - replica.start_ns)
        else:
            request.fault = fault
            replica.leaving.append(request)
            replica.engine.cut_short(self._now_ns - replica.start_ns)
        self._plan(replica)

    def _drop(self, request: VirtualRequest, fault: str | None) -> None:
        if request.has_arrived:
            self._replica_of(request).engine.abort(request)
        request.fault = fault
        self._end(request)

    def _end(self, request: VirtualRequest) -> None:
        del self._in_flight[request]
        request.end_ns, request.prefix = self._now_ns, CachedPrefix()  # its deadline keeps it alive for minutes
        if request.task.server is not None:
            self._router.ended(request.task.server)
        self._ended.append((request.task, request))
        request_id, next_seq = self._id_of(request.task.row), request.generated
        for seq, first_ns, decode_step in reversed(request.prefill_ends):
            self.spans.extend((request_id, request.task.server or 0, seq, next_seq - seq, first_ns, decode_step))
            next_seq = seq


def _reply_tokens(row: Row) -> int:
    is_unknown = row.output_tokens is None or (not row.output_tokens and row.status in ("failed", "cancelled"))
    return _UNKNOWN_REPLY_TOKENS if is_unknown else max(row.output_tokens or 0, 1)
