"""The APIs by name and by route."""

from tracekit.wire.api import Api
from tracekit.wire.chat import Chat
from tracekit.wire.completions import Completions
from tracekit.wire.generate import Generate
from tracekit.wire.messages import Messages
from tracekit.wire.responses import Responses

APIS: dict[str, Api] = {api.name: api for api in (Chat(), Completions(), Responses(), Messages(), Generate())}


def api_at(path: str) -> Api | None:
    """The API whose route ends this URL path, under any prefix."""
    return next((api for api in APIS.values() if path.rstrip("/").endswith(api.path.removeprefix("/v1"))), None)
