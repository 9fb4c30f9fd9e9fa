import gzip
import json
import os
import shutil
import subprocess
import sys

import polars as pl
import pytest

import tracekit
from testbed import packets
from testbed.packets import KEY, MS, Connection, chat_request, in_time_order, pcap, pcapng
from tracekit.common.errors import InputError, TracekitError
from tracekit.recorder.sniffer import sources
from tracekit.recorder.sniffer.pcap import PacketSplitter
from tracekit.recorder.sniffer.tcpdump import capture_filter
from tracekit.run.read import open_run
from tracekit.trace.read import read_trace

can_capture = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("tcpdump"), reason="needs tcpdump and root")


def conversations():
    """Two conversations of two turns. The one that begins first ends last."""
    slow, quick = Connection(), Connection(("10.0.0.3", 40000), at_ns=5 * MS)
    for connection, number, tokens in ((slow, 0, 30), (quick, 2, 4)):
        history = connection.call(number, tokens=tokens)
        connection.call(number + 1, [*history, {"role": "user", "content": "go on"}], tokens=tokens, after_ms=1000)
    return in_time_order(slow, quick)


@pytest.fixture
def listen(tmp_path, monkeypatch):
    """Pipes a capture to `record --sniff -`, and gives the trace and the run."""

    def run(data, **options):
        (tmp_path / "input").write_bytes(data)
        with (tmp_path / "input").open() as stream:
            monkeypatch.setattr(sys, "stdin", stream)
            (tmp_path / "input").unlink()
            tracekit.record(tmp_path / "trace.parquet", sniff="-", run=tmp_path / "run", **options)
        return read_trace(tmp_path / "trace.parquet"), open_run(tmp_path / "run")

    return run


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    rows = [pl.read_parquet(path).to_dicts() if path.suffix == ".parquet" else path.read_text() for path in files]
    return repr(rows)


@pytest.mark.parametrize("no_text", [False, True])
def test_the_run_has_the_traces_ids_and_the_wires_times(listen, no_text):
    trace, run = listen(pcap(conversations()), no_text=no_text, replica_header="X-Pod")
    requests, chunks = run.requests.collect(), run.chunks.collect()
    assert trace["parents"].to_list() == [[], [], [1], [0]]
    assert trace["think_ns"].to_list() == [None, None, 1000 * MS, 1000 * MS]
    assert requests.select("id", "session", "model", "arrival_ns").equals(
        trace.select("id", "session", "model", "arrival_ns")
    )
    assert requests["turn"].to_list() == [1, 1, 2, 2]
    assert requests.select("sent_ns", "first_token_ns", "last_token_ns", "end_ns").row(1) == tuple(
        ms * MS for ms in (5, 55, 85, 85)
    )
    assert requests["replica"].unique().to_list() == ["replica-0" if no_text else "pod-a"]
    assert requests["ideal_cached_tokens"][3] > 700
    tokens = chunks.filter(kind="text", id=0)
    assert tokens["at_ns"].to_list() == [(50 + 10 * at) * MS for at in range(30)]
    assert tokens["gap_ns"].to_list() == [None] + 29 * [10 * MS]
    figures = tracekit.report(run.path).figures
    assert (figures["ttft_ms"]["p50"], figures["tpot_ms"]["p50"]) == (50, 10)
    assert (figures["verdict"]["client"], figures["verdict"]["workload"]) == ("ok", None)


def refused_with_an_echo():
    connection = Connection(("10.0.0.4", 40000))
    request = chat_request([{"role": "user", "content": "private"}], api_key="provider-key-123456")
    connection.write(0, request.replace(b" HTTP/1.1", b"?key=provider-key-in-url HTTP/1.1", 1))
    message = f"'private' refused for {KEY} and provider-key-123456 at ?key=provider-key-in-url"
    error = json.dumps({"error": {"message": message}}).encode()
    connection.write(1, b"HTTP/1.1 401 No\r\nContent-Length: %d\r\n\r\n%b" % (len(error), error), after_ms=1)
    return connection.segments


def test_no_key_is_stored_even_where_the_server_echoes_it(listen, tmp_path):
    _, run = listen(pcap(refused_with_an_echo()))
    assert run.requests.collect()["error"].item() == "'private' refused for [hidden] and [hidden] at ?key=[hidden]"
    assert KEY not in everything_in(tmp_path) and "provider-key" not in everything_in(tmp_path)


def test_without_text_nothing_names_or_quotes_anything(listen, tmp_path):
    listen(pcap([*refused_with_an_echo(), *conversations()]), no_text=True, replica_header="x-pod")
    stored = everything_in(tmp_path)
    for word in (KEY, "private", "sky", "word0", "secret-model", "chatcmpl", "10.0.0", "pod-a", "1800000000"):
        assert word not in stored


def test_a_request_under_way_at_the_end_is_in_the_run_and_not_in_the_trace(listen, capsys):
    trace, run = listen(pcap(conversations())[:-3000])
    assert trace["status"].to_list() == ["ok"] * 3
    last = run.requests.collect().row(-1, named=True)
    assert (last["id"], last["status"], last["error_kind"]) == (3, "cancelled", "interrupted")
    assert last["session"] == trace["session"][0]
    assert "under way when the capture ended, left out: 1." in capsys.readouterr().err


def test_the_run_says_when_the_server_had_other_work(listen):
    _, run = listen(pcap([segment for segment in conversations() if segment.at_ns > packets.START_NS + 70 * MS]))
    assert run.info.recording.whole_from_ns == 0  # those under way had ended before the first whole request
    _, run = listen(pcap(conversations()), duration="1200ms", force=True)
    assert run.info.recording.whole_to_ns == 1085 * MS


def test_lost_requests_are_counted_in_the_report(listen):
    trace, run = listen(pcap([segment for segment in conversations() if b"word3x2" not in segment.payload]))
    assert (trace.height, run.info.recording.lost) == (3, 1)
    assert tracekit.report(run.path).figures["verdict"]["client"] == "behind"


def test_a_duration_lets_the_calls_that_began_in_it_finish(listen, monkeypatch, capsys):
    monkeypatch.setattr(sources, "_READ_BYTES", 2000)
    monkeypatch.setattr(sources, "_GATHER_S", 0)
    trace, run = listen(pcap(conversations()), duration="100ms")
    assert trace["output_tokens"].to_list() == [30, 4]
    assert "Waiting for 1 request in flight" in capsys.readouterr().err
    assert run.info.recording.whole_to_ns is None  # no later call came before these had ended


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (pcap(conversations(), snap_length=96), TracekitError, "-s 0"),
        (b"12:00:00.000 IP 10.0.0.1.40000 > 10.0.0.2.8000: Flags [S]\n", InputError, "is not pcap"),
        (pcap([]), TracekitError, "No packet came"),
    ],
    ids=["snap length", "text", "empty"],
)
def test_a_recording_of_nothing_says_why_and_leaves_nothing(listen, tmp_path, data, error, words):
    with pytest.raises(error, match=words):
        listen(data)
    assert list(tmp_path.iterdir()) == []


def test_rotated_files_are_one_capture_in_any_order(tmp_path):
    segments = conversations()
    (tmp_path / "a").write_bytes(gzip.compress(pcapng(segments[40:])))
    (tmp_path / "b").write_bytes(pcap(segments[:40]) + b"\x01\x02")
    imported = tracekit.import_trace([tmp_path / "a", tmp_path / "b"], tmp_path / "trace.parquet", run=tmp_path / "run")
    assert read_trace(imported)["output_tokens"].to_list() == [30, 4, 4, 30]
    assert open_run(tmp_path / "run").requests.collect()["output_chunks"].to_list() == [30, 4, 4, 30]
    assert imported.notes[0] == f"{tmp_path / 'b'} is cut short, and was read up to there"


@pytest.mark.parametrize(
    ("script", "words"),
    [(None, "not installed"), ('echo "tcpdump: any: You don\'t have permission" >&2; exit 1', "setcap cap_net_raw")],
)
def test_a_tcpdump_that_cannot_run_is_explained(tmp_path, monkeypatch, script, words):
    program = tmp_path / "tcpdump"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: script and str(program))
    with pytest.raises(TracekitError, match=words):
        tracekit.record(tmp_path / "trace.parquet", sniff=18899)
    assert list(tmp_path.iterdir()) == [program]


@pytest.mark.skipif(not shutil.which("tcpdump"), reason="needs tcpdump")
@pytest.mark.parametrize("hosts", [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")])
def test_the_filter_drops_bare_acknowledgements_and_nothing_else(hosts):
    connection = Connection((hosts[0], 40000), (hosts[1], 8000))
    connection.call(0)
    connection.close()
    command = ["tcpdump", "-r", "-", "-w", "-", capture_filter(8000)]
    kept = subprocess.run(command, input=pcap(connection.segments), capture_output=True, check=True).stdout
    wanted = [packets.frame_of(one) for one in connection.segments if one.payload or one.flags != packets.ACK]
    assert [frame for _, _, frame in PacketSplitter().feed(kept)] == wanted


APP = """import json, os, urllib.request
messages = []
for turn in range(3):
    messages.append({"role": "user", "content": f"question {turn} " * 400})
    body = json.dumps({"model": "m", "messages": messages, "max_tokens": 20, "stream": turn == 2}).encode()
    reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
    messages.append(turn == 2 or json.loads(reply)["choices"][0]["message"])
"""


@can_capture
def test_the_wire_and_the_proxy_give_the_same_trace_and_run(tmp_path, sim_url):
    proxy = [sys.executable, "-m", "tracekit", "record", "--upstream", sim_url, "-o", tmp_path / "proxy.parquet"]
    proxy += ["--run", tmp_path / "proxy", "--", sys.executable, "-c", APP]
    port = int(sim_url.rpartition(":")[2])
    tracekit.record(tmp_path / "wire.parquet", sniff=port, run=tmp_path / "wire", command=list(map(str, proxy)))
    traces = [read_trace(tmp_path / f"{name}.parquet").drop(pl.col("^.*_ns$")) for name in ("wire", "proxy")]
    assert traces[0]["parents"].to_list() == [[], [0], [1]]
    assert traces[0].equals(traces[1])
    runs = [open_run(tmp_path / name) for name in ("wire", "proxy")]
    assert runs[0].requests.drop(pl.col("^.*_ns$")).collect().equals(runs[1].requests.drop(pl.col("^.*_ns$")).collect())
    assert runs[0].chunks.select("id", "data").collect().equals(runs[1].chunks.select("id", "data").collect())
