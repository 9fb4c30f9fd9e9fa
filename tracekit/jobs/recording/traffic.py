"""Records live traffic into a trace."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import polars as pl

from tracekit.analysis.render.view import counted
from tracekit.common.errors import InputError, TracekitError
from tracekit.common.sockets import allow_open_files, listen, url_of
from tracekit.common.terminal import notice
from tracekit.common.units import Factor, Time, format_time, parse_factor, parse_time
from tracekit.content.anonymous import HOLDS
from tracekit.jobs.interrupts import Interrupts
from tracekit.jobs.recording.run import finish_run
from tracekit.link.journal import Journal, journal_of, start_journal
from tracekit.link.seal import seal
from tracekit.recorder.providers import PROVIDERS, Redirection, choose_redirection
from tracekit.recorder.proxy import Proxy
from tracekit.recorder.recording import Recording
from tracekit.recorder.unrecorded import unrecorded_summary
from tracekit.recorder.watch import watch
from tracekit.recorder.writer import WriterSettings
from tracekit.wire.apis import BATCH_APIS
from tracekit.wire.urls import Url, by_name, parse_url, proxy_for

DEFAULT_PORT = 8700


class RecordingPlan:
    """The options that the proxy and the listener share, checked."""

    def __init__(
        self,
        path: Path,
        *,
        by: Literal["wire", "proxy"],
        duration: Time | None = None,
        command: Sequence[str] = (),
        max_requests: int | None = None,
        sample: Factor = 1,
        session_header: str | None = None,
        no_text: bool = False,
        run: Path | None = None,
        replica_header: str | None = None,
    ) -> None:
        self.path, self.journal, self.run = path, journal_of(path), run
        self.duration_ns = None if duration is None else parse_time(duration, "--duration")
        if (share := parse_factor(sample, "--sample")) > 1:
            raise InputError(f"--sample: {sample!r} is more than all of it. Write it like 10% or 0.1.")
        if max_requests is not None and not 1 <= max_requests < 2**63:
            raise InputError(f"--max-requests: {max_requests} is out of range. Give a count of 1 or more.")
        self.command = shlex.split(command) if isinstance(command, str) else command
        self.origin: dict[str, object] = {"command": "record", "text": not no_text, "sample": share}
        self.origin |= {} if no_text else {"began_unix_s": int(time.time())}
        self.settings = WriterSettings(
            str(self.journal),
            not no_text,
            share,
            max_requests,
            session_header,
            by,
            str(run) if run else None,
            replica_header,
        )


def record_traffic(
    path: Path,
    upstream: str | Sequence[str],
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    add_usage: bool = False,
    **options: Any,
) -> None:
    """Record through the proxy. The other options are a plan's."""
    by_api = _upstreams(upstream)
    url, under_base = by_api.get("") or next(iter(by_api.values()))
    plan = RecordingPlan(path, by="proxy", **options)
    plan.origin |= {"upstream": url.origin} if plan.settings.text else {}
    command, settings = plan.command, plan.settings

    port = (0 if command else DEFAULT_PORT) if port is None else port
    with listen(host, port) as listener, Interrupts() as interrupts:
        own_hosts, own_port = (host, "localhost", "127.0.0.1", "::1", "0.0.0.0"), listener.getsockname()[1]
        if any(each.port == own_port and each.host in own_hosts for each, _ in by_api.values()):
            raise InputError("--upstream is the recorder's own address. Choose another --port.")
        redirection = choose_redirection(url, os.environ) if command else Redirection(list(PROVIDERS))
        open_journal(plan)
        allow_open_files()
        address = url_of(listener)
        make_proxy = partial(
            Proxy, url, under_base=under_base, by_api=by_api, add_usage=add_usage, unverified=redirection.unverified
        )
        recording = Recording(settings, make_proxy)
        try:
            recording.start(listener)
            notice(f"Recording what goes to {url!r}." + ("" if command else " Stop with Ctrl-C."))
            _announce(redirection, address, url)
            status = watch(recording, redirection.variables(address), command, plan.duration_ns, settings.max_requests)
            interrupts.defer_first()
        finally:
            sealed = _seal(recording, plan)
    if interrupts.came:
        raise KeyboardInterrupt
    if status:
        raise TracekitError(f"{command[0]} ended with status {status}.")
    if not sealed:
        raise TracekitError("Nothing was recorded. The app must use the recorder's address as its base URL.")


def _upstreams(given: str | Sequence[str]) -> dict[str, tuple[Url, bool]]:
    """By API, or "" for all others: the upstream, and whether it was given with its /v1."""
    upstreams = {}
    for name, texts in by_name([given] if isinstance(given, str) else given, "--upstream").items():
        if len(texts) > 1 or name not in ("", *BATCH_APIS):
            own = " and ".join(f"{api}=URL" for api in BATCH_APIS)
            raise InputError(f"--upstream takes one plain URL, and beside it {own}, each once.")
        url = parse_url(texts[0], "--upstream")
        proxy_for(url)  # which refuses an HTTPS_PROXY that cannot be used
        upstreams[name] = url, url.base in texts[0]
    return upstreams


def _announce(redirection: Redirection, address: str, upstream: Url) -> None:
    for provider in PROVIDERS:
        variable = provider.url_variables[0]
        if provider in redirection.recorded:
            notice(f"  {variable}={address}{provider.base_path}")
        else:
            notice(
                f"  {variable} is left as it is, so that its key stays with its own provider."
                f" To record those calls too, set it to {upstream.origin}."
            )


def open_journal(plan: RecordingPlan) -> None:
    journal = plan.journal
    try:
        start_journal(journal, plan.origin)
    except FileExistsError:
        raise InputError(
            f'{journal} holds an unfinished recording. Save it with "tracekit import {journal}" and delete it,'
            " or name another output with -o."
        ) from None


def _seal(recording: Recording, plan: RecordingPlan) -> bool:
    with journal_kept_on_error(plan):
        recording.stop()
        if lost := recording.tally.lost + recording.dropped:
            notice(f"Requests not recorded: {lost:,}. {recording.tally.problem}")
        rows = seal_journal(plan)
    if unrecorded := recording.proxy.unrecorded.counts + Counter(recording.tally.without_prompt):
        notice(unrecorded_summary(unrecorded))
    if credentials := sorted(recording.tally.credentials):
        notice(f"Left out the credentials in {', '.join(credentials)}.")
    if resent := recording.proxy.resent:
        notice(f"Requests sent again, as the upstream closed a kept connection without answering: {resent:,}.")
    if not rows.height:
        notice(f"No LLM request was recorded, so {plan.path} was not written.")
        return False
    say_what_was_written(plan, rows)
    if plan.run:
        notice(finish_run(plan.run, plan.path, lost=lost, left_calls_out=not recording.proxy.recording))
    return True


@contextmanager
def journal_kept_on_error(plan: RecordingPlan) -> Iterator[None]:
    try:
        yield
    except BaseException:
        notice(f'The recording is safe in {plan.journal}. "tracekit import {plan.journal}" makes a trace of it.')
        raise


def seal_journal(plan: RecordingPlan) -> pl.DataFrame:
    """Turns the journal into the trace, unless it is empty. Returns the columns that a summary needs."""
    with plan.journal.open("rb") as file:
        rows = seal(Journal(file, str(plan.journal)), plan.path, plan.origin, has_text=plan.settings.text)
    plan.journal.unlink()
    return rows


def say_what_was_written(plan: RecordingPlan, rows: pl.DataFrame) -> None:
    others = rows.filter(pl.col("status") != "ok")["status"].value_counts(sort=True).rows()
    notice(f"Wrote {plan.path}: {size_of(rows)}" + "".join(f", {count:,} {status}" for status, count in others) + ".")
    if guessed := rows.filter(status="ok", tokens_source="estimate").height:
        asks = "--add-usage" if plan.settings.by == "proxy" else "vLLM's --enable-force-include-usage"
        notice(f"Replies without token counts, which are estimated: {guessed:,}. {asks} asks for the counts.")
    has_text = plan.settings.text
    notice('It holds all the text; "tracekit anonymize" removes that.' if has_text else f"It holds only {HOLDS}.")


def size_of(rows: pl.DataFrame) -> str:
    span = format_time(rows.select(pl.max("arrival_ns")).item())
    return f"{counted(rows.height, 'request')} in {counted(rows['session'].n_unique(), 'session')} over {span}"
