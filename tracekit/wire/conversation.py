"""A conversation in no API's shape. Each API reads its requests into these types and writes them from these."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from tracekit.common.jsonio import Json, dumps, loads

Role = Literal["system", "user", "assistant", "tool"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "instructions": "system",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class Text(Struct, frozen=True, gc=False):
    text: str


class Media(Struct, frozen=True, gc=False):
    kind: Literal["image", "audio", "video", "file"]
    url: str  # a data: URL holds the bytes themselves


class Reasoning(Struct, frozen=True, gc=False):
    text: str
    signed: bool = False  # signed or encrypted, so only the provider that made it can read or check it


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str  # JSON, unless the model wrote it badly


class ToolResult(Struct, frozen=True, gc=False):
    call_id: str
    parts: "list[Part]"


class Other(Struct, frozen=True, gc=False):
    """Something that only its own API can express."""

    what: str  # as a user is told of it, such as "web_search tools"
    value: Any = None


class Tool(Struct, frozen=True, gc=False):
    name: str
    description: str | None
    parameters: Any  # a JSON schema
    strict: bool | None = None


class ToolOffer(Struct, frozen=True, gc=False):
    """Tools that are offered among the messages, and not in the body's own list."""

    tools: list[Tool | Other]


Part = Text | Media | Reasoning | ToolCall | ToolResult | ToolOffer | Other


class Message(Struct, frozen=True, gc=False):
    role: Role
    parts: list[Part]

    @property
    def text(self) -> str:
        """What it says, without its reasoning, tool calls and tool results."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))


class OutputFormat(Struct, frozen=True, gc=False):
    """The reply must be JSON."""

    schema: Json | None = None  # None allows any object
    name: str = "reply"
    strict: bool | None = None


class Settings(Struct, kw_only=True):
    """What a body asks for, besides its messages and tools."""

    sampling: Json = {}  # temperature, stop and the like, under the chat API's names
    tool_choice: Literal["auto", "none", "required"] | None = None
    required_tool: str | None = None  # the one tool that must be called
    parallel_tool_calls: bool | None = None
    output_format: OutputFormat | None = None
    reasoning_effort: str | None = None


def plain_role(role: str) -> Role:
    return _ROLES.get(role, "user")


def lines_of(parts: Iterable[Part]) -> str:
    """The text parts as one string, joined as chat servers join them."""
    return "\n".join(part.text for part in parts if isinstance(part, Text) and part.text)


def arguments_of(call: ToolCall) -> Json:
    """Servers parse the arguments of past calls, and refuse any that are not an object."""
    try:
        arguments = loads(call.arguments or "{}")
    except ValueError:
        arguments = call.arguments
    return arguments if isinstance(arguments, dict) else {"input": arguments}


def free_text_call(call_id: str, name: str, text: str) -> ToolCall:
    """A call to a tool that takes free text, as a call to the function that `free_text_tool` makes of it."""
    return ToolCall(call_id, name, dumps({"input": text}).decode())


def free_text_tool(name: str, description: str | None, grammar: str) -> list[Tool | Other]:
    """A tool that takes free text, as a function of one string. The model still reads its grammar."""
    text = {"type": "string", "description": "The text to give the tool."}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    if not grammar:
        return [Tool(name, description, parameters)]
    description = f"{description or ''}\n\nThe `input` argument follows this grammar:\n{grammar}".lstrip()
    return [Tool(name, description, parameters), Other("the enforcing of custom tools' grammars")]
