"""Turns one reply's reads into its chunks. It has no socket, so it can outlive its use of a connection."""

from collections import deque
from contextlib import suppress

import httptools

from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.http.held import HeldReads, Read
from tracekit.replayer.http.response import ResponseParser
from tracekit.run.timing import Fault
from tracekit.wire.body import BodyReader
from tracekit.wire.sse import EventTooLargeError

_MAX_HEAD_BYTES = 1 << 20
_QUOTED_BYTES = 80


class ReplyDecoder:
    __slots__ = ("_earliest_ns", "_read_ns", "end_ns", "exchange", "fault", "queue", "response", "size")

    def __init__(self, exchange: Exchange, replica_header: str | None, sent_ns: int) -> None:
        self.exchange, self.response = exchange, ResponseParser(replica_header)
        self.queue: deque[Read | HeldReads] = deque()
        self.size = 0  # the bytes that it has been given
        self.end_ns: int | None = None  # of the reply's last event. The bytes that close HTTP may come later.
        self.fault: Fault | None = None  # why the rest cannot be read
        self._earliest_ns = self._read_ns = sent_ns

    def step(self) -> None:
        """Decode the oldest of the queue."""
        reads = self.queue.popleft()
        data: bytes | bytearray
        if isinstance(reads, Read):
            data, self._read_ns = reads.data, reads.read_ns
        else:
            data, self._read_ns = reads.unpacked(), reads.reads_ns[-1]
        try:
            pieces = self.response.parse(data)
            if self.end_ns is None and (body := self.exchange.body or self._begin_body()):
                if isinstance(reads, Read):
                    self._take(body, Read(b"".join(pieces), *reads[1:]))
                else:
                    self._take_held(body, reads, pieces)
                if self.end_ns is None and self.response.is_whole:
                    self.end_ns = self._earliest_ns
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._salvage()
            quoted = data[:_QUOTED_BYTES] if isinstance(reads, Read) else data[-_QUOTED_BYTES:]
            self.fault = "bad_http", f"{error}: {bytes(quoted)!r}"
        except EventTooLargeError as error:
            self.fault = "too_large", str(error)
        if self.end_ns is None and self.size > MAX_BODY_BYTES:
            self.fault = self.fault or ("too_large", f"the reply is larger than {MAX_BODY_BYTES >> 20} MB")
        if self.fault:
            self.queue.clear()

    def end_exchange(self) -> None:
        """For a reply that has been read to its end."""
        if self.end_ns is not None:
            self.exchange.end(self.end_ns, self._read_ns, None)
        else:
            fault = self.fault or ("bad_http", "the reply's last chunk of HTTP came inside another")
            self.exchange.end(self._read_ns, self._read_ns, fault, by_client=True)

    def _begin_body(self) -> BodyReader | None:
        exchange, response = self.exchange, self.response
        if response.status is None:
            if self.size > _MAX_HEAD_BYTES:
                self.fault = "bad_http", "the reply's headers never end"
            return None
        exchange.http_status, exchange.replica = response.status, response.replica
        if response.encoding and response.status < 300:
            self.fault = "compressed", f"the reply is compressed ({response.encoding[:40]}), which hides its timing"
            return None
        exchange.body = BodyReader(exchange.request.api, response.status)
        return exchange.body

    def _take(self, body: BodyReader, read: Read) -> None:
        stamped = self._earliest_ns <= read.at_ns <= read.read_ns
        at_ns = self._earliest_ns = read.at_ns if stamped else read.read_ns
        self.exchange.take_read(body.feed(read.data), at_ns, read.read_ns, read.blind_ns, stamped=stamped)
        if self.end_ns is None and body.reply.done:
            self.end_ns = at_ns

    def _take_held(self, body: BodyReader, held: HeldReads, pieces: list[bytes]) -> None:
        events, blinds_ns = held.events_and_blinds()
        ats_ns = held.sound_times_ns(self._earliest_ns) if len(pieces) == sum(events) else None
        if ats_ns and (plain := body.feed_plain(pieces)):
            self.exchange.take_plain(plain, events, ats_ns, held.reads_ns.tolist(), blinds_ns)
            self._earliest_ns = ats_ns[-1]
        else:
            for read in held.one_by_one(b"".join(pieces), self._earliest_ns):
                self._take(body, read)

    def _salvage(self) -> None:
        """Log the events that came before the fault. Which read held each is not known, so their times are in doubt."""
        if self.end_ns is None and (body := self.exchange.body):
            with suppress(EventTooLargeError):
                chunks, read_ns = body.feed(b"".join(self.response.take_pieces())), self._read_ns
                self.exchange.take_read(chunks, read_ns, read_ns, read_ns - self._earliest_ns, stamped=False)
