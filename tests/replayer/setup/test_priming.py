"""Priming warms what was warm, on every lap, and nothing else. A word is a token here."""

import os

import polars as pl
import pytest

from tests.replayer.traces import bodies_for, rows_of, with_text
from tracekit.content.blocks import BlockEncoder
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import RequestSettings
from tracekit.replayer.setup.priming import plan_priming
from tracekit.replayer.setup.survey import Survey
from tracekit.trace.read import Trace, read_trace


def said(role, seed, words):
    return {"role": role, "content": " ".join(f"{seed}{number % 10}" for number in range(words))}


def chats(conversations, **columns):
    lengths = [sum(len(message["content"].split()) for message in messages) for messages in conversations]
    bodies = [{"messages": messages} for messages in conversations]
    return with_text(*bodies, input_tokens=pl.Series(lengths), **columns)


def joined(name, reply=None):
    history = [said("user", f"q{name}", 1000), said("assistant", reply or f"a{name}", 200)]
    return [said("system", "ss", 500), *history, said("user", f"n{name}", 300)]


def hits_by_lap(frame):
    """Each request's cached words on three laps, in a cache that never evicts."""
    priming = plan_priming(Survey(Trace(frame), ReplayOptions()), 1)
    settings, cached = RequestSettings(salt="s", warm=priming.warm), [[]]

    def hits(body):
        words = " ".join(message["content"] for message in body["messages"]).split()
        found = max(len(os.path.commonprefix([words, earlier])) for earlier in cached)
        cached.append(words)
        return found

    for body in bodies_for(priming.rows, settings):
        hits(body)
    return [[hits(body) for body in bodies_for(rows_of(frame, lap), settings)] for lap in range(3)]


@pytest.fixture(params=["text", "anonymized"])
def stored(request):
    return lambda frame: frame if request.param == "text" else BlockEncoder(b"key").convert(read_trace(frame))


@pytest.mark.parametrize(
    "recorded",
    [
        pytest.param([1700, 1700, 1700], id="whole histories"),
        pytest.param([500, 500, 500], id="only the system prompt"),
        pytest.param([0, 500, 500], id="nothing but what the trace itself sent"),
        pytest.param([1500, 500, 1000], id="a prompt without its reply, and half of a message"),
    ],
)
def test_every_lap_gets_the_recorded_hits(stored, recorded):
    frame = stored(chats([joined(name) for name in "xyz"], cached_tokens=pl.Series(recorded)))
    assert hits_by_lap(frame) == [pytest.approx(recorded, abs=50)] * 3


def test_without_counts_few_shot_examples_are_not_taken_for_a_history(stored):
    frame = stored(chats([joined(name) for name in "xyz"]))
    assert hits_by_lap(frame)[0] == pytest.approx([0, 500, 500], abs=50)


def going_on(openers):
    """Each opener, and then a turn that continues it."""
    turns = [[said("assistant", f"r{at}", 4), said("user", f"m{at}", 20)] for at in range(len(openers))]
    frame = chats([*openers, *turns], base=pl.Series([None] * len(openers) + list(range(len(openers)))))
    return frame.with_columns(pl.col("input_tokens") + pl.col("base").is_not_null() * 2000)


def test_without_counts_a_conversation_that_goes_on_was_joined_midway(stored):
    frame = stored(going_on([joined(name) for name in "xyz"]))
    assert [lap[:3] for lap in hits_by_lap(frame)] == [pytest.approx([1700] * 3, abs=50)] * 3


def test_without_counts_a_canned_reply_is_no_history_even_if_the_conversation_goes_on():
    frame = going_on([joined(name, reply="ok") for name in "xyz"])
    assert hits_by_lap(frame)[0][:3] == pytest.approx([0, 500, 500], abs=50)


def test_each_server_is_primed_for_its_own_sessions():
    frame = chats([joined(name) for name in "wxyz"], cached_tokens=500)
    assert [row.family for row in plan_priming(Survey(Trace(frame), ReplayOptions()), 2).rows] == [0, 1]
