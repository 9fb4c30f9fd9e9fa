"""The connections to one endpoint. There is no cap: a request that finds none idle opens its own."""

from collections.abc import Callable

from tracekit.common.units import MS, SECOND
from tracekit.replayer.http.backlog import DecodingBacklog
from tracekit.replayer.http.connection import Connection
from tracekit.replayer.http.decoder import ReplyDecoder
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.http.poller import Poller
from tracekit.replayer.http.transport import fault_of
from tracekit.replayer.plan import Endpoint, Row
from tracekit.replayer.worker.schedule import NEVER

_IDLE_NS = 4 * SECOND  # Servers close idle connections after 5 s, so ours must go first.
_REST_NS = 250 * MS  # a server that closes after a stream has done so by then
_RETRY_NS = 100 * MS  # between attempts to open spare connections to a server that refuses them
_SPARES = 2  # for requests that come unannounced, when a reply ends
_OPENING_AT_ONCE = 64  # so that opening ahead of time cannot overflow the server's accept queue
HANDSHAKE_NS = 4 * MS  # roughly, at both ends together
# In tokens of a quick engine: how long a connection waits between two replies, and how long the ramp is taken to last.
_TURNAROUND_TOKENS, _RAMP_TOKENS = 50, 250
_RAMP_OVER_READ_AHEAD = 1.5  # only the first two seconds' rows are at hand
_MOST_AT_START = 750  # or the first would be too long idle before the last was open


def connections_at_start(endpoints: list[Endpoint], first_rows: list[Row]) -> list[int]:
    """For each endpoint. Handshakes during the ramp would stall the streams."""
    # A short reply soon hands its connection on, and a server may count those that nobody needs against a limit.
    held = sum(min((row.output_tokens or 0) + _TURNAROUND_TOKENS, _RAMP_TOKENS) for row in first_rows) / _RAMP_TOKENS
    each = min(round(held * _RAMP_OVER_READ_AHEAD), _MOST_AT_START) // len(endpoints)
    return [each if endpoint.url.scheme == "https" else 0 for endpoint in endpoints]


class Pool:
    """Some servers promise keep-alive and close after a stream. So until one connection has outlived its stream,
    each rests a while before it is used again."""

    def __init__(
        self,
        endpoint: Endpoint,
        poller: Poller,
        on_first_token: Callable[[Exchange], None],
        on_over: Callable[[Exchange], None],
        on_end: Callable[[Exchange], None],
    ) -> None:
        """`on_over` is told of a reply whose last bytes have come, if it has yet to be decoded."""
        self.endpoint, self.poller = endpoint, poller
        self.first_token, self.over, self._on_end = on_first_token, on_over, on_end
        self.expected = 0  # requests that are soon due
        self.at_start = 0  # connections to have open by the zero
        self.kernel_stamps = True
        self.busy: dict[Exchange, Connection] = {}
        self.backlog = DecodingBacklog(on_end)
        # Each with the time it got there, oldest first.
        self._idle: dict[Connection, int] = {}
        self._resting: dict[Connection, int] = {}
        self._opening: dict[Connection, int] = {}
        self._outlives_streams = False
        self._retry_ns = -NEVER

    def send(self, exchange: Exchange) -> None:
        now_ns = exchange.begun_ns = self.poller.clock.now()
        try:
            connection = self._take(now_ns)
        except OSError as error:
            exchange.end(now_ns, now_ns, fault_of(error, "connect"))
            self._on_end(exchange)
            return
        self.busy[exchange] = connection
        connection.send(exchange)

    def tend(self, now_ns: int) -> bool:
        """Do one small piece of upkeep, and tell whether there was any."""
        is_behind = bool(self.busy) and self.poller.is_behind(now_ns)
        return self.backlog.step(now_ns, is_behind=is_behind) | self._tend_connections(now_ns)

    def catch_up(self) -> None:
        """Decode all held reads now."""
        while self.backlog.step(NEVER, is_behind=False):
            pass

    def _tend_connections(self, now_ns: int) -> bool:
        for group, limit_ns in ((self._resting, _REST_NS), (self._idle, _IDLE_NS), (self._opening, _IDLE_NS)):
            oldest = next(iter(group), None)
            if oldest and now_ns - group[oldest] > limit_ns:
                if group is self._resting and oldest.is_between_replies and oldest.is_still_open():
                    self._idle[oldest], self._outlives_streams = group.pop(oldest), True
                else:
                    oldest.close()
                return True
        wanted = max(self.expected + (_SPARES if self.busy else 0), self.at_start if now_ns < 0 else 0)
        if len(self._idle) + len(self._opening) >= wanted or len(self._opening) >= _OPENING_AT_ONCE:
            return False
        if now_ns < self._retry_ns:
            return False
        try:
            self._open(now_ns)
        except OSError:
            self._retry_ns = now_ns + _RETRY_NS
        return True

    def close(self) -> None:
        """Whole replies that have yet to be decoded are left to `tend`."""
        self._retry_ns = NEVER
        for connection in [*self.busy.values(), *self._idle, *self._resting, *self._opening]:
            connection.abort(("interrupted", "the run was stopped"))

    def opened(self, connection: Connection) -> None:
        del self._opening[connection]
        self._idle[connection] = self.poller.clock.now()

    def handed_over(self, decoder: ReplyDecoder) -> None:
        del self.busy[decoder.exchange]
        self.backlog.add_whole(decoder)

    def ended(self, exchange: Exchange) -> None:
        del self.busy[exchange]
        self._on_end(exchange)

    def freed(self, connection: Connection) -> None:
        """Its reply has ended, though the last bytes of HTTP may still be on their way."""
        self._resting.pop(connection, None)
        if connection.is_between_replies and (self._outlives_streams or not connection.streamed):
            self._idle[connection] = self.poller.clock.now()
        else:
            self._resting[connection] = self.poller.clock.now()

    def lost(self, connection: Connection, *, by_server: bool) -> None:
        now_ns = self.poller.clock.now()
        for group in (self._idle, self._resting, self._opening):
            if (since_ns := group.pop(connection, None)) is None or not by_server:
                continue
            if not connection.replies:
                self._retry_ns = now_ns + _RETRY_NS
            elif now_ns - since_ns < _REST_NS:
                self._outlives_streams = False

    def _take(self, now_ns: int) -> Connection:
        # The oldest, since the newest is the one that a server may be closing.
        while connection := next(iter(self._idle), None):
            if now_ns - self._idle[connection] < _IDLE_NS and connection.is_still_open():
                del self._idle[connection]
                return connection
            connection.close()
        connection = next(iter(self._opening), None) or self._open(now_ns)
        del self._opening[connection]
        return connection

    def _open(self, now_ns: int) -> Connection:
        connection = Connection(self.endpoint, self.poller, self)
        self._opening[connection] = now_ns
        return connection
