"""Why traffic in a capture gave no row, and what the user can do about it."""

from enum import Enum


class Loss(Enum):
    """Each has the words for its count, and then the mend if there is one."""

    PACKETS = (
        "requests that lost a packet",
        "The capture dropped packets. Give it an idle core, and tcpdump a larger buffer with -B 262144.",
    )
    CUT_PACKETS = (
        "packets that the capture cut short",
        "The snap length is too short to hold whole packets. Run tcpdump with -s 0.",
    )
    ONE_DIRECTION = (
        "requests whose server was never heard",
        'The capture has only one direction. Filter with "tcp port N", not "dst port N".',
    )
    TLS = (
        "connections in TLS",
        "TLS cannot be read from the wire. Listen behind the proxy that ends it, or record with --upstream.",
    )
    HTTP2 = (
        "connections in HTTP/2",
        "HTTP/2 cannot be read from the wire. Listen on the engine's own port, or record with --upstream.",
    )
    WEBSOCKET = ("WebSockets", "Calls in a WebSocket are not read from the wire. Record with --upstream.")
    LINK_TYPE = ("packets of an unknown link type", "Capture on an Ethernet interface, or with -i any.")
    BAD_HTTP = ("requests in malformed HTTP", "")
    CLOCK = ("requests answered before they were sent, as the clock was set back", "")
    NEVER_SENT = ("requests that the client broke off while sending", "")
    LIMIT = ("requests past the limits on open connections and buffered bytes", "Listen to one server at a time.")
    UNDER_WAY_AT_START = ("requests under way when the capture began", "")
    UNDER_WAY_AT_END = ("requests under way when the capture ended", "")
    RELAYED = ("requests seen a second time, on their way through NAT or a proxy", "")

    def __init__(self, what: str, mend: str) -> None:
        self.what, self.mend = what, mend


LOST_REQUESTS = (Loss.PACKETS, Loss.ONE_DIRECTION, Loss.BAD_HTTP, Loss.CLOCK, Loss.LIMIT)
