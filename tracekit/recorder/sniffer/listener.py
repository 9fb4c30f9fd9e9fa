"""Joins the packet reader to the recorder's writer, and says what came of the packets."""

import time
from collections import Counter
from collections.abc import Sequence

from tracekit.common.units import SECOND
from tracekit.link.capture import Capture
from tracekit.recorder.sniffer.losses import LOST_REQUESTS, Loss
from tracekit.recorder.sniffer.pcap import Packet
from tracekit.recorder.sniffer.reader import PacketReader
from tracekit.recorder.writer import CaptureWriter

# So long a silence is no delay in a pipe, and packets that are still missing will not come.
_QUIET_NS = 3 * SECOND
_MOST_SERVERS_NAMED = 8


class Listener:
    def __init__(self, writer: CaptureWriter) -> None:
        self.writer, self.reader = writer, PacketReader()
        self.calls = self.reader.calls
        self.first_packet_ns: int | None = None
        self.servers: dict[str, None] = {}
        self._heard_ns = time.monotonic_ns()
        self._duration_ns: int | None = None

    @property
    def lost(self) -> int:
        return self.writer.tally.lost + sum(self.calls.losses[loss] for loss in LOST_REQUESTS)

    def last_for(self, duration_ns: int | None, from_ns: int | None) -> None:
        """Records only the calls that start within this time of `from_ns`, or without that of the first packet."""
        if duration_ns and from_ns:
            self.calls.until_ns = from_ns + duration_ns
        else:
            self._duration_ns = duration_ns

    def take(self, packets: Sequence[Packet]) -> None:
        """With no packets, only time has passed."""
        if packets:
            if self.first_packet_ns is None:
                self.first_packet_ns = packets[0][0]
                if self._duration_ns:
                    self.calls.until_ns = min(self.calls.until_ns, self.first_packet_ns + self._duration_ns)
                if self.writer.run_log:
                    self.writer.run_log.start_at(self.first_packet_ns, self.first_packet_ns)
            self._write(self.reader.read(packets))
            self._heard_ns = time.monotonic_ns()
        elif (quiet_ns := time.monotonic_ns() - self._heard_ns) > _QUIET_NS:
            self._write(self.reader.wait(quiet_ns))
        if self.writer.run_log:
            self.writer.run_log.write_if_due()

    def close(self) -> None:
        self._write(self.reader.close())

    def counts(self) -> dict[str, int]:
        """What was left out, by kind."""
        counts = {f"{loss.what}, left out": self.calls.losses[loss] for loss in Loss}
        counts["requests that could not be written down"] = self.writer.tally.lost
        return {what: count for what, count in counts.items() if count}

    def unrecorded(self) -> Counter[str]:
        return self.calls.unrecorded.counts + Counter(self.writer.tally.without_prompt)

    def advice(self) -> list[str]:
        losses = [loss for loss in Loss if self.calls.losses[loss] and loss.mend]
        if Loss.CUT_PACKETS in losses:  # which is then why packets are missing
            losses = [loss for loss in losses if loss is not Loss.PACKETS]
        return [*(loss.mend for loss in losses), *filter(None, [self.writer.tally.problem])]

    def about_the_servers(self) -> list[str]:
        if len(self.servers) < 2:
            return []
        more = " and more" if len(self.servers) == _MOST_SERVERS_NAMED else ""
        return [
            f"The requests went to {', '.join(self.servers)}{more}. If one of these is a gateway that rewrites calls"
            " for another, those calls are recorded twice: capture only the engines' port."
        ]

    def why_nothing(self) -> str:
        if advice := self.advice():
            return " ".join(advice)
        if not self.reader.packets:
            return "No packet came. Check the port, and listen on the server's own machine, container or pod."
        return (
            f"Its {self.reader.packets:,} packets hold no whole LLM call in HTTP/1.1."
            " A connection that was already open may be in TLS or HTTP/2, which cannot be read."
        )

    def _write(self, captures: list[Capture]) -> None:
        for capture in captures:
            if len(self.servers) < _MOST_SERVERS_NAMED:
                self.servers[capture.server] = None
            self.writer.take(capture)
