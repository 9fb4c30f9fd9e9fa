"""Sends requests and gathers their replies, over the pools of all endpoints."""

from tracekit.common.units import MS, format_time
from tracekit.replayer.http.clock import Clock
from tracekit.replayer.http.exchange import HUNG_UP, Exchange
from tracekit.replayer.http.poller import Poller
from tracekit.replayer.http.pool import Pool
from tracekit.replayer.plan import Deadlines, Endpoint
from tracekit.replayer.worker.requests import Request
from tracekit.replayer.worker.schedule import NEVER
from tracekit.run.timing import Columns

_SWEEP_GAP_NS = 5 * MS
_WATCH_NS = 4 * MS  # the longest sleep with streams open, so that a process that was held up finds out
_TEND_NS = 50 * MS


class Client:
    def __init__(self, endpoints: list[Endpoint], deadlines: Deadlines, clock: Clock, chunk_columns: Columns) -> None:
        self.clock, self.poller = clock, Poller(clock)
        # For the caller to read and clear.
        self.started: list[Exchange] = []
        self.over: list[Exchange] = []  # their last bytes have come, and they will be in `ended` once decoded
        self.ended: list[Exchange] = []
        self.pools = [
            Pool(endpoint, self.poller, self.started.append, self.over.append, self.ended.append)
            for endpoint in endpoints
        ]
        self._deadlines, self._chunk_columns = deadlines, chunk_columns
        self._soonest_ns = min(deadlines.silence_ns, deadlines.total_ns)
        self._sweep_ns = NEVER

    def send(self, request: Request) -> Exchange:
        exchange = Exchange(request, self._chunk_columns)
        self.pools[request.endpoint].send(exchange)
        allowed_ns = self._soonest_ns if request.hang_up_ns is None else min(self._soonest_ns, request.hang_up_ns)
        self._sweep_ns = min(self._sweep_ns, exchange.begun_ns + allowed_ns)
        return exchange

    def tend(self, now_ns: int) -> bool:
        """Do one small piece of upkeep, and tell whether there was any."""
        worked = self.give_up_on_overdue(now_ns)
        for pool in self.pools:
            worked |= pool.tend(now_ns)
        return worked

    def wait(self, until_ns: int) -> None:
        longest_ns = _WATCH_NS if any(pool.busy for pool in self.pools) else _TEND_NS
        self.poller.wait(min(until_ns, self._sweep_ns, self.clock.now() + longest_ns))

    def close(self) -> None:
        """Hang up on all that is in flight."""
        for pool in self.pools:
            pool.close()

    def give_up_on_overdue(self, now_ns: int) -> bool:
        """Tells whether it was time to look."""
        if now_ns < self._sweep_ns:
            return False
        # Silence is judged up to the time by which all had been read: the client's own pause is no timeout.
        read_to_ns = min(self.poller.urgent.quiet_ns, self.poller.bulk.quiet_ns)
        silence, total = format_time(self._deadlines.silence_ns), format_time(self._deadlines.total_ns)
        reasons = {
            "connect_timeout": f"no connection in {silence} (--timeout)",
            "upload_timeout": f"the server did not read the request in {silence} (--timeout)",
            "timeout": f"no output for {silence} (--timeout)",
            "too_long": f"not done in {total} (--max-time)",
            HUNG_UP[0]: HUNG_UP[1],
        }
        soonest_ns = NEVER
        for pool in self.pools:
            for exchange, connection in list(pool.busy.items()):
                if exchange.deadline(self._deadlines)[0] <= read_to_ns:
                    connection.catch_up()
                deadline_ns, kind = exchange.deadline(self._deadlines)
                if deadline_ns <= read_to_ns and exchange in pool.busy:
                    connection.abort((kind, reasons[kind]))
                else:
                    soonest_ns = min(soonest_ns, deadline_ns)
        self._sweep_ns = max(soonest_ns, now_ns + _SWEEP_GAP_NS)
        return True
