"""Sends one recorded body of each kind before the run, and finds a way in which the server takes it."""

import secrets
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from tracekit.content.warm import WarmPrefixes
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.plan import RequestSettings, Row
from tracekit.replayer.setup.caller import Caller
from tracekit.replayer.setup.probe import REFUSED, said_in
from tracekit.replayer.setup.survey import BodyKind, Survey

_MOST_KINDS = 32
_OUTPUT_TOKENS = 16


@dataclass(frozen=True)
class Refusal:
    request: int  # one that was refused
    requests: int  # of its kind
    said: str


@dataclass(frozen=True)
class Checked:
    refusals: list[Refusal]
    unstreamed: set[str]  # the kinds that are accepted only as recorded, without streaming

    @property
    def refused_requests(self) -> int:
        return sum(refusal.requests for refusal in self.refusals)


def check_bodies(caller: Caller, survey: Survey, settings: RequestSettings, recorded_api: str, api: str) -> Checked:
    """Each body goes under a salt of its own, so the run finds nothing of it in the cache."""
    checked = Checked([], set())
    kinds = [kind for kind in _most_telling(survey.body_kinds) if kind.api == recorded_api]
    positions = [position for kind in kinds for *_, position in kind.samples]
    rows = dict(zip(positions, survey.whole_rows(positions), strict=True))
    for kind in kinds:
        samples = [on_api(rows[position], api) for failed, _, position in kind.samples if not failed]
        exchanges = []
        for row in samples if _can_be_salted(samples, settings, api) else ():
            exchanges.append(_try(caller, row, settings, kind, checked))
            if exchanges[-1].http_status not in REFUSED:
                break
        if exchanges and exchanges[-1].http_status in REFUSED:
            checked.refusals.append(Refusal(samples[0].id, kind.requests, said_in(exchanges[0])))
    return checked


def on_api(row: Row, api: str) -> Row:
    return row if api == row.api else replace(row, api=api, recorded_api=row.api)


def _most_telling(kinds: list[BodyKind]) -> list[BodyKind]:
    """Where a trace has many models, each set of fields comes once before any comes again."""
    seen: Counter[str] = Counter()
    ranked = []
    for place, kind in enumerate(kinds):
        ranked.append((seen[kind.name], place))
        seen[kind.name] += 1
    return [kinds[place] for _, place in sorted(ranked)[:_MOST_KINDS]]


def _can_be_salted(samples: list[Row], settings: RequestSettings, api: str) -> bool:
    """A prompt of token ids has no place for words."""
    return api in settings.profile.cache_salt or all(row.added for row in samples)


def _try(caller: Caller, row: Row, settings: RequestSettings, kind: BodyKind, checked: Checked) -> Exchange:
    def send(**changes: object) -> Exchange:
        salt = secrets.token_hex(8)
        own = replace(settings, salt=salt, warm=WarmPrefixes(), request_id_prefix=f"tracekit-probe-{salt}", **changes)
        return caller.call([replace(row, status=None)], own)[0]

    exchange = send(most_output_tokens=_OUTPUT_TOKENS)
    if exchange.http_status in REFUSED:  # some servers refuse a reply that was cut, so try it as the run will send it
        exchange = send()
    if exchange.http_status in REFUSED and settings.always_stream and not kind.options.get("stream"):
        as_recorded = send(always_stream=False)
        if as_recorded.http_status not in REFUSED:
            checked.unstreamed.add(kind.name)
            return as_recorded
    return exchange
