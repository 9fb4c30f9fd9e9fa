"""The simulated server: in this process until it is interrupted, or in a child for the length of a block."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from tracekit.common.children import start_module
from tracekit.common.errors import TracekitError
from tracekit.common.sockets import allow_open_files, listen, url_of
from tracekit.common.terminal import notice
from tracekit.sim.engine import Hardware
from tracekit.sim.faults import Faults, draw_faults, parse_faults


def serve(port: int = 8000, host: str = "127.0.0.1", *, fault: Faults = (), seed: int = 0, **hardware: Any) -> None:
    """Serve until interrupted. Port 0 takes a free one. `hardware` takes the fields of `sim.engine.Hardware`."""
    settings = Hardware(**hardware), parse_faults(fault), seed
    with listen(host, port) as listener:
        url = url_of(listener)
        _run(listener, *settings, lambda: notice(f"Simulated server at {url}\nNext: tracekit replay TRACE --url {url}"))


@contextmanager
def simulated_server(*, fault: Faults = (), seed: int = 0, **hardware: Any) -> Iterator[str]:
    """The URL of a server with the options of `serve`. It ends with the block, or with this process."""
    settings = json.dumps([asdict(Hardware(**hardware)), parse_faults(fault), seed])
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        child = start_module(
            __name__,
            str(listener.fileno()),
            settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent, which may still need the server
        )
    with child:
        try:
            if not (child.stdout and child.stdout.readline()):
                raise TracekitError('The simulated server did not start. "tracekit serve" shows why.')
            yield url
        finally:
            child.kill()


def _run(
    listener: socket.socket, hardware: Hardware, rates: dict[str, float], seed: int, ready: Callable[[], object]
) -> None:
    """The loop has a thread of its own, since the caller's may already be running one."""
    # A parent that only starts a child is spared these imports.
    import uvloop

    from tracekit.sim.server import Server

    allow_open_files()
    loop = uvloop.new_event_loop()
    serving = loop.create_task(Server(hardware, draw_faults(rates, seed)).serve(listener))
    with closing(loop), ThreadPoolExecutor(1) as thread:
        try:
            ended = thread.submit(loop.run_until_complete, serving)
            ready()
            ended.result()
        finally:
            loop.call_soon_threadsafe(serving.cancel)


def _live_as_long_as_the_parent() -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"ready\n")
    sys.stdin.read()  # the pipe closes however the parent ends
    os._exit(0)


if __name__ == "__main__":
    _hardware, _rates, _seed = json.loads(sys.argv[2])
    _run(socket.socket(fileno=int(sys.argv[1])), Hardware(**_hardware), _rates, _seed, _live_as_long_as_the_parent)
