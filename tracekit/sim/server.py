"""The engine in real time, behind HTTP."""

import asyncio
import socket
import struct
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from aiohttp import web

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.common.units import MS, SECOND
from tracekit.sim.answers import ANSWERS, MODEL, Answer, error_body
from tracekit.sim.batches import answer_batch
from tracekit.sim.engine import Engine, Job
from tracekit.sim.faults import REFUSALS
from tracekit.sim.model import ASSISTANT, END_OF_MESSAGE, RefusedError, plain
from tracekit.sim.spec import EngineSpec
from tracekit.sim.starvation import Starvation
from tracekit.wire.apis import APIS, BATCH_APIS
from tracekit.wire.apis.base import Api
from tracekit.wire.apis.batches import BatchApi

BACKLOG = 4096
_STORED_BYTES = 128 << 20  # of conversations that previous_response_id can name
_CATCH_UP_NS = 2 * MS  # enough to make up for coarse timers, and too little to bunch tokens after a hiccup
_GARBAGE = b"<html>\xff\xfe\x00\x1b[31m Bad gateway</html>"


class Server:
    def __init__(self, spec: EngineSpec, faults: Iterator[str | None]) -> None:
        self._engine, self._faults = Engine(spec), faults
        self._starvation = Starvation()
        self._has_work = asyncio.Event()
        self._front_door = asyncio.Lock()
        self._tokens: dict[Job, asyncio.Queue[None]] = {}
        self._stored: OrderedDict[str, bytes] = OrderedDict()
        self._stored_bytes = 0
        self._received = 0
        self._outcomes: Counter[str] = Counter(ok=0)

    async def serve(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            web.post(api.path, partial(self._handle, api))
            for api in APIS.values()
            if api.name in (*ANSWERS, *BATCH_APIS)
        )
        app.add_routes(web.post(f"/{name}", partial(self._handle, APIS[name])) for name in BATCH_APIS)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.05)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            await self._run_engine()
        finally:
            await runner.cleanup()

    async def _run_engine(self) -> None:
        engine = self._engine
        while True:
            await self._has_work.wait()
            step_end_ns = time.monotonic_ns()
            while engine.busy:
                step_ns, now_ns = engine.begin(most=1).duration_ns(1), time.monotonic_ns()
                lost_ns = max(now_ns - _CATCH_UP_NS - step_end_ns, 0)
                self._starvation.add(step_ns, lost_ns)
                step_end_ns += lost_ns + step_ns
                await asyncio.sleep(max(step_end_ns - now_ns, 0) / SECOND)
                for job in engine.finish_step():
                    self._tokens[job].put_nowait(None)
                await asyncio.sleep(0)  # the tokens go out before the next step is planned
            self._has_work.clear()

    async def _handle(self, api: Api, request: web.Request) -> web.StreamResponse:
        self._received += 1
        fault, outcome = next(self._faults), "hung_up"
        try:
            data = await request.read()
            if fault in REFUSALS:
                return _error("This fault was injected.", int(fault))
            if isinstance(api, BatchApi):
                fault = None  # the other faults strike in the midst of a reply
                response: web.StreamResponse = await self._answer_batch(api, _body_of(data))
            else:
                response = await self._answer(request, self._read(api, _body_of(data)), fault)
            outcome = "ok"
            return response
        except (RefusedError, web.HTTPRequestEntityTooLarge) as error:
            fault, outcome = None, "refused"
            return _error(str(error), getattr(error, "status", 400))
        except ConnectionError:
            return web.Response()
        finally:
            self._outcomes[fault or outcome] += 1

    async def _answer_batch(self, api: BatchApi, body: Json) -> web.Response:
        answer = answer_batch(api, body, MODEL, self._engine.spec.longest_sequence)
        await asyncio.sleep(answer.duration_ns / SECOND)
        return _json(answer.body)

    def _read(self, api: Api, body: Json) -> Answer:
        previous = api.previous_reply(body)
        if previous and str(previous) not in self._stored:
            raise RefusedError("The response that previous_response_id names was not found.")
        history = self._stored.get(str(previous), b"")
        return ANSWERS[api.name](api, body, history, self._engine.spec.longest_sequence)

    async def _answer(self, request: web.Request, answer: Answer, fault: str | None) -> web.StreamResponse:
        """A fault strikes halfway through the reply, or in its place."""
        streamed = bool(answer.body.get("stream"))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream" if streamed else "application/json"})
        if streamed:
            await response.prepare(request)
        if fault in ("empty", "garbage"):
            ending = _GARBAGE if fault == "garbage" else b""
        else:
            words = answer.words[: (len(answer.words) + 1) // 2] if fault else answer.words
            await self._generate(answer, words, response if streamed else None)
            ending = _ending(answer, fault, streamed)
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "reset" and request.transport:
            connection = request.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            request.transport.abort()
            return response
        if not fault and answer.api.is_stored(answer.body):
            self._store(answer)
        await response.prepare(request)
        await response.write_eof(ending)
        return response

    async def _generate(self, answer: Answer, words: list[str], stream: web.StreamResponse | None) -> None:
        if delay_ns := self._engine.spec.delay_ns(answer.job.prompt_tokens):
            arrival_ns = time.monotonic_ns() + delay_ns
            async with self._front_door:  # in order, so that a short prompt does not overtake a long one
                await asyncio.sleep(max(arrival_ns - time.monotonic_ns(), 0) / SECOND)
        tokens = self._tokens[answer.job] = asyncio.Queue()
        self._engine.add(answer.job)
        self._has_work.set()
        try:
            for word in words:
                await tokens.get()
                opening = b"" if answer.sent else b"".join(map(answer.event, answer.opening()))
                answer.sent += 1
                if stream is not None:
                    await stream.write(opening + answer.event(answer.token(word)))
        finally:
            del self._tokens[answer.job]
            self._engine.abort(answer.job)

    def _store(self, answer: Answer) -> None:
        self._stored[answer.id] = answer.history + ASSISTANT + plain(answer.text) + END_OF_MESSAGE
        self._stored_bytes += len(self._stored[answer.id])
        while self._stored_bytes > _STORED_BYTES:
            self._stored_bytes -= len(self._stored.popitem(last=False)[1])

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "tracekit"}
        return _json({"object": "list", "data": [{**model, "max_model_len": self._engine.spec.longest_sequence}]})

    async def _metrics(self, _: web.Request) -> web.Response:
        engine, spec = self._engine, self._engine.spec
        values = {
            "vllm:num_requests_waiting": len(engine.waiting),
            "vllm:num_requests_running": len(engine.running),
            "vllm:kv_cache_usage_perc": min(engine.tokens_in_use / engine.capacity, 1),
            "vllm:num_preemptions_total": engine.preemptions,
            "vllm:prefix_cache_queries_total": engine.prompt_tokens,
            "vllm:prefix_cache_hits_total": engine.cached_tokens,
            "vllm:prompt_tokens_total": engine.prompt_tokens,
            "vllm:generation_tokens_total": engine.generated_tokens,
            "vllm:request_success_total": self._outcomes["ok"],
            "tracekit:requests_received_total": self._received,
            "tracekit:step_seconds_total": self._starvation.step_ns / SECOND,
            "tracekit:starved_seconds_total": self._starvation.lost_ns / SECOND,
        }
        lines: list[str] = []
        for name, value in values.items():
            lines += f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}", f"{name} {value}"
        if spec.cache_tokens:
            sizes = f'block_size="{spec.block_tokens}",num_gpu_blocks="{spec.cache_tokens // spec.block_tokens}"'
            lines += "# TYPE vllm:cache_config_info gauge", f"vllm:cache_config_info{{{sizes}}} 1"
        lines.append("# TYPE tracekit:requests_ended_total counter")
        lines += (
            f'tracekit:requests_ended_total{{outcome="{name}"}} {ended}' for name, ended in self._outcomes.items()
        )
        return web.Response(text="\n".join(lines) + "\n")


def _body_of(data: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(body := loads(data), dict):
            return body
    raise RefusedError("The body is not a JSON object.")


def _ending(answer: Answer, fault: str | None, streamed: bool) -> bytes:
    if fault == "error":
        error = error_body("This fault was injected.", 500)
        return answer.event(error) + answer.last_line if streamed else dumps(error)
    if fault == "cut":
        return b"" if streamed else dumps(answer.whole())[:-10]
    if fault == "abort":
        answer.reason = "abort"
    return b"".join([*map(answer.event, answer.closing()), answer.last_line]) if streamed else dumps(answer.whole())


def _json(body: Json, status: int = 200) -> web.Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return web.Response(body=dumps(body), status=status, headers=headers, content_type="application/json")


def _error(message: str, status: int) -> web.Response:
    return _json(error_body(message, status), status)
