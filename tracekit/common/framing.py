"""Messages between tracekit's processes. Each is two sizes, a value in MessagePack, and a payload of plain bytes."""

import struct
from typing import Any, Generic, TypeVar

import msgspec

M = TypeVar("M")

_SIZES = struct.Struct("<II")


def frame_head(message: object, payload_size: int = 0) -> bytes:
    """All of a frame but its payload, which the sender writes next without copying it."""
    value = msgspec.msgpack.encode(message)
    return _SIZES.pack(len(value), payload_size) + value


class FrameReader(Generic[M]):
    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(message_type).decode
        self._received = bytearray()

    def feed(self, data: bytes) -> list[tuple[M, bytes]]:
        """The messages that these bytes complete, each with its payload."""
        received, messages = self._received, []
        received += data
        while len(received) >= _SIZES.size:
            value_size, payload_size = _SIZES.unpack_from(received)
            payload_start = _SIZES.size + value_size
            end = payload_start + payload_size
            if len(received) < end:
                break
            with memoryview(received) as view:
                message = self._decode(bytes(view[_SIZES.size : payload_start]))
                messages.append((message, bytes(view[payload_start:end])))
            del received[:end]
        return messages
