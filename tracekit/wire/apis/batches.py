"""Embeddings and reranking. A request is a batch of texts, which a trace keeps as its messages, and generates nothing.

The options keep an empty list where the batch stood, which says under what name it goes back.
"""

from typing import Any, ClassVar

import msgspec

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.apis.base import Api, Encoded, Parts
from tracekit.wire.conversation import Part, Text
from tracekit.wire.reply import Reply
from tracekit.wire.tokens import read_usage
from tracekit.wire.values import count, mapping, string

_LOGGED_BYTES = 4096  # of a reply that could not be read, which may be full of vectors all the same


class _Result(msgspec.Struct, gc=False, omit_defaults=True):
    """One text's result, without its vector or its echoed document. Fields that are not named are never decoded."""

    index: Any = None
    score: Any = None
    relevance_score: Any = None
    meta_info: Any = None  # SGLang's counts


class _Results(msgspec.Struct, gc=False, omit_defaults=True):
    id: Any = None
    model: Any = None
    data: list[_Result] | None = None
    results: list[_Result] | None = None
    usage: Any = None
    meta: Any = None  # Cohere's counts
    error: Any = None


_decode = msgspec.json.Decoder(_Results | list[_Result]).decode  # TEI and SGLang rank in a bare list


class BatchReply(Reply):
    def whole(self, data: bytes) -> bytes:
        try:
            body = _decode(data)
        except (ValueError, RecursionError):
            return super().whole(data)[:_LOGGED_BYTES]
        reply = _Results(results=body) if isinstance(body, list) else body
        results = reply.results if reply.data is None else reply.data
        if results is None or reply.error:
            return super().whole(data)[:_LOGGED_BYTES]
        self.frames, self.done, self.response_id = 1, True, string(reply.id) or None
        stated = read_usage(reply.usage or reply.meta).input or count(mapping(reply.usage).get("total_tokens"))
        each = sum(count(mapping(result.meta_info).get("prompt_tokens")) or 0 for result in results)
        self.take_usage({"input_tokens": stated or each, "output_tokens": 0})
        return msgspec.json.encode(body)

    def read_frame(self, frame: Json) -> Any:
        raise ValueError("this is no list of results")

    @property
    def finished(self) -> bool:
        return self.done

    def messages(self) -> list[Any]:
        return []


class BatchApi(Api):
    reply = BatchReply
    generates = False
    has_roles = False
    length_fields = ()
    batch_fields: ClassVar[tuple[str, ...]]  # the usual name of the batch, and then other servers' names for it

    def batch_field(self, options: Json) -> str | None:
        return next((name for name in self.batch_fields if isinstance(options.get(name), list)), None)

    def unsplit_prompt(self, options: Json) -> Any:
        return None

    def read_parts(self, message: Any) -> list[Part]:
        text = message if type(message) is str else mapping(message).get("text")
        return [Text(text if type(text) is str else dumps(message).decode())]

    def message(self, role: str, text: str) -> Any:
        return text

    def counted_tokens(self, messages: list[Any]) -> int | None:
        """The batch's length, if it came as token ids."""
        are_ids = bool(messages) and all(type(each) is list and each and type(each[0]) is int for each in messages)
        return sum(map(len, messages)) if are_ids else None

    def _with(self, options: Json, fields: dict[str, bytes]) -> bytes:
        rest = dumps({name: value for name, value in options.items() if name not in fields})[1:-1]
        pieces = [rest, *(b'"%b":%b' % (name.encode(), value) for name, value in fields.items())]
        return b"{%b}" % b",".join(filter(None, pieces))


def _listed(messages: list[Encoded]) -> bytes:
    return b"[%b]" % b",".join(message for _, message in messages)


class Embeddings(BatchApi):
    name = "embeddings"
    path = "/v1/embeddings"
    messages_field = "input"
    batch_fields = ("input",)

    def is_call(self, body: Json) -> bool:
        return body.get("input") is not None or body.get("messages") is not None  # vLLM embeds a chat too

    def likeness(self, body: Json) -> int:
        is_surely = "encoding_format" in body or "dimensions" in body or "embed" in string(body.get("model")).lower()
        return 2 * ("input" in body and is_surely)

    def split(self, body: Json) -> Parts:
        options, given = dict(body), body.get("input")
        if isinstance(given, list) and not (given and type(given[0]) is int):
            return Parts(given, None, options | {"input": []})
        return Parts([] if given is None else [options.pop("input")], None, options)

    def join(self, messages: list[Encoded], tools: bytes | None, options: Json) -> bytes:
        if not messages:
            return dumps(options)
        is_bare = len(messages) == 1 and self.batch_field(options) is None
        return self._with(options, {"input": messages[0][1] if is_bare else _listed(messages)})


class Rerank(BatchApi):
    """As Cohere, Jina, vLLM, SGLang and llama.cpp have it. TEI calls the documents `texts`."""

    name = "rerank"
    path = "/v1/rerank"
    messages_field = "documents"
    batch_fields = ("documents", "texts")
    has_query = True

    def is_call(self, body: Json) -> bool:
        return "query" in body and any(name in body for name in self.batch_fields)

    def likeness(self, body: Json) -> int:
        return 2 * self.is_call(body)

    def split(self, body: Json) -> Parts:
        options, field = dict(body), self.batch_field(body)
        if field is None or "query" not in body:
            return Parts([], None, options)
        return Parts([options.pop("query"), *body[field]], None, options | {field: []})

    def join(self, messages: list[Encoded], tools: bytes | None, options: Json) -> bytes:
        if not messages:
            return dumps(options)
        field = self.batch_field(options) or self.batch_fields[0]
        return self._with(options, {"query": messages[0][1], field: _listed(messages[1:])})
