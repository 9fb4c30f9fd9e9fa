"""The APIs by name, by route and by the look of a body."""

from tracekit.common.jsonio import Json
from tracekit.wire.apis.base import Api
from tracekit.wire.apis.batches import Embeddings, Rerank
from tracekit.wire.apis.chat import Chat
from tracekit.wire.apis.completions import Completions
from tracekit.wire.apis.generate import Generate
from tracekit.wire.apis.messages import Messages
from tracekit.wire.apis.responses import Responses

APIS: dict[str, Api] = {
    api.name: api for api in (Chat(), Completions(), Responses(), Messages(), Generate(), Embeddings(), Rerank())
}
DEFAULT_API = APIS["chat"]
GENERATING_APIS = [name for name, api in APIS.items() if api.generates]
BATCH_APIS = [name for name, api in APIS.items() if not api.generates]


def route_at(path: str) -> tuple[Api, str] | None:
    """The API whose route ends this URL path, under any prefix, and that route."""
    routes = ((api, route) for api in APIS.values() for route in (api.path, *api.other_paths))
    return next(((api, route) for api, route in routes if path.rstrip("/").endswith(route.removeprefix("/v1"))), None)


def api_at(path: str) -> Api | None:
    found = route_at(path)
    return found[0] if found else None


def api_like(body: Json) -> Api | None:
    """The API that a body is most like, for a log that does not say where it went."""
    best = max(APIS.values(), key=lambda api: api.likeness(body))
    return best if best.likeness(body) else None


def stand_ins(api: Api) -> list[Api]:
    """The APIs to try, in order, on a server that lacks this one. A conversation never goes as a bare prompt."""
    alike = [other for other in APIS.values() if other is not api and api.generates and other.generates]
    others = [other for other in alike if other.has_roles or not api.has_roles]
    return sorted(others, key=lambda other: other.has_roles != api.has_roles)
