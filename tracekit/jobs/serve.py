"""The simulated server: in this process until it is interrupted, or in a child for the length of a block."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec

from tracekit.common.children import start_module
from tracekit.common.errors import InputError, TracekitError
from tracekit.common.outputs import StrPath
from tracekit.common.sockets import allow_open_files, listen, url_of
from tracekit.common.terminal import notice
from tracekit.sim.faults import Faults, draw_faults, parse_faults
from tracekit.sim.spec import EngineSpec, Hardware
from tracekit.sim.twin import read_twin

_Settings = tuple[EngineSpec, dict[str, float], int]
_LIMITS = {
    "cache_tokens": "cache_tokens",
    "context_tokens": "context_tokens",
    "batch_size": "batch_size",
    "prefill_chunk": "step_tokens",
}


def serve(port: int = 8000, host: str = "127.0.0.1", *, fault: Faults = (), seed: int = 0, **engine: Any) -> None:
    """Serve until interrupted. Port 0 takes a free one. `engine` takes `twin` and the fields of `sim.spec.Hardware`."""
    settings = _spec(**engine), parse_faults(fault), seed
    with listen(host, port) as listener:
        url = url_of(listener)
        _run(listener, *settings, lambda: notice(f"Simulated server at {url}\nNext: tracekit replay TRACE --url {url}"))


@contextmanager
def simulated_server(*, fault: Faults = (), seed: int = 0, **engine: Any) -> Iterator[str]:
    """The URL of a server with the options of `serve`. It ends with the block, or with this process."""
    settings = msgspec.json.encode([_spec(**engine), parse_faults(fault), seed])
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


def _spec(twin: StrPath | None = None, **options: Any) -> EngineSpec:
    given = {name: value for name, value in options.items() if value is not None}
    hardware = Hardware(**given)
    if twin is None:
        return hardware.spec()
    for name in given.keys() - _LIMITS.keys():
        raise InputError(f"--{name.replace('_', '-')} does not go with --twin, which has its own steps.")
    return msgspec.structs.replace(read_twin(twin).engine, **{_LIMITS[name]: given[name] for name in given})


def _run(
    listener: socket.socket, spec: EngineSpec, rates: dict[str, float], seed: int, ready: Callable[[], object]
) -> None:
    """The loop has a thread of its own, since the caller's may already be running one."""
    # A parent that only starts a child is spared these imports.
    import uvloop

    from tracekit.sim.server import Server

    allow_open_files()
    loop = uvloop.new_event_loop()
    serving = loop.create_task(Server(spec, draw_faults(rates, seed)).serve(listener))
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
    _settings = msgspec.json.decode(sys.argv[2], type=_Settings)
    _run(socket.socket(fileno=int(sys.argv[1])), *_settings, _live_as_long_as_the_parent)
