import itertools
from types import SimpleNamespace

import polars as pl
import pytest

import tracekit
from tracekit.run.read import open_run


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """Replays a frame, or the columns of one, and gives the run's tables."""
    for name in ("TRACEKIT_URL", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    numbers = itertools.count()

    def run(trace, url, **options):
        if isinstance(trace, dict):
            rows = max((len(values) for values in trace.values() if isinstance(values, list | range)), default=1)
            trace = pl.DataFrame({"arrival_ns": [0] * rows, "input_tokens": 40, "output_tokens": 4} | trace)
        report = tracekit.replay(trace, url=url, output=tmp_path / f"run{next(numbers)}", **options)
        opened = open_run(report.path)
        requests = opened.requests.sort("id").collect()
        chunks = opened.chunks.sort("id", "seq").collect()
        return SimpleNamespace(report=report, info=opened.info, requests=requests, chunks=chunks, server=opened.server)

    return run


@pytest.fixture
def in_worker(tmp_path, monkeypatch):
    """Has each worker run some code as it starts."""

    def run(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return run
