"""The loop's client for real servers: renders each request ahead of its time, and sends it over HTTP."""

from typing import Any

from tracekit.common.units import MS
from tracekit.replayer.http.client import Client
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.plan import Plan
from tracekit.replayer.worker.loop import News
from tracekit.replayer.worker.requests import Request, RequestBuilder
from tracekit.replayer.worker.router import Router
from tracekit.replayer.worker.schedule import Schedule, Task

_LEAD_NS = 250 * MS  # how long before it is due a request is rendered, and given a connection
_MAX_RENDERED_BYTES = 256 << 20


class HttpSender:
    def __init__(self, plan: Plan, schedule: Schedule, builder: RequestBuilder, client: Client) -> None:
        self._schedule, self._builder, self._client, self._poller = schedule, builder, client, client.poller
        self._worker = plan.worker
        self._urls = [str(endpoint.url) for endpoint in plan.endpoints]
        self._router = Router(plan.router, plan.settings.main_servers or len(plan.endpoints), plan.settings.warm.blocks)
        self._rendered: dict[Task, Request] = {}
        self._rendered_bytes = 0
        self._tasks: dict[Exchange, Task] = {}

    def send(self, task: Task) -> None:
        if request := self._rendered.pop(task, None):
            self._rendered_bytes -= len(request.body)
            self._client.pools[request.endpoint].expected -= 1
        else:
            request = self._builder.request(task)
        task.server = request.endpoint if request.has_own_servers else self._router.choose(task)
        if task.server != request.endpoint:
            self._builder.readdress(request, task.server)
        self._tasks[self._client.send(request)] = task

    def poll(self, next_due_ns: int) -> bool:
        self._poller.next_send_ns = next_due_ns
        self._poller.serve()
        return bool(self._client.ended or self._client.over or self._client.started)

    def take_started(self) -> News:
        started: News = [(self._tasks[exchange], exchange) for exchange in self._client.started]
        self._client.started.clear()
        return started

    def take_over(self) -> News:
        over: News = []
        for exchange in self._client.over:
            over.append((self._tasks[exchange], exchange))
            self._tell_router(exchange)
        self._client.over.clear()
        return over

    def take_ended(self) -> News:
        ended: News = []
        for exchange in self._client.ended:
            task = self._tasks.pop(exchange)
            if exchange.body and exchange.fault is None:
                self._builder.keep_reply(task, exchange.body.reply, exchange.output_tokens or 0)
            if not self._router.keeps_sessions_together:
                task.response_id = None  # the next turn's server may not have it, so the whole history goes
            if task.end_ns is None:
                self._tell_router(exchange)
            ended.append((task, exchange))
        self._client.ended.clear()
        return ended

    def wait(self, until_ns: int) -> None:
        if not (self._poller.has_more or self._client.ended):
            self._client.wait(until_ns)

    def tend(self, now_ns: int) -> bool:
        return self._render_ahead(now_ns) | self._client.tend(now_ns)

    def close(self) -> None:
        self._client.close()

    def addressing(self, task: Task) -> dict[str, Any]:
        row = task.row
        return {
            "id": self._builder.id_of(row),
            "url": self._urls[self._builder.endpoint_of(row) if task.server is None else task.server],
            "model": self._builder.model_of(row),
            "worker": self._worker,
        }

    def _tell_router(self, exchange: Exchange) -> None:
        if not exchange.request.has_own_servers:
            self._router.ended(exchange.request.endpoint)

    def _render_ahead(self, now_ns: int) -> bool:
        if self._rendered_bytes > _MAX_RENDERED_BYTES:
            return False
        task = self._schedule.coming(now_ns + _LEAD_NS)
        if task is None:
            return False
        self._router.prepare(task)
        request = self._rendered[task] = self._builder.request(task)
        self._rendered_bytes += len(request.body)
        self._client.pools[request.endpoint].expected += 1
        return True
