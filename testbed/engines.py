"""Starts the rig's real engines, vLLM and SGLang. They serve the model `smollm` on loopback, with no GPU."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

RIG = Path(__file__).resolve().parents[2] / "shared" / "rig"
# Without these flags, neither engine says how much of a prompt came from its cache.
CACHED_TOKENS_FLAGS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
_START_S = 1000  # the first start also installs the engine


@contextmanager
def engine(name, *flags, port=None, env=None):
    """Yields the URL of `vllm` or `sglang`. The flags are the rig's, such as --step-log, or the engine's own."""
    with engine_process(name, *flags, port=port, env=env) as (url, _):
        yield url


@contextmanager
def engine_process(name, *flags, port=None, env=None):
    """As `engine`, but yields the URL and the id of its process group."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    command = [RIG / f"{name}-server", str(port), CACHED_TOKENS_FLAGS[name], *map(str, flags)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | (env or {}), start_new_session=True
        )
        try:
            deadline = time.monotonic() + _START_S
            while not is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{name} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.5)
            yield url, server.pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # an engine is several processes
            server.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def is_healthy(url):
    try:
        with urlopen(f"{url}/health", timeout=5) as reply:
            return reply.status == 200
    except OSError:
        return False
