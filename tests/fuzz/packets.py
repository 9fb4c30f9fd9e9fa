"""Fuzzes the packet reader. It needs atheris, and is not part of the test run.

python -m tests.fuzz.packets -max_total_time=120 CORPUS_FOLDER

An input is tried as a capture file, and as a script of segments, so that TCP and HTTP are reached without luck.
"""

import sys
from contextlib import suppress

import atheris

from testbed.packets import MS, START_NS, Connection, Segment, pcap

with atheris.instrument_imports(include=["tracekit.recorder.sniffer"]):
    from tracekit.link.replies import RecordedReply
    from tracekit.recorder.sniffer.pcap import DamagedCaptureError, PacketSplitter
    from tracekit.recorder.sniffer.reader import PacketReader

_ENDS = ("10.0.0.1", 40000), ("10.0.0.2", 8000)
_KNOWN = Connection()
_KNOWN.call(0, [{"role": "user", "content": "hi"}], tokens=2)
_PAYLOADS = [
    *(segment.payload for segment in _KNOWN.segments if segment.payload),
    b"HEAD / HTTP/1.1\r\n\r\n",
    b"POST /v1/messages HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\nTransfer-Encoding: chunked\r\n\r\n",
    b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\n",
    b"0\r\n\r\n",
    b"",
]


def scripted(data):
    script, positions, now_ns = atheris.FuzzedDataProvider(data), [2**32 - 50, 7], START_NS
    while script.remaining_bytes():
        side, flags = (
            script.ConsumeIntInRange(0, 1),
            script.PickValueInList([0x10] * 8 + [0x11, 0x02, 0x12, 0x04, 0x14]),
        )
        payload = script.PickValueInList(_PAYLOADS) + script.ConsumeBytes(script.PickValueInList([0, 0, 0, 9]))
        slips = [script.PickValueInList([0] * 8 + [1, -1, 200, -200, 2**29]) for _ in range(2)]
        seq, ack = positions[side] + slips[0], positions[1 - side] + slips[1]
        now_ns += script.PickValueInList([1, 1, 1, -3000, 1500, 70_000]) * MS
        positions[side] = max(positions[side], seq + len(payload) + bool(flags & 0x03))
        yield Segment(now_ns, _ENDS[side], _ENDS[1 - side], seq % 2**32, ack % 2**32, flags, payload)


def read(data):
    splitter, reader, captures = PacketSplitter(), PacketReader(4, 2000), []
    with suppress(DamagedCaptureError):
        for at in range(0, len(data), 500):
            captures += reader.read(splitter.feed(data[at : at + 500]))
    captures += reader.close()
    assert reader.calls.in_flight == 0 and reader.calls.held_bytes == 0
    assert len({capture.number for capture in captures}) == len(captures)
    for capture in captures:
        assert capture.end_ns >= capture.start_ns and len(capture.reply) == len(capture.reply_ns)
        assert all(capture.start_ns <= at_ns for at_ns in capture.reply_ns)
        RecordedReply(capture).columns()


def one_input(data):
    read(data)
    read(pcap(scripted(data)))


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
