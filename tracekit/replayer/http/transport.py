"""A non-blocking socket to an endpoint, through a proxy's tunnel and TLS where those are asked for."""

import errno
import os
import socket
import ssl
import struct
import sys
from collections.abc import Generator
from functools import cache

from tracekit.replayer.plan import Endpoint
from tracekit.wire.urls import basic_credentials

LINUX = sys.platform == "linux"
SO_TIMESTAMPNS = 35
_FIRST_SLICE, _TLS_SLICE = 1 << 13, 1 << 17
_MAX_PROXY_HEAD = 1 << 16
_DATA_SEGMENTS_IN = struct.Struct("152xI")  # tcpi_data_segs_in of struct tcp_info

_CLIENT_FAULTS = {
    errno.EMFILE: "client_out_of_files",
    errno.ENFILE: "client_out_of_files",
    errno.EADDRNOTAVAIL: "client_out_of_ports",
    errno.EADDRINUSE: "client_out_of_ports",
    errno.ENOBUFS: "client_out_of_memory",
    errno.ENOMEM: "client_out_of_memory",
}


class ProxyError(OSError):
    pass


def fault_of(error: OSError, otherwise: str) -> tuple[str, str]:
    """The `error_kind` and the message for what a socket raised."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "bad_certificate", error.verify_message
    if isinstance(error, ssl.SSLError):
        return "tls", str(error.reason or error)
    if isinstance(error, ProxyError):
        return "proxy", str(error)
    return _CLIENT_FAULTS.get(error.errno or 0, otherwise), error.strerror or str(error)


@cache
def tls_context(ca_data: str | None, insecure: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca_data)
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        """Starts connecting. Raises OSError."""
        self.socket = socket.socket(socket.AF_INET6 if ":" in endpoint.address[0] else socket.AF_INET)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if LINUX:
            self.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.tls: ssl.SSLObject | None = None
        self._endpoint = endpoint
        self._rest = self._unsent = memoryview(b"")
        if (status := self.socket.connect_ex(endpoint.address)) not in (0, errno.EINPROGRESS):
            self.socket.close()
            raise OSError(status, os.strerror(status))

    def open(self) -> Generator[None, None, None]:
        """Start once the socket is writable. Yields to wait for bytes, until all is ready. Raises OSError."""
        if status := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(status, os.strerror(status))
        if self._endpoint.proxy:
            yield from self._tunnel(self._endpoint.proxy.userinfo)
        if self._endpoint.url.scheme == "https":
            yield from self._shake_hands()

    def queue(self, head: bytes, body: bytes) -> None:
        # A short first write, since the kernel sends nothing until it has copied a good part of a long one.
        self._rest, self._unsent = memoryview(body)[_FIRST_SLICE:], self._sealed(head + body[:_FIRST_SLICE])

    def flush(self) -> bool:
        """Write what the socket takes, and tell whether that was all. Raises OSError."""
        while self._unsent:
            try:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
            except BlockingIOError:
                return False
            if not self._unsent and self._rest:
                size = _TLS_SLICE if self.tls else len(self._rest)
                self._unsent, self._rest = self._sealed(self._rest[:size]), self._rest[size:]
        self._rest = self._unsent = memoryview(b"")
        if sys.platform == "linux":
            # Or a server without TCP_NODELAY waits 40 ms for our acknowledgement before its first token.
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return True

    def delay_acks(self) -> None:
        """Acknowledge every second chunk, which saves a quarter of the cost of a read."""
        if sys.platform == "linux" and self._endpoint.delays_acks:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def decrypt(self, data: memoryview) -> tuple[bytes, bool]:
        """The plain bytes, and whether the peer has ended TLS."""
        assert self.tls
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending:
                if not (record := self.tls.read(1 << 14)):
                    return plain, True
                plain += record
        except ssl.SSLWantReadError:
            pass
        return plain, False

    def segment_bytes(self) -> int:
        """The most that one TCP segment carries on this path."""
        return max(self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG), 1)

    def segments_received(self) -> int | None:
        if sys.platform != "linux":
            return None
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _DATA_SEGMENTS_IN.size)
        return (_DATA_SEGMENTS_IN.unpack(info)[0] or None) if len(info) == _DATA_SEGMENTS_IN.size else None

    def _sealed(self, data: bytes | memoryview) -> memoryview:
        if self.tls:
            self.tls.write(data)
            data = self._outgoing.read()
        return memoryview(data)

    def _receive(self) -> Generator[None, None, bytes]:
        while True:
            yield
            try:
                data = self.socket.recv(1 << 16)
            except BlockingIOError:
                continue
            if not data:
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed while it was being set up")
            return data

    def _tunnel(self, userinfo: str) -> Generator[None, None, None]:
        url = self._endpoint.url
        target = f"{url.authority.removesuffix(f':{url.port}')}:{url.port}"
        credentials = f"Proxy-Authorization: {basic_credentials(userinfo)}\r\n" if userinfo else ""
        self.socket.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n".encode())
        head = b""
        while b"\r\n\r\n" not in head and len(head) < _MAX_PROXY_HEAD:
            head += yield from self._receive()
        if not head.partition(b" ")[2].startswith(b"2"):
            raise ProxyError(f"the proxy answered {head.splitlines()[0][:200].decode(errors='replace')}")

    def _shake_hands(self) -> Generator[None, None, None]:
        endpoint = self._endpoint
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = tls_context(endpoint.ca_data, endpoint.insecure)
        tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=endpoint.url.host)
        while not self.tls:
            try:
                tls.do_handshake()
                self.tls = tls
            except ssl.SSLWantReadError:
                pass
            self.socket.sendall(self._outgoing.read())
            if not self.tls:
                self._incoming.write((yield from self._receive()))
