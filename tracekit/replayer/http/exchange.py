"""One request and its reply: what was seen, and when."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

from tracekit.common.units import MS
from tracekit.replayer.plan import Deadlines
from tracekit.replayer.worker.requests import Request
from tracekit.replayer.worker.schedule import NEVER
from tracekit.run.timing import BROKEN_OFF_KINDS, Columns, Fault, TimedReply
from tracekit.wire.reply import OUTPUT_KINDS, Chunk, Chunks

HUNG_UP: Fault = ("hung_up", "hung up where the recorded caller did")
_BLIND_NS = MS  # bytes that may have lain unseen for longer than this have a time in doubt


class Exchange(TimedReply):
    __slots__ = ("begun_ns", "held_up_ns", "request")

    def __init__(self, request: Request, chunk_columns: Columns) -> None:
        super().__init__(request.id, chunk_columns)
        self.request = request
        self.begun_ns = 0
        self.held_up_ns = 0  # how long a full socket, left unattended, may have kept the server waiting

    def take_plain(
        self,
        chunks: Chunks,
        counts: list[int],
        ats_ns: Sequence[int],
        reads_ns: Sequence[int],
        blinds_ns: Sequence[int],
    ) -> None:
        """`take_read` for several stamped reads of plain output, each of which held so many of the chunks."""
        if counts.count(1) != len(counts):
            self.merged_chunks += sum(
                max(count - 1, 0) for count, ns in zip(counts, blinds_ns, strict=True) if ns > _BLIND_NS
            )
            ats_ns, reads_ns = (list(chain.from_iterable(map(repeat, times, counts))) for times in (ats_ns, reads_ns))
        self.take_many(chunks, ats_ns, reads_ns)

    def take_read(self, chunks: list[Chunk], at_ns: int, read_ns: int, blind_ns: int, *, stamped: bool) -> None:
        """Log the chunks of one read. All but the last of a stamped one can have come up to `blind_ns` earlier."""
        if blind_ns <= _BLIND_NS:
            for chunk in chunks:
                self.take(chunk, at_ns, read_ns, False)
            return
        # Servers write a last token and its ending microseconds apart, and 2% of the decode time moves TPOT by 2%.
        before_ending_ns = max(5 * _BLIND_NS, (at_ns - (self.first_token_ns or at_ns)) // 50)
        outputs_left = sum(chunk[0] in OUTPUT_KINDS for chunk in chunks)
        for chunk in chunks:
            outputs_left -= chunk[0] in OUTPUT_KINDS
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
        server_gave_reason = said is not None and said[0] not in BROKEN_OFF_KINDS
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
    def flagged(self) -> bool:
        return super().flagged or self.held_up_ns > 0

    def columns(self) -> dict[str, Any]:
        columns = super().columns() | {
            "model": self.request.model,
            "batch_size": self.request.batch_size,
            "asked_output_tokens": self.request.asked_tokens,
        }
        if self.request.hides_cache and not columns.get("cached_tokens"):
            columns["cached_tokens"] = None
        return columns
