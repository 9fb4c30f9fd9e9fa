import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracekit.wire import sse
from tracekit.wire.sse import COMMENT, STRAY, EventTooLargeError, Framer


def events(*pieces):
    framer = Framer()
    return [event for piece in pieces for event in framer.feed(piece)] + framer.close()


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"data: a\n\ndata: b\n\n", [("", b"a"), ("", b"b")]),
        (b"data:a\r\n\r\ndata:  b\r\r", [("", b"a"), ("", b" b")]),
        (b"event: x\ndata: a\ndata: b\n\ndata: c\n\n", [("x", b"a\nb"), ("", b"c")]),
        (b"\xef\xbb\xbfdata: a\n\n", [("", b"a")]),
        (b": ping\n\nid: 1\nretry: 5\n\nevent: x\n\ndata\n\n", [(COMMENT, b"ping"), ("", b"")]),
        ("data: a\u2028b\x85c\n\n".encode(), [("", "a\u2028b\x85c".encode())]),
        (b'error: {"code":500}\n\n<html>\n', [("error", b'{"code":500}'), (STRAY, b"<html>")]),
        (b"data: [DONE]\n", [("", b"[DONE]")]),
    ],
)
def test_events_are_the_same_wherever_two_cuts_fall(stream, expected):
    for first, second in itertools.combinations_with_replacement(range(len(stream) + 1), 2):
        assert events(stream[:first], stream[first:second], stream[second:]) == expected


def test_every_way_of_cutting_a_short_stream_gives_the_same_events():
    stream = b":\n\ndata: a\r\n\r\n:"
    for cuts in itertools.product([False, True], repeat=len(stream) - 1):
        edges = [0, *itertools.compress(range(1, len(stream)), cuts), len(stream)]
        pieces = [stream[start:end] for start, end in itertools.pairwise(edges)]
        assert events(*pieces) == [(COMMENT, b""), ("", b"a"), (COMMENT, b"")]


@given(
    st.lists(
        st.sampled_from(
            [
                b"data: x\n\n",
                b"event: e\ndata: x\n\n",
                b"data: ",
                b"event: e",
                b"\n",
                b"\r",
                b"\r\n",
                b":",
                b"\xef\xbb\xbf",
                b"y",
            ]
        )
    ),
    st.data(),
)
def test_cuts_never_change_the_events(parts, data):
    stream = b"".join(parts)
    edges = sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})
    assert events(*parts) == events(stream) == events(*(stream[start:end] for start, end in itertools.pairwise(edges)))


def test_a_line_of_megabytes_is_one_event():
    assert events(b"data: ", *[b"x" * 1000] * 8000, b"\n\n") == [("", b"x" * 8_000_000)]


@pytest.mark.parametrize("piece", [b"x" * 100, b"data: x\n" * 10])
def test_an_event_without_end_is_refused(monkeypatch, piece):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1000)
    with pytest.raises(EventTooLargeError):
        events(b"data: ", *[piece] * 20)
    assert len(events(*[b"\ndata: x\n"] * 1000)) == 1000
