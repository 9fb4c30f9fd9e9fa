"""Replays a trace against a server, into a run folder."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import orjson
import polars as pl
from msgspec.structs import replace

from tracekit.analysis.slo import parse_slos
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath, claim, whole_folder
from tracekit.common.progress import ProgressLine
from tracekit.common.secrets import json_without
from tracekit.common.terminal import notice
from tracekit.content.reshape.copies import scale
from tracekit.jobs.interrupts import Interrupts
from tracekit.jobs.report import Report, report
from tracekit.jobs.serve import simulated_server
from tracekit.jobs.twin import TwinReplay
from tracekit.replayer.checks.run import check_replies
from tracekit.replayer.driver.control import Driver
from tracekit.replayer.driver.feed import Feed, Selection
from tracekit.replayer.driver.launch import LocalWorker, Worker
from tracekit.replayer.driver.progress import Progress
from tracekit.replayer.driver.ray_workers import ray_workers
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import Load, Plan
from tracekit.replayer.setup.dry_run import describe
from tracekit.replayer.setup.preflight import prepare
from tracekit.replayer.setup.routes import require_convertible
from tracekit.replayer.setup.sizing import expected_chunks_per_s, worker_count
from tracekit.replayer.setup.survey import Survey
from tracekit.replayer.setup.target import Target
from tracekit.run.labels import parse_labels
from tracekit.run.schema import Ending, RunInfo, TraceInfo
from tracekit.run.write import NewParent, RunWriter, is_run, new_folder
from tracekit.trace.read import Trace, TraceSource
from tracekit.wire.urls import parse_url

StopWhen = Callable[[Progress], bool]
StartWorkers = Callable[[int], list[Worker]]
_MAX_REPEATS = 1000
_WHOLE = ("complete", "duration")


class InterruptAfterRuns(KeyboardInterrupt):
    """Ctrl-C that came when no run was under way, but some were done."""

    def __init__(self, reports: list[Report]) -> None:
        self.reports = reports


@overload
def replay(trace: TraceSource, *, repeat: None = None, **options: Any) -> Report: ...
@overload
def replay(trace: TraceSource, *, repeat: int, **options: Any) -> list[Report]: ...
def replay(
    trace: TraceSource,
    *,
    repeat: int | None = None,
    output: StrPath | None = None,
    force: bool = False,
    slo: Sequence[str] = (),
    progress: bool = False,
    stop_when: StopWhen | None = None,
    **options: Any,
) -> Report | list[Report]:
    """Replay a trace, log every chunk to the folder `output`, and return the report.

    The other options are those of `tracekit replay`, as in `speed="2x"`; `ReplayOptions` lists them. With `repeat`,
    `output` holds run-1, run-2 and so on. `stop_when` is shown the progress four times a second, and ends the run by
    answering true. Ctrl-C ends it too, and the report of what was done is still returned. Before or after
    the run itself, it is a KeyboardInterrupt as usual.
    """
    chosen = ReplayOptions(**options)
    target = Target(chosen)
    parse_slos(slo)
    if repeat is not None and not 1 <= repeat <= _MAX_REPEATS:
        raise InputError(f"--repeat: {repeat} is not from 1 to {_MAX_REPEATS}.")
    if chosen.ray and not target.urls:
        raise InputError("--ray needs a --url that every node can reach.")
    inputs = [] if isinstance(trace, pl.DataFrame) else [trace]
    label = re.sub(r"[^\w.-]", "_", Path(inputs[0]).stem)[:60] if inputs else "trace"
    with ExitStack() as stack:
        reports = stack.enter_context(_kept_if_interrupted())
        folder = stack.enter_context(claim(output or new_folder(label), force=force, ours=_is_ours, inputs=inputs))
        for number in range(1, (repeat or 1) + 1):
            with Interrupts() as interrupts:
                with _workers(chosen) as start_workers:
                    if number == 1:
                        job = _Job(chosen, target, *_open(trace, chosen, target), progress, stop_when)
                        if not (target.urls or chosen.twin):
                            target.urls = [parse_url(stack.enter_context(simulated_server()))]
                            job.say("No --url was given, so this runs against a simulated server.")
                    run = folder / f"run-{number}" if repeat else folder
                    new_parent = whole_folder(folder) if repeat and number == 1 else None
                    ended = job.run(start_workers, run, interrupts, new_parent)
                reports.append(report(run, slo=slo))
            if ended not in _WHOLE:
                break
            if interrupts.came:
                raise KeyboardInterrupt
    return reports if repeat else reports[0]


def replay_step(
    trace: TraceSource,
    run: Path,
    new_parent: NewParent,
    interrupts: Interrupts,
    *,
    slo: Sequence[str],
    progress: bool,
    stop_when: StopWhen | None,
    **options: Any,
) -> Report:
    """One run inside a folder that the caller has claimed."""
    chosen = ReplayOptions(**options)
    target = Target(chosen)
    with _workers(chosen) as start_workers:
        job = _Job(chosen, target, *_open(trace, chosen, target), progress, stop_when)
        job.run(start_workers, run, interrupts, new_parent)
    return report(run, slo=slo)


def dry_run(trace: TraceSource, **options: Any) -> dict[str, Any]:
    """What `replay` would send with these options. Nothing is sent, so the first body is before any probe."""
    chosen = ReplayOptions(**options)
    target = Target(chosen)
    target.urls = target.urls or [parse_url("localhost")]
    return describe(chosen, target, _open(trace, chosen, target)[0])


@contextmanager
def _kept_if_interrupted() -> Iterator[list[Report]]:
    reports: list[Report] = []
    try:
        yield reports
    except KeyboardInterrupt:
        if reports:
            raise InterruptAfterRuns(reports) from None
        raise


def _is_ours(path: Path) -> bool:
    runs = [run for run in path.glob("*") if not re.fullmatch(r"\.run-\d+\.partial", run.name)]
    return is_run(path) or (bool(runs) and all(re.fullmatch(r"run-\d+", run.name) and is_run(run) for run in runs))


def _open(source: TraceSource, options: ReplayOptions, target: Target) -> tuple[Survey, TraceInfo]:
    trace = original = Trace(source)
    if options.scale_factor != 1:
        trace = Trace(scale(original.frame(), options.scale_factor), original.name)
    survey = Survey(trace, options)
    require_convertible(survey, target.api)
    return survey, TraceInfo(
        name=Path(original.name).name,
        digest=original.digest,
        requests=survey.requests,
        duration_ns=trace.duration_ns,
        generated_prompts=any(kind.has_generated for kind in survey.kinds),
        estimated_tokens=survey.has_estimated_tokens,
        origin=original.origin,
    )


@contextmanager
def _workers(options: ReplayOptions) -> Iterator[StartWorkers]:
    """The first local worker starts at once, so that it is ready by the time that the trace has been read."""
    with ExitStack() as stack:
        first: list[Worker] = [] if options.ray or options.twin else [stack.enter_context(closing(LocalWorker()))]

        def start(count: int) -> list[Worker]:
            if options.ray:
                return stack.enter_context(ray_workers(options.ray, count))
            return first + [stack.enter_context(closing(LocalWorker())) for _ in range(count - 1)]

        yield start


@dataclass(frozen=True)
class _Job:
    options: ReplayOptions
    target: Target
    survey: Survey
    trace_info: TraceInfo
    shows_progress: bool
    stop_when: StopWhen | None

    def say(self, message: str) -> None:
        if self.shows_progress:
            notice(message)

    def run(self, start_workers: StartWorkers, folder: Path, interrupts: Interrupts, new_parent: NewParent) -> Ending:
        options, secrets = self.options, self.target.secrets
        load = Load(
            closed=options.mode == "closed",
            speed=options.speed_factor,
            concurrency=options.concurrency,
            prefill_concurrency=options.prefill_concurrency,
            duration_ns=options.time_ns("duration"),
            skip_after_failure=options.on_failure == "skip",
        )
        if options.twin:
            twin = TwinReplay(options, self.survey, load, self.say)
            self.say(f"Predicting {self.trace_info.name} with {os.fspath(options.twin)}, into {folder}")
            with self._watching(interrupts) as watch:
                return twin.run(self.trace_info, folder, new_parent, interrupts, watch)
        chunks_per_s = expected_chunks_per_s(self.survey, options, len(self.target.urls))
        workers = start_workers(worker_count(options, chunks_per_s, self.say, (url.host for url in self.target.urls)))
        if len(workers) > 1 and options.router in ("least-loaded", "prefix"):
            self.say(f"Each of the {len(workers)} workers routes on its own. For one router, use --workers 1.")
        setup = prepare(options, self.target, self.survey, self.say)
        selection = Selection(
            setup.apis,
            options.time_ns("measure_from") or 0,
            options.live_history,
            options.loop,
            setup.priming.tokens,
            setup.settings.main_servers or len(setup.endpoints),
            frozenset(kind.key for kind in setup.unsent),
        )
        feed = Feed(self.survey.trace, load, selection, len(workers))
        plan = Plan(
            setup.endpoints,
            load,
            setup.settings,
            setup.deadlines,
            feed.lap,
            secrets,
            metrics=setup.metrics,
            router=options.router,
        )
        stored = options.described()
        stored["extra_body"] = json_without(secrets, orjson.dumps(self.target.extra_body))
        stored["request_id_prefix"] = setup.settings.request_id_prefix
        stored["workers"] = len(workers)
        stored["primed_sessions"] = len(setup.priming.rows)
        info = RunInfo(
            options=stored,
            target=setup.info,
            trace=replace(
                self.trace_info, requests=self.trace_info.requests - sum(kind.requests for kind in setup.unsent)
            ),
            left_out=list(setup.unsent.values()),
            labels=parse_labels(options.label),
            salt=setup.settings.salt,
            workers=[worker.info for worker in workers],
        )
        interrupts.defer_first()
        # Only now, so that a run that cannot start replaces nothing.
        writer = RunWriter(folder, info, new_parent)
        self.say(f"Replaying {self.trace_info.name} against {', '.join(setup.info.urls)}, into {folder}")
        with self._watching(interrupts) as watch:
            Driver(workers, plan, feed, writer, info).run(watch)
        with suppress(OSError):  # with no room to merge them, the small parts serve as well
            writer.merge_parts()
        if info.ended not in ("disk_full", "bad_trace"):
            check_replies(folder, self.survey.trace, self.target.extra_body)
        return info.ended

    @contextmanager
    def _watching(self, interrupts: Interrupts) -> Iterator[Callable[[Progress], Ending | None]]:
        line = ProgressLine()

        def watch(progress: Progress) -> Ending | None:
            if self.shows_progress:
                line.show(progress)
            return "interrupted" if interrupts.came else self._reason_to_stop(progress)

        yield watch
        if self.shows_progress:
            line.clear()

    def _reason_to_stop(self, progress: Progress) -> Ending | None:
        if (limit := self.options.error_rate_limit) and (progress.recent_error_rate or 0) > limit:
            return "error_rate"
        return "stopped" if self.stop_when and self.stop_when(progress) else None
