"""The shapes of a frame that carries output and nothing else, which is nearly every frame of a stream.

A run of them decodes several times faster than one by one. Any other frame fails to fit, and takes the ordinary path.
"""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.json import Decoder


class PlainRun(NamedTuple):
    kind: str
    texts: list[str]
    totals: list[int]  # running usage, where frames have it


class _Frame(Struct, kw_only=True, gc=False):
    error: None = None


class _Usage(Struct, gc=False):
    completion_tokens: Annotated[int, Meta(gt=0, lt=1 << 40)]


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: None = None
    function_call: None = None


class _Choice(Struct, kw_only=True, gc=False):
    index: Literal[0] = 0
    finish_reason: None = None


class _ChatChoice(_Choice):
    delta: _Delta


class _TextChoice(_Choice):
    text: str


class _OpenAiFrame(_Frame, kw_only=True):
    usage: _Usage | None = None
    x_groq: None = None
    timings: None = None


class _ChatFrame(_OpenAiFrame):
    choices: tuple[_ChatChoice]


class _CompletionsFrame(_OpenAiFrame):
    choices: tuple[_TextChoice]


class _TextDelta(Struct, gc=False):
    text: str


class _MessagesFrame(_Frame):
    type: Literal["content_block_delta"]
    delta: _TextDelta


class _ResponsesFrame(_Frame):
    type: Literal["response.output_text.delta"]
    delta: str


_chat, _completions = Decoder(_ChatFrame).decode, Decoder(_CompletionsFrame).decode
_messages, _responses = Decoder(_MessagesFrame).decode, Decoder(_ResponsesFrame).decode


def chat(payloads: list[bytes]) -> PlainRun:
    frames = list(map(_chat, payloads))
    deltas = [frame.choices[0].delta for frame in frames]
    texts = [delta.content or "" for delta in deltas]
    thoughts = [delta.reasoning or delta.reasoning_content or "" for delta in deltas]
    totals = [frame.usage.completion_tokens for frame in frames if frame.usage]
    if any(texts) and any(thoughts):
        raise ValueError("the run has two kinds of output")
    return PlainRun("text", texts, totals) if any(texts) else PlainRun("reasoning", thoughts, totals)


def completions(payloads: list[bytes]) -> PlainRun:
    frames = list(map(_completions, payloads))
    totals = [frame.usage.completion_tokens for frame in frames if frame.usage]
    return PlainRun("text", [frame.choices[0].text for frame in frames], totals)


def messages(payloads: list[bytes]) -> PlainRun:
    return PlainRun("text", [frame.delta.text for frame in map(_messages, payloads)], [])


def responses(payloads: list[bytes]) -> PlainRun:
    return PlainRun("text", [frame.delta for frame in map(_responses, payloads)], [])
