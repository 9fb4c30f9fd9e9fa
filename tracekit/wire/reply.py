"""What a reply said, gathered event by event. Each API fills in how its frames are read."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import sub
from typing import Any

import orjson

from tracekit.common.jsonio import Json, dumps, loads, storable
from tracekit.wire.plain import PlainRun
from tracekit.wire.sse import COMMENT, STRAY
from tracekit.wire.tokens import StatedUsage, TokenCounts
from tracekit.wire.values import count as count
from tracekit.wire.values import string as string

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

_FAILED = re.compile("abort|error|fail|cancel|timeout|timed_out|insufficient")
_PROPER_ENDINGS = (
    *("stop", "length", "tool_calls", "function_call", "content_filter", "repetition", "eos", "eos_token"),
    *("end_turn", "max_tokens", "stop_sequence", "tool_use", "pause_turn", "refusal", "compaction", "model_length"),
    *("model_context_window_exceeded", "completed", "incomplete", "max_output_tokens"),
)
# Text has about 4 bytes to a token, and figures and code about 2. Reasoning with fewer was not sent in full.
_LEAST_BYTES_PER_TOKEN = 2
_TOKENS_PER_CHUNK = 1.25  # up to this, each chunk was one token, and the rest are tokens that have no text


@dataclass(slots=True)
class StreamedCall:
    """A tool call, as its pieces arrive."""

    id: str
    name: str
    arguments: list[str] = field(default_factory=list)
    is_free_text: bool = False  # its arguments are not meant to be JSON


class Reply:
    """Text, reasoning, refusal and tool calls are those of the first choice; token counts cover all choices."""

    ends_with_done = True  # its stream's last event is [DONE], and not one in JSON

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.refusal: list[str] = []
        self.tool_calls: dict[object, StreamedCall] = {}
        self.signed: list[Json] = []  # signed or encrypted reasoning, as the API takes it back
        self.reasoning_is_summary = False
        self.response_id: str | None = None
        self.finish_reason: str | None = None
        self.error: Any = None
        self.done = False  # the stream's terminal event has come
        self.choice = 0  # whose output the latest frame carried
        self.choices = 1
        self.frames = 0
        self.output_chunks = 0
        self.output_chars = 0
        self.broken_events = 0
        self._usage = StatedUsage()
        self._counts = TokenCounts()
        self._output_tokens: int | None = None  # running usage moves only this, which is quicker
        self._usage_is_running = False  # the latest count came beside output, and was not the first to
        self._reasoning_chunks = 0
        self._first_chunk_chars = 0
        self._first_answer_chars = 0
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
            # Half of a frame has lost output, unlike a ping that is only a word.
            self.broken_events += not self.finished and (data[:1] == b"{" or data[-1:] == b"}")
            return "done" if self.done else "other", "", None, data, 0
        try:
            kind, text = self.read_frame(frame)
        except _ODD_FRAME:
            return "other", "", None, data, 0
        self.frames += 1
        if kind in OUTPUT_KINDS:
            if self.output_chunks == self._reasoning_chunks:
                self._take_early_output(kind, text)
            self.output_chunks += 1
            self.output_chars += len(text)
        if self._first_chunk_tokens is None or self.choices > 1 or self._output_tokens is None:
            return kind, text, None, data, self.choice
        tokens, self._tokens_so_far = self._output_tokens - self._tokens_so_far, self._output_tokens
        return kind, text, tokens if tokens > 0 else None, data, 0

    def _take_early_output(self, kind: str, text: str) -> None:
        """Takes each chunk up to the first that is not reasoning."""
        if not self.output_chunks:
            self._first_chunk_chars, self._first_chunk_tokens = len(text), self._output_tokens or None
        if kind == "reasoning":
            self._reasoning_chunks += 1
        else:
            self._first_answer_chars = len(text)

    def plain_events(self, payloads: list[bytes]) -> Chunks | None:
        """What `event` would make of each, if all are more output of one kind. Otherwise None, and nothing is taken."""
        try:
            kind, texts, totals = self.read_plain(payloads)
        except (ValueError, RecursionError):
            return None
        is_counted = self._first_chunk_tokens is not None
        if not (all(texts) and self.output_chunks and self.choices == 1 and len(totals) == is_counted * len(texts)):
            return None
        if self.output_chunks == self._reasoning_chunks:
            self._take_early_output(kind, texts[0])
            self._reasoning_chunks += (len(texts) - 1) * (kind == "reasoning")
        joined = "".join(texts)  # a string for each token would take ten times the memory
        (self.text if kind == "text" else self.reasoning).append(joined)
        self.frames += len(texts)
        self.output_chunks += len(texts)
        self.output_chars += len(joined)
        if not totals:
            return kind, texts, [None] * len(texts), payloads
        tokens = [step if step > 0 else None for step in map(sub, totals, [self._tokens_so_far, *totals])]
        self._tokens_so_far = totals[-1]
        self.take_running_count(totals[-1])
        return kind, texts, tokens, payloads

    def whole(self, data: bytes) -> bytes:
        """Read a reply that was not streamed. Returns the payload to log."""
        body = _loads_leniently(data)
        if type(body) is dict and (body.get("error") or body.get("object") == "error"):
            self._failed(body, data)
        elif type(body) is dict:
            with suppress(*_ODD_FRAME):
                self.read_whole(body)
                self.frames += 1
                self.done = True
                self.output_chars = len(self.all_output())
        return data

    def _failed(self, frame: Any, data: bytes) -> Chunk:
        found = (frame.get("error") or frame) if type(frame) is dict else data.decode(errors="replace")
        self.error = self.error or found or "error"
        with suppress(*_ODD_FRAME):
            self.read_frame(frame)  # an error frame can hold the usage too
        return "error", "", None, data, 0

    def take_usage(self, usage: object) -> None:
        self._usage.add(usage)
        self._counts = self._usage.counts()
        self._output_tokens = max(self._counts.output or 0, self._output_tokens or 0) or self._counts.output
        self._usage_is_running = False

    def take_running_count(self, output_tokens: int | None) -> None:
        """A quicker `take_usage` for a frame in mid-stream, where only the output has grown."""
        self._output_tokens = output_tokens or self._output_tokens
        self._usage_is_running = True

    @property
    def input_tokens(self) -> int | None:
        return self._counts.input

    @property
    def output_tokens(self) -> int | None:
        """Reasoning included. A count of 0 after visible output is no count."""
        return (self._output_tokens or None) if self.output_chars else self._output_tokens

    @property
    def cached_tokens(self) -> int | None:
        return self._counts.cached

    @property
    def reasoning_tokens(self) -> int | None:
        return self._counts.reasoning

    def all_output(self) -> str:
        calls = [call.name + "".join(call.arguments) for call in self.tool_calls.values()]
        return "".join([*self.reasoning, *self.text, *self.refusal, *calls])

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def is_queued(self) -> bool:
        """The server has only taken the request, and the caller will fetch the reply later."""
        return False

    def fault(self) -> tuple[str, str] | None:
        """Why a 2xx reply that has ended is no success: an `error_kind` and a message."""
        if self.error is not None:
            return "error_frame", error_message(self.error)
        reason = (self.finish_reason or "").lower()
        if _FAILED.search(reason) or (reason and reason not in _PROPER_ENDINGS and not self.output_chars):
            return "aborted", f"the server ended the reply with {self.finish_reason!r}"
        if self.is_queued:
            return "queued", "the server took the request to answer in the background"
        # Some servers give no finish reason. A last count shows that their stream was not merely cut and closed.
        if self.finished or (self.done and self.output_chars and self.output_tokens and not self._usage_is_running):
            lost = self.broken_events
            return ("broken_event", "an event of the stream is not JSON, so its output is lost") if lost else None
        if self.frames:
            return "cut_stream", "the reply ended without a finish reason"
        return "empty_reply", "the reply held no frame of this API"

    def estimated_output_tokens(self) -> int:
        """For a server that gives no usage. A chunk is at least one token, and a long one is surely more."""
        by_length = -(-self.output_chars // CHARS_PER_TOKEN)
        return self.output_chunks if by_length < 2 * self.output_chunks else by_length

    @property
    def hidden_tokens(self) -> int | None:
        """Reasoning that was counted in the output and not sent, or sent only as a summary. None if that is unknown."""
        counted = self.reasoning_tokens
        if counted:
            sent_in_full = not self.reasoning_is_summary and self._could_be(counted, self.reasoning)
            return 0 if sent_in_full else counted
        is_signed_only = bool(self.signed) and not self._could_be(self.output_tokens or 0, [self.all_output()])
        return None if is_signed_only or (self.reasoning_is_summary and counted is None) else 0

    def _could_be(self, tokens: int, texts: list[str]) -> bool:
        """Whether text that was sent is long enough to be so many tokens."""
        size = len("".join(texts).encode(errors="replace"))
        return size >= tokens * _LEAST_BYTES_PER_TOKEN or 0 < tokens <= self._reasoning_chunks * _TOKENS_PER_CHUNK

    def first_chunk_tokens(self, output_tokens: int) -> int | None:
        """The tokens in the first chunk, or with `hidden_tokens` in the first chunk of the answer. None if unknown."""
        hidden, chunks, chars, first_chars = self.hidden_tokens, self.output_chunks, self.output_chars, 0
        if hidden:
            chunks, chars = chunks - self._reasoning_chunks, chars - sum(map(len, self.reasoning))
            first_chars = self._first_answer_chars
        if hidden is None or not chunks:
            return None
        sent = max(output_tokens - hidden, 1)
        if chunks == 1:
            return sent
        if self._first_chunk_tokens is not None and not (hidden and self._reasoning_chunks):
            return max(self._first_chunk_tokens - hidden, 1)
        if sent <= _TOKENS_PER_CHUNK * chunks:
            return 1
        return max(round(sent * (first_chars or self._first_chunk_chars) / max(chars, 1)), 1)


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
