"""A process that runs one replay loop. It holds nothing else, so nothing else can hold it up."""

import fcntl
import gc
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from tracekit.replayer.channel import Channel, Done, Ready
from tracekit.replayer.clock import Clock
from tracekit.replayer.log import Log, append_row
from tracekit.replayer.loop import Loop
from tracekit.replayer.prompts import Prompts
from tracekit.replayer.schedule import Schedule
from tracekit.replayer.transport import LINUX, SO_TIMESTAMPNS, tls_context
from tracekit.replayer.uplink import Uplink
from tracekit.run.schema import CHUNKS
from tracekit.sockets import allow_open_files

_DESCRIPTORS = 1 << 16


def work(channel: Channel) -> None:
    uplink = Uplink(channel)
    _raise_limits(channel.socket.fileno())
    _warm_up_parquet()
    with socket.socket() as stamped:
        if LINUX:  # the kernel starts to stamp packets only a moment after the first socket asks
            stamped.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        while uplink.plan is None:
            uplink.wait()
        plan = uplink.plan
        schedule, prompts = Schedule(plan.load), Prompts(plan.wording, plan.endpoints, plan.lap)
        for endpoint in plan.endpoints:
            if endpoint.url.scheme == "https":
                tls_context(endpoint.ca_data, endpoint.insecure)
        gc.disable()  # a collection stalls the loop for up to 25 ms, so the loop makes no cycles
        while schedule.wants_rows(0) and not uplink.stopped:
            if not uplink.step(schedule, 0) and schedule.wants_rows(0):
                uplink.wait()
        channel.post(Ready())
        while uplink.zero_ns is None and not uplink.stopped:
            uplink.wait()
        loop, began_ns = Loop(plan, schedule, prompts, uplink, Clock(uplink.zero_ns)), time.process_time_ns()
        loop.run()
    kernel_stamps = all(pool.kernel_stamps for pool in loop.client.pools)
    channel.post(Done(schedule.left_rows_out, kernel_stamps, time.process_time_ns() - began_ns))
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
