"""Asks a server, before the run, what it serves, what it accepts, and what its template adds to a prompt."""

import secrets
from dataclasses import replace

from msgspec.structs import replace as replace_struct

from tracekit.common.errors import InputError, TracekitError
from tracekit.common.jsonio import dumps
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
_REFUSED = (400, 422)
UNREACHABLE = ("connect", "proxy", "tls", "bad_certificate")


class Probe:
    """Short prompts, each under a salt of its own, so that they leave nothing in the cache that the run could hit."""

    def __init__(self, caller: Caller, settings: RequestSettings, api: str, recorded_model: str | None) -> None:
        self._caller, self._api, self._model = caller, api, recorded_model
        self.settings = settings
        self._corpus = settings.corpus
        self._first = self._ask([("user", [_SHORT])])
        refuse_if_hopeless(caller, self._first)

    def accepted_profile(self) -> Profile:
        """The profile less what the server refuses."""
        offered = self.settings.profile
        if self._first.http_status not in _REFUSED:
            return offered
        other_field = "max_tokens" if offered.length_field != "max_tokens" else "max_completion_tokens"
        bare = replace(
            offered, usage=False, running_usage=False, ignore_eos=(), cache_salt=(), strips_special_tokens=False
        )
        if self._accepts(bare) or self._accepts(replace(bare, length_field=other_field)):
            for feature in ("usage", "running_usage", "ignore_eos", "cache_salt", "strips_special_tokens"):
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
        """Whether `previous_response_id` works here."""
        reply_id = self._first.body and self._first.body.reply.response_id
        body = {"model": self.settings.models.get(self._model or ""), "input": "Go on.", "max_output_tokens": 16}
        api = APIS["responses"]
        data = dumps(body | {"previous_response_id": reply_id})
        (exchange,) = self._caller.send([Request(api, 0, http_head(self._caller.endpoints[0], api.path, data), data)])
        # A server that ignores the field answers too, but without the earlier prompt.
        return bool(reply_id) and (_prompt_tokens(exchange) or 0) > (_prompt_tokens(self._first) or 0)

    def _accepts(self, profile: Profile) -> bool:
        before, self.settings = self.settings, replace_struct(self.settings, profile=profile)
        exchange = self._ask([("user", [_SHORT])])
        if exchange.http_status in _REFUSED:
            self.settings = before
            return False
        self._first = exchange
        return True

    def _ask(self, messages: list[tuple[str, list[int]]], corpus: list[str] | None = None) -> Exchange:
        row = Row(0, api=self._api, model=self._model, output_tokens=1)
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
    fixed = {"templates": {}, "hold_length": True, "always_stream": True}
    settings = replace_struct(settings, salt=salt, request_id_prefix=f"tracekit-probe-{salt}", **fixed)
    return caller.call([replace_struct(row, session="probe", added=tuple(added))], settings)


def _prompt_tokens(exchange: Exchange) -> int | None:
    return exchange.body.reply.input_tokens if exchange.body and exchange.fault is None else None


def refuse_if_hopeless(caller: Caller, exchange: Exchange) -> None:
    kind, said = exchange.fault or ("", "")
    url, said = caller.endpoints[exchange.request.endpoint].url, " ".join(said.split())[:200].rstrip(".")
    if kind == "bad_certificate":
        raise TracekitError(f"The certificate of {url.origin} is not trusted: {said}. Use --ca-file, or --insecure.")
    if kind in UNREACHABLE:
        raise TracekitError(f"Cannot connect to {url.origin}: {said}. Check --url, and whether it is http or https.")
    if exchange.http_status in (401, 403):
        raise TracekitError(
            f"{url.origin} refuses the API key (HTTP {exchange.http_status}: {said})."
            " Put a good one in TRACEKIT_API_KEY, or name its variable with --api-key-env."
        )
    if exchange.http_status in (404, 405):
        route = url.route(exchange.request.api.path).partition("?")[0]
        raise InputError(f"{url.origin}{route} answers {exchange.http_status}: {said}. Check --url, --api and --model.")
