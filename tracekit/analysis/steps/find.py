"""From a run to its replicas and their steps."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Flags, Floats, Ints, covering, opens_group, totals
from tracekit.analysis.steps.bunches import Batches, Streams, find_batches
from tracekit.analysis.steps.pace import Pace, fit_pace
from tracekit.analysis.steps.prefills import Prefills, place_prefills
from tracekit.analysis.steps.replicas import tell_replicas
from tracekit.analysis.steps.seating import Hints
from tracekit.analysis.steps.ticks import NOT_TOGETHER, HiddenStepsError, Ticks, read_ticks
from tracekit.run.read import Run
from tracekit.wire.apis import BATCH_APIS

STEPS = pl.Schema(
    {
        "replica": pl.String,
        "end_ns": pl.Int64,
        "duration_ns": pl.Int64,
        "decodes": pl.Int64,
        "context_tokens": pl.Int64,
        "prefill_tokens": pl.Int64,
        "step": pl.Int64,
        "after_idle": pl.Boolean,
    }
)
PREFILLS = pl.Schema(
    {
        "replica": pl.String,
        "step": pl.Int64,
        "id": pl.Int64,
        "past_tokens": pl.Int64,
        "tokens": pl.Int64,
        "resumed": pl.Boolean,
    }
)
STAYS = pl.Schema(
    {"replica": pl.String} | dict.fromkeys(["id", "first_step", "last_step", "tokens_before", "tokens"], pl.Int64)
)
ReplicaSource = Literal["header", "url", "ticks"]

_LEAST_IN_STEP_SHARE = 0.8  # of ticks. With fewer, the bunches are made by chance and not by an engine
_CACHED_TURN_SHARE = 0.9  # of the prompt before it. Less may be a system prompt that every replica has
_MOST_LOST_SHARE = 0.1  # of a recording's requests
_REQUEST_COLUMNS = (
    *("id", "session", "model", "url", "replica", "measured", "status", "error_kind"),
    *("planned_ns", "due_ns", "sent_ns", "first_token_ns", "last_token_ns", "end_ns", "longest_stall_ns"),
    *("input_tokens", "output_tokens", "cached_tokens", "hidden_tokens", "choices", "output_chunks"),
    *("asked_input_tokens", "ideal_cached_tokens"),
)


@dataclass(frozen=True)
class Replica:
    """One engine's steps. Its arrays have an entry for each."""

    name: str
    batches: Batches
    duration_ns: Ints
    after_idle: Flags  # then the duration counts from when the request was sent
    pace: Pace
    decode_ns: Floats  # what the pace says that the step's decodes took
    prefills: Prefills

    def start_ns(self, step: int) -> int:
        return int(self.batches.end_ns[step] - self.duration_ns[step])

    def frame(self) -> pl.DataFrame:
        batches, pieces = self.batches, self.prefills.pieces
        columns = {
            "replica": self.name,
            "end_ns": batches.end_ns,
            "duration_ns": self.duration_ns,
            "decodes": batches.decodes,
            "context_tokens": batches.context_tokens,
            "prefill_tokens": totals(pieces.step, pieces.tokens, len(self.duration_ns)).astype(np.int64),
            "step": np.arange(len(batches.end_ns)),
            "after_idle": self.after_idle,
        }
        return pl.DataFrame(columns, STEPS)


@dataclass(frozen=True)
class Steps:
    """What a run's chunks show of its engines. Where they show nothing, `hidden` says why and there is no replica."""

    requests: pl.DataFrame  # those that were sent, by id, with `replica` filled in where it is known
    streams: Streams
    replicas: list[Replica]
    replicas_from: ReplicaSource
    hidden: str | None = None

    def frame(self) -> pl.DataFrame:
        """One row for each step, by replica and then by time."""
        return pl.concat([STEPS.to_frame(), *(replica.frame() for replica in self.replicas)])

    def prefills(self) -> pl.DataFrame:
        """One row for each part of a prompt that a step computed."""
        frames = [PREFILLS.to_frame()]
        for replica in self.replicas:
            pieces, stays = replica.prefills.pieces, replica.batches.stays
            columns = {
                "replica": replica.name,
                "step": pieces.step,
                "id": self.requests["id"].gather(stays.request[pieces.stay]),
                "past_tokens": pieces.past_tokens,
                "tokens": pieces.tokens,
                "resumed": stays.tokens_before[pieces.stay] > 0,
            }
            frames.append(pl.DataFrame(columns, PREFILLS))
        return pl.concat(frames)

    def stays(self) -> pl.DataFrame:
        """One row for each unbroken time that a request spent in a batch, from the step that ended its prefill."""
        frames = [STAYS.to_frame()]
        for replica in self.replicas:
            stays = replica.batches.stays
            columns = {"replica": replica.name, "id": self.requests["id"].gather(stays.request)}
            frames.append(pl.DataFrame(columns | {name: getattr(stays, name) for name in STAYS.names()[2:]}, STAYS))
        return pl.concat(frames)


def sent_requests(run: Run) -> pl.DataFrame:
    """Without embeddings and reranking, which run on other engines and make no steps."""
    generating = run.requests.filter(~pl.col("api").is_in(BATCH_APIS).fill_null(False))
    return generating.select(_REQUEST_COLUMNS).drop_nulls(["id", "sent_ns"]).sort("id").collect()


def find_steps(run: Run, requests: pl.DataFrame | None = None) -> Steps:
    """The steps of the whole run, or those that some rows of `sent_requests` show."""
    requests = sent_requests(run) if requests is None else requests
    streams = _streams(requests)
    try:
        _require_all_traffic(run)
        ticks = read_ticks(run.chunks, requests)
        names, source = _replica_names(run, requests, ticks)
        replicas = [_replica(name, own, streams) for name, own in _split(ticks, names)]
        _require_lockstep(replicas)
    except HiddenStepsError as error:
        source = "header" if requests["replica"].count() else "url"
        return Steps(requests.with_columns(_known_replica(requests)), streams, [], source, str(error))
    return Steps(requests.with_columns(replica=names), streams, replicas, source)


def steps_frame(run: Run) -> pl.LazyFrame:
    """What `load_run` offers as `steps`. Where the chunks do not show them, it is empty, and a warning says why."""
    steps = find_steps(run)
    if steps.hidden:
        warnings.warn(f"tracekit cannot see steps in {run.path}: {steps.hidden}.", stacklevel=2)
    return steps.frame().lazy()


def with_replicas(run: Run, requests: pl.DataFrame) -> pl.DataFrame:
    """`requests` with `replica` filled in: from the header, else from the URL and the ticks. Null where none tells."""
    sent = sent_requests(run)
    try:
        names = _replica_names(run, sent, read_ticks(run.chunks, sent))[0]
    except HiddenStepsError:
        names = _known_replica(sent)
    return requests.with_columns(replica=pl.col("id").replace_strict(sent["id"], names, default=None).cast(pl.String))


def _require_all_traffic(run: Run) -> None:
    """Without the other requests, every batch would seem small and their prefills would seem pauses."""
    recording = run.info.recording
    if recording and recording.sample < 1:
        raise HiddenStepsError("it was recorded with --sample, so it lacks most of each batch")
    if recording and recording.lost > _MOST_LOST_SHARE * run.requests.select(pl.len()).collect().item():
        raise HiddenStepsError(f"the recording lost {recording.lost:,} requests, so it lacks a part of each batch")


def _known_replica(requests: pl.DataFrame) -> pl.Series:
    by_url = not requests["replica"].count() and requests["url"].n_unique() > 1
    return requests["url" if by_url else "replica"].alias("replica")


def _replica_names(run: Run, requests: pl.DataFrame, ticks: Ticks) -> tuple[pl.Series, ReplicaSource]:
    if requests["replica"].count():
        return requests["replica"], "header"
    urls = requests["url"].fill_null("")
    ranks = run.info.target.engine.ranks or 1
    number = np.full(requests.height, -1)
    divided, hints = [], _hints(requests)
    for url, own in _split(ticks, urls):
        rows = own.request[own.firsts]
        stream_of_row = np.full(requests.height + 1, -1)  # the last answers for row -1
        stream_of_row[rows] = np.arange(len(rows))
        own_hints = Hints(hints.turn[rows], stream_of_row[hints.cached_from[rows]])
        number[rows] = found = tell_replicas(own, own_hints, ranks)
        if found.any():
            divided.append(url)
    digits = pl.when(pl.col("number") >= 0).then(pl.col("number").cast(pl.String))
    if urls.n_unique() > 1:
        name = pl.when(pl.col("url").is_in(divided)).then(pl.col("url") + " #" + digits).otherwise("url")
    else:
        name = digits if divided else pl.repeat("0", pl.len())
    names = pl.DataFrame({"url": urls, "number": number}).select(replica=name).to_series()
    return names, "ticks" if divided or urls.n_unique() == 1 else "url"


def _hints(requests: pl.DataFrame) -> Hints:
    """By row."""

    def of_turn_before(column: str) -> pl.Expr:
        return pl.col(column).shift().over("session", order_by="sent_ns")

    has_its_prompt = pl.col("cached_tokens") >= _CACHED_TURN_SHARE * of_turn_before("input_tokens")
    hints = requests.with_row_index("row").select(
        turn=pl.col("sent_ns").rank("ordinal").over("url").cast(pl.Int64) - 1,
        cached_from=pl.when(has_its_prompt).then(of_turn_before("row").cast(pl.Int64)).otherwise(-1),
    )
    return Hints(hints["turn"].to_numpy(), hints["cached_from"].to_numpy())


def _split(ticks: Ticks, names: pl.Series) -> Iterator[tuple[str, Ticks]]:
    """The ticks of the requests that share each name."""
    streams = pl.DataFrame(
        {"name": names.gather(ticks.request[ticks.firsts]), "first": ticks.firsts, "stop": ticks.lasts + 1}
    )
    for (name,), own in streams.drop_nulls().sort("name", "first").group_by("name", maintain_order=True):
        if own.height == streams.height:
            yield name, ticks
        else:
            places = own.select(pl.int_ranges("first", "stop").explode()).to_series()
            yield name, ticks.take(places.to_numpy())


def _streams(requests: pl.DataFrame) -> Streams:
    prompt = pl.coalesce("input_tokens", "asked_input_tokens", 0)
    choices = pl.col("choices").fill_null(1).clip(1)
    # Some servers leave out a count of zero, but so does a reply that was cut off before its usage.
    is_counted = (pl.col("cached_tokens").count() > 0).over("url") & (pl.col("status") == "ok")
    cached = pl.when(is_counted).then(pl.col("cached_tokens").fill_null(0)).otherwise("cached_tokens")
    columns = requests.select(
        "sent_ns",
        input_tokens=prompt,
        output_tokens=pl.col("output_tokens").fill_null(0) // choices,
        hidden_tokens=pl.col("hidden_tokens").fill_null(0) // choices,
        choices=choices,
        least_cached=cached.fill_null(0),
        most_cached=pl.coalesce(cached, ideal_cached(), prompt),
    )
    return Streams(**{column.name: column.to_numpy() for column in columns})


def ideal_cached() -> pl.Expr:
    """What a cache that never evicts would hold of the prompt, in the server's own tokens."""
    scale = (pl.col("input_tokens") / pl.col("asked_input_tokens").clip(1)).fill_null(1)
    return (pl.col("ideal_cached_tokens") * scale).round().cast(pl.Int64)


def _replica(name: str, ticks: Ticks, streams: Streams) -> Replica:
    batches = find_batches(ticks, streams)
    stays, end_ns = batches.stays, batches.end_ns
    previous_ns = np.append(min(end_ns[0], stays.ready_ns.min()), end_ns[:-1])
    opens = opens_group(stays.first_step)
    ready_ns = previous_ns.copy()
    ready_ns[stays.first_step[opens]] = stays.ready_ns[opens]
    after_idle = (batches.running == 0) & (ready_ns > previous_ns)
    after_idle[0] = True
    duration_ns = np.maximum(end_ns - np.where(after_idle, ready_ns, previous_ns), 0)

    awaited_from = np.minimum(np.searchsorted(end_ns, stays.ready_ns), stays.first_step)
    is_awaited = covering(awaited_from, stays.first_step + 1, np.ones(len(opens)), len(end_ns)) > 0
    pace = fit_pace(batches, duration_ns, is_awaited)
    decode_ns = pace.step_ns(batches.decodes, batches.context_tokens) * (batches.decodes > 0)
    prefills = place_prefills(batches, streams, duration_ns, decode_ns, pace.least_ns)
    return Replica(name, batches, duration_ns, after_idle, pace, decode_ns, prefills)


def _require_lockstep(replicas: list[Replica]) -> None:
    sizes = [replica.batches.stays.tokens.sum() for replica in replicas]
    if not replicas:
        raise HiddenStepsError("no streamed reply had the header that --replica-header names")
    if np.average([replica.batches.in_step_share for replica in replicas], weights=sizes) < _LEAST_IN_STEP_SHARE:
        raise HiddenStepsError(NOT_TOGETHER)
