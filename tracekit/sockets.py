"""Listening, for the commands that serve."""

import fcntl
import os
import resource
import socket
from contextlib import suppress

from tracekit.errors import InputError

_OPEN_FILES = 65_536


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0].rstrip(".")
        raise InputError(f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host.") from None


def url_of(listener: socket.socket) -> str:
    """Where a program on this machine reaches it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    # Growing the descriptor table later would stall every stream for milliseconds.
    with suppress(OSError), socket.socket() as any_file:
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _OPEN_FILES)
        os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD, most - 1))
