"""The replay loop. It is synchronous, and all that it does besides sending and reading comes in small steps."""

from typing import Any

from tracekit.common.units import MS, US
from tracekit.replayer.http.client import Client
from tracekit.replayer.http.clock import Clock
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.plan import Plan
from tracekit.replayer.worker.log import Log
from tracekit.replayer.worker.mailbox import Mailbox
from tracekit.replayer.worker.requests import Request, RequestBuilder, session_of
from tracekit.replayer.worker.schedule import Schedule, Task

_LEAD_NS = 250 * MS  # how long before it is due a request is rendered, and given a connection
_MAX_RENDERED_BYTES = 256 << 20
_CHORES_NS = 100 * US  # the longest that chores go on between two rounds of reading
_CHORES_REST_NS = 250 * US  # once there are none, how long until the next look
_LOG_GAP_NS = 300 * US  # the log's steps wait for such a gap between sends
_SKIP_REASONS = {"parent_failed": "a request that it waited for failed", "run_ended": "the run ended before its turn"}


class Loop:
    def __init__(self, plan: Plan, schedule: Schedule, prompts: RequestBuilder, mailbox: Mailbox, clock: Clock) -> None:
        self.log = Log(plan.secrets, mailbox.post_part)
        self.client = Client(plan.endpoints, plan.deadlines, clock, self.log.chunk_columns)
        self._plan, self._schedule, self._prompts, self._mailbox, self._now = (
            plan,
            schedule,
            prompts,
            mailbox,
            clock.now,
        )
        self._urls = [str(endpoint.url) for endpoint in plan.endpoints]
        self._rendered: dict[Task, Request] = {}
        self._rendered_bytes = 0
        self._tasks: dict[Exchange, Task] = {}

    def run(self) -> None:
        schedule, client, mailbox, now = self._schedule, self.client, self._mailbox, self._now
        mailbox.listen(client.poller)
        is_tidy, look_ns = False, 0
        while not mailbox.stopped:
            if schedule.next_due_ns <= now():
                self._send_due()
            client.poller.next_send_ns = schedule.next_due_ns
            client.poller.serve()
            if client.ended or client.started or schedule.skipped:
                self._settle()
                is_tidy = False
            if not is_tidy or now() >= look_ns or mailbox.has_news:
                is_tidy, look_ns = self._do_chores(), now() + _CHORES_REST_NS
                if is_tidy and schedule.finished(now()):
                    break
            if is_tidy and not (client.poller.has_more or client.ended):
                client.wait(schedule.next_due_ns)
        schedule.stop(now())
        client.close()
        self._settle()
        self.log.finish()

    def _send_due(self) -> None:
        for task in self._schedule.due(self._now()):
            if request := self._rendered.pop(task, None):
                self._rendered_bytes -= len(request.body)
                self.client.pools[request.endpoint].expected -= 1
            self._tasks[self.client.send(request or self._prompts.request(task))] = task

    def _settle(self) -> None:
        """Tell the schedule what has happened. What that makes due is sent before any of it is logged."""
        schedule, client, tally = self._schedule, self.client, self._mailbox.tally
        for exchange in client.started:
            if exchange.first_token_ns is not None and exchange.sent_ns is not None:
                task = self._tasks[exchange]
                schedule.prefilled(task, exchange.first_token_ns)
                tally.ttft_ns.append(exchange.first_token_ns - exchange.sent_ns)
                tally.lateness_ns.append(exchange.sent_ns - (task.released_ns or 0))
        client.started.clear()
        ended = [(self._tasks.pop(exchange), exchange) for exchange in client.ended]
        client.ended.clear()
        for task, exchange in ended:
            if exchange.body and exchange.fault is None:
                self._prompts.keep_reply(task, exchange.body.reply, exchange.output_tokens or 0)
            schedule.ended(task, exchange.end_ns, failed=exchange.status == "failed")
        self._send_due()
        for task, exchange in ended:
            self._log(task, exchange.columns())
        for task, kind in schedule.skipped:
            skipped = {"status": "skipped", "error_kind": kind, "error": _SKIP_REASONS[kind], "end_ns": task.end_ns}
            self._log(task, skipped | {"model": self._prompts.model_of(task.row), "flagged": False})
        schedule.skipped.clear()

    def _do_chores(self) -> bool:
        """At least one step of each, and more while there is time. Tells whether none is left."""
        schedule, log, now_ns = self._schedule, self.log, self._now()
        stop_ns = now_ns + _CHORES_NS
        while True:
            stepped = self._prepare(now_ns) | self.client.tend(now_ns) | self._mailbox.step(schedule, now_ns)
            if schedule.next_due_ns - now_ns > _LOG_GAP_NS or log.is_pressing(now_ns):
                stepped |= log.step(now_ns)
            if not stepped:
                return True
            if (now_ns := self._now()) > min(stop_ns, schedule.next_due_ns):
                return False

    def _prepare(self, now_ns: int) -> bool:
        if self._rendered_bytes > _MAX_RENDERED_BYTES or not (task := self._schedule.coming(now_ns + _LEAD_NS)):
            return False
        request = self._rendered[task] = self._prompts.request(task)
        self._rendered_bytes += len(request.body)
        self.client.pools[request.endpoint].expected += 1
        return True

    def _log(self, task: Task, outcome: dict[str, Any]) -> None:
        row, tally = task.row, self._mailbox.tally
        tally.done += 1
        tally.ok += outcome["status"] == "ok"
        tally.failed += outcome["status"] == "failed"
        self.log.add_request(
            {
                "id": self._prompts.id_of(row),
                "session": session_of(row),
                "group": row.group,
                "turn": task.turn,
                "api": row.api,
                "url": self._urls[row.family % len(self._urls)],
                "worker": self._plan.worker,
                "measured": row.measured,
                "arrival_ns": row.arrival_ns,
                "planned_ns": self._schedule.planned_ns(row),
                "due_ns": task.due_ns,
                "released_ns": task.released_ns,
                "asked_input_tokens": row.input_tokens,
                "ideal_cached_tokens": row.ideal_cached_tokens,
                "recorded_cached_tokens": row.cached_tokens,
                **outcome,
            }
        )
