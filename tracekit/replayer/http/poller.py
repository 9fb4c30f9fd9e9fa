"""Waits on sockets. Urgent ones are served before the rest, since one read has only one stamp."""

import select
import selectors
import sys
from typing import Any, Protocol

from tracekit.common.units import MS, SECOND, US
from tracekit.replayer.http.clock import Clock
from tracekit.replayer.worker.schedule import NEVER

READ, WRITE = select.POLLIN, select.POLLOUT
_BATCH = 32
_NAP_NS = 100 * US
_OVERSLEEP_NS = 500 * US
_BEHIND_NS = MS  # with so long a queue of reads, other work makes way


class Handler(Protocol):
    def on_ready(self, events: int) -> None: ...


class SelectorEpoll:
    """The calls of `select.epoll` that are used here, for systems without it."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno, self.close, self.unregister = (
            self._selector.fileno,
            self._selector.close,
            self._selector.unregister,
        )

    def register(self, fd: int, events: int) -> None:
        self._selector.register(fd, selectors.EVENT_READ | (selectors.EVENT_WRITE if events & WRITE else 0))

    def modify(self, fd: int, events: int) -> None:
        self.unregister(fd)
        self.register(fd, events)

    def poll(self, timeout: float, _most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, (READ if events & selectors.EVENT_READ else 0) | (WRITE if events & selectors.EVENT_WRITE else 0))
            for key, events in self._selector.select(timeout)
        ]


class Lane:
    """A set of sockets of one priority."""

    __slots__ = ("epoll", "quiet_ns")

    def __init__(self, now_ns: int) -> None:
        self.epoll: Any = select.epoll() if sys.platform == "linux" else SelectorEpoll()
        self.quiet_ns = now_ns  # all that had arrived by then has been read


class Poller:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.urgent, self.bulk = self._lanes = Lane(clock.now()), Lane(clock.now())
        self.next_send_ns = NEVER  # for handlers whose work is long and can wait
        self.has_more = self._is_bulk_busy = False  # after `serve`
        self.buffers = [memoryview(bytearray(1 << 16))]  # for any handler to read into
        self.handlers: dict[int, Handler] = {}
        self._fds = [lane.epoll.fileno() for lane in self._lanes]
        self._coarse = selectors.PollSelector() if sys.platform == "linux" else selectors.SelectSelector()
        for fd in self._fds:
            self._coarse.register(fd, selectors.EVENT_READ)

    def serve(self) -> None:
        """Serve a batch from each lane."""
        handlers, self.has_more = self.handlers, False
        now_ns = self.clock.checked_now()
        for lane in self._lanes:
            ready = lane.epoll.poll(0, _BATCH)
            for fd, events in ready:
                if handler := handlers.get(fd):
                    handler.on_ready(events)
            if len(ready) < _BATCH:
                lane.quiet_ns = now_ns
            else:
                self.has_more = True
        self._is_bulk_busy = len(ready) > 1

    def is_behind(self, now_ns: int) -> bool:
        return now_ns - self.bulk.quiet_ns > _BEHIND_NS

    def wait(self, until_ns: int) -> None:
        """Sleep until a socket is ready, or until then."""
        asleep_ns = self.clock.now()
        timeout_ns = until_ns - asleep_ns
        if timeout_ns <= 0:
            return
        if self._is_bulk_busy:  # waking for each of its chunks would cost more than reading them
            select.select(self._fds[:1], (), (), min(timeout_ns, _NAP_NS) / SECOND)
            return
        if timeout_ns > 10 * MS:
            self._coarse.select((timeout_ns - 2 * MS) / SECOND)  # takes any descriptor, which select does not
        else:
            select.select(self._fds, (), (), timeout_ns / SECOND)  # epoll's own timeout is in whole milliseconds
        # Bytes end the wait at once, so none came earlier, unless the process was held up and has overslept.
        now_ns = self.clock.now()
        if now_ns < until_ns + _OVERSLEEP_NS and asleep_ns < self.bulk.quiet_ns + _OVERSLEEP_NS:
            self.urgent.quiet_ns = self.bulk.quiet_ns = now_ns

    def close(self) -> None:
        for lane in self._lanes:
            lane.epoll.close()
