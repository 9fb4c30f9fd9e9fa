"""OpenInference's span attributes, as Phoenix exports them, under the GenAI names that `otel` reads."""

import re

from tracekit.common.jsonio import Json
from tracekit.formats.ingest.calls import parsed
from tracekit.formats.ingest.span_messages import flattened

_KIND = "openinference.span.kind"
_RENAMED = {
    "llm.model_name": "gen_ai.response.model",
    "llm.token_count.prompt": "gen_ai.usage.input_tokens",
    "llm.token_count.completion": "gen_ai.usage.output_tokens",
    "llm.token_count.prompt_details.cache_read": "gen_ai.usage.cache_read.input_tokens",
    "llm.token_count.prompt_details.cache_write": "gen_ai.usage.cache_creation.input_tokens",
}
_WRAPPERS = re.compile(r"\b(message|message_content|tool_call\.function|tool_call|tool)\.")


def as_gen_ai(attributes: Json, kind: object = None) -> Json:
    """Attributes of any other convention come back as they are. Some exports have the `kind` beside them."""
    if isinstance(attributes.get("llm"), dict) or isinstance(attributes.get("openinference"), dict):
        attributes = _dotted(attributes)
    kind = attributes.get(_KIND, kind if kind == "LLM" else None)
    if kind is None:
        return attributes
    if str(kind).upper() != "LLM":
        return attributes | {"gen_ai.operation.name": "other"}

    known = {new: attributes[old] for old, new in _RENAMED.items() if old in attributes}
    parameters = parsed(attributes.get("llm.invocation_parameters"))
    parameters = parameters if isinstance(parameters, dict) else {}
    known |= {f"gen_ai.request.{name}": value for name, value in parameters.items()}
    tools = [parsed(tool.get("json_schema")) for tool in _listed(attributes, "llm.tools")]
    return (
        attributes
        | known
        | {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": list(map(_message, _listed(attributes, "llm.input_messages"))),
            "gen_ai.output.messages": list(map(_message, _listed(attributes, "llm.output_messages"))),
            "gen_ai.tool.definitions": tools or parameters.get("tools"),
        }
    )


def _dotted(value: object, name: str = "") -> Json:
    """Nested attributes as the flat ones that they were sent as."""
    if not isinstance(value, dict | list):
        return {name: value}
    flat: Json = {}
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        flat |= _dotted(inner, f"{name}.{key}" if name else str(key))
    return flat


def _listed(attributes: Json, prefix: str) -> list[Json]:
    """Without the words that wrap each field: `message.role` becomes `role`."""
    items = flattened(attributes, prefix)
    return [{_WRAPPERS.sub("", name): value for name, value in item.items()} for item in items]


def _message(fields: Json) -> Json:
    return fields | {"parts": flattened(fields, "contents")}
