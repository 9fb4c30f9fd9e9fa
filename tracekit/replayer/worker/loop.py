"""The replay loop. It is synchronous, and all that it does besides sending and reading comes in small steps.

It is handed its client and its clock: sockets and real time in a worker, or a twin's engines and virtual time.
"""

from collections.abc import Callable
from typing import Any, Protocol

from tracekit.common.units import US
from tracekit.replayer.channel import WorkerCounts
from tracekit.replayer.worker.requests import session_of
from tracekit.replayer.worker.schedule import NEVER, Schedule, Task

_CHORES_NS = 100 * US  # the longest that chores go on between two rounds of reading
_CHORES_REST_NS = 250 * US  # once there are none, how long until the next look
_LOG_GAP_NS = 300 * US  # the log's steps wait for such a gap between sends
_SKIP_REASONS = {"parent_failed": "a request that it waited for failed", "run_ended": "the run ended before its turn"}


class Outcome(Protocol):
    """What has become of a request so far."""

    sent_ns: int | None
    first_token_ns: int | None
    end_ns: int

    @property
    def status(self) -> str: ...

    def columns(self) -> dict[str, Any]:
        """Its part of a row of `requests`."""


News = list[tuple[Task, Outcome]]


class LoopClient(Protocol):
    def send(self, task: Task) -> None: ...

    def poll(self, next_due_ns: int) -> bool:
        """Read what has arrived, without waiting. Tells whether a reply has started or ended."""

    def take_started(self) -> News:
        """The replies whose first token has come since the last call."""

    def take_over(self) -> News:
        """Replies that have come whole, and of which only `end_ns` is known yet. No later turn needs them."""

    def take_ended(self) -> News:
        """Each reply once its outcome is known, those that were over too."""

    def wait(self, until_ns: int) -> None:
        """Sleep until there may be something to read, or until then."""

    def tend(self, now_ns: int) -> bool:
        """Do one small piece of upkeep, and tell whether there was any."""

    def close(self) -> None:
        """End all that is in flight."""

    def addressing(self, task: Task) -> dict[str, Any]:
        """The columns that say which request this is and where it goes: `id`, `url`, `model` and `worker`."""


class RowSource(Protocol):
    """Gives the schedule its rows, and is told how the run goes."""

    stopped: bool
    has_news: bool
    tally: WorkerCounts

    def step(self, schedule: Schedule, now_ns: int) -> bool:
        """Do one small piece of work, and tell whether there was any."""


class RequestLog(Protocol):
    def add_request(self, columns: dict[str, Any]) -> None: ...

    def step(self, now_ns: int) -> bool:
        """Do one small piece of writing, and tell whether there was any."""

    def is_pressing(self, now_ns: int) -> bool:
        """Whether its next step can wait no longer for a gap between sends."""

    def finish(self) -> None: ...


class Loop:
    def __init__(
        self, schedule: Schedule, client: LoopClient, clock: Callable[[], int], source: RowSource, log: RequestLog
    ) -> None:
        self._schedule, self._client, self._now, self._source, self._log = schedule, client, clock, source, log

    def run(self) -> None:
        schedule, client, now, source = self._schedule, self._client, self._now, self._source
        next_chores_ns = -NEVER  # the clock starts below zero, and the first requests are made ready then
        while not source.stopped:
            if schedule.next_due_ns <= now():
                self._send_due()
            has_replies = client.poll(schedule.next_due_ns)
            if has_replies or schedule.skipped:
                self._settle()
                next_chores_ns = -NEVER
            if now() >= next_chores_ns or source.has_news:
                if not self._do_chores():
                    next_chores_ns = -NEVER
                    continue
                if schedule.finished(now()):
                    break
                next_chores_ns = now() + _CHORES_REST_NS
            client.wait(schedule.next_due_ns)
        schedule.stop(now())
        client.close()
        while not self._do_chores():  # replies may still wait to be decoded
            self._settle()
        self._settle()
        self._log.finish()

    def _send_due(self) -> None:
        for task in self._schedule.due(self._now()):
            self._client.send(task)

    def _settle(self) -> None:
        """Tell the schedule what has happened. What that makes due is sent before any of it is logged."""
        schedule, tally = self._schedule, self._source.tally
        for task, reply in self._client.take_started():
            if reply.first_token_ns is not None and reply.sent_ns is not None:
                schedule.prefilled(task, reply.first_token_ns)
                tally.ttft_ns.append(reply.first_token_ns - reply.sent_ns)
                tally.lateness_ns.append(reply.sent_ns - (task.released_ns or 0))
        for task, reply in self._client.take_over():
            self._end(task, reply.end_ns, failed=False)
            tally.undecoded += 1
        ended = self._client.take_ended()
        for task, reply in ended:
            if task.end_ns is None:
                self._end(task, reply.end_ns, failed=reply.status == "failed")
            else:
                tally.undecoded -= 1
        self._send_due()
        for task, reply in ended:
            self._add_to_log(task, reply.columns())
        for task, kind in schedule.skipped:
            skipped = {"status": "skipped", "error_kind": kind, "error": _SKIP_REASONS[kind]}
            self._add_to_log(task, skipped | {"end_ns": task.end_ns, "flagged": False})
        tally.done += len(schedule.skipped)
        schedule.skipped.clear()

    def _end(self, task: Task, end_ns: int, *, failed: bool) -> None:
        self._source.tally.done += 1
        self._schedule.ended(task, end_ns, failed=failed)

    def _do_chores(self) -> bool:
        """At least one step of each, and more while there is time. Tells whether none is left."""
        schedule, log, now_ns = self._schedule, self._log, self._now()
        stop_ns = now_ns + _CHORES_NS
        while True:
            stepped = self._client.tend(now_ns) | self._source.step(schedule, now_ns)
            if schedule.next_due_ns - now_ns > _LOG_GAP_NS or log.is_pressing(now_ns):
                stepped |= log.step(now_ns)
            if not stepped:
                return True
            now_ns = self._now()
            if now_ns > min(stop_ns, schedule.next_due_ns):
                return False

    def _add_to_log(self, task: Task, outcome: dict[str, Any]) -> None:
        row, tally = task.row, self._source.tally
        tally.ok += outcome["status"] == "ok"
        tally.failed += outcome["status"] == "failed"
        self._log.add_request(
            {
                **self._client.addressing(task),
                "session": session_of(row),
                "group": row.group,
                "turn": task.turn,
                "api": row.api,
                "measured": row.measured,
                "arrival_ns": row.arrival_ns,
                "planned_ns": self._schedule.planned_ns(row),
                "due_ns": task.due_ns,
                "released_ns": task.released_ns,
                "asked_input_tokens": row.input_tokens,
                "ideal_cached_tokens": row.ideal_cached_tokens,
                "session_requests": row.session_requests,
                "recorded_cached_tokens": row.cached_tokens,
                "recorded_output_tokens": row.output_tokens,
                **outcome,
            }
        )
