"""Real engines for the tests in this folder. Each starts once for the whole session.

To use one that is already up, put its URL in TRACEKIT_RIG_VLLM or TRACEKIT_RIG_SGLANG.
"""

import os

import pytest

from testbed.engines import engine


def _serve(name):
    if url := os.environ.get(f"TRACEKIT_RIG_{name.upper()}"):
        yield url
    else:
        with engine(name) as url:
            yield url


@pytest.fixture(scope="session")
def vllm_url(shared):
    yield from _serve("vllm")


@pytest.fixture(scope="session")
def sglang_url(shared):
    yield from _serve("sglang")


@pytest.fixture(params=["vllm", "sglang"])
def engine_url(request):
    """Each engine in turn."""
    return request.getfixturevalue(f"{request.param}_url")
