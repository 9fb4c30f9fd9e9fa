"""A run's steps, requests and sessions as a timeline in the Trace Event Format, which Perfetto opens.

Each replica is a process with its steps and counters. The sessions are one more, with a track for each session, and
further tracks where its requests overlap, since slices on one track must nest.
"""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from tracekit.analysis.explain.causes import Explained
from tracekit.analysis.explain.figures import CAUSES
from tracekit.common.outputs import whole_file
from tracekit.common.units import MS, US

_OPENING = b'{"otherData":{"writer":"tracekit"},"displayTimeUnit":"ms","traceEvents":[\n'
_SESSIONS_PID = 1  # the replicas follow
_FIRST_SESSION_TID = 1_000_000  # clear of the replicas' ids, since a thread with a process's id is that process
_ROWS_AT_ONCE = 100_000


def is_timeline(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def write_timeline(path: Path, explained: Explained, ids: pl.Series) -> None:
    """The requests `ids`, and the steps that were made while they lasted."""
    requests = _requests(explained, ids)
    steps = explained.steps.frame().filter(
        pl.col("end_ns") >= requests["sent_ns"].min(),
        pl.col("end_ns") - pl.col("duration_ns") <= requests["end_ns"].max(),
    )
    with whole_file(path) as partial, partial.open("wb") as file:
        file.write(_OPENING)
        for events in (*_step_events(steps), *_request_events(requests)):
            for part in events.iter_slices(_ROWS_AT_ONCE):
                file.write(part.write_ndjson().replace("\n", ",\n").encode())
        file.write(b'{"ph":"M","name":"process_name","pid":%d,"args":{"name":"sessions"}}\n]}\n' % _SESSIONS_PID)


def _slices(rows: pl.DataFrame, name: pl.Expr, from_ns: pl.Expr, to_ns: pl.Expr, **args: pl.Expr) -> pl.DataFrame:
    # Both ends are cut to whole microseconds, so that slices which meet do not overlap by a rounding error.
    events = rows.select(
        "pid",
        "tid",
        ph=pl.lit("X"),
        name=name,
        ts=from_ns // US,
        dur=to_ns // US - from_ns // US,
        **({"args": pl.struct(value.alias(key) for key, value in args.items())} if args else {}),
    )
    return events.filter(pl.col("dur") >= 0)


def _names(rows: pl.DataFrame, kind: str, name: pl.Expr) -> pl.DataFrame:
    tracks = rows.unique("tid", maintain_order=True)
    return tracks.select("pid", "tid", ph=pl.lit("M"), name=pl.lit(f"{kind}_name"), args=pl.struct(name=name))


def _step_events(steps: pl.DataFrame) -> Iterator[pl.DataFrame]:
    track = pl.col("replica").rank("dense") + _SESSIONS_PID
    steps = steps.with_columns(pid=track, tid=track, start_ns=pl.col("end_ns") - pl.col("duration_ns"))
    decodes, prefills = pl.col("decodes") > 0, pl.col("prefill_tokens") > 0
    kind = pl.when(~decodes).then(pl.lit("prefill")).when(prefills).then(pl.lit("mixed")).otherwise(pl.lit("decode"))
    counts = {name: pl.col(name) for name in ("decodes", "context_tokens", "prefill_tokens")}
    yield _names(steps, "process", "replica " + pl.col("replica"))
    yield _names(steps, "thread", pl.lit("steps"))
    yield _slices(steps, kind, pl.col("start_ns"), pl.col("end_ns"), **counts)

    goes_idle = pl.col("after_idle").shift(-1, fill_value=True).over("replica")
    levels = pl.concat(
        [
            steps.select("pid", "decodes", ts=pl.col("start_ns") // US),
            steps.filter(goes_idle).select("pid", decodes=pl.lit(0, pl.Int64), ts=pl.col("end_ns") // US),
        ]
    )
    changes = levels.sort("pid", "ts").filter(pl.col("decodes").ne_missing(pl.col("decodes").shift().over("pid")))
    yield changes.select("pid", "ts", ph=pl.lit("C"), name=pl.lit("batch"), args=pl.struct("decodes"))


def _requests(explained: Explained, ids: pl.Series) -> pl.DataFrame:
    rows = explained.steps.requests.filter(pl.col("id").is_in(ids.implode())).drop_nulls("end_ns")
    if explained.losses is None:
        return rows.with_columns(lost=None, cause=None)
    largest = pl.concat_list(CAUSES).list.arg_max().replace_strict(dict(enumerate(CAUSES)))
    lost = explained.losses.requests.select("id", "lost", cause=pl.when(pl.col("lost") > 0).then(largest))
    return rows.join(lost, on="id", how="left")


def _request_events(requests: pl.DataFrame) -> Iterator[pl.DataFrame]:
    rows = requests.with_columns(pl.col("session").fill_null("")).sort("sent_ns", "id")
    rows = rows.with_columns(pid=_SESSIONS_PID, tid=pl.Series(_tracks(rows), dtype=pl.Int64))
    sent, first, end = pl.col("sent_ns"), pl.col("first_token_ns"), pl.col("end_ns")
    facts = {name: pl.col(name) for name in ("status", "replica", "input_tokens", "cached_tokens", "output_tokens")}
    yield _names(rows, "thread", pl.col("session"))
    name = pl.format("request {}", "id")
    yield _slices(rows, name, sent, end, **facts, lost_ms=pl.col("lost") / MS, cause=pl.col("cause"))
    yield _slices(rows, pl.lit("to first token"), sent, first)
    yield _slices(rows, pl.lit("reply"), first, end)


def _tracks(requests: pl.DataFrame) -> list[int]:
    """For each request, the first track of its session that is free when it is sent."""
    tracks_of: dict[str, list[int]] = {}
    busy_until: dict[int, int] = {}
    chosen = []
    for session, sent_ns, end_ns in requests.select("session", "sent_ns", "end_ns").iter_rows():
        own = tracks_of.setdefault(session, [])
        track = next((track for track in own if busy_until[track] < sent_ns), None)
        if track is None:
            own.append(track := _FIRST_SESSION_TID + len(busy_until))
        busy_until[track] = end_ns
        chosen.append(track)
    return chosen
