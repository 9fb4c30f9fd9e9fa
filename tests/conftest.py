import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen

import pytest
from hypothesis import settings

from tracekit.jobs.serve import simulated_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of public test files beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED


@pytest.fixture
def cli(tmp_path):
    """Runs the command line in a scratch folder, and checks its exit status."""

    def run(*args, status=0, **options):
        command = [sys.executable, "-m", "tracekit", *map(str, args)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def sim_url():
    """A simulated server that is quick enough for tests."""
    with simulated_server(decode_speed=2000, prefill_speed=1e7) as url:
        yield url


@pytest.fixture(scope="session")
def real_url(shared):
    """A real model on llama.cpp. The first start installs both."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    command = [shared / "rig/real-server", url.rpartition(":")[2], "-fa", "off"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_healthy(url):
                assert server.poll() is None, "the real server did not start"
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def _is_healthy(url):
    try:
        return urlopen(f"{url}/health", timeout=5).status == 200
    except OSError:
        return False
