"""Turns a task into the bytes of an HTTP request."""

from dataclasses import dataclass
from functools import lru_cache, partial
from urllib.parse import quote

from tracekit import __version__
from tracekit.common.jsonio import Json, loads
from tracekit.content.filler import Filler
from tracekit.content.render import LiveReply, Renderer, Template, first_links
from tracekit.replayer.plan import Endpoint, Lap, RequestSettings, Row, template_key
from tracekit.replayer.worker.schedule import Task
from tracekit.trace.ids import key_of
from tracekit.wire.apis import APIS
from tracekit.wire.apis.base import Api, Message
from tracekit.wire.reply import Reply, count

_UNKNOWN_LENGTH = 256  # for a row that says nothing of its reply
_LAP = Lap()


@dataclass(slots=True)
class Request:
    api: Api
    endpoint: int
    head: bytes
    body: bytes
    id: int = -1
    model: str | None = None
    asked_tokens: int | None = None  # the length that the reply is held to
    hang_up_tokens: int | None = None  # the recorded caller hung up after this much output,
    hang_up_ns: int | None = None  # or after this long without any


def http_head(endpoint: Endpoint, path: str, body: bytes | None = None) -> bytes:
    """For a GET, or with a body a POST."""
    return _ended(_head(endpoint, path, "GET" if body is None else "POST"), body or b"")


def _head(endpoint: Endpoint, path: str, method: str) -> bytes:
    headers = {
        "host": endpoint.url.authority,
        "user-agent": f"tracekit/{__version__}",
        "content-type": "application/json",
        "accept-encoding": "identity",  # compression on the way would hold chunks back
    }
    headers = {name.title(): value for name, value in (headers | endpoint.headers).items()}
    lines = [f"{method} {endpoint.url.route(path)} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "".join(f"{line}\r\n" for line in lines).encode()


def _ended(head: bytes, body: bytes) -> bytes:
    return b"%bContent-Length: %d\r\n\r\n" % (head, len(body))


class RequestBuilder:
    def __init__(self, settings: RequestSettings, endpoints: list[Endpoint], lap: Lap = _LAP) -> None:
        self._settings, self._endpoints, self._lap = settings, endpoints, lap
        self._renderer = lru_cache(maxsize=1024)(partial(_renderer, settings, Filler.of(settings.corpus)))
        self._heads = [{api: _head(endpoint, api.path, "POST") for api in APIS.values()} for endpoint in endpoints]

    def request(self, task: Task) -> Request:
        row, settings = task.row, self._settings
        api, model, request_id = APIS[row.api], self.model_of(row), self.id_of(row)
        renderer = self._renderer(row.api, model, row.lap)
        self._render(task, renderer)
        messages = renderer.messages(task.link, generated=row.options is None)
        options: Json = {} if row.options is None else loads(row.options)
        if options.pop("previous_response_id", None):
            messages = self._after_stored_reply(task, messages, options)
        if model is not None and api.name != "generate":
            options["model"] = model
        asked = self._set_length(api, row, options)
        api.set_stream(options, settings.always_stream or _was_streamed(row, options), settings.profile)
        if (salt := _salt(settings, row.lap)) is not None and api.name in settings.profile.cache_salt:
            options["cache_salt"] = f"{key_of(salt + str(options.get('cache_salt') or '')):x}"
        for name, extra in settings.extra_body.items():
            both_nested = isinstance(extra, dict) and isinstance(options.get(name), dict)
            options[name] = options[name] | extra if both_nested else extra

        endpoint = row.family % len(self._endpoints)
        head = self._heads[endpoint][api]
        if "x-request-id" not in self._endpoints[endpoint].headers:
            head += f"X-Request-Id: {settings.request_id_prefix}-{request_id}\r\n".encode()
        if settings.session_header:
            head += f"{settings.session_header}: {quote(session_of(row), safe='/:#@=+,')}\r\n".encode()
        body = api.join(messages, renderer.tools(row.tools), options)
        request = Request(api, endpoint, _ended(head, body), body, request_id, model, asked)
        if row.status == "cancelled":
            request.asked_tokens, request.hang_up_tokens = None, row.output_tokens or None
            request.hang_up_ns = None if row.output_tokens else row.duration_ns
        return request

    def model_of(self, row: Row) -> str | None:
        return self._settings.models.get(row.model or "")

    def id_of(self, row: Row) -> int:
        return row.id + row.lap * self._lap.ids

    def keep_reply(self, task: Task, reply: Reply, output_tokens: int) -> None:
        """Keep what later turns need of a reply that was ok."""
        if not self._settings.live_history or task.row.family_size == 1:
            return
        text = "".join(reply.text)
        tokens = (output_tokens - reply.hidden_tokens) // reply.choices
        if reply.reasoning or reply.tool_calls or reply.refusal:
            tokens = round(tokens * len(text) / max(len(reply.all_output()), 1))
        task.live_reply = LiveReply(text, tokens, tokens == task.row.output_tokens)
        task.response_id = reply.response_id

    def _render(self, task: Task, renderer: Renderer) -> None:
        tasks, unrendered = task.family.tasks, []
        step: Task | None = task
        while step and not step.rendered:
            unrendered.append(step)
            step = None if step.row.base is None else tasks[step.row.base]
        link = step.link if step else None
        for step in reversed(unrendered):
            link = first_links(link, step.row.keep)
            for message in step.row.added:
                echoed = None if message.reply_to is None else tasks.get(message.reply_to)
                link = renderer.extend(link, message, echoed.live_reply if echoed else None)
            step.link, step.rendered = link, True

    def _after_stored_reply(self, task: Task, messages: list[Message], options: Json) -> list[Message]:
        """Point at the new parent reply where the server keeps it. Otherwise the whole history goes."""
        added = task.row.added
        last_echo = max((at for at, message in enumerate(added) if message.reply_to is not None), default=None)
        parent = None if last_echo is None else task.family.tasks.get(added[last_echo].reply_to or 0)
        if last_echo is None or not (parent and parent.response_id and self._settings.stores_responses):
            return messages
        options["previous_response_id"] = parent.response_id
        instructions = [message for message in messages[:1] if message[0] == "instructions"]
        return instructions + messages[len(messages) - len(added) + last_echo + 1 :]

    def _set_length(self, api: Api, row: Row, options: Json) -> int | None:
        """Returns the length that the reply is held to, if it is."""
        profile, own, recorded = self._settings.profile, api.own_length(options), row.output_tokens
        choices = count(options.get("n")) or 1
        each = max(round((recorded or 0) / choices), 1)
        roomy = 2 * each + _UNKNOWN_LENGTH
        if not self._settings.hold_length:
            if own or api.needs_length:
                api.set_length(options, own or max(roomy, 1024), profile)
            return None
        if recorded is None or (not recorded and row.status in ("failed", "cancelled")):
            api.set_length(options, own or _UNKNOWN_LENGTH, profile)
            return None
        if row.tools or api.is_constrained(options):  # cutting or stretching these breaks them
            api.set_length(options, min(own or roomy, roomy), profile)
            return None
        api.set_length(options, roomy if row.status == "cancelled" else each, profile)
        api.force_length(options, profile)
        return each * choices


def session_of(row: Row) -> str:
    return f"{row.session}#{row.lap + 1}" if row.lap else row.session


def _salt(settings: RequestSettings, lap: int) -> str | None:
    return f"{settings.salt} lap {lap}" if lap else settings.salt


def _renderer(settings: RequestSettings, filler: Filler, api: str, model: str | None, lap: int) -> Renderer:
    template = settings.templates.get(template_key(api, model), Template())
    return Renderer(APIS[api], template, filler, _salt(settings, lap))


def _was_streamed(row: Row, options: Json) -> bool:
    if row.options is not None:
        return bool(options.get("stream"))
    return row.ttft_ns is not None or row.duration_ns is None or row.status not in (None, "ok")
