"""What a run's columns mean: the times and counts of one reply, whether it was replayed or recorded."""

from collections.abc import Iterable, Sequence
from operator import sub
from typing import Any

from tracekit.wire.body import BodyReader
from tracekit.wire.reply import OUTPUT_KINDS, Chunk, Chunks

Columns = list[list[Any]]
"""A table's rows so far, as one list for each column."""

Fault = tuple[str, str]
"""An `error_kind` and a message."""

CANCELLED_KINDS = ("interrupted", "hung_up")
BROKEN_OFF_KINDS = ("cut_stream", "empty_reply", "bad_reply")  # faults for which the server gave no reason
_OUTPUT = frozenset(OUTPUT_KINDS)


def append_row(columns: Columns, row: Iterable[Any]) -> None:
    any(map(list.append, columns, row))  # a loop in C: `append` gives None, so it runs to the end


class TimedReply:
    __slots__ = (
        *("body", "chunk_columns", "fault", "http_status", "id", "replica", "seq"),
        *("end_ns", "first_answer_ns", "first_token_ns", "last_token_ns", "sent_ns", "upload_end_ns"),
        *("_first_in_doubt", "_last_by_choice", "_last_in_doubt", "longest_stall_ns", "merged_chunks"),
    )

    def __init__(self, request_id: int, chunk_columns: Columns) -> None:
        self.id = request_id
        self.chunk_columns = chunk_columns  # the log's
        self.body: BodyReader | None = None
        self.http_status: int | None = None
        self.replica: str | None = None
        self.fault: Fault | None = None
        self.seq = self.merged_chunks = self.longest_stall_ns = self.end_ns = 0
        self.sent_ns: int | None = None
        self.upload_end_ns: int | None = None
        self.first_token_ns: int | None = None
        self.first_answer_ns: int | None = None
        self.last_token_ns: int | None = None
        self._last_by_choice: dict[int, int] = {}
        self._first_in_doubt = self._last_in_doubt = False

    def take(self, chunk: Chunk, at_ns: int, read_ns: int, in_doubt: bool) -> None:
        """Log a chunk. Where `in_doubt`, it came at some time before `at_ns`."""
        kind, text, tokens, data, choice = chunk
        gap_ns = None
        if kind in _OUTPUT:
            if (before_ns := self._last_by_choice.get(choice)) is not None:
                gap_ns = at_ns - before_ns
                if gap_ns > self.longest_stall_ns:
                    self.longest_stall_ns = gap_ns
            if self.first_answer_ns is None:
                if self.first_token_ns is None:
                    self.first_token_ns, self._first_in_doubt = at_ns, in_doubt
                if kind != "reasoning":
                    self.first_answer_ns = at_ns
            self.last_token_ns = self._last_by_choice[choice] = at_ns
            self._last_in_doubt = in_doubt
            self.merged_chunks += in_doubt
        append_row(self.chunk_columns, (self.id, self.seq, at_ns, read_ns, gap_ns, kind, text, tokens, data))
        self.seq += 1

    def take_many(self, chunks: Chunks, ats_ns: Sequence[int], reads_ns: Sequence[int]) -> None:
        """A quicker `take` for chunks of plain output that follow other output."""
        kind, texts, tokens, payloads = chunks
        gaps_ns = list(map(sub, ats_ns, [self._last_by_choice[0], *ats_ns]))
        self.longest_stall_ns = max(self.longest_stall_ns, *gaps_ns)
        if self.first_answer_ns is None and kind != "reasoning":
            self.first_answer_ns = ats_ns[0]
        self.last_token_ns = self._last_by_choice[0] = ats_ns[-1]
        self._last_in_doubt = False
        size = len(texts)
        ids, seqs = [self.id] * size, range(self.seq, self.seq + size)
        columns: tuple[Iterable[Any], ...] = (
            ids,
            seqs,
            ats_ns,
            reads_ns,
            gaps_ns,
            [kind] * size,
            texts,
            tokens,
            payloads,
        )
        for column, values in zip(self.chunk_columns, columns, strict=True):
            column += values
        self.seq += size

    @property
    def status(self) -> str:
        return "ok" if self.fault is None else "cancelled" if self.fault[0] in CANCELLED_KINDS else "failed"

    @property
    def flagged(self) -> bool:
        return self._first_in_doubt or self._last_in_doubt

    @property
    def output_tokens(self) -> int | None:
        """The server's count, else an estimate from whatever output came."""
        if not self.body:
            return None
        reply = self.body.reply
        if reply.output_tokens is not None:
            return reply.output_tokens
        return reply.estimated_output_tokens() if reply.output_chars or self.fault is None else None

    def columns(self) -> dict[str, Any]:
        """Its part of a row of `requests`."""
        error_kind, error = self.fault or (None, None)
        columns = {
            "status": self.status,
            "error_kind": error_kind,
            "error": error,
            "replica": self.replica,
            "http_status": self.http_status,
            "sent_ns": self.sent_ns,
            "upload_end_ns": self.upload_end_ns,
            "first_token_ns": self.first_token_ns,
            "first_answer_ns": self.first_answer_ns,
            "last_token_ns": self.last_token_ns,
            "end_ns": self.end_ns,
            "merged_chunks": self.merged_chunks,
            "flagged": self.flagged,
        }
        if not self.body:
            return columns
        reply, output_tokens = self.body.reply, self.output_tokens
        counted = reply.output_tokens is not None
        return columns | {
            "response_id": reply.response_id,
            "finish_reason": reply.finish_reason,
            "longest_stall_ns": self.longest_stall_ns if reply.output_chunks > 1 else None,
            "input_tokens": reply.input_tokens,
            "output_tokens": output_tokens,
            "cached_tokens": reply.cached_tokens,
            "reasoning_tokens": reply.reasoning_tokens,
            "hidden_tokens": reply.hidden_tokens,
            "first_chunk_tokens": reply.first_chunk_tokens(output_tokens or 0),
            "choices": reply.choices,
            "tokens_source": "server" if counted else None if output_tokens is None else "estimate",
            "output_chunks": reply.output_chunks,
        }
