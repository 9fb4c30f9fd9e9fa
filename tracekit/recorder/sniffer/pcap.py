"""Cuts the bytes of a pcap or pcapng file, or of such a stream, into packets."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from tracekit.common.units import SECOND, US

Packet = tuple[int, int, bytes]
"""When it was seen in Unix nanoseconds, its link type, and the frame."""

# By the first four bytes: the byte order, and the nanoseconds in one tick of the timestamps.
_PCAP_MAGIC = {
    b"\xd4\xc3\xb2\xa1": ("<", US),
    b"\xa1\xb2\xc3\xd4": (">", US),
    b"\x4d\x3c\xb2\xa1": ("<", 1),
    b"\xa1\xb2\x3c\x4d": (">", 1),
}
_PCAP_HEADER_BYTES = 24
_PCAPNG_MAGIC = b"\x0a\x0d\x0d\x0a"
_PCAPNG_ORDER = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_SMALLEST_BLOCK_BYTES = 12
_INTERFACE_BLOCK, _OLD_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK, _PACKET_BLOCK = 1, 2, 3, 6
_RESOLUTION_OPTION, _OFFSET_OPTION = 9, 14
_MAX_RECORD_BYTES = 16 << 20  # Wireshark's own limit for a block
_MAX_INTERFACES = 1 << 16
_LATEST_NS = 1 << 62


class DamagedCaptureError(ValueError):
    """Nothing from here on can be read. The message says why, to follow the capture's name."""


def is_capture(opening: bytes) -> bool:
    return opening[:4] in _PCAP_MAGIC or (opening[:4] == _PCAPNG_MAGIC and opening[8:12] in _PCAPNG_ORDER)


class _Interface(NamedTuple):
    link_type: int
    ticks_per_s: int
    offset_ns: int


class PacketSplitter:
    def __init__(self) -> None:
        self._held = b""
        self._at = 0  # in `_held`, of the next record
        self._is_pcapng = False
        self._order = ""  # empty until the header has come
        self._interfaces: list[_Interface] = []

    @property
    def is_inside_a_record(self) -> bool:
        """At the end of the bytes, whether they were cut short."""
        return self._at < len(self._held)

    def feed(self, data: bytes) -> Iterator[Packet]:
        """The packets that these bytes complete. Raises DamagedCaptureError after the last good one."""
        self._held, self._at = self._held[self._at :] + data, 0
        if not self._order:
            if len(self._held) < _PCAP_HEADER_BYTES:
                return iter(())
            self._read_header()
        return self._pcapng_packets() if self._is_pcapng else self._pcap_packets()

    def _read_header(self) -> None:
        if not is_capture(self._held):
            raise DamagedCaptureError("is not pcap or pcapng")
        if self._held.startswith(_PCAPNG_MAGIC):
            self._is_pcapng, self._order = True, _PCAPNG_ORDER[self._held[8:12]]
            return
        self._order, tick_ns = _PCAP_MAGIC[self._held[:4]]
        link_type = struct.unpack_from(self._order + "I", self._held, 20)[0] & 0xFFFF  # the rest is about checksums
        self._interfaces = [_Interface(link_type, SECOND // tick_ns, 0)]
        self._at = _PCAP_HEADER_BYTES

    def _pcap_packets(self) -> Iterator[Packet]:
        held, at, size = self._held, self._at, len(self._held)
        link_type, ticks_per_s, _ = self._interfaces[0]
        header, tick_ns = struct.Struct(self._order + "III4x"), SECOND // ticks_per_s
        unpack, header_bytes = header.unpack_from, header.size
        while (start := at + header_bytes) <= size:
            seconds, ticks, length = unpack(held, at)
            if length > _MAX_RECORD_BYTES or ticks > ticks_per_s:
                raise DamagedCaptureError("has a damaged packet header")
            if start + length > size:
                break
            at = self._at = start + length
            yield seconds * SECOND + ticks * tick_ns, link_type, held[start:at]

    def _pcapng_packets(self) -> Iterator[Packet]:
        held = self._held
        while (at := self._at) + _SMALLEST_BLOCK_BYTES <= len(held):
            if held.startswith(_PCAPNG_MAGIC, at):  # a new section, as where files were joined
                self._order, self._interfaces = _PCAPNG_ORDER.get(held[at + 8 : at + 12], self._order), []
            kind, length = struct.unpack_from(self._order + "II", held, at)
            if not _SMALLEST_BLOCK_BYTES <= length <= _MAX_RECORD_BYTES:
                raise DamagedCaptureError("has a block of an impossible length")
            if (end := at + length) > len(held):
                break
            if held[at + 4 : at + 8] != held[end - 4 : end]:
                raise DamagedCaptureError("has a block whose two lengths differ")
            self._at = end
            try:
                packet = self._read_block(kind, held[at + 8 : end - 4])
            except (struct.error, IndexError):
                raise DamagedCaptureError("has a damaged block") from None
            if packet:
                yield packet

    def _read_block(self, kind: int, body: bytes) -> Packet | None:
        if kind in (_PACKET_BLOCK, _OLD_PACKET_BLOCK):
            layout = "IIII" if kind == _PACKET_BLOCK else "H2xIII"
            number, high, low, length = struct.unpack_from(self._order + layout, body)
            link_type, ticks_per_s, offset_ns = self._interfaces[number]
            at_ns = (high << 32 | low) * SECOND // ticks_per_s + offset_ns
            if not 0 <= at_ns < _LATEST_NS:
                raise DamagedCaptureError("has a packet with an impossible time")
            return at_ns, link_type, body[20 : 20 + length]
        if kind == _SIMPLE_PACKET_BLOCK:
            raise DamagedCaptureError("has packets without times")
        if kind == _INTERFACE_BLOCK and len(self._interfaces) < _MAX_INTERFACES:
            self._interfaces.append(self._read_interface(body))
        return None

    def _read_interface(self, body: bytes) -> _Interface:
        (link_type,) = struct.unpack_from(self._order + "H", body)
        ticks_per_s, offset_s, at = SECOND // US, 0, 8
        while at < len(body):
            option, length = struct.unpack_from(self._order + "HH", body, at)
            if option == _RESOLUTION_OPTION:
                is_binary, exponent = divmod(body[at + 4], 128)
                ticks_per_s = (2 if is_binary else 10) ** exponent
            elif option == _OFFSET_OPTION:
                (offset_s,) = struct.unpack_from(self._order + "q", body, at + 4)
            at += 4 + length + -length % 4
        return _Interface(link_type, ticks_per_s, offset_s * SECOND)
