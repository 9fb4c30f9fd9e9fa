"""What a worker is told: the plan once, and then the trace's rows."""

from typing import Any, Literal

import msgspec

from tracekit.common.units import SECOND
from tracekit.content.render import Template, TraceMessage
from tracekit.content.warm import WarmPrefixes
from tracekit.run.options import RouterName, has_schedule
from tracekit.wire.apis import DEFAULT_API
from tracekit.wire.profiles import PROFILES, Profile
from tracekit.wire.urls import Url

OutputLength = Literal["recorded", "forced", "natural"]
PRIMING_LAP = -1  # has a salt of its own as any later lap does, so it caches the warm prefixes and nothing else


class Row(msgspec.Struct, gc=False):
    """A row of the trace, and its place in the run. A family is a session and any others that it waits for."""

    id: int
    arrival_ns: int = 0
    session: str = ""
    group: str | None = None
    parents: tuple[int, ...] = ()
    think_ns: int | None = None
    api: str = DEFAULT_API.name  # that it goes to
    recorded_api: str | None = None  # where that is another
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    status: str | None = None
    ttft_ns: int | None = None
    duration_ns: int | None = None
    cached_tokens: int | None = None
    measured: bool = True
    base: int | None = None
    keep: int | None = None
    added: tuple[TraceMessage, ...] = ()
    tools: str | None = None
    options: str | None = None
    headers: str | None = None

    family: int = 0  # numbered in order of first arrival
    family_size: int = 1
    earliest_ns: int = 0  # it cannot be due before this time in the trace; with a concurrency, its family's start
    ideal_cached_tokens: int | None = None
    session_requests: int | None = None
    lap: int = 0


class Load(msgspec.Struct, frozen=True):
    """When requests are due."""

    closed: bool = True
    speed: float = 1.0
    concurrency: int | None = None
    prefill_concurrency: int | None = None
    duration_ns: int | None = None
    skip_after_failure: bool = False

    @property
    def has_schedule(self) -> bool:
        return has_schedule(self.speed, self.concurrency)


class Lap(msgspec.Struct, frozen=True):
    """What each lap of --loop adds."""

    ids: int = 0
    families: int = 0
    time_ns: int = 0


class Endpoint(msgspec.Struct, frozen=True):
    url: Url
    address: tuple[str, int]  # of the server, or of the proxy before it
    headers: dict[str, str] = {}
    proxy: Url | None = None
    ca_data: str | None = None
    insecure: bool = False
    replica_header: str | None = None  # the response header that names the replica
    delays_acks: bool = False  # in mid-stream; only for a server that does not wait for them


class MetricsSource(msgspec.Struct, frozen=True):
    """A Prometheus page."""

    name: str  # without secrets
    endpoint: Endpoint
    route: str


class RequestSettings(msgspec.Struct, frozen=True):
    """How a row becomes a request."""

    profile: Profile = PROFILES["generic"]
    models: dict[str, str] = {}  # by the recorded model, or "" for none
    templates: dict[str, Template] = {}  # by `template_key`
    context_tokens: dict[str, int] = {}  # by the model asked for
    salt: str | None = None
    warm: WarmPrefixes = WarmPrefixes()
    live_history: bool = False
    output_length: OutputLength = "recorded"
    most_output_tokens: int | None = None  # for requests outside the run, whose replies do not matter
    always_stream: bool = True
    unstreamed: set[str] = set()  # by `body_kind`: the server refuses to stream these
    hosted_tools: bool = False
    stores_responses: bool = False
    extra_body: dict[str, Any] = {}
    session_header: str | None = None
    request_id_prefix: str = "tracekit"
    corpus: list[str] | None = None
    paths: dict[str, str] = {}  # by API, where the server has it at another path than the usual
    batch_fields: dict[str, str] = {}  # by API, the server's name for a batch's texts
    groups: "list[ServerGroup]" = []
    main_servers: int | None = None  # the first so many endpoints are for the rows of no group; None is all


class ServerGroup(msgspec.Struct, frozen=True):
    """The endpoints for some of a trace's models."""

    kinds: set[str]  # by `template_key`, of the recorded API and model
    first: int
    servers: int
    learnt: RequestSettings  # of these, only what `over` takes counts

    def over(self, run: RequestSettings) -> RequestSettings:
        """The run's settings, with what was learnt of these servers."""
        names = (
            "profile",
            "models",
            "templates",
            "context_tokens",
            "unstreamed",
            "stores_responses",
            "paths",
            "batch_fields",
        )
        own = {name: getattr(self.learnt, name) for name in names}
        return msgspec.structs.replace(run, **own, groups=[], main_servers=None)


class Deadlines(msgspec.Struct, frozen=True):
    silence_ns: int = 600 * SECOND
    total_ns: int = 3600 * SECOND


class Plan(msgspec.Struct, frozen=True, tag=True):
    endpoints: list[Endpoint]
    load: Load
    settings: RequestSettings
    deadlines: Deadlines
    lap: Lap = Lap()
    secrets: list[str] = []
    worker: int = 0
    metrics: list[MetricsSource] = []
    router: RouterName = "session"


def body_kind(api: str, options: dict[str, Any], *, has_tools: bool) -> str:
    """Servers accept or refuse a body by the fields that it sets."""
    fields = sorted(name for name, value in options.items() if value is not None and value is not False)
    return " ".join([api, *fields, *["tools"] * has_tools])


def template_key(api: str, model: str | None) -> str:
    return f"{api} {model or ''}".strip()
