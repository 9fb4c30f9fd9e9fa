"""aiperf's files of conversations: Mooncake lines with sessions and delays, multi-turn text, and dag files.

In each, a turn holds only what it adds to its conversation, and `delay` is the pause before it, in milliseconds.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any

import msgspec
import polars as pl

from tracekit.common.jsonio import Json, storable
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.units import MS
from tracekit.formats.ingest.source import Source, Tokens
from tracekit.formats.ingest.threads import Blocks, Thread
from tracekit.formats.ingest.timing import nominal_reply_ns
from tracekit.formats.ingest.transcripts import StandIn, Transcript
from tracekit.link.assemble import frame_of
from tracekit.trace.schema import COLUMNS

_BLOCK_TOKENS = 512
_LONGEST_REPLY = 1_000_000  # for which a stand-in is written out
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=2**62 / MS)]
_Length = Annotated[int, msgspec.Meta(ge=1, le=_LONGEST_REPLY)]


class _LengthsTurn(msgspec.Struct):
    input_length: Tokens
    output_length: Tokens | None = None
    session_id: str | int | None = None
    hash_ids: list[int] | None = None
    timestamp: _Milliseconds | None = None
    delay: _Milliseconds | None = None


class _Fork(msgspec.Struct):
    child: str


class _Spawn(msgspec.Struct):
    children: list[str]
    join_at: int | None = None


class _TextTurn(msgspec.Struct, forbid_unknown_fields=True):
    """Media and other fields that would be lost are refused."""

    type: str | None = None
    messages: list[Json] = []
    text: str | None = None
    texts: list[str] = []
    role: str | None = None
    model: str | None = None
    max_tokens: _Length | None = None
    output_length: _Length | None = None
    tools: list[Json] | None = None
    extra: Json | None = None
    forks: list[str | _Fork] = []
    spawns: list[str | _Spawn] = []
    timestamp: _Milliseconds | None = None
    delay: _Milliseconds | None = None


class _TextSession(msgspec.Struct, forbid_unknown_fields=True):
    turns: list[_TextTurn]
    type: str | None = None
    session_id: str | None = None


def recognises(source: Source) -> bool:
    return _has_text(source) or any({"session_id", "delay", "input_length"} <= line.keys() for line in source.sample)


def read(source: Source) -> pl.DataFrame:
    source.has_times = False  # until a timestamp is found
    rows = frame_of(_TextFile(source).rows() if _has_text(source) else _rows_of_lengths(source)).select(COLUMNS.names)
    if rows.is_empty():
        raise source.error("has no requests.")
    return rows.sort("arrival_ns", "id")


def _has_text(source: Source) -> bool:
    turns = source.first.get("turns")
    first = turns[0] if turns and isinstance(turns, list) else None
    return isinstance(first, dict) and bool({"messages", "text", "texts"} & first.keys()) and "from" not in first


def _rows_of_lengths(source: Source) -> Iterator[Json]:
    threads: defaultdict[str, Thread] = defaultdict(Thread)
    latest: dict[str, Json] = {}
    for request, (at, record) in enumerate(source.records()):
        turn: _LengthsTurn = source.convert(record, _LengthsTurn, at)
        session = f"#{request}" if turn.session_id is None else storable(str(turn.session_id))
        thread, parent = threads[session], latest.get(session)
        row: Json = {"id": request, "session": session, "output_tokens": turn.output_length, "arrival_ns": 0}
        if parent:
            reply = parent["output_tokens"] or source.options.output_tokens
            thread.add("assistant", [(f"{source.path} {request}", reply)])
            row["parents"] = [parent["id"]]
            row["think_ns"] = round((turn.delay or 0) * MS) if turn.timestamp is None else None
            row["arrival_ns"] = parent["arrival_ns"] + nominal_reply_ns(reply) + (row["think_ns"] or 0)
        if turn.timestamp is not None:
            source.has_times = True
            row["arrival_ns"] = max(round(turn.timestamp * MS), parent["arrival_ns"] if parent else 0)
        thread.add("user", _blocks(source, turn, request, at))
        if thread.tokens > MAX_TOKENS:
            raise source.error(f"brings its session to over {MAX_TOKENS:,} tokens.", at)
        latest[session] = row
        yield row | thread.send(request) | {"input_tokens": thread.tokens}


def _blocks(source: Source, turn: _LengthsTurn, request: int, at: int) -> Blocks:
    size, left, blocks = source.options.block_size or _BLOCK_TOKENS, turn.input_length, []
    for hash_id in turn.hash_ids or ():
        if left <= 0:
            raise source.error(f"has too many hash ids for blocks of {size} tokens. Give --block-size.", at)
        blocks.append((f"{source.path} hash {hash_id}", min(left, size)))
        left -= size
    return [*blocks, (f"{source.path} rest {request}", left)] if left > 0 or not blocks else blocks


class _TextFile:
    def __init__(self, source: Source) -> None:
        self._source, self._ids = source, count()
        self._sessions: dict[str, tuple[int, list[_TextTurn]]] = {}
        for at, record in source.records():
            session: _TextSession = source.convert(record, _TextSession, at)
            _, turns = self._sessions.setdefault(session.session_id or f"#{at}", (at, []))
            turns += session.turns

    def rows(self) -> Iterator[Json]:
        turns = [turn for _, turns in self._sessions.values() for turn in turns]
        children = {name for turn in turns for name in _forked(turn)}
        children |= {name for turn in turns for spawn in _spawned(turn) for name in spawn.children}
        for name, (at, own_turns) in self._sessions.items():
            if name not in children:
                start_ms = own_turns[0].timestamp if own_turns else None
                self._source.has_times |= start_ms is not None
                transcript = Transcript(self._source, at, self._ids, {"session": storable(name)})
                for row in self._follow([name], transcript):
                    yield row | {"arrival_ns": row["arrival_ns"] + round((start_ms or 0) * MS)}

    def _follow(self, lineage: list[str], transcript: Transcript) -> Iterator[Json]:
        """The rows of the last session in `lineage`, and of all that it starts."""
        name = lineage[-1]
        if name not in self._sessions or name in lineage[:-1]:
            why = "which has started it" if name in self._sessions else "which is not in the file"
            raise self._source.error(f"starts the session {name!r}, {why}.", self._sessions[lineage[-2]][0])
        at, turns = self._sessions[name]
        joins: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by the turn that waits
        for number, turn in enumerate(turns):
            transcript.waits_for |= joins.pop(number, {})
            yield self._row(transcript, turn, at)
            for child in _forked(turn):
                yield from self._follow([*lineage, child], transcript.fork())
            for spawn in _spawned(turn):
                for child in spawn.children:
                    spawned = transcript.spawn()
                    yield from self._follow([*lineage, child], spawned)
                    joins[spawn.join_at or number + 1] |= spawned.waits_for

    def _row(self, transcript: Transcript, turn: _TextTurn, at: int) -> Json:
        text = " ".join([*filter(None, [turn.text]), *turn.texts])
        asked = turn.messages or [{"role": turn.role or "user", "content": text}]
        if not (turn.messages or text) or not all(isinstance(message.get("role"), str) for message in asked):
            raise self._source.error("has a turn with no text, or a message with no role.", at)
        length = turn.max_tokens or turn.output_length
        self._source.count("replies of no stated length, given --output-tokens", not length)
        reply = StandIn(f"{at} {transcript.latest}", length or self._source.options.output_tokens)
        options: dict[str, Any] = (turn.extra or {}) | ({"model": turn.model} if turn.model else {})
        think_ns = round((turn.delay or 0) * MS) if transcript.waits_for else 0
        return transcript.turn(asked, [reply], think_ns, options, turn.tools)


def _forked(turn: _TextTurn) -> list[str]:
    return [fork if isinstance(fork, str) else fork.child for fork in turn.forks]


def _spawned(turn: _TextTurn) -> list[_Spawn]:
    return [_Spawn([spawn]) if isinstance(spawn, str) else spawn for spawn in turn.spawns]
