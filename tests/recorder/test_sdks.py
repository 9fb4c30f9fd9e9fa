import json
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import polars as pl
import pytest

import tracekit
from tests.link.test_link import prompts
from tests.recorder.test_record import wait_for
from tests.recorder.upstream import answer, whole
from tracekit.trace.read import read_trace

TRACES = Path(__file__).parents[2] / "traces"
REPLAY = "import os, sys, tracekit; tracekit.replay(sys.argv[1], url=os.environ['OPENAI_BASE_URL'], output=sys.argv[2],"
REPLAY += " salt='none', history='recorded', speed='max')"


def bodies(trace):
    return [json.dumps(each) for each in zip(trace["api"], prompts(trace), trace["tools"], strict=True)]


def assert_resent(trace, replayed, *columns):
    """Each body came once. The probes differ, and so do the bodies that the check sends under a salt of its own."""
    sent, again = (rows.select(*columns, body=pl.Series(bodies(rows))).sort("body") for rows in (trace, replayed))
    assert again.filter(pl.col("body").is_in(bodies(trace))).equals(sent)


def record_a_replay(trace, url, folder):
    command = [sys.executable, "-c", REPLAY, str(trace), str(folder / "run")]
    return read_trace(tracekit.record(folder / "replayed.parquet", upstream=url, command=command))


def check_conversations(trace):
    assert trace["status"].to_list() == ["ok"] * 12
    for _, turns in trace.group_by("session"):
        first, second, _ = turns["id"]
        assert turns["parents"].to_list() == [[], [first], [second]]
        assert turns["think_ns"].min() >= 500_000_000  # the apps sleep this long
        assert [added[0]["reply_to"] for added in turns["added"].to_list()] == [None, first, second]


def test_the_sample_recording_replays_its_own_messages(tmp_path, sim_url):
    trace = read_trace(TRACES / "sdk-apps.parquet")
    check_conversations(trace)
    assert_resent(trace, record_a_replay(TRACES / "sdk-apps.parquet", sim_url, tmp_path))


@pytest.fixture
def tool_calling_url(shared):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [shared / "rig/real-server", str(port), "-fa", "off", "--chat-template-file", TRACES / "tools.jinja"]

    def is_healthy():
        assert server.poll() is None, "the real server did not start"
        try:
            return urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
        except OSError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(is_healthy, seconds=600)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.rig
@pytest.mark.timeout(900)
def test_both_sdks_with_tool_loops_on_a_real_server(tmp_path, tool_calling_url):
    command = [sys.executable, str(TRACES / "record_sdk_apps.py")]
    path = tracekit.record(tmp_path / "t.parquet", upstream=tool_calling_url, command=command)
    check_conversations(trace := read_trace(path))
    assert_resent(trace, record_a_replay(path, tool_calling_url, tmp_path), "input_tokens")


def test_a_real_sdks_retry_is_marked(tmp_path, upstream):
    upstream.scripts += [[whole(b"{}", b"429 Slow", b"retry-after-ms: 1\r\n")], [whole(answer())]]
    app = "import openai; openai.OpenAI(api_key='k').chat.completions.create(model='m', messages=[{'content': 'hi'}])"
    trace = read_trace(tracekit.record(tmp_path / "t", upstream=upstream.url, command=[sys.executable, "-c", app]))
    assert trace.select("status", "session").rows() == [("retried", "session-0"), ("ok", "session-0")]
