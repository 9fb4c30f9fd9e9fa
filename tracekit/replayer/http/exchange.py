"""One request and its reply: what was seen, and when."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from operator import sub
from typing import Any

from tracekit.common.units import MS
from tracekit.replayer.plan import Deadlines
from tracekit.replayer.worker.log import Columns, append_row
from tracekit.replayer.worker.requests import Request
from tracekit.replayer.worker.schedule import NEVER
from tracekit.wire.body import BodyReader
from tracekit.wire.reply import OUTPUT_KINDS, Chunk, Chunks

Fault = tuple[str, str]
"""An `error_kind` and a message."""

CANCELLED_KINDS = ("interrupted", "hung_up")
HUNG_UP: Fault = ("hung_up", "hung up where the recorded caller did")
_BLIND_NS = MS  # bytes that may have lain unseen for longer than this have a time in doubt
_OUTPUT = frozenset(OUTPUT_KINDS)


class Exchange:
    __slots__ = (
        *("body", "chunk_columns", "fault", "http_status", "replica", "request", "seq"),
        *("begun_ns", "end_ns", "first_answer_ns", "first_token_ns", "last_token_ns", "sent_ns", "upload_end_ns"),
        *("_first_in_doubt", "_last_by_choice", "_last_in_doubt", "held_up_ns", "longest_stall_ns", "merged_chunks"),
    )

    def __init__(self, request: Request, chunk_columns: Columns) -> None:
        self.request = request
        self.chunk_columns = chunk_columns  # the log's
        self.body: BodyReader | None = None
        self.http_status: int | None = None
        self.replica: str | None = None
        self.fault: Fault | None = None
        self.seq = self.merged_chunks = self.longest_stall_ns = self.begun_ns = self.end_ns = 0
        self.held_up_ns = 0  # how long a full socket, left unattended, may have kept the server waiting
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
        append_row(self.chunk_columns, (self.request.id, self.seq, at_ns, read_ns, gap_ns, kind, text, tokens, data))
        self.seq += 1

    def take_plain(
        self,
        chunks: Chunks,
        counts: list[int],
        ats_ns: Sequence[int],
        reads_ns: Sequence[int],
        blinds_ns: Sequence[int],
    ) -> None:
        """`take_read` for several stamped reads of plain output, each of which held so many of the chunks."""
        kind, texts, tokens, payloads = chunks
        if counts.count(1) != len(counts):
            self.merged_chunks += sum(
                max(count - 1, 0) for count, ns in zip(counts, blinds_ns, strict=True) if ns > _BLIND_NS
            )
            ats_ns, reads_ns = (list(chain.from_iterable(map(repeat, times, counts))) for times in (ats_ns, reads_ns))
        gaps_ns = list(map(sub, ats_ns, [self._last_by_choice[0], *ats_ns]))
        self.longest_stall_ns = max(self.longest_stall_ns, *gaps_ns)
        if self.first_answer_ns is None and kind != "reasoning":
            self.first_answer_ns = ats_ns[0]
        self.last_token_ns = self._last_by_choice[0] = ats_ns[-1]
        self._last_in_doubt = False
        size = len(texts)
        ids, seqs = [self.request.id] * size, range(self.seq, self.seq + size)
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

    def take_read(self, chunks: list[Chunk], at_ns: int, read_ns: int, blind_ns: int, *, stamped: bool) -> None:
        """Log the chunks of one read. All but the last of a stamped one can have come up to `blind_ns` earlier."""
        if blind_ns <= _BLIND_NS:
            for chunk in chunks:
                self.take(chunk, at_ns, read_ns, False)
            return
        # Servers write a last token and its ending microseconds apart, and 2% of the decode time moves TPOT by 2%.
        before_ending_ns = max(5 * _BLIND_NS, (at_ns - (self.first_token_ns or at_ns)) // 50)
        outputs_left = sum(chunk[0] in _OUTPUT for chunk in chunks)
        for chunk in chunks:
            outputs_left -= chunk[0] in _OUTPUT
            allowed_ns = _BLIND_NS if outputs_left or not stamped else before_ending_ns
            self.take(chunk, at_ns, read_ns, blind_ns > allowed_ns and not (stamped and chunk is chunks[-1]))

    def end(self, at_ns: int, read_ns: int, broken: Fault | None, *, by_client: bool = False) -> None:
        """`broken` is what cut the reply off. A reason that the server itself gave comes before it."""
        self.end_ns, self.fault = at_ns, broken
        if not self.body:
            return
        for chunk in self.body.close():
            self.take(chunk, at_ns, read_ns, False)
        said = self.body.fault()
        server_gave_reason = said is not None and said[0] not in ("cut_stream", "empty_reply", "bad_reply")
        self.fault = broken if broken and not server_gave_reason and (by_client or not self.seq) else said
        if self.fault is None and self.upload_end_ns is None:
            self.fault = "early_reply", "the server answered before it had read the request"

    def deadline(self, deadlines: Deadlines) -> tuple[int, str]:
        """When it is next to be given up on, and the `error_kind` for that."""
        start_ns = self.begun_ns if self.sent_ns is None else self.sent_ns
        heard_ns = start_ns if self.last_token_ns is None else self.last_token_ns
        stage = "connect_timeout" if self.sent_ns is None else "timeout" if self.upload_end_ns else "upload_timeout"
        hang_up_ns = self.request.hang_up_ns
        return min(
            (heard_ns + deadlines.silence_ns + self.held_up_ns, stage),
            (start_ns + deadlines.total_ns + self.held_up_ns, "too_long"),
            (NEVER if hang_up_ns is None else start_ns + hang_up_ns, "hung_up"),
        )

    @property
    def status(self) -> str:
        return "ok" if self.fault is None else "cancelled" if self.fault[0] in CANCELLED_KINDS else "failed"

    @property
    def flagged(self) -> bool:
        return self._first_in_doubt or self._last_in_doubt or self.held_up_ns > 0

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
            "model": self.request.model,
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
            "asked_output_tokens": self.request.asked_tokens,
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
