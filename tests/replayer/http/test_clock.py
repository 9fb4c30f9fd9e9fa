"""A wall clock that steps, and a loop that is held up. benchmarks/guest.py does the same with a real clock and disk."""

import itertools
import os
import signal
import socket
import sys
import threading
import time

import pytest

from tests.replayer.scripted import Scripted, delta, usage
from tests.replayer.test_stops import finish, replaying, until
from tracekit.common.units import MS, SECOND, US
from tracekit.replayer.http import clock
from tracekit.run.read import open_run

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's stamps")


@pytest.mark.parametrize("step_ns", [-MS, MS, -3600 * SECOND])
def test_a_step_is_followed_on_a_clock_that_is_slow_to_read(monkeypatch, step_ns):
    ticks, lead_ns = itertools.count(0, 30 * US), 10**18
    monkeypatch.setattr(clock, "monotonic_ns", lambda: next(ticks))
    monkeypatch.setattr(clock, "time_ns", lambda: next(ticks) + lead_ns)
    run_clock = clock.Clock(0)
    run_clock.checked_now()
    assert (run_clock.wall_zero_ns, run_clock.stepped_ns < 0) == (10**18, True)
    lead_ns += step_ns
    run_clock.checked_now()
    assert (run_clock.wall_zero_ns, run_clock.stepped_ns > 0) == (10**18 + step_ns, True)


def test_a_step_just_after_the_zero_is_chosen_does_not_move_the_schedule(replay, in_worker):
    in_worker("import time; real = time.time_ns; time.time_ns = lambda: real() + 3600 * 10**9")
    with Scripted() as server:
        assert replay({}, server.url).requests["sent_ns"].item() < 600 * SECOND


# The wall clock runs 200 ms ahead of the kernel's stamps until the worker is about to read the first token.
STEP_BEFORE_THE_READ = """
import socket, time
real, receive, lead = time.time_ns, socket.socket.recvmsg_into, [200 * 10**6]
time.time_ns = lambda: real() + lead[0]
def stepping(self, *arguments):
    read = receive(self, *arguments)
    lead[0] = 0
    return read
socket.socket.recvmsg_into = stepping
"""


@linux_only
def test_a_step_between_the_look_at_the_clock_and_the_read_does_not_shorten_ttft(replay, in_worker):
    in_worker(STEP_BEFORE_THE_READ)
    with Scripted(lambda call: (time.sleep(0.3), call.answer())) as server:
        row = replay({}, server.url).requests.row(0, named=True)
    assert row["first_token_ns"] - row["sent_ns"] >= 300 * MS


@linux_only
def test_such_a_step_does_not_misplace_a_chunk_in_mid_stream(replay, in_worker):
    def script(call):
        time.sleep(0.3)
        call.start(delta(content="a"))
        for word in ("STEP", "c", "d"):
            time.sleep(0.3 if word == "STEP" else 0.01)
            call.events(delta(content=word))
        call.end(delta("stop"), usage(9, 4))

    in_worker(
        STEP_BEFORE_THE_READ.replace("lead[0] = 0", "lead[0] *= b'STEP' not in bytes(arguments[0][0][: read[0]])")
    )
    with Scripted(script) as server:
        chunks = replay({"output_tokens": 50}, server.url).chunks.filter(text="STEP")
    assert chunks["at_ns"].item() == chunks["read_ns"].item()


@linux_only
@pytest.mark.parametrize("limit", ["--timeout", "--max-time"])
def test_a_reply_that_a_pause_holds_back_is_flagged_and_is_no_timeout(tmp_path, limit):
    paused = threading.Event()

    def script(call):
        call.start(delta(content="a"))
        paused.wait(60)
        call.events(delta(content="b" * (8 << 20)))  # more than the sockets hold
        call.end(delta("stop"), usage(9, 2))

    with Scripted(script) as server, replaying(tmp_path, [0], "--url", server.url, limit, "3s") as process:
        until(lambda: server.calls)
        time.sleep(0.2)
        os.killpg(process.pid, signal.SIGSTOP)
        paused.set()
        time.sleep(3)
        os.killpg(process.pid, signal.SIGCONT)
        report, _ = finish(process, 0)
    assert open_run(tmp_path / "run").requests.select("status", "flagged").collect().rows() == [("ok", True)]
    assert report["verdict"]["client"] == "behind"


# The worker stands still for a while when it first finds that the socket takes no more.
PAUSE_IN_THE_UPLOAD = """
import socket, time
send, pauses = socket.socket.send, [0.2]
def pausing(self, data):
    try:
        return send(self, data)
    except BlockingIOError:
        time.sleep(pauses.pop() if pauses and self.family == socket.AF_INET else 0)
        raise
socket.socket.send = pausing
"""


def test_an_upload_that_a_pause_holds_back_is_flagged(replay, in_worker):
    def read_late(call):
        time.sleep(0.1)
        call.rfile.read(int(call.headers["Content-Length"]))
        call.start(delta(content="a"))
        time.sleep(0.1)
        call.end(delta("stop"))

    in_worker(PAUSE_IN_THE_UPLOAD)
    with Scripted() as server:
        server.unread[0] = read_late
        requests = replay({"input_tokens": 1_500_000}, server.url).requests
    assert requests.select("status", "flagged").rows() == [("ok", True)]


@linux_only
@pytest.mark.parametrize(("pause_between_s", "merged"), [(0, 0), (0.02, 11)])
def test_events_read_late_count_as_merged_only_if_they_were_written_apart(tmp_path, pause_between_s, merged):
    paused, written = threading.Event(), threading.Event()
    events = [delta(content="word" * 50)] * 12  # three segments of an Ethernet path

    def script(call):
        call.start(delta(content="a"))
        paused.wait(60)
        for together in [[event] for event in events] if pause_between_s else [events]:
            time.sleep(pause_between_s)
            call.events(*together)
        written.set()
        time.sleep(1)
        call.end(delta("stop"), usage(9, 13))

    with Scripted(script) as server:
        server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
        with replaying(tmp_path, [0], "--url", server.url) as process:
            until(lambda: server.calls)
            time.sleep(0.2)
            os.killpg(process.pid, signal.SIGSTOP)
            time.sleep(0.05)
            paused.set()
            written.wait(60)
            time.sleep(0.05)
            os.killpg(process.pid, signal.SIGCONT)
            finish(process, 0)
    assert open_run(tmp_path / "run").requests.collect()["merged_chunks"].item() == merged


def test_the_replica_header_is_kept_in_any_letter_case(replay):
    def script(call):
        body = b'{"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]}'
        call.raw(b"HTTP/1.1 200 OK\r\nX-POD: gpu-3\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    with Scripted(script) as server:
        assert replay({}, server.url, replica_header="x-Pod").requests["replica"].to_list() == ["gpu-3"]
