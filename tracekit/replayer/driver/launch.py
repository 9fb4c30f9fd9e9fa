"""Starts a worker process on this machine."""

import signal
import socket
import subprocess
from typing import Protocol

from tracekit.common.children import start_module
from tracekit.run.schema import WorkerInfo

# No helper threads, and a heap that is kept: fresh pages for each long prompt would cost more than rendering it.
_SETTINGS = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class Worker(Protocol):
    socket: socket.socket
    info: WorkerInfo
    lead_ns: int  # its monotonic clock less the driver's

    def close(self) -> None: ...


class LocalWorker:
    def __init__(self) -> None:
        self.info, self.lead_ns = WorkerInfo(), 0
        self.socket, theirs = socket.socketpair()
        # The worker inherits this mask and keeps it. Only the driver stops a run, so that it ends whole.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            self._process = start_module(
                "tracekit.replayer.worker",
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                settings=_SETTINGS,
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.socket.close()
