import asyncio
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import polars as pl
import pytest

import tracekit
from tests.content.test_anonymize import everything_in
from tests.recorder.upstream import HANG, answer
from tracekit.common.scratch import Scratch
from tracekit.link.capture import Capture
from tracekit.link.journal import JournalWriter, read_journal, start_journal
from tracekit.link.seal import seal
from tracekit.recorder.writer import CaptureWriter, WriterSettings
from tracekit.trace.read import read_trace

CHAT = "/v1/chat/completions"


def body(*texts):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return json.dumps({"model": "MARKER", "user": "MARKER", "messages": messages}).encode()


@contextmanager
def recorder(folder, *args):
    command = [sys.executable, "-m", "tracekit", "record", "--port", "0", *args]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = "".join(process.stderr.readline() for _ in range(3))
            port = re.search(r"OPENAI_BASE_URL=http://127.0.0.1:(\d+)/v1", said)[1]
            with closing(HTTPConnection("127.0.0.1", int(port), timeout=30)) as client:
                yield process, client, said
        finally:
            process.kill()


def post(client, data, path=CHAT, **headers):
    client.request("POST", path, data, {name.replace("_", "-"): value for name, value in headers.items()})
    return client.getresponse().read()


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_sigterm_keeps_everything_but_credentials(tmp_path, upstream):
    url = upstream.url.replace("//", "//me:SECRET@") + "?key=SECRET"
    with recorder(tmp_path, "--upstream", url) as (process, client, said):
        keys = {"Authorization": "SECRET", "x_api_key": "SECRET", "Cookie": "SECRET"}
        assert post(client, body("hi"), f"{CHAT}?api-key=SECRET", **keys) == answer()
        assert post(client, b"not JSON") == post(client, b"{}", "/v1/files/SECRET-0123456789/parts") == answer()
        post(client, body("hi", "Hello", "\ud800"))
        upstream.scripts.append([HANG])
        client.request("POST", CHAT, body("late"))
        wait_for(lambda: upstream.requests.qsize() == 5)
        journal = tmp_path / "trace.parquet.journal"
        assert (journal.stat().st_mode & 0o777, b"SECRET" in journal.read_bytes()) == (0o600, False)
        process.terminate()
        said += process.stderr.read()
        assert process.wait() == 130
    assert os.listdir(tmp_path) == ["trace.parquet"]
    path = tmp_path / "trace.parquet"
    assert read_trace(path).select("status", "parents").rows() == [("ok", []), ("ok", [0]), ("cancelled", [])]
    assert path.stat().st_mode & 0o777 == 0o600
    assert "SECRET" not in said + everything_in(path).decode(errors="replace")
    assert "not JSON" in said
    assert re.search(r"unrecorded.*\n +1  /v1/files/\*/parts\n", said)
    assert "3 requests in 2 sessions" in said


def test_after_a_kill_the_journal_is_imported_and_not_overwritten_and_nothing_runs_on(tmp_path, upstream):
    with recorder(tmp_path, "--upstream", upstream.url, "--", "sh", "-c", "touch up; sleep 100") as (
        process,
        client,
        _,
    ):
        wait_for((tmp_path / "up").exists)
        post(client, body("hi"))
        post(client, body("hi", "Hello", "more"))
        journal = tmp_path / "trace.parquet.journal"
        wait_for(lambda: journal.read_bytes().count(b"\n") == 3)
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=30)  # which ends only when every child has let go of standard error
    with pytest.raises(tracekit.InputError, match="tracekit import"):
        tracekit.record(tmp_path / "trace.parquet", upstream=upstream.url, port=0, force=True)
    tracekit.import_trace([journal], tmp_path / "saved.parquet")
    assert read_trace(tmp_path / "saved.parquet")["parents"].to_list() == [[], [0]]


def test_without_text_none_reaches_the_disk_and_max_requests_stops_it(tmp_path, upstream):
    with recorder(tmp_path, "--upstream", upstream.url, "--no-text", "--max-requests", "2") as (process, client, _):
        post(client, body("MARKER"), x_session_id="MARKER")
        journal = tmp_path / "trace.parquet.journal"
        wait_for(lambda: journal.read_bytes().count(b"\n") == 2)
        on_disk = journal.read_bytes()
        post(client, body("MARKER", "Hello", "MARKER"), x_session_id="MARKER")
        assert process.wait(30) == 0
    assert not re.search(b"MARKER|Hello|127.0.0.1", on_disk + everything_in(tmp_path / "trace.parquet"))
    rows = read_trace(tmp_path / "trace.parquet")
    assert rows.select("session", "parents", "input_tokens").rows() == [("session-0", [], 11), ("session-0", [0], 11)]


APP = """
import os, sys, urllib.request
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", sys.argv[1].encode()).read()
urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", sys.argv[1].encode()).read()
sys.exit(3)
"""


def test_a_command_is_recorded_from_a_running_event_loop_and_its_failure_is_reported(tmp_path, sim_url):
    async def notebook():
        tracekit.record(tmp_path / "t", upstream=sim_url, command=[sys.executable, "-c", APP, body("hi").decode()])

    with pytest.raises(tracekit.TracekitError, match="ended with status 3"):
        asyncio.run(notebook())
    assert read_trace(tmp_path / "t")["api"].to_list() == ["chat", "messages"]


def test_a_first_ctrl_c_while_the_trace_is_written_does_not_stop_that(tmp_path, sim_url, monkeypatch):
    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return seal(*arguments, **options)

    monkeypatch.setattr("tracekit.jobs.recording.traffic.seal", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tracekit.record(tmp_path / "t", upstream=sim_url, command=[sys.executable, "-c", APP, body("hi").decode()])
    assert os.listdir(tmp_path) == ["t"]
    assert read_trace(tmp_path / "t").height == 2


def test_a_recording_of_nothing_ends_on_time_and_leaves_no_file(tmp_path, upstream):
    with pytest.raises(tracekit.TracekitError, match="Nothing was recorded"):
        tracekit.record(tmp_path / "t", upstream=upstream.url, duration="50ms", command=["sleep", "100"])
    assert not os.listdir(tmp_path)


@pytest.fixture
def writer(tmp_path):
    start_journal(path := tmp_path / "j", {})
    with closing(JournalWriter(path)) as journal, closing(Scratch(20_000, 1 << 30)) as scratch:
        yield lambda **settings: (CaptureWriter(WriterSettings(str(path), **settings), journal, scratch), path)


def turn(number, *texts):
    sent = {"body": [body(*texts)], "http_status": 200, "reply": [answer()]}
    return Capture("chat", 2 * number, end_ns=2 * number + 1, number=number, **sent)


def test_sampling_keeps_whole_sessions(writer):
    writer, path = writer(sample=0.25)
    for number in range(900):
        writer.take(turn(number, f"I am {number % 300}", *["Hello", "more"] * (number // 300)))
    sizes = read_journal(path)["session"].value_counts()["count"]
    assert set(sizes) == {3}
    assert 30 < len(sizes) < 130


def test_a_full_disk_loses_only_what_could_not_be_written(writer):
    writer, path = writer()
    writer.take(turn(0, "a"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
    try:
        writer.take(turn(1, "a", "Hello", "b"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.take(turn(2, "a", "Hello", "b", "Hello", "c"))
    assert (writer.tally.recorded, writer.tally.lost) == (2, 1)
    assert "could not be written" in writer.tally.problem
    assert read_trace(read_journal(path)).select("id", pl.col("added").list.len()).rows() == [(0, 1), (2, 5)]


@pytest.mark.parametrize("text", [True, False])
def test_a_full_disk_under_the_index_is_told_and_loses_no_request(writer, text):
    writer, path = writer(text=text)
    for number in range(400):
        if number == 100:  # which is how SQLite meets a full disk
            writer._scratch.files[0].execute("PRAGMA max_page_count = 1")
        writer.take(turn(number, f"I am {number}"))
    for number, person in ((400, 0), (401, 350)):
        writer.take(turn(number, f"I am {person}", "Hello", "more"))
    assert "will go on as new sessions" in writer.tally.problem
    last = read_trace(read_journal(path)).tail(2)
    assert last.select("id", "parents", "base").rows()[0] == (400, [], None)
    assert last.select("id", "parents").rows()[1] == (401, [350])


@pytest.mark.parametrize("text", [True, False])
def test_odd_bodies_are_recorded_or_counted_and_never_spoil_the_trace(writer, text):
    writer, path = writer(text=text)
    odd = [None, 1, "", [], [[]], {}, {"role": 5, "content": {"type": 1}}, {"role": "\udc00", "tool_calls": [None, 7]}]
    bodies = [{"messages": each, "model": each, "tools": each} for each in odd] + [{"messages": odd}]
    data = [json.dumps(each).encode() for each in bodies]
    data += [b'{"messages":[%b]}' % (b"[" * depth + b"]" * depth) for depth in (300, 1020, 100_000)]
    for number, sent in enumerate(data):
        writer.take(Capture("chat", number, body=[sent], http_status=200, reply=[answer()], number=number))
    huge = answer().replace(b"11", b"99999999999")
    writer.take(Capture("completions", 50, body=[b'{"prompt":[1,2,3]}'], http_status=200, reply=[huge], number=50))
    assert writer.tally.recorded + writer.tally.lost == len(data)  # null messages make no LLM call
    assert read_trace(read_journal(path)).height == writer.tally.recorded >= len(bodies)


def test_bare_record_writes_a_chat_workload_and_names_upstream(cli, tmp_path):
    assert re.search("chat workload(?s:.*)--upstream", cli("record").stderr)
    assert read_trace(tmp_path / "trace.parquet").height > 10


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"no_text": True}, "--no-text is for recording live traffic"),
        ({"command": ["app"]}, "Add --upstream"),
        ({"upstream": "localhost:1", "seed": 0}, "--seed is for synthetic workloads"),
        ({"upstream": "localhost:1", "sample": "200%"}, "--sample"),
        ({"upstream": "localhost:1", "max_requests": 0}, "--max-requests"),
        ({"upstream": "localhost:1", "port": 70_000}, "--port"),
        ({"upstream": "ftp://localhost"}, "--upstream"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, options, said):
    with pytest.raises(tracekit.InputError, match=said):
        tracekit.record(tmp_path / "t", **options)
    assert not os.listdir(tmp_path)
