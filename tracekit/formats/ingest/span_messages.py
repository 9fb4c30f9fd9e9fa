"""A chat request and its reply, from the attributes under which instrumentations log them."""

from typing import Any

from tracekit.common.jsonio import Json, dumps
from tracekit.formats.ingest.calls import parsed
from tracekit.wire.reply import string

_NUMBERS = (
    "max_tokens",
    "max_completion_tokens",
    "n",
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "seed",
)


def body_of(attributes: Json) -> Json:
    """Only the model where the messages were not logged, or were cut off at a limit on length."""
    messages = _messages(attributes.get("gen_ai.input.messages") or flattened(attributes, "gen_ai.prompt"), "user")
    model = string(attributes.get("gen_ai.request.model") or attributes.get("gen_ai.response.model"))
    if not messages:
        return {"model": model}
    if (system := attributes.get("gen_ai.system_instructions")) and messages[0]["role"] != "system":
        parts = parsed(system)
        messages = _chat({"parts": parts} if isinstance(parts, list) else {"content": system}, "system") + messages
    tools = _objects(attributes.get("gen_ai.tool.definitions") or flattened(attributes, "llm.request.functions"))
    asked = {name: parsed(attributes.get(f"gen_ai.request.{name}")) for name in _NUMBERS}
    asked["n"] = asked["n"] or parsed(attributes.get("gen_ai.request.choice.count"))
    body = {
        "model": model,
        "messages": messages,
        "tools": list(map(_tool, tools)),
        "stream": attributes.get("gen_ai.request.stream") is True,
        "response_format": attributes.get("gen_ai.output.type") == "json" and {"type": "json_object"},
    }
    numbers = {name: value for name, value in asked.items() if type(value) in (int, float)}
    return {name: value for name, value in body.items() if value} | numbers


def reply_of(attributes: Json) -> list[Json]:
    choices = attributes.get("gen_ai.output.messages") or flattened(attributes, "gen_ai.completion")
    if messages := _messages(choices, "assistant"):
        return messages[:1]
    text = string(attributes.get("gen_ai.output.text") or attributes.get("gen_ai.output"))
    calls = [
        {"name": call["tool.name"], "arguments": call.get("tool.args")}
        for call in _objects(text)
        if "tool.name" in call
    ]
    return _chat({"tool_calls": calls} if calls else {"content": text}, "assistant") if text else []


def flattened(attributes: Json, prefix: str) -> list[Json]:
    """The list that was written as `prefix.0.role`, `prefix.0.content` and so on."""
    items: dict[int, Json] = {}
    for name, value in attributes.items():
        number, _, field = name.removeprefix(f"{prefix}.").partition(".")
        if name.startswith(prefix) and number.isdecimal() and len(number) < 10:
            items.setdefault(int(number), {})[field] = value
    return [items[number] for number in sorted(items)]


def _objects(value: Any) -> list[Json]:
    listed = parsed(value)
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []


def _messages(value: Any, usual_role: str) -> list[Json]:
    return [message for logged in _objects(value) for message in _chat(logged, usual_role)]


def _chat(logged: Json, usual_role: str) -> list[Json]:
    """One logged message in the chat API's form, where each result of a tool is a message of its own."""
    parts = _objects(logged.get("parts"))
    calls = _objects(logged.get("tool_calls")) or flattened(logged, "tool_calls")
    calls += [part for part in parts if part.get("type") == "tool_call"]
    results = [
        {"role": "tool", "tool_call_id": part.get("id"), "content": _text(part.get("response", part.get("result")))}
        for part in parts
        if part.get("type") == "tool_call_response"
    ]
    texts = [string(part.get("content") or part.get("text")) for part in parts if part.get("type") == "text"]
    content = logged.get("content") or "".join(texts)
    if results and not (content or calls):
        return results
    role = string(logged.get("role")) or usual_role
    message = {"role": "user" if results and role == "tool" else role, "content": content or (None if calls else "")}
    extras = {"tool_calls": list(map(_call, calls)), "tool_call_id": logged.get("tool_call_id")}
    return [*results, message | {name: value for name, value in extras.items() if value}]


def _call(call: Json) -> Json:
    if "function" in call:
        return call
    function = {"name": call.get("name"), "arguments": _text(call.get("arguments") or {})}
    return {"id": call.get("id") or "", "type": "function", "function": function}


def _tool(tool: Json) -> Json:
    if "function" in tool:
        return tool
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": parsed(tool.get("parameters")),
    }
    return {"type": "function", "function": {name: value for name, value in function.items() if value}}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()
