"""The APIs by name and by route."""

from tracekit.wire.apis.base import Api
from tracekit.wire.apis.chat import Chat
from tracekit.wire.apis.completions import Completions
from tracekit.wire.apis.generate import Generate
from tracekit.wire.apis.messages import Messages
from tracekit.wire.apis.responses import Responses

APIS: dict[str, Api] = {api.name: api for api in (Chat(), Completions(), Responses(), Messages(), Generate())}


def api_at(path: str) -> Api | None:
    """The API whose route ends this URL path, under any prefix."""
    return next((api for api in APIS.values() if path.rstrip("/").endswith(api.path.removeprefix("/v1"))), None)
