"""Finds the TCP segment in a frame. Checksums are not checked, since a sender's own are filled in after capture."""

import struct
from ipaddress import ip_address

Segment = tuple[bytes, int, int, int, bytes | None]
"""Its flow, sequence number, acknowledgement number, flags and payload. No payload if the capture cut it short.

A flow is the source address, the destination address, the source port and the destination port, as on the wire.
"""

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

# By link type: where the EtherType stands if there is one, and where the header ends.
_LINK_HEADERS: dict[int, tuple[int | None, int]] = {
    1: (12, 14),  # Ethernet
    113: (14, 16),  # Linux cooked
    276: (0, 20),  # Linux cooked, version 2
    **dict.fromkeys((0, 108), (None, 4)),  # loopback on BSD and macOS
    **dict.fromkeys((12, 14, 101, 228, 229), (None, 0)),  # bare IP, as on a tunnel
}
LINK_TYPES = frozenset(_LINK_HEADERS)

_IP_ETHERTYPES = (b"\x08\x00", b"\x86\xdd")
_VLAN_ETHERTYPES = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_TCP_PROTOCOL = 6
_IPV6_EXTENSIONS = (0, 43, 60)  # hop-by-hop, routing and destination options
_IPV6_HEADER_BYTES = 40
_FRAGMENT_BITS = 0x3FFF
_unpack_ipv4 = struct.Struct("!2xH2xHxB2x8s").unpack_from
_unpack_ipv6 = struct.Struct("!4xHBx32s").unpack_from
_unpack_tcp = struct.Struct("!4sIIBB").unpack_from


def segment_in(link_type: int, frame: bytes) -> Segment | None:
    """None for anything but TCP over IPv4 or IPv6. That includes IP fragments, which TCP takes care not to make."""
    try:
        type_at, ip = _LINK_HEADERS[link_type]
        if type_at is not None:
            ethertype = frame[type_at : type_at + 2]
            while ethertype not in _IP_ETHERTYPES:
                if ethertype not in _VLAN_ETHERTYPES:
                    return None
                ethertype, ip = frame[ip + 2 : ip + 4], ip + 4
        version = frame[ip] >> 4
        if version == 4:
            length, fragment, protocol, addresses = _unpack_ipv4(frame, ip)
            if fragment & _FRAGMENT_BITS:
                return None
            tcp, end = ip + 4 * (frame[ip] & 0xF), ip + length
        elif version == 6:
            length, protocol, addresses = _unpack_ipv6(frame, ip)
            tcp = ip + _IPV6_HEADER_BYTES
            end = tcp + length
            while protocol in _IPV6_EXTENSIONS:
                protocol, tcp = frame[tcp], tcp + 8 + 8 * frame[tcp + 1]
        else:
            return None
        if protocol != _TCP_PROTOCOL:
            return None
        ports, seq, ack, offset, flags = _unpack_tcp(frame, tcp)
    except (LookupError, struct.error):
        return None
    if not length:  # the network card was to cut this into packets, and fill in their lengths
        end = len(frame)
    start = tcp + 4 * (offset >> 4)
    is_whole = end <= len(frame) or end <= start
    return addresses + ports, seq, ack, flags, frame[start:end] if is_whole else None


def reverse(flow: bytes) -> bytes:
    size = (len(flow) - 4) // 2
    return flow[size : 2 * size] + flow[:size] + flow[-2:] + flow[-4:-2]


def source_of(flow: bytes) -> str:
    """Such as 10.0.0.1:8000 or [::1]:8000."""
    address, port = ip_address(flow[: (len(flow) - 4) // 2]), int.from_bytes(flow[-4:-2])
    return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"
