"""What each request asked of its reply, and what the recorded reply did, as the trace has them."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import polars as pl

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.trace.read import Trace
from tracekit.wire.apis import APIS, DEFAULT_API
from tracekit.wire.conversation import Tool, ToolCall
from tracekit.wire.values import mapping

Schemas = dict[str, bytes | None]
"""Each offered tool's schema as JSON, by name."""

_ANY_OBJECT = b'{"type":"object"}'


@dataclass(frozen=True)
class Expected:
    tools: Schemas = field(default_factory=dict)
    output_schema: bytes | None = None
    own_limit: int | None = None  # the caller's limit on output
    recorded_calls: list[str] | None = None  # the tools that the recorded reply called. None without one


class Expectations:
    def __init__(self, trace: Trace, extra_body: Json) -> None:
        self._trace, self._extra_body = trace, extra_body

    def of(self, ids: pl.Series) -> dict[int, Expected]:
        """For those ids of the trace."""
        rows = self._trace.columns("id", "api", "session", "tools", "options", "reply")
        with self._trace.reading():
            wanted = rows.filter(pl.col("id").is_in(ids.implode())).collect(engine="streaming")
        return {row[0]: self._expected(*row[1:]) for row in wanted.iter_rows()}

    def _expected(
        self, api_name: str | None, session: str | None, tools: str | None, options: str | None, reply: str | None
    ) -> Expected:
        api = APIS[api_name or DEFAULT_API.name]
        fields = mapping(loads(options or "{}")) | self._extra_body
        listed = dumps(fields["tools"]).decode() if "tools" in fields else tools
        offered = _listed_tools(api.name, listed)
        if among_messages := self._offers.get(session):
            offered = among_messages | offered
        wanted = api.output_format(fields)
        schema = None if wanted is None else _ANY_OBJECT if wanted.schema is None else dumps(wanted.schema)
        calls = None
        if reply is not None:
            parts = (part for message in loads(reply) for part in api.read(message).parts)
            calls = [part.name for part in parts if isinstance(part, ToolCall)]
        return Expected(offered, schema, api.own_length(fields), calls)

    @cached_property
    def _offers(self) -> dict[str | None, Schemas]:
        """The tools that each session offers among its messages, as Codex does."""
        rows = self._trace.columns("session", "api", "added").explode("added")
        api = pl.col("api").fill_null(DEFAULT_API.name)
        messages = rows.select("session", api, pl.col("added").struct.field("json"))
        with self._trace.reading():
            likely = messages.filter(pl.col("json").str.contains('"tools"', literal=True)).collect(engine="streaming")
        offers: dict[str | None, Schemas] = {}
        for session, api, message in likely.iter_rows():
            offers.setdefault(session, {}).update(_schemas(APIS[api].offered_tools([loads(message)], None)))
        return offers


@lru_cache(maxsize=256)
def _listed_tools(api: str, tools: str | None) -> Schemas:
    """An agent sends the same tools with every request."""
    listed: Any = tools and loads(tools)
    return _schemas(APIS[api].offered_tools([], listed))


def _schemas(tools: list[Tool]) -> Schemas:
    return {tool.name: dumps(tool.parameters) if tool.parameters else None for tool in tools}
