"""Takes a call apart into its large texts, which most turns only repeat, and a small rest that names them by hash."""

import msgspec

from tracekit.common.jsonio import dumps, storable
from tracekit.common.limits import MAX_TOKENS
from tracekit.content.messages import CountTokens
from tracekit.link.call import Call
from tracekit.wire.apis import APIS
from tracekit.wire.credentials import without_credentials
from tracekit.wire.tokens import settled
from tracekit.wire.values import string


class SplitCall(msgspec.Struct, gc=False, array_like=True, kw_only=True):
    """A `Call`, with a hash for each text and name. A hash is 0 where there is no such thing."""

    api: str
    messages: list[int]
    tools: int
    options: str | None  # JSON; None for a call that was logged without its text
    reply: str | None  # JSON
    headers: str | None  # JSON
    model: str | None
    group: str | None
    start_ns: int
    end_ns: int | None
    status: str | None
    ttft_ns: int | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    tokens_source: str
    unsplit_tokens: float  # an estimate, for a prompt of token ids or of several strings
    retry: bool
    session_name: str | None
    session: int
    agent: int
    parent_agent: int
    trace: int
    caller: int
    stored_as: int  # the id under which the server keeps the reply, with the history before it
    previous_reply: int  # such an id, which stands for this call's history
    stored_conversation: int  # the same for a conversation that the server keeps and appends to


def split_call(call: Call, count: CountTokens, credentials: set[str]) -> tuple[SplitCall, dict[int, bytes]]:
    """Also gives the JSON of the messages and the tools, by hash. Those may still hold credentials, and the rest not.

    The names of the fields that held credentials are added to `credentials`.
    """
    api = APIS[call.api]
    messages, tools, options = api.split(call.body)
    encoded = list(map(dumps, messages))
    hashes = list(map(hash, encoded))
    texts = dict(zip(hashes, encoded, strict=True))
    tools_json = b"" if tools is None else dumps(tools)
    if tools_json:
        texts[hash(tools_json)] = tools_json
    has_text = bool(call.body.keys() - {"model"})
    reply = without_credentials(list(call.reply), credentials)
    # One impossible count from a server must not make the whole trace invalid.
    given = call.input_tokens, call.output_tokens, call.cached_tokens
    prompt, output, cached = (tokens if tokens is not None and 0 <= tokens <= MAX_TOKENS else None for tokens in given)
    counts = settled(prompt, output, cached) if prompt else None
    split = SplitCall(
        api=api.name,
        messages=hashes,
        tools=hash(tools_json),
        options=dumps(without_credentials(options, credentials)).decode() if has_text else None,
        reply=dumps(reply).decode() if reply else None,
        headers=dumps(call.headers).decode() if call.headers else None,
        model=storable(string(options.get("model"))) or None,
        group=call.group and storable(call.group),
        start_ns=call.start_ns,
        end_ns=call.end_ns,
        status=call.status,
        ttft_ns=call.ttft_ns,
        input_tokens=counts and counts.input and min(counts.input, MAX_TOKENS),
        output_tokens=output,
        cached_tokens=counts and counts.cached,  # beside an estimated prompt, it would give a wrong hit ratio
        tokens_source=call.tokens_source,
        unsplit_tokens=_unsplit_tokens(api.unsplit_prompt(options), count),
        retry=call.retry,
        session_name=storable(call.session) if call.session else None,
        session=hash(call.session or ""),
        agent=hash(call.agent or ""),
        parent_agent=hash(call.parent_agent or ""),
        trace=hash(call.trace or ""),
        caller=hash(call.caller or ""),
        stored_as=hash(call.response_id or "") if api.is_stored(options) else 0,
        previous_reply=hash(api.previous_reply(options) or ""),
        stored_conversation=hash(api.stored_conversation(options) or ""),
    )
    return split, texts


def _unsplit_tokens(prompts: object, count: CountTokens) -> float:
    tokens = 0.0
    for item in prompts if isinstance(prompts, list) else ():
        if isinstance(item, str):
            tokens += count(item)
        else:
            tokens += len(item) if isinstance(item, list) else 1
    return tokens
