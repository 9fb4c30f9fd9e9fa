"""Makes packet captures of LLM traffic whose every byte and time is known."""

import json
import struct
from dataclasses import dataclass, replace
from ipaddress import ip_address

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
MS = 1_000_000
START_NS = 1_800_000_000 * 10**9
KEY = "sk-made-up-0123456789abcdef"
LINK_TYPES = {"ethernet": 1, "vlan": 1, "cooked": 113, "cooked2": 276, "bsd": 0, "raw": 101}


@dataclass(frozen=True)
class Segment:
    at_ns: int
    source: tuple[str, int]
    destination: tuple[str, int]
    seq: int
    ack: int
    flags: int
    payload: bytes = b""
    call: int | None = None  # the call whose bytes these are


class Connection:
    """Both ends of a TCP connection. `segments` is what a capture of it would hold."""

    def __init__(self, client=("10.0.0.1", 40000), server=("10.0.0.2", 8000), *, at_ns=0, seqs=(1000, 5000), mss=1448):
        self.segments, self.now_ns, self.mss = [], START_NS + at_ns, mss
        self._ends, self._next = (client, server), list(seqs)
        self._send(0, SYN)
        self._send(1, SYN | ACK)
        self._send(0, ACK)

    def write(self, side, data, *, after_ms=0.0, call=None):
        """Side 0 is the client. The other side acknowledges it."""
        self.now_ns += round(after_ms * MS)
        for at in range(0, len(data), self.mss):
            self._send(side, ACK, data[at : at + self.mss], call)
        self._send(1 - side, ACK)

    def call(self, number, messages=None, *, tokens=8, after_ms=10, ttft_ms=50, itl_ms=10, stop_after=None, **request):
        """A streamed chat call. Returns the history that its next turn would begin with."""
        messages = messages or [{"role": "user", "content": f"Question {number}: " + "why is the sky blue? " * 150}]
        self.write(0, chat_request(messages, **request), after_ms=after_ms, call=number)
        head, role, *rest = chat_reply(number, tokens)
        self.write(1, head + role, call=number)
        for at, piece in enumerate(rest[:stop_after]):
            self.write(1, piece, after_ms=0 if at >= tokens else itl_ms if at else ttft_ms, call=number)
        return [*messages, {"role": "assistant", "content": "".join(words(number, tokens))}]

    def close(self, side=0, *, after_ms=1):
        self.now_ns += round(after_ms * MS)
        self._send(side, FIN | ACK)
        self._send(1 - side, FIN | ACK)
        self._send(side, ACK)

    def half_close(self, side):
        self._send(side, FIN | ACK)

    def reset(self, side, *, after_ms=1):
        self.now_ns += round(after_ms * MS)
        self._send(side, RST | ACK)

    def _send(self, side, flags, payload=b"", call=None):
        ack = self._next[1 - side] if flags & ACK else 0
        ends = self._ends[side], self._ends[1 - side]
        self.segments.append(Segment(self.now_ns, *ends, self._next[side] % 2**32, ack % 2**32, flags, payload, call))
        self._next[side] += len(payload) + bool(flags & (SYN | FIN))


def chat_request(messages, headers=b"", **options):
    body = json.dumps({"model": "secret-model", "messages": messages, "stream": True, **options}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: llm\r\nAuthorization: Bearer %b\r\n" % KEY.encode()
    return head + headers + b"Content-Length: %d\r\n\r\n" % len(body) + body


def words(number, tokens):
    return [f" word{number}x{at}" for at in range(tokens)]


def chat_reply(number, tokens):
    """What a server writes, piece by piece: its head, the role, each token, and the ending."""

    def chunk(data):
        event = b"data: %b\n\n" % (data if isinstance(data, bytes) else json.dumps(data).encode())
        return b"%x\r\n%b\r\n" % (len(event), event)

    def frame(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {"id": f"chatcmpl-{number}", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}

    usage = {"prompt_tokens": 800, "completion_tokens": tokens}
    return [
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nx-pod: pod-a\r\ntransfer-encoding: chunked\r\n\r\n",
        chunk(frame({"role": "assistant", "content": ""})),
        *(chunk(frame({"content": word})) for word in words(number, tokens)),
        chunk(frame({}, "stop") | {"usage": usage}) + chunk(b"[DONE]") + b"0\r\n\r\n",
    ]


def in_time_order(*connections):
    return sorted((segment for one in connections for segment in one.segments), key=lambda segment: segment.at_ns)


def through_nat(segment, outer, inner):
    """The same packet on the other side of a translation of one address."""
    ends = [(inner if host == outer else host, port) for host, port in (segment.source, segment.destination)]
    return replace(segment, source=ends[0], destination=ends[1])


def frame_of(segment, link="ethernet"):
    source, destination = ip_address(segment.source[0]), ip_address(segment.destination[0])
    ports = segment.source[1], segment.destination[1]
    tcp = struct.pack("!HHIIBBHI", *ports, segment.seq, segment.ack, 8 << 4, segment.flags, 65535, 0)
    tcp += b"\x01" * 12 + segment.payload
    if source.version == 4:
        ethertype, header = b"\x08\x00", struct.pack("!BxHHHBBH", 0x45, 20 + len(tcp), 0, 0x4000, 64, 6, 0)
    else:
        ethertype, header = b"\x86\xdd", struct.pack("!IHBB", 6 << 28, len(tcp), 6, 64)
    packet = header + source.packed + destination.packed + tcp
    return {
        "ethernet": bytes(12) + ethertype + packet + bytes(4),  # with a trailer, which is no part of the payload
        "vlan": bytes(12) + b"\x88\xa8\x00\x07\x81\x00\x00\x09" + ethertype + packet,
        "cooked": bytes(14) + ethertype + packet,
        "cooked2": ethertype + bytes(18) + packet,
        "bsd": b"\x02\x00\x00\x00" + packet,
        "raw": packet,
    }[link]


def pcap(segments, link="ethernet", *, order="<", tick_ns=1, snap_length=262144):
    magic = 0xA1B23C4D if tick_ns == 1 else 0xA1B2C3D4
    parts = [struct.pack(order + "IHHIIII", magic, 2, 4, 0, 0, snap_length, LINK_TYPES[link])]
    for segment in segments:
        frame, (seconds, ns) = frame_of(segment, link), divmod(segment.at_ns, 10**9)
        kept = frame[:snap_length]
        parts += [struct.pack(order + "IIII", seconds, ns // tick_ns, len(kept), len(frame)), kept]
    return b"".join(parts)


def pcapng(segments, links=("ethernet",), *, order="<"):
    """Each packet is seen on each of the interfaces. The first counts nanoseconds, and the others microseconds."""

    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack(f"{order}II{len(body)}sI", kind, len(body) + 12, body, len(body) + 12)

    parts = [block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1))]
    for number, link in enumerate(links):
        options = b"" if number else struct.pack(order + "HH5s3xHHB3x4x", 2, 5, b"veth0", 9, 1, 9)
        parts.append(block(1, struct.pack(order + "HHI", LINK_TYPES[link], 0, 0) + options))
    for segment in segments:
        for number, link in enumerate(links):
            frame, ticks = frame_of(segment, link), segment.at_ns // (1000 if number else 1)
            header = struct.pack(order + "IIIII", number, ticks >> 32, ticks % 2**32, len(frame), len(frame))
            parts.append(block(6, header + frame))
    return b"".join([*parts, block(5, bytes(12))])
