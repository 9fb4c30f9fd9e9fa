"""The proxy's connections to the upstream: made directly or through HTTPS_PROXY, and kept for the next request."""

import asyncio
import os
import socket
import ssl

from tracekit.recorder.connection import ProxyConnection, head_bytes
from tracekit.wire.urls import Url, basic_credentials, proxy_for

_CONNECT_S = 30
_KEPT_S = 4  # servers close idle connections after 5 s, so ours must go first


class NoAnswerError(OSError):
    """Its text is tracekit's own, so it is safe to show."""


class UpstreamPool:
    def __init__(self, url: Url) -> None:
        self._url, self._proxy = url, proxy_for(url)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._kept: dict[ProxyConnection, asyncio.TimerHandle] = {}

    def kept(self) -> ProxyConnection | None:
        """The connection that was used last, if one is still open."""
        while self._kept:
            connection, expiry = self._kept.popitem()
            expiry.cancel()
            if connection.is_idle:
                return connection
            connection.transport.abort()
        return None

    def keep(self, connection: ProxyConnection) -> None:
        connection.resume_reading()
        self._kept[connection] = asyncio.get_running_loop().call_later(_KEPT_S, self._expire, connection)

    async def connect(self) -> ProxyConnection:
        loop, url = asyncio.get_running_loop(), self._url
        async with asyncio.timeout(_CONNECT_S):
            if self._proxy:
                return await self._connect_through(self._proxy)
            _, connection = await loop.create_connection(ProxyConnection, url.host, url.port, ssl=self._tls)
            return connection

    def close(self) -> None:
        while connection := self.kept():
            connection.transport.abort()

    def _expire(self, connection: ProxyConnection) -> None:
        del self._kept[connection]
        connection.transport.close()

    async def _connect_through(self, proxy: Url) -> ProxyConnection:
        loop, url = asyncio.get_running_loop(), self._url
        address = (f"[{url.host}]:{url.port}" if ":" in url.host else f"{url.host}:{url.port}").encode()
        headers = [(b"Host", address)]
        if proxy.userinfo:
            headers.append((b"Proxy-Authorization", basic_credentials(proxy.userinfo).encode()))
        try:
            transport, tunnel = await loop.create_connection(ProxyConnection, proxy.host, proxy.port)
        except OSError as error:
            raise NoAnswerError(f"HTTPS_PROXY cannot be reached ({reason_of(error)})") from None
        try:
            tunnel.write(head_bytes(b"CONNECT %b HTTP/1.1" % address, headers))
            reply = await tunnel.next_message()
            if not reply or reply.status != 200:
                raise NoAnswerError(f"HTTPS_PROXY answered {reply.status if reply else 'nothing'}")
            assert self._tls
            connection = ProxyConnection()
            secured = await loop.start_tls(transport, connection, self._tls, server_hostname=url.host)
            assert secured
            connection.connection_made(secured)
        except BaseException:
            transport.abort()
            raise
        return connection


def reason_of(error: OSError) -> str:
    """Never a library's own text, which can hold the URL with its query."""
    if isinstance(error, NoAnswerError):
        return str(error)
    if isinstance(error, ssl.SSLError):
        return "TLS failed; SSL_CERT_FILE names a private authority"
    if isinstance(error, socket.gaierror):
        return "no such host"
    return os.strerror(error.errno) if error.errno else type(error).__name__
