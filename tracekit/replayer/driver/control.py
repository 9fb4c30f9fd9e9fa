"""Drives the workers of one run: feeds them, gives them one zero, stores their parts, and stops them."""

import selectors
import time
from collections.abc import Callable, Sequence

import pyarrow as pa
from msgspec.structs import replace

from tracekit.common.errors import TracekitError
from tracekit.common.units import MS, SECOND
from tracekit.replayer.channel import Channel, Done, Message, ParquetPart, Ready, Start, Stop, WantRows, WorkerCounts
from tracekit.replayer.driver.feed import Feed
from tracekit.replayer.driver.launch import Worker
from tracekit.replayer.driver.progress import Progress, Tracker
from tracekit.replayer.driver.scrape import Scraper
from tracekit.replayer.http.clock import Clock
from tracekit.replayer.plan import Plan
from tracekit.run.schema import SERVER, Ending, RunInfo
from tracekit.run.write import RunWriter

_START_NS = 300 * MS  # in which the first requests are rendered and connected
_WATCH_NS = 250 * MS

Watch = Callable[[Progress], Ending | None]
"""Is shown the progress, and may answer with a reason to end the run."""


class Driver:
    def __init__(self, workers: Sequence[Worker], plan: Plan, feed: Feed, writer: RunWriter, info: RunInfo) -> None:
        self._workers, self._plan, self._feed, self._writer, self._info = workers, plan, feed, writer, info
        self._channels = {number: Channel(worker.socket) for number, worker in enumerate(workers)}
        self._unlogged: list[set[int]] = [set() for _ in workers]
        self._tracker = Tracker(writer.folder, None if plan.load.duration_ns else info.trace.requests)
        self._selector = selectors.DefaultSelector()
        self._unready, self._opening_ns = len(workers), 0
        self._clock = Clock()
        self._scraper = Scraper(plan.metrics, lambda: self._clock.now())
        self._ending: Ending | None = None
        self._left_rows_out = False
        self._metrics_stored_ns = 0

    def run(self, watch: Watch) -> None:
        """Fills in `info`, and leaves a whole run however it ends."""
        for number, channel in self._channels.items():
            channel.post(self._plan_for(number))
            self._selector.register(channel.socket, selectors.EVENT_READ, number)
        watch_ns = 0
        with self._selector:
            while self._channels:
                self._exchange_messages()
                if (clock_ns := time.monotonic_ns()) >= watch_ns:
                    watch_ns = clock_ns + _WATCH_NS
                    if ending := watch(self._tracker.at(0 if self._unready else self._clock.now())):
                        self._stop(ending)
                    if self._clock.now() > self._metrics_stored_ns + SECOND:
                        self._store_metrics()
        if self._scraper.ident:
            self._scraper.finish()
            self._info.target.mixed_metrics += self._scraper.mixed
            self._store_metrics()
        self._info.ended = self._ending or ("duration" if self._left_rows_out else "complete")
        self._store(self._writer.write_last_info, self._info)

    def _plan_for(self, number: int) -> Plan:
        def share(total: int | None) -> int | None:
            return total and (total + len(self._workers) - 1 - number) // len(self._workers)

        load = self._plan.load
        load = replace(load, concurrency=share(load.concurrency), prefill_concurrency=share(load.prefill_concurrency))
        return replace(self._plan, load=load, worker=number)

    def _exchange_messages(self) -> None:
        for number, channel in self._channels.items():
            while channel.send_some():
                pass
            writable = selectors.EVENT_WRITE if channel.unsent_bytes else 0
            self._selector.modify(channel.socket, selectors.EVENT_READ | writable, number)
        for key, _ in self._selector.select(_WATCH_NS / SECOND):
            try:
                messages = self._channels[key.data].receive()
            except EOFError:
                self._lose(key.data)
                continue
            for message, payload in messages:
                self._handle(key.data, message, payload)

    def _handle(self, number: int, message: Message, payload: bytes) -> None:
        match message:
            case WantRows() if not self._ending:
                try:
                    rows, lines, ids = self._feed.next_rows(number)
                except TracekitError as error:
                    self._stop("bad_trace", str(error))
                else:
                    self._unlogged[number].update(ids)
                    self._channels[number].post(rows, lines)
            case Ready():
                self._opening_ns = max(self._opening_ns, message.opening_ns)
                self._unready -= 1
                if not self._unready and not self._ending:
                    self._start()
            case WorkerCounts():
                self._tracker.add(number, message)
            case ParquetPart():
                self._unlogged[number].difference_update(message.ended_ids)
                self._store(self._writer.write_part, message.table, payload)
            case Done():
                self._left_rows_out |= message.left_rows_out
                self._info.left_out = sorted({*self._info.left_out, *message.left_out})
                self._info.kernel_stamps &= message.kernel_stamps
                self._workers[number].info.cpu_ns = message.cpu_ns
                self._selector.unregister(self._channels.pop(number).socket)

    def _start(self) -> None:
        clock = self._clock = Clock(time.monotonic_ns() + _START_NS + self._opening_ns)
        self._info.start_unix_ns = clock.wall_zero_ns
        for number, channel in self._channels.items():
            channel.post(Start(clock.zero_ns + self._workers[number].lead_ns))
            while channel.send_some():  # now, since the disk may be slow
                pass
        self._store(self._writer.write_info, self._info)
        self._scraper.start()

    def _stop(self, ending: Ending, error: str | None = None) -> None:
        # Lost data outranks any other reason for stopping.
        if self._ending is None or (error and not self._info.error):
            self._ending, self._info.error = ending, error
            for channel in self._channels.values():
                channel.post(Stop())

    def _lose(self, number: int) -> None:
        self._selector.unregister(self._channels.pop(number).socket)
        worker = self._workers[number].info
        worker.died, worker.lost_requests = True, sorted(self._unlogged[number])
        self._stop("worker_died", f"Worker {number} died. run.json lists the requests that it took with it.")

    def _store_metrics(self) -> None:
        self._metrics_stored_ns = self._clock.now()
        if rows := [self._scraper.rows.popleft() for _ in range(len(self._scraper.rows))]:
            self._store(self._writer.write_table, "server", pa.Table.from_pylist(rows, SERVER))

    def _store(self, write: Callable[..., None], *arguments: object) -> None:
        try:
            write(*arguments)
        except TracekitError as error:
            self._stop("disk_full", str(error))
