"""A process that runs one replay loop. It holds nothing else, so nothing else can hold it up."""

import fcntl
import gc
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from tracekit.common.sockets import allow_open_files
from tracekit.replayer.channel import Channel, Done, Ready
from tracekit.replayer.http.client import Client
from tracekit.replayer.http.clock import Clock
from tracekit.replayer.http.pool import HANDSHAKE_NS, connections_at_start
from tracekit.replayer.http.transport import LINUX, SO_TIMESTAMPNS, tls_context
from tracekit.replayer.worker.log import Log
from tracekit.replayer.worker.loop import Loop
from tracekit.replayer.worker.mailbox import Mailbox
from tracekit.replayer.worker.requests import RequestBuilder
from tracekit.replayer.worker.schedule import Schedule
from tracekit.replayer.worker.sender import HttpSender
from tracekit.run.schema import CHUNKS
from tracekit.run.timing import append_row

_DESCRIPTORS = 1 << 16


def work(channel: Channel) -> None:
    mailbox = Mailbox(channel)
    _raise_limits(channel.socket.fileno())
    _warm_up_parquet()
    with socket.socket() as stamped:
        if LINUX:  # the kernel starts to stamp packets only a moment after the first socket asks
            stamped.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        while mailbox.plan is None:
            mailbox.wait()
        plan = mailbox.plan
        schedule, builder = Schedule(plan.load), RequestBuilder(plan.settings, plan.endpoints, plan.lap)
        for endpoint in plan.endpoints:
            if endpoint.url.scheme == "https":
                tls_context(endpoint.ca_data, endpoint.insecure)
        gc.disable()  # a collection stalls the loop for up to 25 ms, so the loop makes no cycles
        while schedule.wants_rows(0) and not mailbox.stopped:
            if not mailbox.step(schedule, 0) and schedule.wants_rows(0):
                mailbox.wait()
        at_start = connections_at_start(plan.endpoints, schedule.timed_rows)
        channel.post(Ready(sum(at_start) * HANDSHAKE_NS))
        while mailbox.zero_ns is None and not mailbox.stopped:
            mailbox.wait()
        clock, log = Clock(mailbox.zero_ns), Log(plan.secrets, mailbox.post_part)
        client = Client(plan.endpoints, plan.deadlines, clock, log.chunk_columns)
        for pool, count in zip(client.pools, at_start, strict=True):
            pool.at_start = count
        mailbox.listen(client.poller)
        began_ns = time.process_time_ns()
        Loop(schedule, HttpSender(plan, schedule, builder, client), clock.now, mailbox, log).run()
    kernel_stamps = all(pool.kernel_stamps for pool in client.pools)
    channel.post(Done(schedule.left_rows_out, kernel_stamps, time.process_time_ns() - began_ns, builder.left_out))
    channel.send_all()


def _raise_limits(any_descriptor: int) -> None:
    with suppress(OSError):  # growing the descriptor table later would stall the loop
        os.close(fcntl.fcntl(any_descriptor, fcntl.F_DUPFD, min(allow_open_files(), _DESCRIPTORS) - 1))
    with suppress(OSError):  # by default the kernel may end a sleep 50 µs late
        Path("/proc/self/timerslack_ns").write_text("1")


def _warm_up_parquet() -> None:
    log = Log([], lambda *_: None)
    append_row(log.chunk_columns, [None] * len(CHUNKS))
    log.add_request({})
    log.finish()


if __name__ == "__main__":
    try:
        work(Channel(socket.socket(fileno=int(sys.argv[1]))))
    except MemoryError:
        sys.exit("A worker ran out of memory, which is this machine's fault. Lower the load, or allow it more.")
    os._exit(0)
