"""The files of a run folder. Times are nanoseconds since `start_unix_ns`, and unknown is null."""

from typing import Any, Literal

import msgspec
import pyarrow as pa

from tracekit import __version__
from tracekit.common.columns import column
from tracekit.run.options import RunOptions, has_schedule

FORMAT_VERSION = 1
_INT, _TEXT, _BOOL = pa.int64(), pa.string(), pa.bool_()

REQUESTS = pa.schema(
    [
        column("id", _INT, "The trace's id. Each lap of --loop adds the span of the trace's ids."),
        column("session", _TEXT, "The conversation."),
        column("group", _TEXT, "Tenant or workload class."),
        column("turn", _INT, "1 without parents, else one more than the highest turn among them."),
        column("session_requests", _INT, "Under --duration, how many requests the session has in the trace."),
        column("api", _TEXT, "The API that it was sent to."),
        column("model", _TEXT, "The model asked for."),
        column("url", _TEXT, "The server, without secrets."),
        column("replica", _TEXT, "The value of the response header that --replica-header names."),
        column("worker", _INT, "The loop that sent it."),
        column("measured", _BOOL, "False for a request that only warms the cache."),
        column("status", _TEXT, "ok, failed, cancelled or skipped."),
        column("error_kind", _TEXT, "Why it is not ok, in a word. Kinds that begin with client_ are this side's."),
        column("error", _TEXT, "Why it is not ok, in the server's or the system's words."),
        column("http_status", _INT, "The reply's status code."),
        column("response_id", _TEXT, "The server's id for the reply."),
        column("finish_reason", _TEXT, "The server's own word."),
        column("arrival_ns", _INT, "The arrival time in the trace, before --speed."),
        column("planned_ns", _INT, "arrival_ns / speed. Null where the load has no schedule."),
        column("due_ns", _INT, "When it should have been sent."),
        column("released_ns", _INT, "When it was past the gates."),
        column("sent_ns", _INT, "Just before its first byte was written. Connecting comes before this."),
        column("upload_end_ns", _INT, "When its last byte was handed to the kernel."),
        column("first_token_ns", _INT, "The first text, reasoning, refusal or tool call. Null if not streamed."),
        column("first_answer_ns", _INT, "The first output that is not reasoning."),
        column("last_token_ns", _INT, "The last output."),
        column("end_ns", _INT, "When it ended, in whatever state."),
        column("longest_stall_ns", _INT, "The longest gap between its output chunks."),
        column("input_tokens", _INT, "The whole prompt, cached tokens included."),
        column("output_tokens", _INT, "The whole reply: all choices, reasoning included."),
        column("cached_tokens", _INT, "Prompt tokens that the server read from its cache."),
        column("reasoning_tokens", _INT, "Reasoning tokens, as the server counts them."),
        column("hidden_tokens", _INT, "Those of output_tokens that were reasoning and never streamed."),
        column("first_chunk_tokens", _INT, "Tokens in the first output chunk."),
        column("choices", _INT, "Choices that were generated side by side."),
        column("tokens_source", _TEXT, "server, or estimate where it gave no usage."),
        column("asked_input_tokens", _INT, "The trace's input_tokens."),
        column("batch_size", _INT, "For embeddings and rerank: the texts in the request, without the query."),
        column("asked_output_tokens", _INT, "The length that the reply was held to. Null where it was left free."),
        column("ideal_cached_tokens", _INT, "Of asked_input_tokens, what a cache that never evicts would hold."),
        column("recorded_cached_tokens", _INT, "The trace's cached_tokens."),
        column("recorded_output_tokens", _INT, "The trace's output_tokens."),
        column("output_chunks", _INT, "Chunks that carried output."),
        column("merged_chunks", _INT, "Output chunks that got a later chunk's stamp because the client read late."),
        column("flagged", _BOOL, "Its first or last token's time is only an upper bound, or a pause held it back."),
        column("valid", _BOOL, "Whether the reply passed its checks. Null if it was not checked."),
        column("invalid_kind", _TEXT, "The check that it failed."),
        column("finish", _TEXT, "Of a checked reply: stop, length, tool_calls or refusal, in every API."),
        column("tool", _TEXT, "Of a checked reply: the tools that it called. Null if none was offered."),
        column("recorded_finish", _TEXT, "The same as finish, of the recorded reply."),
        column("recorded_tool", _TEXT, "The same as tool, of the recorded reply."),
    ]
)

CHUNKS = pa.schema(
    [
        column("id", _INT, "The request."),
        column("seq", _INT, "The event's place in the reply, from 0."),
        column("at_ns", _INT, "When it reached this machine."),
        column("read_ns", _INT, "When tracekit read it."),
        column("gap_ns", _INT, "For output, the time since the previous output of the same request and choice."),
        column("kind", _TEXT, "Output: text, reasoning, tool. Not: empty, usage, done, error, comment, other, body."),
        column("text", _TEXT, "The output that it carried."),
        column("tokens", _INT, "Tokens that it carried, where the server sends running usage."),
        column("data", pa.binary(), "The payload as sent. Cumulative text is stored as its delta."),
    ]
)

SERVER = pa.schema(
    [
        column("at_ns", _INT, "When /metrics was read."),
        column("url", _TEXT, "The server, without secrets."),
        column("waiting", pa.float64(), "Requests in its queue."),
        column("running", pa.float64(), "Requests in its batch."),
        column("kv_usage", pa.float64(), "The share of its KV cache in use, 0 to 1."),
        column("cache_hit_tokens", pa.float64(), "Prompt tokens found in its cache, since it started."),
        column("cache_query_tokens", pa.float64(), "Prompt tokens looked up in its cache, since it started."),
        column("preemptions", pa.float64(), "Times that it took a request out of its batch, since it started."),
    ]
)

TABLES = {"requests": REQUESTS, "chunks": CHUNKS, "server": SERVER}

Ending = Literal[
    "complete", "duration", "interrupted", "stopped", "error_rate", "disk_full", "worker_died", "bad_trace", "cut_short"
]


class EngineInfo(msgspec.Struct, kw_only=True):
    """How the first server says that its engine is set up. Null is unknown."""

    ranks: int | None = None  # data-parallel engines behind the one URL; the sizes below are for each
    kv_tokens: int | None = None
    block_tokens: int | None = None
    max_running: int | None = None  # requests in a batch
    step_tokens: int | None = None  # prompt tokens in a step
    speculative: bool | None = None
    separate_prefill: bool | None = None
    cache_offload: bool | None = None


class TargetInfo(msgspec.Struct, kw_only=True):
    """The servers, without secrets."""

    urls: list[str]
    simulated: bool = False
    server: str = "generic"
    context_tokens: int | None = None
    cached_tokens_flag: str | None = None  # the server flag that turns on cached-token counts
    templates: dict[str, dict[str, float]] = {}  # what the probe learnt, by API and model
    fallbacks: dict[str, str] = {}  # the API that was used, by the recorded one that the server does not take
    engine: EngineInfo = msgspec.field(default_factory=EngineInfo)
    mixed_metrics: list[str] = []  # `server` urls that answered from several replicas; their readings are not read


class TraceInfo(msgspec.Struct, kw_only=True):
    """The trace that was replayed. The digest is that of the file; the counts are after --scale."""

    name: str
    digest: str
    requests: int
    duration_ns: int
    generated_prompts: bool = True
    estimated_tokens: bool = False  # it has text, and its token counts were estimated from that
    origin: dict[str, Any] = {}


class WorkerInfo(msgspec.Struct, kw_only=True):
    """One replay loop."""

    node: str = "local"
    clock_offset_ns: int = 0  # its clock less the driver's; already applied to every time
    clock_error_ns: int = 0
    cpu_ns: int | None = None
    died: bool = False
    lost_requests: list[int] = []  # given to a worker that died, and not logged


class PredictionInfo(msgspec.Struct, kw_only=True):
    """Of a run that a twin made in virtual time."""

    twin: str
    trusted: bool
    reasons: list[str]  # why not
    ranges: dict[str, tuple[float, float]]  # 90% ranges in ms, by figure


class RecordingInfo(msgspec.Struct, kw_only=True):
    """Of a run that is recorded traffic, and no replay."""

    by: Literal["wire", "proxy"]
    sample: float = 1.0  # the share of the sessions that it holds
    lost: int = 0  # requests that the server answered and the run lacks, as for a lost packet
    # Outside this span, the server also worked on requests that began before the recording or after it.
    whole_from_ns: int = 0
    whole_to_ns: int | None = None


class RunInfo(msgspec.Struct, kw_only=True):
    """run.json. It says `cut_short` until the run ends, so that a killed run tells the truth."""

    format: Literal["tracekit-run"] = "tracekit-run"
    format_version: int = FORMAT_VERSION
    tracekit_version: str = __version__
    options: RunOptions
    target: TargetInfo
    trace: TraceInfo
    salt: str | None = None
    left_out: list[str] = []  # what recorded bodies held that was not sent
    start_unix_ns: int = 0
    ended: Ending = "cut_short"
    error: str | None = None
    kernel_stamps: bool = True  # false where some at_ns is only read_ns
    workers: list[WorkerInfo] = []
    prediction: PredictionInfo | None = None
    labels: dict[str, str] = {}
    recording: RecordingInfo | None = None

    @property
    def has_schedule(self) -> bool:
        return has_schedule(self.options.get("speed", 1.0), self.options.get("concurrency"))
