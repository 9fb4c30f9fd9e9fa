"""Parses one HTTP response."""

from typing import Any

import httptools

_MAX_REPLICA_BYTES = 200


class ResponseParser:
    """The `on_` names are httptools' callbacks."""

    __slots__ = (
        *("_parser", "_pieces", "_replica_header", "encoding", "is_chunked", "is_whole", "keep_alive"),
        *("on_body", "replica", "status"),
    )

    def __init__(self, replica_header: str | None) -> None:
        self._replica_header = (replica_header or "").lower().encode()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self.keep_alive = self.is_chunked = self.is_whole = False
        self.status: int | None = None
        self.encoding = ""  # empty unless it is compressed
        self.replica: str | None = None

    def parse(self, data: bytes | bytearray) -> list[bytes]:
        """The pieces of the body that it holds."""
        self._parser.feed_data(data)
        return self.take_pieces()

    def take_pieces(self) -> list[bytes]:
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def close(self) -> None:
        self._parser = None  # the collector is off, so the cycle is broken by hand

    def on_message_begin(self) -> None:
        self.is_whole = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-encoding" and value.lower() != b"identity":
            self.encoding = value.decode(errors="replace")
        elif name == b"transfer-encoding":
            self.is_chunked = value.lower() == b"chunked"
        elif name == self._replica_header:
            self.replica = value[:_MAX_REPLICA_BYTES].decode(errors="replace")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:  # 100 Continue is not the answer
            self.status, self.keep_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_whole = self.status is not None
