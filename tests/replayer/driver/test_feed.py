import sqlite3

import polars as pl
import pytest

from tests.content.test_anonymize import chats, counted
from tests.link.linking import link_calls
from tracekit.analysis.metrics import ideal_hit_ratio
from tracekit.replayer.driver import feed
from tracekit.replayer.plan import Load
from tracekit.trace.read import Trace


@pytest.fixture(scope="module")
def trace():
    return Trace(link_calls(counted(chats())))


def dealt(trace):
    source = feed.Feed(trace, Load(closed=False), feed.Selection(), 1)
    rows = pl.read_ndjson(b"\n".join(iter(lambda: source.next_rows(0)[1], b"")))
    return rows.select("ideal_cached_tokens", asked_input_tokens="input_tokens")


def test_ideal_hits_are_the_same_from_the_disk_and_unknown_without_one(trace, monkeypatch):
    in_memory = dealt(trace)
    monkeypatch.setattr(feed, "_MOST_REMEMBERED", 200_000)
    monkeypatch.setattr(feed, "_TEXT_ROWS_AT_A_TIME", 50)
    assert dealt(trace).equals(in_memory)

    def refuse(*_, **__):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(sqlite3, "connect", refuse)
    without = dealt(trace)
    known = without["ideal_cached_tokens"].count()
    assert 0 < known < len(trace)
    assert without.select(ideal_hit_ratio()).item() == in_memory.head(known).select(ideal_hit_ratio()).item() > 0
