"""Takes out of a recorded request what would act on the world if it were sent again."""

from typing import Any

from tracekit.common.jsonio import Json
from tracekit.wire.apis.base import Api
from tracekit.wire.profiles import Profile
from tracekit.wire.values import mapping, string


def remove_side_effects(
    api: Api, options: Json, tools: Any, profile: Profile, *, allow_hosted: bool = False, chains: bool = False
) -> tuple[Any, list[str]]:
    """Changes the options in place. Returns the tools that are left, and the names of what was taken out.

    A stored conversation is never written to. With `allow_hosted`, the server's own tools and MCP servers stay.
    With `chains`, the server may store the reply, because a later request of this replay names it.
    """
    taken = api.stop_storing(options, profile, chains=chains)
    if allow_hosted:
        return tools, taken
    taken += [name for name in api.acting_options if options.pop(name, None) is not None]
    hosted = [tool for tool in tools if api.is_hosted(mapping(tool))] if isinstance(tools, list) else []
    if not hosted:
        return tools, taken
    left = [tool for tool in tools if tool not in hosted]
    if not left:  # servers refuse these without tools
        options.pop("parallel_tool_calls", None)
    if not left or _names_any(options.get("tool_choice"), hosted):
        options.pop("tool_choice", None)
    return left or None, taken + _names(hosted)


def without_hosted_tools(api: Api, message: Any) -> tuple[Any, list[str]]:
    """The same for a message that itself offers tools. Any other comes back as it is."""
    message, hosted = api.without_hosted(message) if api.offers_tools(message) else (message, [])
    return message, _names(hosted)


def _names(tools: list[Json]) -> list[str]:
    return [f"{kind} tools" for kind in dict.fromkeys(string(tool.get("type")) for tool in tools)]


def _names_any(choice: Any, tools: list[Json]) -> bool:
    """Whether a tool_choice, or a list of allowed tools within it, names one of the tools."""
    listed = mapping(choice).get("tools")
    names = {string(tool.get(field)) for tool in tools for field in ("type", "name")} - {""}
    chosen = map(mapping, listed if isinstance(listed, list) else [choice])
    return any(string(each.get("name") or each.get("type")) in names for each in chosen)
