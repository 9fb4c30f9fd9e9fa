"""Moves a recorded request to another API, through the conversation model, and names what cannot be carried.

APIs disagree on what one message is: a reply is several items in Responses and one message in chat. So neighbours
from the same side are gathered into one turn, and each turn is written as the target wants it. That also gives what
strict chat templates insist on: one system message, at the start, and then users and replies in turn.
"""

from functools import lru_cache
from typing import Any

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.wire.apis.base import Api, Encoded
from tracekit.wire.conversation import (
    Media,
    Message,
    Other,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolOffer,
    ToolResult,
)
from tracekit.wire.profiles import PROFILES, Profile

# These ask nothing of the model, so leaving them out is no loss.
_BOOKKEEPING = (
    *("model", "stream", "stream_options", "user", "safety_identifier", "session_id", "metadata", "client_metadata"),
    *("store", "service_tier", "prompt_cache_key", "prompt_cache_retention", "cache_control", "anthropic_version"),
)
_TOOL_LISTS_KEPT = 64  # an agent sends the same list with every request
_UNNAMED_CALL = "call_0"  # for calls from before they had ids


class CannotCarryError(ValueError):
    """The request has no prompt that another API could take."""


class Converted:
    """A conversation up to some message. It never changes, so later requests and branches can all build on it."""

    __slots__ = ("before", "offered", "turn", "written")

    def __init__(self, before: "Converted | None", turn: Message | None, offered: tuple[Tool, ...]) -> None:
        self.before = before  # up to the end of the turn before
        self.turn = turn  # None while only tools have been offered
        self.offered = offered  # the tools among the messages so far
        self.written: list[Encoded] | None = None


class Conversion:
    """From one API to another. `lost` gathers the names of all that could not be carried."""

    def __init__(self, source: Api, target: Api, profile: Profile = PROFILES["generic"]) -> None:
        self.source, self.target, self._profile = source, target, profile
        self.lost: set[str] = set()
        self._read_tools = lru_cache(_TOOL_LISTS_KEPT)(self._tools_in)

    def extend(self, so_far: Converted | None, message: Any, role: str | None = None) -> Converted:
        """The conversation with one more of the source's messages. `role` is the one that the trace stores."""
        so_far = so_far or Converted(None, None, ())
        read, last, offered = self.source.read(message, role), so_far.turn, so_far.offered
        for part in read.parts:
            if isinstance(part, ToolOffer):
                offered += self._functions(part.tools)
        # A later system message stays in its place, as a user's. Moving it to the start would break the cached prefix.
        is_opening = read.role == "system" and (last is None or last.role == "system")
        side: Role = "system" if is_opening else "assistant" if read.role == "assistant" else "user"
        if not (parts := self._carried(read.parts, side)):
            return so_far if offered is so_far.offered else Converted(so_far.before, last, offered)
        if last and last.role == side:
            return Converted(so_far.before, Message(side, last.parts + parts), offered)
        return Converted(so_far if last else None, Message(side, parts), offered)

    def request(
        self, so_far: Converted | None, tools: bytes | None, options: Json
    ) -> tuple[list[Encoded], bytes | None, Json]:
        """The arguments for the target's `join`. Each turn is written once, however many requests hold it."""
        if self.source.unsplit_prompt(options) is not None:
            raise CannotCarryError("a prompt of token ids, or a list of prompts")
        functions = self._read_tools(tools) + (so_far.offered if so_far else ())
        messages, tools = self._messages(so_far), self._tools(functions)
        if functions and tools is None:
            self.lost.add("tool calling (the tools go as text)")
            listed = dumps([[tool.name, tool.description, tool.parameters] for tool in functions]).decode()
            messages[:0] = self._encoded(Message("system", [Text(listed)]))
        if messages:
            self.target.mark_for_caching(messages)
        return messages, tools, self._options(options, {tool.name for tool in functions if tools})

    def body(self, body: Json) -> Json:
        """A whole request."""
        messages, tools, options = self.source.split(body)
        so_far = None
        for message in messages:
            so_far = self.extend(so_far, message)
        converted: Json = loads(self.target.join(*self.request(so_far, tools and dumps(tools), options)))
        return converted

    def _carried(self, parts: list[Part], side: Role) -> list[Part]:
        kept: list[Part] = []
        for part in parts:
            match part:
                case Other(what):
                    self.lost.add(what)
                case Reasoning(text, signed):
                    if text and not self.target.refuses_unsigned(self._profile):
                        kept.append(Reasoning(text))
                    elif text or signed:
                        self.lost.add("past reasoning" if text else "encrypted reasoning")
                case Media(kind) if side != "user":
                    self.lost.add(f"{kind} content in {side} messages")
                case ToolCall(call_id, name, arguments):
                    kept.append(ToolCall(call_id or _UNNAMED_CALL, name, arguments))
                case ToolResult(call_id, result):
                    kept.append(ToolResult(call_id or _UNNAMED_CALL, self._carried(result, "user")))
                case Text() | Media():
                    kept.append(part)
        return kept

    def _messages(self, last: Converted | None) -> list[Encoded]:
        turns = []
        while last and last.turn:
            if last.written is None:
                last.written = self._encoded(last.turn)
            turns.append(last.written)
            last = last.before
        return [message for turn in reversed(turns) for message in turn]

    def _encoded(self, turn: Message) -> list[Encoded]:
        return [(self.target.role(message), dumps(message)) for message in self.target.write(turn, self.lost.add)]

    def _tools_in(self, tools: bytes | None) -> tuple[Tool, ...]:
        return self._functions(self.source.read_tools(loads(tools))) if tools else ()

    def _functions(self, tools: list[Tool | Other]) -> tuple[Tool, ...]:
        self.lost.update(tool.what for tool in tools if isinstance(tool, Other))
        return tuple(tool for tool in tools if isinstance(tool, Tool))

    def _tools(self, functions: tuple[Tool, ...]) -> bytes | None:
        by_name = {tool.name: tool for tool in functions}  # a tool that is offered again replaces the earlier one
        written = self.target.write_tools(list(by_name.values()))
        return dumps(written) if written else None

    def _options(self, recorded: Json, tool_names: set[str]) -> Json:
        source, target = self.source, self.target
        left = {name: dict(value) if type(value) is dict else value for name, value in recorded.items()}
        length = source.own_length(left)
        source.remove_length(left)
        settings = source.read_settings(left)
        settings.sampling = {
            name: value
            for name, value in settings.sampling.items()
            if name in target.sampling_names or name not in _BOOKKEEPING
        }
        if settings.required_tool and settings.required_tool not in tool_names:
            settings.required_tool = None
            self.lost.add("the field tool_choice")
        if not tool_names:  # servers refuse these without tools
            settings.tool_choice = settings.parallel_tool_calls = None
        options = target.write_settings(settings, self.lost.add)
        if isinstance(recorded.get("model"), str):
            target.set_model(options, recorded["model"])
        options["stream"] = bool(recorded.get("stream"))
        if length:
            target.set_length(options, length, self._profile)
        nested = source.options_with_length(left)
        for name, value in (left | nested).items():
            if value and value is not nested and name not in _BOOKKEEPING:
                self.lost.add(f"the field {name}")
        return options
