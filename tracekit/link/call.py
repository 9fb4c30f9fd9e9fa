"""One LLM call as a proxy or a log saw it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracekit.common.jsonio import Json
from tracekit.wire.apis import DEFAULT_API


@dataclass(kw_only=True, slots=True)
class Call:
    api: str = DEFAULT_API.name
    body: Json
    headers: Mapping[str, str] = field(default_factory=dict)  # only those that a replay must send too
    reply: Sequence[Any] = ()  # as `Reply.messages` gives them
    start_ns: int  # on any clock
    end_ns: int | None = None  # without it, the think times of its children are unknown
    status: str | None = "ok"
    ttft_ns: int | None = None
    input_tokens: int | None = None  # estimated where None
    output_tokens: int | None = None  # likewise, if there is a reply
    cached_tokens: int | None = None
    tokens_source: str = "server"
    response_id: str | None = None
    group: str | None = None
    session: str | None = None  # names the session, and keeps it apart from those of other names
    agent: str | None = None  # a sub-agent within that session
    parent_agent: str | None = None  # the agent or session that spawned it
    trace: str | None = None  # one piece of work, such as a W3C trace, which may be only a part of a session
    caller: str | None = None  # a user or a connection; it only chooses between identical conversations
    retry: bool = False  # an SDK says that this repeats an attempt
