"""Sets a request's limit on output, so that its reply is as long as the recorded one and fits the context."""

from tracekit.common.jsonio import Json
from tracekit.content.filler import SALT_WORDS
from tracekit.replayer.plan import RequestSettings, Row
from tracekit.wire.apis.base import Api

_UNKNOWN_LENGTH = 256  # for a row that says nothing of its reply
_LEAST_NATURAL_LIMIT = 1024  # for an API that needs a limit, where the model is to stop by itself
_SALT_TOKENS = 3 * SALT_WORDS  # in the first message, in the first tool, and a lap's
_ROUNDING_TOKENS = 2  # a generated prompt is this close to its length, and holds its salt
_PROMPT_DOUBT = 0.1  # live history or another template can make a prompt this much longer than recorded


def set_length(
    api: Api, options: Json, row: Row, settings: RequestSettings, context_tokens: int | None, *, has_tools: bool
) -> int | None:
    """Returns the length that the reply is held to, if it is."""
    profile, own, choices = settings.profile, api.own_length(options), api.choices(options)
    if settings.most_output_tokens:
        api.set_length(options, min(own or settings.most_output_tokens, settings.most_output_tokens), profile)
        return None
    each = max(round((row.output_tokens or 0) / choices), 1)
    roomy = roomy_limit(each)
    is_list = choices > 1 and api.unsplit_prompt(options) is not None  # its length is that of all its prompts
    room = None if is_list else _room(row, context_tokens)
    is_unknown = row.output_tokens is None or (not row.output_tokens and row.status in ("failed", "cancelled"))
    # Cutting or stretching these breaks their parsing.
    is_fragile = api.is_constrained(options) or (has_tools and settings.output_length != "forced")

    if settings.output_length == "natural":
        if own and room and own > room:
            api.set_length(options, room, profile)
        elif own:
            api.set_length(options, own, profile)
        elif api.needs_length:
            _cap(api, options, max(roomy, _LEAST_NATURAL_LIMIT), each, room, row, settings)
        return None
    if is_unknown or is_fragile:
        cap = own or _UNKNOWN_LENGTH if is_unknown else min(own or roomy, roomy)
        _cap(api, options, cap, each, room, row, settings)
        return None
    wanted = roomy if row.status == "cancelled" else each  # its caller hangs up before the end
    wanted = min(wanted, room or wanted)
    limit = api.set_length(options, wanted, profile)
    # Where the server needs a higher limit, as for a thinking budget, running up to it would be too much work.
    if limit == wanted or api.name not in profile.ignore_eos:
        api.force_length(options, profile, wanted)
    return each * choices


def roomy_limit(recorded_tokens: int) -> int:
    """The least limit that a reply gets if it is to stop by itself, where the context has room."""
    return 2 * recorded_tokens + _UNKNOWN_LENGTH


def _room(row: Row, context_tokens: int | None) -> int | None:
    """The tokens that the context leaves for the reply, if that is known and there are any."""
    if context_tokens is None or row.input_tokens is None:
        return None
    room = context_tokens - row.input_tokens - (_ROUNDING_TOKENS if row.options is None else _SALT_TOKENS)
    return max(room, 1) if row.input_tokens < context_tokens else None


def _cap(api: Api, options: Json, cap: int, each: int, room: int | None, row: Row, settings: RequestSettings) -> None:
    """Limits a reply that stops by itself. Some servers refuse a limit that the context has no room for."""
    sure_room = None if room is None else room - round(_PROMPT_DOUBT * (row.input_tokens or 0))
    if room is None or sure_room is None or cap <= sure_room:
        api.set_length(options, cap, settings.profile)
    elif api.needs_length:
        api.set_length(options, min(cap, max(sure_room, each), room), settings.profile)
    else:
        api.remove_length(options)  # the context itself now ends the reply about as soon
