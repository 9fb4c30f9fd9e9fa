"""Turns a task into the bytes of an HTTP request."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from tracekit import __version__
from tracekit.common.jsonio import Json, dumps, loads
from tracekit.content.filler import Filler
from tracekit.content.render import (
    ONLY_WHEN_ASKED,
    BlockRenderer,
    Link,
    LiveReply,
    Salts,
    Template,
    TextRenderer,
    first_links,
)
from tracekit.replayer.plan import Endpoint, Lap, RequestSettings, Row, body_kind, template_key
from tracekit.replayer.worker.batches import batch_body
from tracekit.replayer.worker.lengths import set_length
from tracekit.replayer.worker.schedule import Task
from tracekit.trace.schema import FEATURE_HEADERS
from tracekit.wire.apis import APIS
from tracekit.wire.apis.base import Api, Encoded
from tracekit.wire.apis.batches import BatchApi
from tracekit.wire.cache_keys import make_keys_own, set_cache_salt
from tracekit.wire.effects import remove_side_effects
from tracekit.wire.reply import Reply
from tracekit.wire.values import mapping, string

_LAP = Lap()
BodyParts = tuple[list[Encoded], bytes | None, Json]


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
    hides_cache: bool = False  # the server says 0 cached tokens here, whatever its cache did
    batch_size: int | None = None  # the texts to embed or rank
    has_own_servers: bool = False  # its model has, so the router has no say
    is_needed: bool = True  # a later turn may build on its reply, or wait to hear whether it failed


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
    def __init__(
        self, settings: RequestSettings, endpoints: list[Endpoint], lap: Lap = _LAP, left_out: set[str] | None = None
    ) -> None:
        self.left_out = set[str]() if left_out is None else left_out  # what recorded bodies held that was not sent
        self._filler = Filler.of(settings.corpus)
        self._groups: dict[str, tuple[int, RequestBuilder]] = {}  # by kind: its first endpoint, and its own builder
        for group in settings.groups:
            own = endpoints[group.first : group.first + group.servers]
            builder = RequestBuilder(group.over(settings), own, lap, self.left_out)
            self._groups |= dict.fromkeys(group.kinds, (group.first, builder))
        endpoints = endpoints[: settings.main_servers]
        self._settings, self._endpoints, self._lap = settings, endpoints, lap
        self._block_renderer = lru_cache(maxsize=1024)(partial(_block_renderer, settings, self._filler))
        self._text_renderer = lru_cache(maxsize=1024)(partial(_text_renderer, settings, self.left_out))
        self._heads = [
            {api: _head(endpoint, settings.paths.get(api.name, api.path), "POST") for api in APIS.values()}
            for endpoint in endpoints
        ]

    def request(self, task: Task) -> Request:
        row, settings = task.row, self._settings
        if group := self._group_of(row):
            request = group[1].request(task)
            request.endpoint, request.has_own_servers = group[0] + request.endpoint, True
            return request
        api, model = APIS[row.api], self.model_of(row)
        if isinstance(api, BatchApi):
            body, size = batch_body(api, task, settings, self._filler, _salts(settings, row.lap).lap)
            endpoint = self.endpoint_of(row)
            head = _ended(self._head_for(row, endpoint, {}), body)
            return Request(api, endpoint, head, body, self.id_of(row), model, batch_size=size)
        if row.options is None:
            renderer = self._block_renderer(row.api, model, row.lap)
            link = _render(task, renderer)
            messages, tools, options = renderer.messages(link), None, Json()
            stream = settings.always_stream or _seems_streamed(row)
            api.stop_storing(options, settings.profile, chains=settings.stores_responses)
        else:
            link, stream, (messages, tools, options) = self._recorded(task, loads(row.options))
        if model is not None:
            api.set_model(options, model)
        has_tools = tools is not None or bool(link and link.offers_tools)
        asked = set_length(api, options, row, settings, settings.context_tokens.get(model or ""), has_tools=has_tools)
        api.set_stream(options, stream, settings.profile)
        salt = link.salt if link else _salts(settings, row.lap).lap
        if salt is not None and api.name in settings.profile.cache_salt:
            set_cache_salt(options, salt)
        for name, extra in settings.extra_body.items():
            both_nested = isinstance(extra, dict) and isinstance(options.get(name), dict)
            options[name] = options[name] | extra if both_nested else extra

        body = api.join(messages, tools, options)
        endpoint = self.endpoint_of(row)
        head = _ended(self._head_for(row, endpoint, api.headers(options)), body)
        request = Request(api, endpoint, head, body, self.id_of(row), model, asked)
        request.hides_cache = api.name in settings.profile.false_cached_zero
        request.is_needed = task.family.unended > 1 or row.status == "cancelled"
        if row.status == "cancelled":
            request.asked_tokens, request.hang_up_tokens = None, row.output_tokens or None
            request.hang_up_ns = None if row.output_tokens else row.duration_ns
        return request

    def readdress(self, request: Request, endpoint: int) -> None:
        """Moves a rendered request to another endpoint."""
        own_lines = request.head[len(self._heads[request.endpoint][request.api]) :]
        request.head, request.endpoint = self._heads[endpoint][request.api] + own_lines, endpoint

    def model_of(self, row: Row) -> str | None:
        group = self._group_of(row)
        return group[1].model_of(row) if group else self._settings.models.get(row.model or "")

    def endpoint_of(self, row: Row) -> int:
        """Where its session goes, unless a router says otherwise."""
        group = self._group_of(row)
        return group[0] + group[1].endpoint_of(row) if group else row.family % len(self._endpoints)

    def _group_of(self, row: Row) -> "tuple[int, RequestBuilder] | None":
        return self._groups.get(template_key(row.recorded_api or row.api, row.model)) if self._groups else None

    def id_of(self, row: Row) -> int:
        return row.id + row.lap * self._lap.ids

    def keep_reply(self, task: Task, reply: Reply, output_tokens: int) -> None:
        """Keep what later turns need of a reply that was ok."""
        if not self._settings.live_history or task.row.family_size == 1:
            return
        text = "".join(reply.text)
        tokens = (output_tokens - (reply.hidden_tokens or 0)) // reply.choices
        as_long_as_recorded = tokens == task.row.output_tokens and not reply.tool_calls
        if reply.reasoning or reply.tool_calls or reply.refusal:
            tokens = round(tokens * len(text) / max(len(reply.all_output()), 1))
        task.live_reply = LiveReply(text, tokens, as_long_as_recorded, "".join(reply.reasoning), reply.signed)
        task.response_id = reply.response_id

    def _recorded(self, task: Task, options: Json) -> tuple[Link | None, bool, BodyParts]:
        """The last message, whether to stream, and the body's parts, for a row with text."""
        row, settings = task.row, self._settings
        source, renderer = APIS[row.recorded_api or row.api], self._text_renderer(row.recorded_api, row.api, row.lap)
        link = _render(task, renderer)
        stream = settings.always_stream or bool(options.get("stream"))
        if settings.unstreamed:
            stream &= body_kind(source.name, options, has_tools=row.tools is not None) not in settings.unstreamed
        chains = settings.stores_responses and row.family_size > 1 and row.recorded_api is None
        continues_stored = source.previous_reply(options) is not None
        source.continue_from(options, None)
        tools = self._without_side_effects(source, options, row.tools, chains=chains)
        if row.lap > 0:
            make_keys_own(options, f"lap {row.lap}")
        messages, salted_tools, options = renderer.parts(link, tools, options)
        if continues_stored and chains:
            messages = _after_stored_reply(task, source, messages, options)
        return link, stream, (messages, salted_tools, options)

    def _without_side_effects(self, api: Api, options: Json, tools: str | None, *, chains: bool) -> str | None:
        listed, profile = _parsed(tools), self._settings.profile
        _, stores = remove_side_effects(api, options, None, profile, allow_hosted=True, chains=chains)
        self.left_out.update(f"the field {name}" for name in stores)
        if self._settings.hosted_tools:
            return tools
        left, hosted = remove_side_effects(api, options, listed, profile, chains=chains)
        self.left_out.update(name + ONLY_WHEN_ASKED for name in hosted)
        return tools if left is listed else left and dumps(left).decode()

    def _head_for(self, row: Row, endpoint: int, needed: dict[str, str]) -> bytes:
        """`needed` are the headers that the body calls for. The user's own win over all others."""
        settings, given = self._settings, self._endpoints[endpoint].headers
        headers = needed | (_recorded_headers(row.headers) if row.headers and row.recorded_api is None else {})
        headers["x-request-id"] = f"{settings.request_id_prefix}-{self.id_of(row)}"
        lines = [f"{name.title()}: {value}\r\n" for name, value in headers.items() if name not in given]
        if settings.session_header:
            lines.append(f"{settings.session_header}: {quote(session_of(row), safe='/:#@=+,')}\r\n")
        return self._heads[endpoint][APIS[row.api]] + "".join(lines).encode()


def session_of(row: Row) -> str:
    return f"{row.session}#{row.lap + 1}" if row.lap > 0 else row.session


def _render(task: Task, renderer: BlockRenderer | TextRenderer) -> Link | None:
    """The task's conversation, built on those of its bases."""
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
    return task.link


def _after_stored_reply(task: Task, api: Api, messages: list[Encoded], options: Json) -> list[Encoded]:
    """Point at the new parent reply, which the server keeps. Without one, the whole history goes."""
    added = task.row.added
    last_echo = max((at for at, message in enumerate(added) if message.reply_to is not None), default=None)
    parent = None if last_echo is None else task.family.tasks.get(added[last_echo].reply_to or 0)
    if last_echo is None or not (parent and parent.response_id):
        return messages
    api.continue_from(options, parent.response_id)
    resent = [message for message in messages[:1] if api.is_resent(message[0])]
    return resent + messages[len(messages) - len(added) + last_echo + 1 :]


def _salts(settings: RequestSettings, lap: int) -> Salts:
    return Salts(settings.salt, f"{settings.salt} lap {lap}" if lap else settings.salt, settings.warm)


def _block_renderer(settings: RequestSettings, filler: Filler, api: str, model: str | None, lap: int) -> BlockRenderer:
    template = settings.templates.get(template_key(api, model), Template())
    return BlockRenderer(APIS[api], template, filler, _salts(settings, lap))


def _text_renderer(
    settings: RequestSettings, left_out: set[str], recorded_api: str | None, api: str, lap: int
) -> TextRenderer:
    source, target, salts = APIS[recorded_api or api], APIS[api], _salts(settings, lap)
    return TextRenderer(source, target, settings.profile, salts, left_out, hosted_tools=settings.hosted_tools)


@lru_cache(maxsize=64)
def _parsed(tools: str | None) -> Any:
    """An agent sends the same tools with every request."""
    return None if tools is None else loads(tools)


@lru_cache(maxsize=64)
def _recorded_headers(json: str) -> dict[str, str]:
    """A trace may be a stranger's, so only the headers that choose an API's features are taken from it."""
    try:
        recorded = mapping(loads(json))
    except ValueError:
        return {}
    values = {name: string(recorded.get(name)) for name in FEATURE_HEADERS}
    return {name: value for name, value in values.items() if value and value.isascii() and value.isprintable()}


def _seems_streamed(row: Row) -> bool:
    """A row without text was not streamed if it ended well and has a duration, but no first token."""
    return row.ttft_ns is not None or row.duration_ns is None or row.status not in (None, "ok")
