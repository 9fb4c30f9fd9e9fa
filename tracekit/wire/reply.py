"""What a reply said, gathered event by event. Each API fills in how its frames are read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import sub
from typing import Any

import orjson

from tracekit.common.jsonio import Json, dumps, loads, storable
from tracekit.wire.plain import PlainRun
from tracekit.wire.sse import COMMENT, STRAY

OUTPUT_KINDS = ("text", "reasoning", "tool")
CHARS_PER_TOKEN = 4

Output = tuple[str, str]
"""A frame's kind and the text that it carried."""
NOTHING: Output = ("empty", "")
DONE: Output = ("done", "")

Chunk = tuple[str, str, int | None, bytes, int]
"""An event's kind, text, token count if known, the payload to log, and whose choice it is."""

Chunks = tuple[str, list[str], Sequence[int | None], list[bytes]]
"""The same for a run of events of one kind, by column."""

_ODD_FRAME = (AttributeError, TypeError, LookupError, ValueError)


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)


def count(value: object) -> int | None:
    """A token count, if the server sent a sane one."""
    return value if type(value) is int and 0 <= value < 1 << 40 else None


def string(value: object) -> str:
    return value if type(value) is str else ""


class Reply:
    """Text, reasoning, refusal and tool calls are those of the first choice; token counts cover all choices."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.refusal: list[str] = []
        self.tool_calls: dict[object, ToolCall] = {}
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.reasoning_tokens: int | None = None
        self.response_id: str | None = None
        self.finish_reason: str | None = None
        self.error: Any = None
        self.done = False  # the stream's terminal event has come
        self.choice = 0  # whose output the latest frame carried
        self.choices = 1
        self.frames = 0
        self.output_chunks = 0
        self.output_chars = 0
        self._first_chunk_chars = 0
        self._first_chunk_tokens: int | None = None  # known only with running usage
        self._tokens_so_far = 0

    @staticmethod
    def read_plain(payloads: list[bytes]) -> PlainRun:
        """Raises ValueError unless every frame carries only output."""
        raise ValueError("this API has no plain frames")

    def read_frame(self, frame: Json) -> Output:
        raise NotImplementedError

    def read_whole(self, body: Json) -> None:
        self.read_frame(body)

    def messages(self) -> list[Any]:
        """The reply in the form in which a client sends it back as history."""
        raise NotImplementedError

    def event(self, name: str, data: bytes) -> Chunk:
        if name == COMMENT:
            return "comment", "", None, data, 0
        if data == b"[DONE]":
            self.done = True
            return "done", "", None, data, 0
        try:
            frame = orjson.loads(data)
        except ValueError:
            frame = _loads_leniently(data)
        if name == "error" or (type(frame) is dict and (frame.get("error") or frame.get("object") == "error")):
            return self._failed(frame, data)
        if type(frame) is not dict or name == STRAY:
            self.done |= data.strip() == b"[DONE]"
            return "done" if self.done else "other", "", None, data, 0
        try:
            kind, text = self.read_frame(frame)
        except _ODD_FRAME:
            return "other", "", None, data, 0
        self.frames += 1
        if kind in OUTPUT_KINDS:
            if not self.output_chunks:
                self._first_chunk_chars, self._first_chunk_tokens = len(text), self.output_tokens or None
            self.output_chunks += 1
            self.output_chars += len(text)
        if self._first_chunk_tokens is None or self.choices > 1 or self.output_tokens is None:
            return kind, text, None, data, self.choice
        tokens, self._tokens_so_far = self.output_tokens - self._tokens_so_far, self.output_tokens
        return kind, text, tokens if tokens > 0 else None, data, 0

    def plain_events(self, payloads: list[bytes]) -> Chunks | None:
        """What `event` would make of each, if all are more output of one kind. Otherwise None, and nothing is taken."""
        try:
            kind, texts, totals = self.read_plain(payloads)
        except (ValueError, RecursionError):
            return None
        is_counted = self._first_chunk_tokens is not None
        if not (all(texts) and self.output_chunks and self.choices == 1 and len(totals) == is_counted * len(texts)):
            return None
        joined = "".join(texts)  # a string for each token would take ten times the memory
        (self.text if kind == "text" else self.reasoning).append(joined)
        self.frames += len(texts)
        self.output_chunks += len(texts)
        self.output_chars += len(joined)
        if not totals:
            return kind, texts, [None] * len(texts), payloads
        tokens = [step if step > 0 else None for step in map(sub, totals, [self._tokens_so_far, *totals])]
        self.output_tokens = self._tokens_so_far = totals[-1]
        return kind, texts, tokens, payloads

    def whole(self, data: bytes) -> None:
        """Read a reply that was not streamed."""
        body = _loads_leniently(data)
        if type(body) is not dict:
            return
        if body.get("error") or body.get("object") == "error":
            self._failed(body, data)
            return
        try:
            self.read_whole(body)
        except _ODD_FRAME:
            return
        self.frames += 1
        self.output_chars = len(self.all_output())

    def _failed(self, frame: Any, data: bytes) -> Chunk:
        found = (frame.get("error") or frame) if type(frame) is dict else data.decode(errors="replace")
        self.error = self.error or found or "error"
        with suppress(*_ODD_FRAME):
            self.read_frame(frame)  # an error frame can hold the usage too
        return "error", "", None, data, 0

    def set_usage(self, prompt: object, output: object, cached: object = None, reasoning: object = None) -> None:
        """Streamed usage is cumulative, so the last value wins. All zeros is a placeholder, not a count."""
        if not (prompt or output):
            return
        if count(prompt):
            self.input_tokens = count(prompt)
        if count(output) is not None:
            self.output_tokens = count(output)
        if count(cached) is not None:
            self.cached_tokens = count(cached)
        if count(reasoning) is not None:
            self.reasoning_tokens = count(reasoning)

    def all_output(self) -> str:
        calls = [call.name + "".join(call.arguments) for call in self.tool_calls.values()]
        return "".join([*self.reasoning, *self.text, *self.refusal, *calls])

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def fault(self) -> tuple[str, str] | None:
        """Why a 2xx reply that has ended is no success: an `error_kind` and a message."""
        if self.error is not None:
            return "error_frame", error_message(self.error)
        if self.finish_reason in ("abort", "error", "failed", "cancelled"):
            return "aborted", f"the server ended the reply with {self.finish_reason!r}"
        if self.finished:
            return None
        if self.frames:
            return "cut_stream", "the reply ended without a finish reason"
        return "empty_reply", "the reply held no frame of this API"

    def estimated_output_tokens(self) -> int:
        """For a server that gives no usage. A chunk is at least one token, and a long one is surely more."""
        by_length = -(-self.output_chars // CHARS_PER_TOKEN)
        return self.output_chunks if by_length < 2 * self.output_chunks else by_length

    @property
    def hidden_tokens(self) -> int:
        """Reasoning that was counted in the usage and never sent."""
        counted = self.reasoning_tokens or 0
        # Some servers count reasoning beside the output, and then none of the output is hidden.
        return 0 if self.reasoning or counted > (self.output_tokens or 0) else counted

    def first_chunk_tokens(self, output_tokens: int) -> int | None:
        if not self.output_chunks:
            return None
        sent = max(output_tokens - self.hidden_tokens, 1)
        if self.output_chunks == 1:
            return sent
        if self._first_chunk_tokens is not None:
            return max(self._first_chunk_tokens - self.hidden_tokens, 1)
        if sent <= 1.25 * self.output_chunks:
            return 1
        return max(round(sent * self._first_chunk_chars / max(self.output_chars, 1)), 1)


def error_message(error: Any) -> str:
    """The words of an error, whichever way the server nests them."""
    while isinstance(error, dict) and (inner := error.get("message") or error.get("error") or error.get("detail")):
        error = inner
    return error if isinstance(error, str) else dumps(error).decode()


def _loads_leniently(data: bytes) -> Any:
    try:
        return _storable_strings(loads(data))
    except (ValueError, RecursionError):
        return None


def _storable_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _storable_strings(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_storable_strings(inner) for inner in value]
    return storable(value) if isinstance(value, str) else value
