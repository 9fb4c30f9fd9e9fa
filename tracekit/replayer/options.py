"""Every option of a replay, once: the command line and the Python API are both made from this."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from tracekit.common.errors import InputError, require_utf8
from tracekit.common.outputs import StrPath
from tracekit.common.units import Factor, Time, parse_factor, parse_time
from tracekit.run.labels import Labels, parse_labels
from tracekit.run.options import RouterName, RunOptions, has_schedule
from tracekit.wire.apis import GENERATING_APIS

if TYPE_CHECKING:
    ApiName = str
else:
    ApiName = Literal[tuple(GENERATING_APIS)]
MAIN_PANEL = "Most used"
_MAX_COUNT = 1_000_000
_MAX_WORKERS = 1024
_TWIN_COUNTS = {"replicas": (1, 1024), "cache_tokens": (256, 10**12)}


def _about(panel: str, metavar: str | None, text: str) -> dict[str, str | None]:
    return {"panel": panel, "metavar": metavar, "help": text}


def _main(metavar: str | None, text: str) -> dict[str, str | None]:
    return _about(MAIN_PANEL, metavar, text)


def _server(metavar: str | None, text: str) -> dict[str, str | None]:
    return _about("Server", metavar, text)


def _load(metavar: str | None, text: str) -> dict[str, str | None]:
    return _about("Load", metavar, text)


def _prompts(metavar: str | None, text: str) -> dict[str, str | None]:
    return _about("Prompts and replies", metavar, text)


def _twin(metavar: str | None, text: str) -> dict[str, str | None]:
    return _about("Twin", metavar, text)


def _limits(metavar: str | None, text: str) -> dict[str, str | None]:
    return _about("Failures", metavar, text)


@dataclass(frozen=True, kw_only=True, repr=False)
class ReplayOptions:
    url: str | Sequence[str] = field(
        default=(),
        metadata=_main("URL", "The server, or MODEL=URL; repeatable. Default: TRACEKIT_URL, else simulated."),
    )
    router: RouterName = field(
        default="session", metadata=_server("NAME", f"Shares out requests: {', '.join(get_args(RouterName))}.")
    )
    model: str | None = field(
        default=None, metadata=_main("NAME", "Default: the recorded one if served, else the server's only one.")
    )
    api: ApiName | None = field(
        default=None,
        metadata=_server(
            "API", f"{', '.join(get_args(ApiName))}. Default: the recorded one, or one that the server has."
        ),
    )
    server: str | None = field(
        default=None, metadata=_server("KIND", "vllm, sglang, llamacpp, openai and others. Default: found by a probe.")
    )
    api_key_env: str | None = field(
        default=None, metadata=_server("NAME", "The variable that holds the key. Default: TRACEKIT_API_KEY.")
    )
    header: Sequence[str] | Mapping[str, str] = field(
        default=(), metadata=_server("'NAME: VALUE'", "Send this header too. Repeatable.")
    )
    session_header: str | None = field(
        default=None, metadata=_server("NAME", "Send the session in this header, for routers with affinity.")
    )
    replica_header: str | None = field(
        default=None, metadata=_server("NAME", "Keep this response header, which names the replica that answered.")
    )
    metrics_url: str | Sequence[str] = field(
        default=(),
        metadata=_server("URL", "Read /metrics here, not at --url. Repeat for each replica behind a router."),
    )
    ca_file: StrPath | None = field(default=None, metadata=_server("FILE", "Trust these certificates."))
    insecure: bool = field(default=False, metadata=_server(None, "Do not verify the server's certificate."))
    check: bool = field(
        default=True, metadata=_server(None, "Stop at an unknown model, prompts past the context, or refused bodies.")
    )

    mode: Literal["closed", "open"] = field(
        default="closed", metadata=_load(None, "closed: a turn waits for its parents. open: all go by the clock.")
    )
    speed: Factor = field(
        default="1x", metadata=_main("2x|max", "Divide every wait by this; max waits for parents only.")
    )
    scale: Factor = field(default="1x", metadata=_main("3x", "This many times the users."))
    concurrency: int | None = field(
        default=None, metadata=_load("N", "Keep N sessions going, whatever their arrivals.")
    )
    prefill_concurrency: int | None = field(
        default=None, metadata=_load("N", "At most N requests sent and still without a first token.")
    )
    duration: Time | None = field(default=None, metadata=_main("TIME", "Start no request after this, then drain."))
    loop: bool = field(default=False, metadata=_load(None, "Reuse the trace, freshly salted, until --duration."))
    measure_from: Time | None = field(
        default=None,
        metadata=_load("TIME", "Replay the rows before this trace time, but leave them out of the figures."),
    )
    warmup: int = field(default=0, metadata=_load("N", "First send N prompts that share nothing with the run."))
    workers: int | str = field(
        default="auto",
        metadata=_load("auto|N", "Share the sessions among N processes; auto takes what the load needs."),
    )
    ray: str | None = field(default=None, metadata=_load("ADDRESS", "Run the workers on this Ray cluster."))

    history: Literal["live", "recorded"] | None = field(
        default=None, metadata=_prompts(None, "Whose replies go into later turns. Default: live in closed mode.")
    )
    salt: str = field(default="auto", metadata=_prompts("auto|none|TEXT", "Keeps this run out of other runs' cache."))
    output_length: Literal["recorded", "forced", "natural"] = field(
        default="recorded",
        metadata=_prompts(
            None, "Hold replies to the trace's lengths; hold those with tools too; or let the model stop."
        ),
    )
    stream: Literal["always", "recorded"] = field(default="always", metadata=_prompts(None, "Which replies to stream."))
    prime: bool = field(
        default=True, metadata=_prompts(None, "First cache what was in the cache when the trace began.")
    )
    hosted_tools: bool = field(
        default=False,
        metadata=_prompts(None, "Send hosted tools and MCP servers too. The server will really run them."),
    )
    extra_body: str | Mapping[str, Any] | None = field(
        default=None, metadata=_prompts("JSON", "Fields to put into every request.")
    )
    corpus: StrPath | None = field(default=None, metadata=_prompts("FILE", "Fill generated prompts with this text."))
    tokenizer: StrPath | None = field(
        default=None, metadata=_prompts("NAME|FILE", "Cut the corpus with this tokenizer, for exact lengths.")
    )

    twin: StrPath | None = field(
        default=None, metadata=_twin("FILE", 'Send nothing: predict the run with this twin from "tracekit fit".')
    )
    replicas: int | None = field(default=None, metadata=_twin("N", "So many of the twin's engines. Default: 1."))
    cache_tokens: int | None = field(default=None, metadata=_twin("N", "Another KV size for each of them."))

    timeout: Time = field(default="10m", metadata=_limits("TIME", "Fail a request that gives no output for this long."))
    max_time: Time = field(default="1h", metadata=_limits("TIME", "Fail a request that takes this long in all."))
    on_failure: Literal["continue", "skip"] = field(
        default="continue", metadata=_limits(None, "What becomes of a failed request's descendants.")
    )
    max_error_rate: Factor | None = field(
        default=None, metadata=_limits("20%", "Stop when more than this share of recent requests fail.")
    )

    label: Labels = field(
        default=(), metadata=_about("Options", "KEY=VALUE", "Store this in the run, such as build=0.36.1. Repeatable.")
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            require_utf8(getattr(self, option.name), flag(option.name))
            kinds = (option.type, *get_args(option.type))
            choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None)
            if choices and getattr(self, option.name) not in (*choices, option.default):
                raise InputError(f"{flag(option.name)} must be one of {', '.join(choices)}.")
        for name, least in (("concurrency", 1), ("prefill_concurrency", 1), ("warmup", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= _MAX_COUNT):
                raise InputError(f"{flag(name)}: {value!r} is not a whole number from {least} to {_MAX_COUNT:,}.")
        parse_labels(self.label)
        for name, (least, most) in _TWIN_COUNTS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{flag(name)}: {value!r} is not a whole number from {least:,} to {most:,}.")
            if value is not None and not self.twin:
                raise InputError(f"{flag(name)} changes a twin. Add --twin, or leave it out.")
        self.described()  # parses every time and factor
        for wrong, message in (
            (self.twin and (self.url or self.ray), "--twin sends nothing, so it takes no --url and no --ray."),
            (self.loop and self.duration is None, "--loop never ends without --duration. Add one."),
            (
                self.loop and self.speed_factor == math.inf and not self.concurrency,
                "--loop with --speed max needs --concurrency.",
            ),
            (self.mode == "open" and self.on_failure == "skip", "--on-failure skip needs --mode closed."),
            (
                self.mode == "open" and self.history == "live",
                "--history live needs --mode closed, which waits for replies.",
            ),
            (self.tokenizer and not self.corpus, "--tokenizer cuts the text of --corpus. Add that, or leave both out."),
            (
                (self.worker_count or 1) > self.most_workers,
                "Each worker needs a share of the concurrency. Use fewer --workers.",
            ),
        ):
            if wrong:
                raise InputError(message)

    @property
    def speed_factor(self) -> float:
        return math.inf if str(self.speed).lower() == "max" else parse_factor(self.speed, "--speed")

    @property
    def has_schedule(self) -> bool:
        return has_schedule(self.speed_factor, self.concurrency)

    @property
    def scale_factor(self) -> float:
        return parse_factor(self.scale, "--scale")

    @property
    def error_rate_limit(self) -> float | None:
        if self.max_error_rate is None:
            return None
        if (limit := parse_factor(self.max_error_rate, "--max-error-rate")) >= 1:
            raise InputError("--max-error-rate is a share under 100%. Write it like 20% or 0.2.")
        return limit

    @property
    def worker_count(self) -> int | None:
        """None for `auto`."""
        if self.workers == "auto":
            return None
        if not (re.fullmatch(r"[0-9]{1,9}", str(self.workers)) and 1 <= int(self.workers) <= _MAX_WORKERS):
            raise InputError(f"--workers: {self.workers!r} is not auto or a whole number from 1 to {_MAX_WORKERS:,}.")
        return int(self.workers)

    @property
    def most_workers(self) -> int:
        """Each needs a share of the concurrency."""
        return min(self.concurrency or _MAX_WORKERS, self.prefill_concurrency or _MAX_WORKERS)

    @property
    def live_history(self) -> bool:
        return self.mode == "closed" and self.history != "recorded"

    def time_ns(self, name: str) -> int | None:
        value = getattr(self, name)
        return None if value is None else parse_time(value, flag(name), zero_ok=name == "measure_from")

    def described(self) -> RunOptions:
        """For run.json: what shapes the load, and nothing that can hold a secret."""
        return RunOptions(
            model=self.model,
            api=self.api,
            session_header=self.session_header,
            replica_header=self.replica_header,
            router=self.router,
            replicas=self.replicas,
            cache_tokens=self.cache_tokens,
            mode=self.mode,
            speed="max" if self.speed_factor == math.inf else self.speed_factor,
            scale=self.scale_factor,
            concurrency=self.concurrency,
            prefill_concurrency=self.prefill_concurrency,
            duration_ns=self.time_ns("duration"),
            loop=self.loop,
            measure_from_ns=self.time_ns("measure_from"),
            warmup=self.warmup,
            workers=self.worker_count or 1,
            ray=self.ray is not None,
            history="live" if self.live_history else "recorded",
            output_length=self.output_length,
            stream=self.stream,
            hosted_tools=self.hosted_tools,
            prime=self.prime,
            corpus=str(self.corpus).rpartition("/")[2] if self.corpus else None,
            timeout_ns=self.time_ns("timeout"),
            max_time_ns=self.time_ns("max_time"),
            on_failure=self.on_failure,
            max_error_rate=self.error_rate_limit,
        )


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
