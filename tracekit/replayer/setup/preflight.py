"""All that comes before the schedule's zero: checks, probes, warm-up and priming."""

import dataclasses
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import polars as pl
from msgspec.structs import replace

from tracekit.common.errors import InputError, TracekitError
from tracekit.common.secrets import error_without, json_without
from tracekit.common.units import SECOND
from tracekit.content.render import Block, TraceMessage
from tracekit.replayer.driver.scrape import read_before_the_run
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import Deadlines, Endpoint, MetricsSource, RequestSettings, Row, ServerGroup
from tracekit.replayer.setup.caller import Caller
from tracekit.replayer.setup.check import on_api
from tracekit.replayer.setup.corpus import read_corpus
from tracekit.replayer.setup.groups import NotServedError, kinds_by_name, learn_batch_server
from tracekit.replayer.setup.listing import Listing, describe_engine, list_models
from tracekit.replayer.setup.priming import Priming, plan_priming
from tracekit.replayer.setup.probe import streams_without_acks
from tracekit.replayer.setup.routes import Routes
from tracekit.replayer.setup.survey import Kind, Survey
from tracekit.replayer.setup.target import Target
from tracekit.run.schema import TargetInfo
from tracekit.wire.apis import GENERATING_APIS

_PROBE_NS = 30 * SECOND
_HEAVY_TOKENS_PER_S = 25_000  # from which the loop's cost per chunk is worth one more probe
_ANY_MODEL = ("azure", "anthropic", "openrouter", "tracekit")  # these serve names that they do not list

Say = Callable[[str], None]


@dataclass(frozen=True)
class Setup:
    endpoints: list[Endpoint]
    settings: RequestSettings
    deadlines: Deadlines
    metrics: list[MetricsSource]
    info: TargetInfo
    apis: dict[str, str]  # the one to use, by the recorded one
    priming: Priming
    unsent: dict[Kind, str]  # that no server has a route for, and what the run says of each


def unprobed_settings(options: ReplayOptions, target: Target, survey: Survey) -> RequestSettings:
    return RequestSettings(
        profile=target.profile(target.urls[0]),
        models={kind.model or "": name for kind in survey.kinds if (name := options.model or kind.model)},
        salt={"auto": secrets.token_hex(8), "none": None}.get(options.salt, options.salt),
        live_history=options.live_history,
        output_length=options.output_length,
        hosted_tools=options.hosted_tools,
        always_stream=options.stream == "always",
        extra_body=target.extra_body,
        session_header=options.session_header,
        request_id_prefix=f"tracekit-{secrets.token_hex(4)}",
        corpus=read_corpus(options.corpus, options.tokenizer) if options.corpus else None,
    )


def prepare(options: ReplayOptions, target: Target, survey: Survey, say: Say) -> Setup:
    settings = unprobed_settings(options, target, survey)
    endpoints = [target.endpoint(url) for url in target.urls]
    deadlines = Deadlines(options.time_ns("timeout") or 0, options.time_ns("max_time") or 0)
    patience = Deadlines(
        min(deadlines.silence_ns, _PROBE_NS), min(2 * deadlines.silence_ns, deadlines.total_ns, _PROBE_NS)
    )
    by_name = kinds_by_name(survey, target)
    whole, survey = survey, survey.only([kind for kind in by_name[""] if kind.api in GENERATING_APIS])
    servers = _Servers(options, target, settings, patience, lambda text: say(error_without(target.secrets, text)))
    try:
        settings, listings = servers.learn_main(endpoints, survey)
        for name, kinds in sorted(by_name.items(), reverse=True):  # the unnamed last
            servers.learn_group(name, whole.only(kinds), listings)
    except TracekitError as error:
        raise type(error)(error_without(target.secrets, str(error))) from None
    apis, main_servers = servers.apis, len(endpoints)
    if survey.kinds and survey.output_tokens_per_s > _HEAVY_TOKENS_PER_S:
        kind = survey.kinds[0]
        endpoints = [
            replace(one, delays_acks=streams_without_acks(one, settings, patience, apis[kind.api], kind.model))
            for one in endpoints
        ]
    endpoints += servers.endpoints[main_servers:]
    settings = replace(settings, groups=servers.groups, main_servers=main_servers)
    readers = read_before_the_run(target.metrics_sources(settings.profile))
    for reader in readers:
        if options.metrics_url and not reader.has_answered:
            say(f"--metrics-url: {reader.source.name} gives no queue or cache figures that tracekit knows.")
    with Caller(endpoints, deadlines) as caller:
        _warm_up(caller, survey, settings, apis, options.warmup, say)
        priming = plan_priming(whole, main_servers) if options.prime else Priming()
        settings = replace(settings, warm=priming.warm)
        _prime(caller, priming, settings, apis, say)
    info = TargetInfo(
        urls=servers.generating_urls or [str(url) for url in target.urls],
        simulated=any(listing.owned_by == "tracekit" for listing in listings),
        server=settings.profile.name,
        context_tokens=min(settings.context_tokens.values(), default=None),
        cached_tokens_flag=settings.profile.cached_tokens_flag,
        templates=json_without(target.secrets, msgspec.json.encode(settings.templates)),
        fallbacks={} if target.api else {recorded: used for recorded, used in apis.items() if used != recorded},
        engine=describe_engine(listings[0], readers[0].latest),
        mixed_metrics=[reader.source.name for reader in readers if reader.is_mixed],
    )
    metrics = [reader.source for reader in readers if not reader.is_mixed]
    return Setup(endpoints, settings, deadlines, metrics, info, apis, priming, servers.unsent)


class _Servers:
    """Gathers what the servers of each --url take."""

    def __init__(
        self, options: ReplayOptions, target: Target, unprobed: RequestSettings, patience: Deadlines, say: Say
    ) -> None:
        self._options, self._target, self._unprobed, self._patience, self._say = (
            options,
            target,
            unprobed,
            patience,
            say,
        )
        self.endpoints: list[Endpoint] = []
        self.groups: list[ServerGroup] = []
        self.apis: dict[str, str] = {}  # the one to use, by the recorded one
        self.generating_urls: list[str] = []
        self.unsent: dict[Kind, str] = {}

    def learn_main(self, endpoints: list[Endpoint], survey: Survey) -> tuple[RequestSettings, list[Listing]]:
        self.endpoints += endpoints
        with Caller(endpoints, self._patience) as caller:
            listings = [list_models(caller, number) for number in range(len(endpoints))]
            return self._learn_generating(caller, survey, listings, self._options), listings

    def learn_group(self, name: str, survey: Survey, main_listings: list[Listing]) -> None:
        """With no name, only embeddings and reranking are left to learn, on the main servers."""
        first, endpoints = 0, self.endpoints[: len(main_listings)]
        if name:
            first, endpoints = len(self.endpoints), list(map(self._target.endpoint, self._target.named_urls[name]))
            self.endpoints += endpoints
        with Caller(endpoints, self._patience) as caller:
            listings = [list_models(caller, number) for number in range(len(endpoints))] if name else main_listings
            if name and (kinds := [kind for kind in survey.kinds if kind.api in GENERATING_APIS]):
                options = dataclasses.replace(self._options, model=None)
                learnt = self._learn_generating(caller, survey.only(kinds), listings, options)
                self.groups.append(ServerGroup({kind.key for kind in kinds}, first, len(endpoints), learnt))
            for kind in (kind for kind in survey.kinds if kind.api not in GENERATING_APIS):
                try:
                    learnt = learn_batch_server(
                        caller,
                        survey.only([kind]),
                        self._with_profile(caller, listings),
                        listings[0],
                        must_be_accepted=self._options.check,
                    )
                    self.groups.append(ServerGroup({kind.key}, first, len(endpoints), learnt))
                except NotServedError as error:
                    mend = f"--url {kind.api}=URL"
                    if name or not self.apis:
                        raise InputError(f"{error} Name a server that does, with {mend}.") from None
                    self.unsent[kind] = f"{kind.requests:,} {kind.api} requests ({mend} sends those)"
                    self._say(f"{error} So the run leaves out {self.unsent[kind]}.")

    def _with_profile(self, caller: Caller, listings: list[Listing]) -> RequestSettings:
        return replace(self._unprobed, profile=self._target.profile(caller.endpoints[0].url, listings[0].owned_by))

    def _learn_generating(
        self, caller: Caller, survey: Survey, listings: list[Listing], options: ReplayOptions
    ) -> RequestSettings:
        settings = self._with_profile(caller, listings)
        settings = replace(
            settings, models={kind.model or "": name for kind in survey.kinds if (name := options.model or kind.model)}
        )
        settings = replace(settings, models=_models(options, survey, listings, settings))
        settings = replace(settings, context_tokens=_contexts(options, survey, listings, settings, self._say))
        routes = Routes(caller, survey, settings, self._target.api)
        routes.find(self._say, must_be_accepted=options.check)
        for recorded, used in routes.apis.items():
            if self.apis.setdefault(recorded, used) != used:
                raise InputError(
                    f"Only some of the servers take the trace's {recorded} requests. Choose one API with --api."
                )
        self.generating_urls += [str(endpoint.url) for endpoint in caller.endpoints if survey.kinds]
        return routes.settings


def _models(
    options: ReplayOptions, survey: Survey, listings: list[Listing], settings: RequestSettings
) -> dict[str, str]:
    """The model to ask for in place of each recorded one."""
    listings = [listing for listing in listings if listing.context_tokens]
    if not listings:
        return settings.models

    def is_served(model: str | None) -> bool:
        return model is not None and all(listing.listed_name(model) for listing in listings)

    served = list(filter(is_served, listings[0].context_tokens))
    takes_any = settings.profile.name in _ANY_MODEL or not options.check
    models = {}
    for kind in survey.kinds:
        wanted = options.model or kind.model
        if is_served(wanted) or (options.model and takes_any):
            models[kind.model or ""] = wanted or ""
        elif len(served) == 1 and not options.model:
            models[kind.model or ""] = served[0]
        elif wanted and takes_any:
            models[kind.model or ""] = wanted
        else:
            fault = f"Unknown model {wanted!r}" if wanted else "The trace names no model"
            names = ", ".join(served[:20]) + (f" and {len(served) - 20} more" if len(served) > 20 else "")
            raise InputError(f"{fault}. Choose one with --model. Served at every --url: {names or 'none'}.")
    return models


def _contexts(
    options: ReplayOptions, survey: Survey, listings: list[Listing], settings: RequestSettings, say: Say
) -> dict[str, int]:
    """Returns each model's context, where the servers state it."""
    contexts = {}
    for kind in survey.kinds:
        model = settings.models.get(kind.model or "", "")
        context = min(filter(None, (listing.context_of(model) for listing in listings)), default=None)
        if context is not None:
            check_context(options, survey, kind, context, say)
            contexts[model] = context
    return contexts


def check_context(options: ReplayOptions, survey: Survey, kind: Kind, context: int, say: Say) -> None:
    if kind.longest_prompt >= context and options.check:
        too_long = survey.sent("id", "input_tokens").filter(pl.col("input_tokens") >= context).collect()
        raise InputError(
            f"{survey.trace.name}: {too_long.height:,} prompts are longer than the server's context of {context:,}"
            f" tokens, up to {kind.longest_prompt:,}; the first is request {too_long['id'][0]}.\n"
            f'Cap them with "tracekit transform --max-context {context}", or send them anyway with --no-check.'
        )
    if kind.longest_exchange > context:
        say(f"Some requests need more than the server's context of {context:,} tokens, so their replies will be cut.")


def _warm_up(
    caller: Caller, survey: Survey, settings: RequestSettings, apis: dict[str, str], count: int, say: Say
) -> None:
    """Prompts as long as the trace's first, under a salt of their own."""
    if not (count and survey.requests):
        return
    say(f"Warming up with {count:,} requests.")
    lengths, kind = survey.sent("input_tokens", "output_tokens").head(count).collect().rows(), survey.kinds[0]
    rows = []
    for number in range(count):
        prompt, reply = lengths[number % len(lengths)]
        added = (TraceMessage("user", blocks=[Block(number, prompt or 1)]),)
        rows.append(
            Row(
                number,
                session=f"warmup-{number}",
                api=apis[kind.api],
                model=kind.model,
                output_tokens=reply,
                added=added,
                family=number,
            )
        )
    caller.call(
        rows, replace(settings, salt=secrets.token_hex(8), request_id_prefix=f"{settings.request_id_prefix}-warmup")
    )


def _prime(caller: Caller, priming: Priming, settings: RequestSettings, apis: dict[str, str], say: Say) -> None:
    if not priming.rows:
        return
    say(f"Caching what was warm when the trace began, with {len(priming.rows):,} requests (--no-prime skips this).")
    # Last first, so that what is needed soonest is the least likely to have been evicted.
    rows = (on_api(row, apis[row.api]) for row in reversed(priming.rows))
    exchanges = caller.call(
        rows, replace(settings, most_output_tokens=1, request_id_prefix=f"{settings.request_id_prefix}-prime")
    )
    if failed := sum(exchange.fault is not None for exchange in exchanges):
        say(f"{failed:,} of those requests failed, so their sessions start cold.")
