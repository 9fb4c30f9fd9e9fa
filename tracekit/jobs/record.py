"""Makes a trace: from live traffic through a proxy, or from a synthetic workload."""

import shlex
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from tracekit.analysis.render.view import counted
from tracekit.common.errors import InputError, TracekitError
from tracekit.common.outputs import StrPath
from tracekit.common.sockets import allow_open_files, listen, url_of
from tracekit.common.terminal import notice
from tracekit.common.units import Factor, Time, format_time, parse_factor, parse_time
from tracekit.content.anonymous import HOLDS, allowed
from tracekit.jobs.interrupts import Interrupts
from tracekit.link.journal import journal_of, read_journal, start_journal
from tracekit.trace.write import claim_trace, write_trace
from tracekit.wire.urls import parse_url

if TYPE_CHECKING:
    from tracekit.recorder.recording import Recording

DEFAULT_PORT = 8700


def record(
    output: StrPath = "trace.parquet",
    *,
    workload: str | Path | None = None,
    sessions: int | None = None,
    seed: int | None = None,
    rate: float | None = None,
    turns: str | int | None = None,
    input_tokens: str | int | None = None,
    output_tokens: str | int | None = None,
    duration: Time | None = None,
    upstream: str | None = None,
    command: Sequence[str] = (),
    port: int | None = None,
    host: str | None = None,
    max_requests: int | None = None,
    sample: Factor | None = None,
    session_header: str | None = None,
    add_usage: bool = False,
    no_text: bool = False,
    force: bool = False,
) -> Path:
    """Record the traffic to `upstream`, or without one write a synthetic `workload`.

    A recording lasts until `command` ends, `duration` or `max_requests` is reached, or it is interrupted. The trace
    is written before KeyboardInterrupt goes on.
    """
    synthetic: dict[str, Any] = {"workload": workload, "sessions": sessions, "seed": seed, "rate": rate, "turns": turns}
    synthetic |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
    live: dict[str, Any] = {"command": command or None, "port": port, "host": host, "max_requests": max_requests}
    live |= {"sample": sample, "session_header": session_header}
    live |= {"add_usage": add_usage or None, "no_text": no_text or None}
    own, other = (synthetic, live) if upstream is None else (live, synthetic)
    if wrong := next((name for name, value in other.items() if value is not None), None):
        option = "A command after --" if wrong == "command" else f"--{wrong.replace('_', '-')}"
        if upstream is None and wrong == "command":
            raise InputError(f"{option} is for recording live traffic. Add --upstream URL. An output is named with -o.")
        if upstream is None:
            raise InputError(f"{option} is for recording live traffic. Add --upstream URL, or leave it out.")
        raise InputError(f"{option} is for synthetic workloads, and --upstream records live traffic. Give only one.")
    given = {name: value for name, value in own.items() if value is not None}
    with claim_trace(output, force=force, inputs=[workload] if workload and Path(workload).is_file() else []) as path:
        if upstream is None:
            _generate(path, duration=duration, **given)
        else:
            _record_traffic(path, upstream, duration, **given)
    return path


def _generate(path: Path, **options: Any) -> None:
    from tracekit.workloads import generate

    rows, origin = generate(**options)
    write_trace(rows, path, origin)
    notice(f"Wrote {path}: {_size(rows)}, from the synthetic {options.get('workload', 'chat')} workload.")
    if "workload" not in options:
        notice("To record real traffic instead: tracekit record --upstream URL")


def _record_traffic(
    path: Path,
    upstream: str,
    duration: Time | None,
    *,
    command: Sequence[str] = (),
    port: int | None = None,
    host: str = "127.0.0.1",
    max_requests: int | None = None,
    sample: Factor = 1,
    session_header: str | None = None,
    add_usage: bool = False,
    no_text: bool = False,
) -> None:
    # aiohttp is slow to import, and a workload does not need it.
    from tracekit.recorder.proxy import Proxy
    from tracekit.recorder.recording import Recording
    from tracekit.recorder.watch import watch
    from tracekit.recorder.writer import Settings

    url, journal = parse_url(upstream, "--upstream"), journal_of(path)
    duration_ns = None if duration is None else parse_time(duration, "--duration")
    if (share := parse_factor(sample, "--sample")) > 1:
        raise InputError(f"--sample: {sample!r} is more than all of it. Write it like 10% or 0.1.")
    if max_requests is not None and not 1 <= max_requests < 2**63:
        raise InputError(f"--max-requests: {max_requests} is out of range. Give a count of 1 or more.")
    command = shlex.split(command) if isinstance(command, str) else command
    origin: dict[str, object] = {"command": "record", "text": not no_text, "sample": share}
    origin |= {} if no_text else {"upstream": url.origin, "began_unix_s": int(time.time())}
    settings = Settings(str(journal), not no_text, share, max_requests, session_header)

    port = (0 if command else DEFAULT_PORT) if port is None else port
    with listen(host, port) as listener, Interrupts() as interrupts:
        if url.port == listener.getsockname()[1] and url.host in (host, "localhost", "127.0.0.1", "::1", "0.0.0.0"):
            raise InputError("--upstream is the recorder's own address. Choose another --port.")
        _start_journal(journal, origin)
        allow_open_files()
        address = url_of(listener)
        recording = Recording(settings, partial(Proxy, url, under_base=url.base in upstream, add_usage=add_usage))
        try:
            recording.start(listener)
            notice(f"Recording what goes to {url!r}." + ("" if command else " Stop with Ctrl-C."))
            notice(f"  OPENAI_BASE_URL={address}/v1\n  ANTHROPIC_BASE_URL={address}")
            status = watch(recording, address, command, duration_ns, max_requests)
            interrupts.defer_first()
        finally:
            sealed = _seal(recording, journal, path, origin)
    if interrupts.came:
        raise KeyboardInterrupt
    if status:
        raise TracekitError(f"{command[0]} ended with status {status}.")
    if not sealed:
        raise TracekitError("Nothing was recorded. The app must use the recorder's address as its base URL.")


def _start_journal(journal: Path, origin: dict[str, object]) -> None:
    try:
        start_journal(journal, origin)
    except FileExistsError:
        raise InputError(
            f'{journal} holds an unfinished recording. Save it with "tracekit import {journal}" and delete it,'
            " or name another output with -o."
        ) from None


def _seal(recording: "Recording", journal: Path, path: Path, origin: dict[str, object]) -> bool:
    """Turns the journal into the trace, unless it is empty."""
    try:
        recording.stop()
        if lost := recording.tally.lost + recording.dropped:
            notice(f"Requests not recorded: {lost:,}. {recording.tally.problem}")
        if (rows := read_journal(journal)).height:
            write_trace(rows if origin["text"] else allowed(rows), path, origin)
    except BaseException:
        notice(f'The recording is safe in {journal}. "tracekit import {journal}" makes a trace of it.')
        raise
    journal.unlink()
    if resent := recording.proxy.resent:
        notice(f"Requests sent again, as the upstream closed a kept connection without answering: {resent:,}.")
    if not rows.height:
        notice(f"No LLM request was recorded, so {path} was not written.")
        return False
    others = rows.filter(pl.col("status") != "ok")["status"].value_counts(sort=True).rows()
    notice(f"Wrote {path}: {_size(rows)}" + "".join(f", {count:,} {status}" for status, count in others) + ".")
    if guessed := rows.filter(status="ok", tokens_source="estimate").height:
        notice(f"Replies without token counts, which are estimated: {guessed:,}. --add-usage asks for the counts.")
    notice('It holds all the text; "tracekit anonymize" removes that.' if origin["text"] else f"It holds only {HOLDS}.")
    return True


def _size(rows: pl.DataFrame) -> str:
    span = format_time(rows.select(pl.max("arrival_ns")).item())
    return f"{counted(rows.height, 'request')} in {counted(rows['session'].n_unique(), 'session')} over {span}"
