"""The workload file. schemas/workload.schema.json is generated from these types."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_REQUESTS, MAX_TOKENS
from tracekit.common.units import parse_time
from tracekit.workloads.distributions import Amount, Distribution, counts, times

_Rate = Annotated[float, Meta(ge=0, le=1e9, description="Requests a second, later turns included.")]


def _about(description: str) -> Meta:
    return Meta(description=description)


class _Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    def __post_init__(self) -> None:
        try:
            self._check()
        except InputError as error:  # msgspec adds the table's place to a ValueError
            raise ValueError(str(error)) from None

    def _check(self) -> None:
        """Whatever the types alone cannot say."""


class Stage(_Table, frozen=True):
    """A stretch of time with one rate, or a ramp."""

    duration: Amount
    rate: _Rate
    ramp_to: Annotated[_Rate | None, _about("The rate at the stage's end.")] = None

    def _check(self) -> None:
        parse_time(self.duration, "duration")


class Service(_Table, frozen=True):
    """The nominal server. A later turn arrives once this one would have replied and the think time has passed."""

    ttft: Amount = "200ms"
    tpot: Amount = "20ms"

    def _check(self) -> None:
        parse_time(self.ttft, "ttft")
        if parse_time(self.tpot, "tpot", zero_ok=True) > 60e9:
            raise InputError(f"tpot: {self.tpot!r} is over a minute a token. Write it like 20ms.")


class Prefix(_Table, frozen=True):
    """A pool of texts, such as system prompts or documents. Each session opens with its pick from each pool."""

    tokens: Annotated[Distribution, _about("The length of each text.")]
    count: Annotated[int, Meta(ge=1, le=10_000_000, description="How many texts there are.")] = 1
    skew: Annotated[float, Meta(ge=0, le=20, description="The nth text is picked in proportion to 1/n^skew.")] = 0.0
    picks: Annotated[int, Meta(ge=1, le=100, description="How many of them one session takes.")] = 1
    role: Literal["system", "user"] = "system"
    uses: (
        Annotated[
            float, Meta(ge=0.01, le=1e9, description="A text is replaced by a new one after about so many picks.")
        ]
        | None
    ) = None

    def _check(self) -> None:
        counts(self.tokens, "tokens")


class Conversation(_Table, frozen=True):
    turns: Annotated[Distribution, _about("The user's messages in a session.")] = 1
    message_tokens: Annotated[Distribution, _about("The length of each of those messages.")] = 100
    first_message_tokens: Annotated[Distribution | None, _about("The first of them, where it differs.")] = None
    input_tokens: Annotated[Distribution | None, _about("Sets the whole first prompt, prefixes included.")] = None
    output_tokens: Annotated[Distribution, _about("The length of each reply.")] = 100
    reply_kept: Annotated[
        float, Meta(ge=0, le=1, description="The share of a reply that stays in the history, as reasoning does not.")
    ] = 1.0
    think_time: Annotated[Distribution, _about("From a reply's end to the user's next message.")] = 0
    tool_calls: Annotated[Distribution, _about("The further requests in a turn, each with a tool's result.")] = 0
    tool_tokens: Annotated[Distribution, _about("The length of a tool's result.")] = 100
    tool_time: Annotated[Distribution, _about("How long a tool runs.")] = 0
    context_limit: Annotated[
        int, Meta(ge=2, le=MAX_TOKENS, description="A session ends before a prompt and its reply would pass this.")
    ] = MAX_TOKENS
    prefixes: list[Prefix] = field(default_factory=list)
    model: str | None = None

    def _check(self) -> None:
        for key in ("turns", "message_tokens", "first_message_tokens", "input_tokens", "output_tokens", "tool_tokens"):
            if (given := getattr(self, key)) is not None:
                counts(given, key)
        counts(self.tool_calls, "tool_calls", least=0)
        times(self.think_time, "think_time")
        times(self.tool_time, "tool_time")


class Subagents(Conversation, frozen=True):
    """Conversations that start together when a request ends, and that the session's next request waits for."""

    probability: Annotated[float, Meta(ge=0, le=1, description="That a request, other than the last, starts any.")] = 1
    count: Annotated[Distribution, _about("How many it starts.")] = 2

    def _check(self) -> None:
        super()._check()
        counts(self.count, "count")


class Retrieval(_Table, frozen=True):
    """Before each of the user's messages is answered, it is embedded, and passages may be reranked for it."""

    embedding_model: str | None = None
    rerank_model: str | None = None
    documents: Annotated[Distribution | None, _about("The passages in a rerank. Without it, there is none.")] = None
    document_tokens: Annotated[Distribution, _about("The length of each of those.")] = 200
    time: Annotated[Amount, _about("How long each call takes on the nominal server.")] = "30ms"

    @property
    def calls(self) -> int:
        return 1 if self.documents is None else 2

    def _check(self) -> None:
        counts(1 if self.documents is None else self.documents, "documents")
        counts(self.document_tokens, "document_tokens")
        parse_time(self.time, "time")


class Group(Conversation, frozen=True, kw_only=True):
    """One kind of traffic. It has a share of the workload's rate, unless it has a rate or stages of its own."""

    name: Annotated[str, Meta(min_length=1)]
    share: Annotated[float, Meta(gt=0, le=1e9, description="Its weight among the groups with shares.")] | None = None
    rate: _Rate | None = None
    stages: list[Stage] = field(default_factory=list)
    arrivals: Annotated[Literal["poisson", "gamma", "constant"], _about("How sessions start.")] = "poisson"
    burstiness: (
        Annotated[float, Meta(gt=0, le=20, description="For gamma: the gaps' sd over their mean. Poisson has 1.")]
        | None
    ) = None
    pattern: Annotated[
        Literal["sequential", "independent"], _about("Each request after the one before ends, or each on the clock.")
    ] = "sequential"
    live_replies: Annotated[
        bool, _about("Whether history holds the server's own replies, which its cache has, or other text.")
    ] = True
    subagents: Subagents | None = None
    retrieval: Retrieval | None = None

    @property
    def echoes_replies(self) -> bool:
        return self.live_replies and self.pattern == "sequential"

    def _check(self) -> None:
        super()._check()
        if (self.share is not None) + (self.rate is not None) + bool(self.stages) > 1:
            raise InputError("give only one of share, rate and stages.")
        if (self.arrivals == "gamma") != (self.burstiness is not None):
            raise InputError('burstiness and arrivals = "gamma" go together. Give both or neither.')


class Workload(_Table, frozen=True):
    """Groups of synthetic traffic that run side by side."""

    groups: Annotated[list[Group], Meta(min_length=1)]
    rate: Annotated[_Rate | None, _about("Requests a second, divided among the groups that have shares.")] = None
    stages: Annotated[list[Stage], _about("In place of rate, where it changes.")] = field(default_factory=list)
    duration: Annotated[Amount | None, _about("The trace's length. Stages are stretched to it.")] = None
    sessions: Annotated[int, Meta(ge=1, le=MAX_REQUESTS, description="This many whole sessions.")] | None = None
    service: Service = field(default_factory=Service)
    keep_history: Annotated[
        bool, _about("Sessions under way at the start have the history of their earlier turns.")
    ] = False

    def _check(self) -> None:
        if self.duration is not None:
            parse_time(self.duration, "duration")
        if self.rate is not None and self.stages:
            raise InputError("give only one of rate and stages.")
        if len({group.name for group in self.groups}) < len(self.groups):
            raise InputError("two groups have one name. Rename one.")
        sharing = [group.name for group in self.groups if group.rate is None and not group.stages]
        if sharing and self.rate is None and not self.stages:
            raise InputError(f"group {sharing[0]!r} has no rate. Give it one, or put rate at the top of the file.")
        if not sharing and (self.rate is not None or self.stages):
            raise InputError("every group has its own rate, so the one at the top of the file is unused. Remove it.")
