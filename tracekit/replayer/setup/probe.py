"""Asks a server, before the run, what it serves, what it accepts, and what its template adds to a prompt."""

import secrets
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as replace_struct

from tracekit.common.errors import TracekitError
from tracekit.common.jsonio import Json, dumps
from tracekit.common.units import MS
from tracekit.content.filler import SALT_WORDS
from tracekit.content.render import Block, Template, TraceMessage
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.plan import Deadlines, Endpoint, RequestSettings, Row
from tracekit.replayer.setup.caller import Caller
from tracekit.replayer.worker.requests import Request, http_head
from tracekit.wire.apis import APIS
from tracekit.wire.profiles import Profile

_SHORT, _LONG, _CORPUS_SAMPLE = 8, 208, 24  # words in a probe's message; samples of the corpus
_DELAYED_ACK_NS = 30 * MS  # the kernel's own delay is 40
REFUSED = (400, 422)
_QUOTED_CHARS = 300
_NO_ROUTE = (404, 405, 501)
_FEATURES = ("usage", "running_usage", "ignore_eos", "min_tokens", "cache_salt", "strips_special_tokens")
_LEAST_LIMIT = 16  # OpenAI and Azure refuse less, under whatever host name
UNREACHABLE = ("connect", "proxy", "tls", "bad_certificate")


class Probe:
    """Short prompts, each under a salt of its own, so that they leave nothing in the cache that the run could hit."""

    def __init__(self, caller: Caller, settings: RequestSettings, api: str, recorded_model: str | None) -> None:
        self._caller, self._api, self._model = caller, api, recorded_model
        self.settings = settings
        self._corpus = settings.corpus
        self._first = self._ask([("user", [_SHORT])])
        refuse_if_hopeless(caller, self._first)

    @property
    def missing_route(self) -> str | None:
        """What the server answered, if it does not have this API."""
        if self._first.http_status not in _NO_ROUTE:
            return None
        url = self._caller.endpoints[0].url
        route = url.route(APIS[self._api].path).partition("?")[0]
        return f"{url.origin}{route} answers {self._first.http_status}: {said_in(self._first)}"

    def accepted_profile(self) -> Profile:
        """The profile less what the server refuses."""
        offered = self.settings.profile
        if self._first.http_status not in REFUSED:
            return offered
        dropped: dict[str, Any] = {name: type(getattr(offered, name))() for name in _FEATURES}
        bare = replace(offered, **dropped)
        other_field = "max_tokens" if offered.length_field != "max_tokens" else "max_completion_tokens"
        fallbacks = (
            replace(bare, length_field=field, least_length=least)
            for least in (offered.least_length, offered.least_length | {self._api: _LEAST_LIMIT})
            for field in (offered.length_field, other_field)
        )
        if any(map(self._accepts, fallbacks)):
            for feature in _FEATURES:
                if value := getattr(offered, feature):
                    self._accepts(replace(self.settings.profile, **{feature: value}))
        return self.settings.profile

    def template(self) -> Template | None:
        """None if the server's counts teach nothing."""
        short = _prompt_tokens(self._first)
        long = short and _prompt_tokens(self._ask([("user", [_LONG])]))
        if not (short and long and 0.3 <= (per_word := (long - short) / (_LONG - _SHORT)) <= 6):
            return None
        message = _SHORT * per_word  # the salt's words are among the first message's
        opening = short - message
        turns = _prompt_tokens(self._ask([("user", [_SHORT]), ("assistant", [_SHORT]), ("user", [_SHORT])]))
        per_message = (turns - short) / 2 - message if turns else 0
        with_system = _prompt_tokens(self._ask([("system", [_SHORT]), ("user", [_SHORT])]))
        system_opening = opening + (with_system - short - message - per_message if with_system else 0)
        if self._corpus and (sampled := _prompt_tokens(self._ask([("user", [32] * _CORPUS_SAMPLE)], self._corpus))):
            per_word = (sampled - opening - SALT_WORDS * per_word) / (32 * _CORPUS_SAMPLE - SALT_WORDS)
        return Template(max(per_word, 0.1), max(opening, 0), max(system_opening, 0), max(per_message, 0))

    def stores_responses(self) -> bool:
        """Whether a request can name an earlier reply in place of its history."""
        storing = replace_struct(self.settings, stores_responses=True)
        row = Row(0, api=self._api, model=self._model, output_tokens=_LEAST_LIMIT)
        (stored,) = _send(self._caller, storing, row, [("user", [_SHORT])])
        reply_id = stored.body.reply.response_id if stored.body else None
        api, options = APIS[self._api], Json()
        if model := self.settings.models.get(self._model or ""):
            api.set_model(options, model)
        api.set_length(options, _LEAST_LIMIT, self.settings.profile)
        api.continue_from(options, reply_id)
        data = api.join([("user", dumps(api.message("user", "Go on.")))], None, options)
        (exchange,) = self._caller.send([Request(api, 0, http_head(self._caller.endpoints[0], api.path, data), data)])
        # A server that ignores the field answers too, but without the earlier prompt.
        return bool(reply_id) and (_prompt_tokens(exchange) or 0) > (_prompt_tokens(stored) or 0)

    def _accepts(self, profile: Profile) -> bool:
        before, self.settings = self.settings, replace_struct(self.settings, profile=profile)
        exchange = self._ask([("user", [_SHORT])])
        if exchange.http_status in REFUSED:
            self.settings = before
            return False
        self._first = exchange
        return True

    def _ask(self, messages: list[tuple[str, list[int]]], corpus: list[str] | None = None) -> Exchange:
        row = Row(
            0, api=self._api, model=self._model, output_tokens=self.settings.profile.least_length.get(self._api, 1)
        )
        return _send(self._caller, replace_struct(self.settings, corpus=corpus), row, messages)[0]


def streams_without_acks(
    endpoint: Endpoint, settings: RequestSettings, patience: Deadlines, api: str, model: str | None
) -> bool:
    """A server without TCP_NODELAY holds its chunks back until the last is acknowledged, and then sends them as one."""
    with Caller([replace_struct(endpoint, delays_acks=True)], patience) as caller:
        (exchange,) = _send(caller, settings, Row(0, api=api, model=model, output_tokens=16), [("user", [_SHORT])])
        arrivals = len(set(caller.chunks("at_ns")))
    return exchange.fault is None and arrivals >= 12 and exchange.longest_stall_ns < _DELAYED_ACK_NS


def _send(caller: Caller, settings: RequestSettings, row: Row, messages: list[tuple[str, list[int]]]) -> list[Exchange]:
    added = [
        TraceMessage(role, blocks=[Block(secrets.randbits(62), words) for words in lengths])
        for role, lengths in messages
    ]
    salt = secrets.token_hex(8)
    fixed = {"templates": {}, "output_length": "recorded", "always_stream": True}
    settings = replace_struct(settings, salt=salt, request_id_prefix=f"tracekit-probe-{salt}", **fixed)
    return caller.call([replace_struct(row, session="probe", added=tuple(added))], settings)


def _prompt_tokens(exchange: Exchange) -> int | None:
    return exchange.body.reply.input_tokens if exchange.body and exchange.fault is None else None


def said_in(exchange: Exchange) -> str:
    """The fault's words, on one short line."""
    return " ".join((exchange.fault or ("", ""))[1].split())[:_QUOTED_CHARS].rstrip(".")


def refuse_if_hopeless(caller: Caller, exchange: Exchange) -> None:
    kind, said = exchange.fault[0] if exchange.fault else "", said_in(exchange)
    url = caller.endpoints[exchange.request.endpoint].url
    if kind == "bad_certificate":
        raise TracekitError(f"The certificate of {url.origin} is not trusted: {said}. Use --ca-file, or --insecure.")
    if kind in UNREACHABLE:
        raise TracekitError(f"Cannot connect to {url.origin}: {said}. Check --url, and whether it is http or https.")
    if exchange.http_status in (401, 403):
        raise TracekitError(
            f"{url.origin} refuses the API key (HTTP {exchange.http_status}: {said})."
            " Put a good one in TRACEKIT_API_KEY, or name its variable with --api-key-env."
        )
