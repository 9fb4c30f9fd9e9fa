"""An LLM call as raw HTTP, and the call that it amounts to."""

import hashlib
import re
from collections.abc import Iterable, Mapping

import msgspec

from tracekit.common.jsonio import loads
from tracekit.link.call import Call
from tracekit.link.replies import RecordedReply, decoded
from tracekit.trace.schema import FEATURE_HEADERS
from tracekit.wire.apis import APIS

_SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id", "x-litellm-session-id", "x-session-id")
_AGENT_HEADERS = ("x-claude-code-agent-id", "thread-id", "thread_id")
_PARENT_AGENT_HEADERS = ("x-claude-code-parent-agent-id", "x-codex-parent-thread-id")
# Narrower than the names whose values are hidden, since x-design-session-id does name a session.
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie|password|credential")
_TRACEPARENT = re.compile(r"\s*[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-")


class Capture(msgspec.Struct, gc=False):
    api: str
    start_ns: int
    headers: dict[str, str] = {}  # the request's, with names in lower case
    body: list[bytes] = []
    http_status: int | None = None  # None if no answer came
    reply_encoding: str = ""
    reply: list[bytes] = []
    reply_ns: list[int] = []  # when each of those came; empty if that is not known
    end_ns: int | None = None
    hung_up: bool = False
    connection: str = ""
    number: int = 0
    upload_end_ns: int | None = None
    reply_headers: dict[str, str] = {}
    server: str = ""  # such as http://10.0.0.2:8000
    unfinished: bool = False  # the recording ended first, and the call went on unseen
    query: str = ""  # never stored, and kept only so that a key in it can be hidden where the server echoes it


def to_call(capture: Capture, session_header: str | None = None, timed: RecordedReply | None = None) -> Call | None:
    """None for a request that only looks like an LLM call. Raises ValueError if its body cannot be read."""
    try:
        body = loads(b"".join(decoded(capture.body, capture.headers.get("content-encoding", ""))))
    except ValueError:
        raise ValueError("its body is not JSON, or is too deep or too large") from None
    return call_with_body(capture, body, session_header, timed)


def call_with_body(
    capture: Capture, body: object, session_header: str | None = None, timed: RecordedReply | None = None
) -> Call | None:
    """The same, where the body has been parsed."""
    api, headers = APIS[capture.api], capture.headers
    if not isinstance(body, dict) or not api.is_call(body):
        return None

    timed = timed or RecordedReply(capture)
    reader, first_ns = timed.reader, timed.first_token_ns if capture.reply_ns else None
    reply = reader.reply
    status: str | None
    if capture.http_status and 300 <= capture.http_status < 500:
        status = "rejected"
    elif reply.is_queued:
        status = None  # the server answers later, on a route that is not recorded
    elif not reader.fault():
        status = "ok"  # SDKs hang up as soon as they have read the end
    else:
        status = "cancelled" if capture.hung_up and not reply.error and (capture.http_status or 0) < 500 else "failed"
    has_reply = status == "ok" or reply.output_chars > 0
    output_tokens = reply.output_tokens
    if output_tokens is None and (has_reply or status == "cancelled"):
        output_tokens = reply.estimated_output_tokens()

    session = _session(headers, session_header) or api.session_of(body)
    agent, parent_agent = _first(headers, _AGENT_HEADERS), _first(headers, _PARENT_AGENT_HEADERS)
    if session and not _first(headers, [(session_header or "").lower()]) and (parent := _parent_session(headers)):
        session, agent, parent_agent = parent, session, parent  # the linker finds the topmost
    end_ns = timed.end_ns if status == "ok" and capture.reply_ns else capture.end_ns
    traceparent = _TRACEPARENT.match(headers.get("traceparent", ""))
    return Call(
        api=api.name,
        body=body,
        headers={name: headers[name] for name in FEATURE_HEADERS if name in headers},
        reply=reply.messages() if has_reply else (),
        start_ns=capture.start_ns,
        end_ns=None if reply.is_queued else end_ns,
        status=status,
        ttft_ns=None if first_ns is None else first_ns - capture.start_ns,
        input_tokens=reply.input_tokens,
        output_tokens=output_tokens,
        cached_tokens=reply.cached_tokens,
        tokens_source="estimate" if reply.output_tokens is None else "server",
        response_id=reply.response_id,
        session=session,
        agent=None if agent == session else agent,
        parent_agent=parent_agent,
        trace=headers.get("x-litellm-trace-id") or (traceparent[1] if traceparent else None),
        caller=api.caller_of(body) or capture.connection or None,
        retry=headers.get("x-stainless-retry-count", "0") not in ("0", ""),
    )


def _session(headers: Mapping[str, str], own_header: str | None) -> str | None:
    if own_header and (value := headers.get(own_header.lower())):
        if _SECRET_HEADER.search(own_header.lower()):
            return hashlib.sha256(value.encode(errors="replace")).hexdigest()[:8]
        return value
    vendors = [name for name in headers if name.startswith("x-") and name.endswith("-session-id")]
    own = [name for name in vendors if "parent" not in name and not _SECRET_HEADER.search(name)]
    return _first(headers, [*_SESSION_HEADERS, *own])


def _parent_session(headers: Mapping[str, str]) -> str | None:
    """opencode gives each sub-agent a session of its own, and names its lead's."""
    return _first(headers, [name for name in headers if name.endswith("-parent-session-id")])


def _first(headers: Mapping[str, str], names: Iterable[str]) -> str | None:
    return next(filter(None, map(headers.get, names)), None)
