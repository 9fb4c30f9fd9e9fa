"""A loop whose reading is always behind, so that it leaves whatever it can as bytes."""

import os
import signal
import threading
import time

import polars as pl
import pytest

from tests.replayer.scripted import Scripted, delta, framed, usage
from tests.replayer.test_stops import finish, replaying, until
from tracekit.common.units import MS, SECOND
from tracekit.run.read import open_run

WORDS = [f" w{number}" for number in range(30)]
BEHIND = "from tracekit.replayer.http.poller import Poller; Poller.is_behind = lambda *_: True"
ENDINGS = [
    lambda call: call.end(delta("length"), usage(40, len(WORDS))),
    lambda call: call.end({"error": {"message": "out of memory"}}),
    lambda call: call.raw(b"0\r\n\r\n"),
    lambda call: call.hang_up(),
    lambda call: call.raw(b"zz\r\nnot a chunk\r\n0\r\n\r\n"),
]


def stream(call, ending=ENDINGS[0]):
    call.start(delta(content=WORDS[0]))
    for word in WORDS[1:]:
        time.sleep(0.002)
        call.events(delta(content=word))
    ending(call)


def test_replies_are_logged_alike_whether_they_are_decoded_at_once_or_later(replay, in_worker):
    trace = {"arrival_ns": range(0, 100 * MS, 10 * MS), "output_tokens": len(WORDS)}
    with Scripted(lambda call: stream(call, ENDINGS[call.id % len(ENDINGS)])) as server:
        at_once = replay(trace, server.url)
        in_worker(BEHIND)
        later = replay(trace, server.url)
    outcome = ["status", "error_kind", "output_chunks", "finish_reason"]
    assert later.requests["status"].to_list() == ["ok", "failed", "failed", "failed", "failed"] * 2
    assert later.requests[outcome].equals(at_once.requests[outcome])
    assert later.chunks["id", "seq", "kind", "text"].equals(at_once.chunks["id", "seq", "kind", "text"])
    assert later.requests.select((pl.col("last_token_ns") <= pl.col("end_ns")).all()).item()


@pytest.mark.parametrize(
    "ending", [framed(delta("length"), b"data: [DONE]\r\n\r\n"), b"zz\r\n", b"0\r\nTrailer: a\r\n\r\n"]
)
def test_an_unusual_ending_frees_its_slot_though_the_connection_stays_open(replay, in_worker, ending):
    in_worker(BEHIND)
    with Scripted(lambda call: (stream(call, lambda _: call.raw(ending)), call.wait_for_close())) as server:
        run = replay({"arrival_ns": [0], "output_tokens": len(WORDS)}, server.url, timeout="60s")
    assert run.requests["end_ns"].item() < 30 * SECOND


def test_errors_in_mid_stream_still_stop_the_run(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(BEHIND)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    options = ["--concurrency", "4", "--max-error-rate", "10%"]
    with (
        Scripted(lambda call: stream(call, ENDINGS[1])) as server,
        replaying(tmp_path, [0] * 400, "--url", server.url, *options) as process,
    ):
        process.communicate(timeout=60)
    assert len(server.calls) < 400


def test_a_turn_still_hears_that_the_one_before_it_failed(replay, in_worker):
    in_worker(BEHIND)
    with Scripted(lambda call: stream(call, ENDINGS[1])) as server:
        run = replay({"parents": [[], [0]], "output_tokens": len(WORDS)}, server.url, on_failure="skip")
    assert run.requests["status"].to_list() == ["failed", "skipped"]


def test_a_slot_is_freed_and_an_interrupt_loses_no_reply_that_waits_to_be_decoded(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(BEHIND)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    last_has_come = threading.Event()

    def script(call):
        if call.id not in (0, 4):
            return stream(call)
        call.start(delta(content="a"))
        if call.id == 4:
            last_has_come.set()
        return call.wait_for_close()

    with Scripted(script) as server, replaying(tmp_path, [0] * 5, "--url", server.url, "--concurrency", "2") as process:
        until(last_has_come.is_set)
        process.send_signal(signal.SIGINT)
        finish(process, 130)
    requests = open_run(tmp_path / "run").requests.sort("id").collect()
    assert requests["status"].to_list() == ["cancelled", "ok", "ok", "ok", "cancelled"]
    assert requests["output_chunks"].to_list()[1:4] == [len(WORDS)] * 3
