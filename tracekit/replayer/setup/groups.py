"""Says which of a trace's requests go to which servers, and learns what those for embeddings and reranking take."""

import secrets
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from tracekit.common.errors import InputError
from tracekit.content.render import Block, Template, TraceMessage
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.plan import RequestSettings, Row, template_key
from tracekit.replayer.setup.caller import Caller
from tracekit.replayer.setup.check import check_bodies
from tracekit.replayer.setup.listing import Listing
from tracekit.replayer.setup.probe import refuse_if_hopeless, said_in
from tracekit.replayer.setup.survey import Kind, Survey
from tracekit.replayer.setup.target import Target
from tracekit.wire.apis import APIS, BATCH_APIS
from tracekit.wire.apis.batches import BatchApi

_NOT_SERVED = (400, 404, 405, 422, 501)  # a server for chat may have the route, and refuse it for its model
_SHORT, _LONG = 8, 108  # words in a probe's text
_TOKENS_PER_WORD = (0.3, 3)  # outside this, the server counts something else, as Infinity counts characters


class NotServedError(InputError):
    """The server has no such route."""


def kinds_by_name(survey: Survey, target: Target) -> dict[str, list[Kind]]:
    """The kinds for each NAME of --url NAME=URL, and under "" those for the plain --url."""
    known = {name for kind in survey.kinds for name in (kind.model, kind.api) if name} - APIS.keys() | {*BATCH_APIS}
    if unknown := sorted(target.named_urls.keys() - known):
        raise InputError(f"--url names {unknown[0]!r}, which the trace lacks. Name one of: {', '.join(sorted(known))}.")
    kinds: dict[str, list[Kind]] = defaultdict(list)
    for kind in survey.kinds:
        name = next((name for name in (kind.model, kind.api) if name in target.named_urls), "")
        if not name and target.has_only_named_urls:
            whose = f"{kind.api} requests" + (f" for {kind.model}" if kind.model else "")
            raise InputError(f"No --url is for the trace's {whose}. Add one without a name.")
        kinds[name or ""].append(kind)
    return kinds


def learn_batch_server(
    caller: Caller, survey: Survey, settings: RequestSettings, listing: Listing, *, must_be_accepted: bool
) -> RequestSettings:
    """The settings for the survey's one kind. Raises NotServedError."""
    (kind,) = survey.kinds
    api, served = APIS[kind.api], list(listing.context_tokens)
    assert isinstance(api, BatchApi)
    model = served[0] if len(served) == 1 else kind.model
    context = listing.context_of(model or "")
    settings = replace(
        settings,
        models={kind.model or "": model} if model else {},
        context_tokens={model: context} if model and context else {},
    )
    settings, short = _with_route(caller, api, kind, settings)
    if kind.has_generated and (long := _tokens(_ask(caller, api, kind, settings, _LONG))) and short:
        per_word = (long - short) / (_LONG - _SHORT)
        if _TOKENS_PER_WORD[0] <= per_word <= _TOKENS_PER_WORD[1]:
            around = max(short - (1 + api.has_query) * _SHORT * per_word, 0)
            settings = replace(
                settings, templates={template_key(api.name, model): Template(per_word, per_message=around)}
            )
    if must_be_accepted and (refusals := check_bodies(caller, survey, settings, api.name, api.name).refusals):
        raise InputError(
            f"The server refuses {api.name} requests like {refusals[0].request}: {refusals[0].said}."
            " --no-check sends them anyway."
        )
    return settings


def _with_route(
    caller: Caller, api: BatchApi, kind: Kind, settings: RequestSettings
) -> tuple[RequestSettings, int | None]:
    """TEI and Infinity have the routes without /v1, and TEI has its own name for the documents."""
    refusals: list[Exchange] = []
    for path in (api.path, api.path.removeprefix("/v1")):
        for field in api.batch_fields:
            tried = replace(settings, paths={api.name: path}, batch_fields={api.name: field})
            exchange = _ask(caller, api, kind, tried, _SHORT)
            if exchange.http_status not in _NOT_SERVED:
                refuse_if_hopeless(caller, exchange)
                return tried, _tokens(exchange)
            refusals.append(exchange)
    telling = next((each for each in refusals if each.http_status not in (404, 405)), refusals[0])
    origin = caller.endpoints[0].url.origin
    raise NotServedError(f"{origin} does not serve {api.name} (HTTP {telling.http_status}: {said_in(telling)}).")


def _ask(caller: Caller, api: BatchApi, kind: Kind, settings: RequestSettings, words: int) -> Exchange:
    lengths: Sequence[int] = [_SHORT, words] if api.has_query else [words]
    added = tuple(TraceMessage("user", blocks=[Block(secrets.randbits(62), length)]) for length in lengths)
    own = replace(settings, templates={}, context_tokens={}, request_id_prefix=f"tracekit-probe-{secrets.token_hex(8)}")
    return caller.call([Row(0, session="probe", api=api.name, model=kind.model, added=added)], own)[0]


def _tokens(exchange: Exchange) -> int | None:
    return exchange.body.reply.input_tokens if exchange.body and exchange.fault is None else None
