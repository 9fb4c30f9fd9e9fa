import numpy as np
import polars as pl
import pytest

from testbed.queues import requests
from tracekit.analysis.verdict.client import judge_client


def run(count, late=0, by_ms=0, ttft_s=0.02, **columns):
    due = np.arange(count) / 10
    sent = due + np.where(np.arange(count) < late, by_ms / 1000, 0.0002)
    return requests(due, sent + ttft_s, sent + 3, sent_ns=(sent * 1e9).astype(int), **columns)


def first(count, value=True):
    return pl.when(pl.col("id") < count).then(value).otherwise(0)


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [
        pytest.param(run(20, 1, 2), "ok", id="one hiccup"),
        pytest.param(run(30, 3, 12), "ok", id="one hiccup that caught three"),
        pytest.param(run(1000, 5, 40), "ok", id="late beyond p99"),
        pytest.param(run(1000, 50, 8, ttft_s=2), "ok", id="late, but little beside the TTFT"),
        pytest.param(run(40, flagged=first(1), merged_chunks=first(1, 8)), "ok", id="one late read"),
        pytest.param(run(1000, 50, 8), "behind", id="often late"),
        pytest.param(run(1000, 1000, 3), "behind", id="always late"),
        pytest.param(run(20, 1, 900), "behind", id="paused"),
        pytest.param(run(1000, flagged=first(11)), "behind", id="over 1% flagged"),
        pytest.param(run(2, flagged=first(1)), "behind", id="one of two flagged"),
        pytest.param(run(1000, merged_chunks=first(111, 1)), "behind", id="over 1% merged"),
        pytest.param(run(20, status="failed", error_kind="client_files"), "behind", id="out of files"),
    ],
)
def test_behind_is_said_of_a_client_past_its_limit_and_not_of_a_hiccup(rows, verdict):
    assert judge_client(rows).verdict == verdict
