"""Gathers the calls of all connections, and hands them on as the proxy would: numbered by start, in order of end."""

import itertools
import math
from collections import Counter, OrderedDict
from heapq import heappop, heappush
from typing import NamedTuple

from tracekit.common.units import MS
from tracekit.link.capture import Capture
from tracekit.recorder.sniffer.losses import Loss
from tracekit.recorder.sniffer.tcp import BYTES_PER_PIECE
from tracekit.recorder.unrecorded import UnrecordedRoutes
from tracekit.wire.apis import api_at

_RELAY_NS = 250 * MS  # two legs of one call end within this of each other
_TELLING_BYTES = 256  # of a reply's opening, which holds its id
_MOST_RECENT = 10_000


class _Event(NamedTuple):
    at_ns: int
    order: int
    capture: Capture | None
    number: list[int]  # empty until the start has its turn


class _Leg(NamedTuple):
    end_ns: int
    server: str
    client_port: str


def size_of(pieces: list[bytes]) -> int:
    return sum(map(len, pieces)) + BYTES_PER_PIECE * len(pieces)


class CallQueue:
    def __init__(self) -> None:
        self.until_ns = math.inf  # a call that starts after this is not recorded
        self.has_refused = False
        self.unrecorded = UnrecordedRoutes()
        self.losses: Counter[Loss] = Counter()
        self.whole_from_ns = 0  # until then, the servers were also answering requests that were not seen
        self._order, self._numbers = itertools.count(), itertools.count()
        self._events: list[_Event] = []  # a heap of starts, which have no capture, and of ends
        self._open: dict[int, list[int]] = {}  # each call's number, by the identity of its capture
        self._recent: OrderedDict[int, _Leg] = OrderedDict()

    @property
    def in_flight(self) -> int:
        return len(self._open)

    @property
    def held_bytes(self) -> int:
        ended = (event.capture for event in self._events if event.capture)
        return BYTES_PER_PIECE * len(self._events) + sum(size_of(one.body) + size_of(one.reply) for one in ended)

    def begin(self, url: bytes, start_ns: int) -> Capture | None:
        """The capture to fill for a POST, if it is to be recorded. It must then be given to `finish` or `drop`."""
        path, _, query = url.decode("latin-1").partition("?")
        api = api_at(path)
        if start_ns >= self.until_ns:
            self.has_refused |= api is not None
            return None
        if api is None:
            self.unrecorded.count(path)
            return None
        capture, number = Capture(api.name, start_ns, query=query), list[int]()
        self._open[id(capture)] = number
        heappush(self._events, _Event(start_ns, next(self._order), None, number))
        return capture

    def finish(self, capture: Capture) -> None:
        capture.end_ns = capture.end_ns or 0
        if min([capture.end_ns, *capture.reply_ns[:1]]) < capture.start_ns:
            self.drop(capture, Loss.CLOCK)
            return
        heappush(self._events, _Event(capture.end_ns, next(self._order), capture, self._open.pop(id(capture))))

    def drop(self, capture: Capture, loss: Loss | None) -> None:
        if loss is Loss.UNDER_WAY_AT_END and capture.upload_end_ns is not None:
            capture.unfinished = True  # no trace can hold it, but its wait so far was real
            self.finish(capture)
            return
        del self._open[id(capture)]
        if loss:
            self.count(loss)

    def count(self, loss: Loss, number: int = 1) -> None:
        self.losses[loss] += number

    def ended_by(self, until_ns: float) -> list[Capture]:
        """Takes out the calls that had ended by then. No earlier start or end should be found after this."""
        ended = []
        while self._events and self._events[0].at_ns <= until_ns:
            _, _, capture, number = heappop(self._events)
            if capture is None:
                number.append(next(self._numbers))
            elif self._is_second_leg(capture):
                self.count(Loss.RELAYED)
            else:
                self.count(Loss.UNDER_WAY_AT_END, capture.unfinished)
                capture.number = number[0]
                ended.append(capture)
        return ended

    def _is_second_leg(self, capture: Capture) -> bool:
        """Docker, Kubernetes and sidecars show one call twice on a host: the same bytes, between other addresses.

        The leg that ends first is the one nearer to the server, and is kept.
        """
        opening = b"".join(capture.reply[:_TELLING_BYTES])[:_TELLING_BYTES]
        content = hash((*capture.body, opening))
        leg = _Leg(capture.end_ns or 0, capture.server, capture.connection.rpartition(":")[2])
        if first := self._recent.get(content):
            is_at_once = capture.start_ns < first.end_ns and leg.end_ns - first.end_ns <= _RELAY_NS
            # Where only the client's address is translated, its port stays.
            if is_at_once and (leg.server != first.server or leg.client_port == first.client_port):
                return True
        self._recent[content] = leg
        if len(self._recent) > _MOST_RECENT:
            self._recent.popitem(last=False)
        return False
