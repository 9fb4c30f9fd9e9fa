"""The replies of Anthropic Messages."""

from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.wire.plain import PlainFrame, PlainRun
from tracekit.wire.reply import DONE, NOTHING, Output, Reply, StreamedCall
from tracekit.wire.values import mapping, string


class _TextDelta(Struct, gc=False):
    text: str


class _MessagesFrame(PlainFrame):
    type: Literal["content_block_delta"]
    delta: _TextDelta


_decode = Decoder(_MessagesFrame).decode


def _plain(payloads: list[bytes]) -> PlainRun:
    return PlainRun("text", [frame.delta.text for frame in map(_decode, payloads)], [])


class MessagesReply(Reply):
    read_plain = staticmethod(_plain)
    ends_with_done = False

    def __init__(self) -> None:
        super().__init__()
        self._thinking: dict[object, tuple[list[str], Json]] = {}  # by index: its pieces, and the signed block

    def read_frame(self, frame: Json) -> Output:
        match frame.get("type"):
            case "content_block_delta":
                return self._read_block(frame["delta"], frame.get("index"))
            case "content_block_start":
                return self._read_block(frame["content_block"], frame.get("index"))
            case "message_start":
                self.response_id = string(frame["message"].get("id")) or None
                # The output count here is provisional: a cut stream must not report it.
                self.take_usage(mapping(frame["message"].get("usage")) | {"output_tokens": None})
            case "message_delta":
                self.finish_reason = string((frame.get("delta") or {}).get("stop_reason")) or self.finish_reason
                self.take_usage(frame.get("usage"))
                return "usage", ""
            case "message_stop":
                self.done = True
                return DONE
        return NOTHING

    def read_whole(self, body: Json) -> None:
        for index, block in enumerate(body["content"]):
            self._read_block(block, index)
        self.response_id = string(body.get("id")) or None
        self.finish_reason = string(body.get("stop_reason")) or None
        self.take_usage(body.get("usage"))

    def _read_block(self, block: Json, index: object) -> Output:
        if text := string(block.get("text")):
            self.text.append(text)
            return "text", text
        if block.get("thinking") or block.get("signature"):
            return self._read_thinking(string(block.get("thinking")), string(block.get("signature")), index)
        if block.get("type") == "redacted_thinking":
            self.signed.append(block)
        elif string(block.get("type")).endswith("tool_use"):
            given = [dumps(block["input"]).decode()] if block.get("input") else []
            call = self.tool_calls[index] = StreamedCall(string(block.get("id")), string(block.get("name")), given)
            return "tool", call.name
        elif fragment := string(block.get("partial_json")):
            self.tool_calls.setdefault(index, StreamedCall("", "")).arguments.append(fragment)
            return "tool", fragment
        return NOTHING

    def _read_thinking(self, thinking: str, signature: str, index: object) -> Output:
        pieces, block = self._thinking.setdefault(index, ([], {}))
        pieces.append(thinking)
        if signature:
            if not block:
                self.signed.append(block)
            block.update(type="thinking", thinking="".join(pieces), signature=signature)
        if not thinking:
            return NOTHING
        self.reasoning.append(thinking)
        return "reasoning", thinking

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or (self.done and self.output_chars > 0)

    def messages(self) -> list[Any]:
        blocks = list(self.signed)
        if self.reasoning and not blocks:
            blocks.append({"type": "thinking", "thinking": "".join(self.reasoning), "signature": ""})
        if self.text:
            blocks.append({"type": "text", "text": "".join(self.text)})
        for call in self.tool_calls.values():
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            with suppress(ValueError):
                blocks[-1]["input"] = loads("".join(call.arguments))
        return [{"role": "assistant", "content": blocks}]
