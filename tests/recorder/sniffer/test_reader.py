import random
from collections import Counter
from dataclasses import replace

import pytest

from testbed import packets
from testbed.packets import MS, START_NS, Connection, chat_reply, chat_request, in_time_order, pcap, pcapng
from tracekit.link.capture import to_call
from tracekit.recorder.sniffer.losses import Loss
from tracekit.recorder.sniffer.pcap import DamagedCaptureError, PacketSplitter
from tracekit.recorder.sniffer.reader import PacketReader

HELLO = [{"role": "user", "content": "hello"}]


def read(data, step=1 << 16, **limits):
    splitter, reader = PacketSplitter(), PacketReader(**limits)
    captures = [one for at in range(0, len(data), step) for one in reader.read(splitter.feed(data[at : at + step]))]
    return captures + reader.close(), +reader.calls.losses


def calls_in(captures):
    return {call.response_id: call for call in (to_call(one) for one in captures if not one.unfinished)}


def traffic(hosts=("10.0.0.1", "10.0.0.2"), mss=1448):
    """Nine calls on three kept connections, whose sequence numbers wrap."""
    connections = []
    for at in range(3):
        ends = (hosts[0], 40000 + at), (hosts[1], 8000)
        connections.append(Connection(*ends, at_ns=at * 7 * MS, seqs=(2**32 - 4000 * at, 2**31 - 900), mss=mss))
        for turn in range(3):
            connections[-1].call(3 * at + turn, after_ms=700)
        connections[-1].close(at % 2)
    return in_time_order(*connections)


@pytest.fixture(scope="module")
def truth():
    return calls_in(read(pcap(traffic()))[0])


def test_a_call_has_the_times_and_counts_of_the_wire(truth):
    call = truth["chatcmpl-0"]
    assert len(truth) == 9
    assert (call.start_ns, call.ttft_ns, call.end_ns) == (START_NS + 700 * MS, 50 * MS, START_NS + 820 * MS)
    assert (call.status, call.input_tokens, call.output_tokens) == ("ok", 800, 8)
    assert call.reply[0]["content"] == "".join(packets.words(0, 8))


@pytest.mark.parametrize(
    "data",
    [
        *(pytest.param(pcap(traffic(), link), id=link) for link in packets.LINK_TYPES),
        pytest.param(pcap(traffic(), order=">", tick_ns=1000), id="big-endian microseconds"),
        pytest.param(pcapng(traffic(), ("cooked2", "ethernet")), id="two interfaces"),
        pytest.param(pcapng(traffic()[:99], order=">") + pcapng(traffic()[99:], ("raw",)), id="two sections"),
        pytest.param(pcap(traffic(mss=3)), id="tiny segments"),
    ],
)
def test_every_kind_of_file_and_frame_gives_the_same_calls(data, truth):
    captures, losses = read(data, step=997)
    assert (calls_in(captures), losses) == (truth, {})


def test_ipv6_names_the_server_in_brackets():
    captures, losses = read(pcap(traffic(("fd00::1", "fd00::2"))))
    assert (len(captures), captures[0].server, losses) == (9, "http://[fd00::2]:8000", {})


def disturbed(segments, rng):
    """Repeated, merged as a network card or a resend does, and moved by up to a dozen places."""
    result, last_data = [], {}
    for segment in segments:
        result += [segment] * rng.choice([1, 1, 1, 2])
        before = last_data.get(flow := (segment.source, segment.destination))
        if segment.payload:
            last_data[flow] = segment
            if before and before.at_ns == segment.at_ns and rng.random() < 0.5:
                result.append(replace(segment, seq=before.seq, payload=before.payload + segment.payload))
    places = [at + rng.choice([0, 0, rng.uniform(0, 12)]) for at in range(len(result))]
    return [segment for _, segment in sorted(zip(places, result, strict=True), key=lambda pair: pair[0])]


@pytest.mark.parametrize("seed", range(30))
def test_reordered_repeated_and_merged_segments_change_nothing(seed, truth):
    rng = random.Random(seed)
    segments = [segment for segment in traffic() if seed % 2 or not segment.flags & packets.SYN]
    captures, losses = read(pcap(disturbed(segments, rng)), step=rng.choice([300, 1 << 16]))
    assert (calls_in(captures), losses) == (truth, {})


def test_any_one_lost_packet_costs_its_own_request_and_is_counted(truth):
    segments = traffic()
    for at, lost in enumerate(segments):
        if 40001 in (lost.source[1], lost.destination[1]):
            captures, losses = read(pcap(segments[:at] + segments[at + 1 :]))
            assert calls_in(captures) == {name: call for name, call in truth.items() if name != f"chatcmpl-{lost.call}"}
            assert losses == ({} if lost.call is None else {Loss.PACKETS: 1}), at


@pytest.mark.parametrize("seed", range(60))
def test_many_lost_packets_never_give_a_wrong_row(seed, truth):
    rng, segments = random.Random(seed), traffic()
    burst = rng.randrange(len(segments))
    dropped = {*rng.sample(range(len(segments)), rng.randint(1, 12)), *range(burst, burst + rng.choice([0, 30]))}
    spoilt = {f"chatcmpl-{segments[at].call}" for at in dropped if at < len(segments)} & truth.keys()
    kept = [segment for at, segment in enumerate(segments) if at not in dropped]
    if seed % 3 == 0:  # as tracekit's own tcpdump gives them
        kept = [segment for segment in kept if segment.payload or segment.flags != packets.ACK]
    captures, losses = read(pcap(disturbed(kept, rng) if seed % 2 else kept))
    assert calls_in(captures) == {name: call for name, call in truth.items() if name not in spoilt}
    assert abs(losses.total() - len(spoilt)) <= 1  # gaps can hide where one request ends and the next begins


def test_a_file_cut_anywhere_gives_the_calls_that_had_ended(truth):
    data = pcap(traffic())
    for size in range(0, len(data), 1499):
        assert calls_in(read(data[:size])[0]).items() <= truth.items()
    captures, losses = read(data[: len(data) * 9 // 10])
    assert (len(calls_in(captures)), losses) == (6, {Loss.UNDER_WAY_AT_END: 3})


def test_a_capture_that_begins_in_mid_reply_takes_the_next_request(truth):
    captures, losses = read(pcap([segment for segment in traffic() if segment.at_ns > START_NS + 780 * MS]))
    assert calls_in(captures) == {name: call for name, call in truth.items() if int(name[-1]) % 3}
    assert losses == {Loss.UNDER_WAY_AT_START: 3}


def test_a_lost_first_reply_on_an_old_connection_is_not_replaced_by_the_second():
    connection = Connection()
    connection.call(0)
    connection.call(1, after_ms=3000, seed=1)
    captures, losses = read(
        pcap([one for one in connection.segments if one.call == 1 or (one.call == 0 and one.source[1] == 40000)])
    )
    assert [call.body.get("seed") for call in calls_in(captures).values()] in ([], [1])
    assert losses[Loss.PACKETS] == 2 - len(captures)


def test_a_segment_that_the_network_lost_counts_from_when_it_was_sent_again():
    connection = Connection()
    connection.call(0)
    first_token = next(segment for segment in connection.segments if b"word0x0" in segment.payload)
    resent = replace(first_token, at_ns=first_token.at_ns + 3000 * MS)
    acks = (one for one in connection.segments if one.source[1] == 40000 and one.at_ns >= first_token.at_ns)
    unsent = {first_token, *acks}
    captures, losses = read(pcap([*(one for one in connection.segments if one not in unsent), resent]))
    assert (to_call(captures[0]).ttft_ns, losses) == (3050 * MS, {})


@pytest.mark.parametrize(
    ("ending", "side", "status"),
    [("close", 0, "cancelled"), ("reset", 0, "cancelled"), ("close", 1, "failed"), ("reset", 1, "failed")],
)
def test_who_breaks_the_connection_decides_the_status(ending, side, status):
    connection = Connection()
    connection.call(0, stop_after=3)
    getattr(connection, ending)(side)
    (call,) = calls_in(read(pcap(connection.segments))[0]).values()
    assert (call.status, call.end_ns - call.start_ns) == (status, 71 * MS)


def test_a_client_that_closes_its_own_half_still_gets_its_reply():
    connection = Connection()
    connection.write(0, chat_request(HELLO))
    connection.half_close(0)
    connection.write(1, b"".join(chat_reply(0, 4)), after_ms=5)
    assert calls_in(read(pcap(connection.segments))[0])["chatcmpl-0"].status == "ok"


def test_ports_that_are_used_again_are_a_new_connection():
    first, second = Connection(), Connection(at_ns=300 * MS, seqs=(777_000, 12))
    first.call(0)
    first.close()
    second.call(1)
    captures, losses = read(pcap(in_time_order(first, second)))
    assert (len(calls_in(captures)), losses) == (2, {})


def test_a_call_on_both_sides_of_nat_is_recorded_once(truth):
    both = [one for segment in traffic() for one in (segment, packets.through_nat(segment, "10.0.0.2", "172.17.0.2"))]
    captures, losses = read(pcap(both, "cooked2"))
    assert (len(captures), calls_in(captures), losses) == (9, truth, {Loss.RELAYED: 9})


def test_other_http_on_the_connection_does_not_shift_the_replies():
    connection = Connection()
    connection.write(0, b"PROXY TCP4 10.0.0.9 10.0.0.2 1 2\r\nHEAD /health HTTP/1.1\r\n\r\n")
    connection.write(1, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
    connection.write(0, b"GET /metrics HTTP/1.1\r\n\r\n")
    connection.write(1, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    connection.call(0, headers=b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n")
    head, body = chat_request(HELLO, b"Expect: 100-continue\r\n").split(b"\r\n\r\n")
    connection.write(0, head + b"\r\n\r\n")
    connection.write(1, b"HTTP/1.1 100 Continue\r\n\r\n")
    connection.write(0, body + chat_request(HELLO, seed=2))
    connection.write(1, b"".join(chat_reply(1, 4) + chat_reply(2, 5)), after_ms=5)
    captures, losses = read(pcap(connection.segments))
    got = [(call.output_tokens, call.body.get("seed")) for call in calls_in(captures).values()]
    assert (got, losses) == ([(8, None), (4, None), (5, 2)], {})


def test_a_lost_request_does_not_give_its_reply_to_the_one_pipelined_behind_it():
    connection = Connection()
    connection.call(0)
    connection.write(0, chat_request(HELLO, seed=1), call=1)
    connection.write(0, chat_request(HELLO, seed=2))
    connection.write(1, b"".join(chat_reply(1, 4) + chat_reply(2, 5)), after_ms=5)
    captures, losses = read(pcap([segment for segment in connection.segments if segment.call != 1]))
    assert (list(calls_in(captures)), losses) == (["chatcmpl-0"], {Loss.PACKETS: 2})


@pytest.mark.parametrize(
    ("request_bytes", "reply_bytes", "loss"),
    [
        (b"\x16\x03\x01\x02\x00\x01", b"\x16\x03\x03\x00\x7a\x02", Loss.TLS),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x00\x00\x00\x04", Loss.HTTP2),
        (
            b"GET /v1/responses HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
            b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x81\x00",
            Loss.WEBSOCKET,
        ),
        (chat_request(HELLO), b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n", Loss.BAD_HTTP),
    ],
    ids=["tls", "http2", "websocket", "bad chunk"],
)
def test_what_cannot_be_read_is_named(request_bytes, reply_bytes, loss):
    connection = Connection()
    connection.write(0, request_bytes)
    connection.write(1, reply_bytes)
    assert read(pcap(connection.segments)) == ([], {loss: 1})


def test_a_short_snap_length_and_one_direction_give_no_rows():
    captures, losses = read(pcap(traffic(), snap_length=200))
    assert (captures, losses[Loss.CUT_PACKETS]) == ([], sum(bool(one.payload) for one in traffic()))
    assert read(pcap([one for one in traffic() if one.destination[1] == 8000])) == ([], {Loss.ONE_DIRECTION: 9})


def test_idle_connections_are_forgotten_before_busy_ones():
    busy, idle = Connection(), [Connection(("10.0.1.1", 1024 + at), at_ns=(20 + at) * MS) for at in range(50)]
    busy.call(0, ttft_ms=100)
    captures, losses = read(pcap(in_time_order(busy, *idle)), max_connections=8)
    assert (len(captures), losses) == (1, {})


def test_past_the_limit_on_bytes_the_largest_request_goes():
    large, small = Connection(), Connection(("10.0.0.3", 40000))
    large.call(0, [{"role": "user", "content": "x" * 400_000}])
    small.call(1)
    captures, losses = read(pcap(in_time_order(large, small)), step=4096, max_buffered_bytes=100_000)
    assert (list(calls_in(captures)), losses) == (["chatcmpl-1"], {Loss.LIMIT: 1})


@pytest.mark.parametrize("seed", range(40))
def test_damaged_bytes_raise_nothing_else(seed):
    rng = random.Random(seed)
    data = bytearray((pcap, pcapng)[seed % 2](traffic(mss=400)[:150]))
    for _ in range(rng.choice([3, 40])):
        data[rng.randrange(len(data))] = rng.randrange(256)
    try:
        captures, _ = read(bytes(data))
    except DamagedCaptureError:
        return
    assert max(Counter(capture.number for capture in captures).values(), default=1) == 1
