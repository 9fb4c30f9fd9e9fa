"""`sweep`: the highest load that meets the SLOs, found by replaying at one level after another."""

import hashlib
import math
import shlex
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson
import polars as pl

from tracekit.analysis.metric_table import Gpus
from tracekit.analysis.render.page import claim_page, write_page
from tracekit.analysis.render.result import Result
from tracekit.analysis.report.figures import ReportFigures
from tracekit.analysis.slo import parse_slos
from tracekit.analysis.sweep.charts import sweep_charts
from tracekit.analysis.sweep.figures import SweepFigures, SweepPlan, sweep_figures
from tracekit.analysis.sweep.search import Levels, next_level, possible_searches, replica_levels
from tracekit.analysis.sweep.steps import Step
from tracekit.analysis.sweep.view import plan_view, sweep_view
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath, claim
from tracekit.common.units import SECOND, Factor, parse_factor
from tracekit.jobs.interrupts import Interrupts
from tracekit.jobs.serve import simulated_server
from tracekit.jobs.sweeping.folder import KINDS, begun_sweep, can_resume, is_sweep, write_state
from tracekit.jobs.sweeping.steps import Stepper
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.setup.target import Target
from tracekit.run.write import new_folder
from tracekit.sim.twin import read_twin
from tracekit.trace.read import Trace, TraceSource

_HIGHEST, _LOWEST_SPEED = 1000, 0.1
_MOST_REPLICAS = 1024
_TWIN_OPTIONS = ("twin", "replicas", "cache_tokens")

Options = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    figures: SweepFigures
    path: Path

    @property
    def best(self) -> float | None:
        return self.figures["best"]

    @property
    def exit_status(self) -> int:
        """130 if it was interrupted, and 1 if no level passed."""
        return int(self.best is None) if self.figures["finished"] else 130


def sweep(
    trace: TraceSource,
    *,
    slo: str | Iterable[str] | None = (),
    by: str = "scale",
    levels: str | Iterable[Factor] | None = None,
    gpus: int | None = None,
    gpu_cost: float | None = None,
    output: StrPath | None = None,
    html: StrPath | None = None,
    force: bool = False,
    progress: bool = False,
    **options: Any,
) -> Sweep:
    """Search for the highest `by` that is not overloaded and meets the SLOs, or run the fixed `levels`.

    The other options are those of `replay`, and the one named by `by` is where the search starts. Ctrl-C returns
    what is known so far, and a call with the same `output` goes on from there. With `twin` the steps are predicted;
    with `twin` and `url`, a real search starts from the predicted limit.
    """
    options, guide = _apart_from_twin(options, by, levels)
    slos, chosen, hardware = parse_slos(slo), ReplayOptions(**options), Gpus(gpus, gpu_cost)
    _check(by, chosen, searches_blind=not slos and levels is None)
    fixed = None if levels is None else _parse_levels(levels, by, options)
    target, opened = Target(chosen), Trace(trace)
    span = _span(by, chosen, len(np.unique(opened.families)))
    texts = [each.text for each in slos]
    settings = {
        **chosen.described(),
        "trace": opened.digest,
        "by": by,
        "slo": texts,
        "levels": fixed,
        "url": [] if chosen.twin else list(map(str, target.urls)),
        "twin": _twin_digest(guide or options),
        "extra_body": hashlib.sha256(orjson.dumps(target.extra_body)).hexdigest(),  # it may hold a key
    }
    inputs = [] if isinstance(trace, pl.DataFrame) else [trace]
    folder = Path(output or new_folder("sweep"))
    if html and Path(html).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--html: {folder} is for the sweep's runs. Name a file outside it.")
    resumes = not force and can_resume(folder, settings, dict(ReplayOptions().described()))
    done: list[tuple[Step, ReportFigures]] = []
    finished = False
    with ExitStack() as stack:
        stack.enter_context(claim(folder, force=force or resumes, ours=is_sweep, inputs=inputs))
        page = stack.enter_context(claim_page(html, force=force, inputs=inputs))
        is_simulated = not (target.urls or chosen.twin)
        if is_simulated:
            options["url"] = stack.enter_context(simulated_server())
        begun = None if resumes else begun_sweep(folder, settings)
        stepper = Stepper(
            trace, folder, by, slos, options, hardware, progress, stops_early=fixed is None, new_folder=begun
        )
        if is_simulated:
            stepper.say("No --url was given, so this runs against a simulated server.")
        predicted = _predicted_limit(trace, texts, by, guide, stepper.say) if guide else None
        span = span.near(predicted) if predicted else span
        with suppress(KeyboardInterrupt):
            try:
                for level in fixed or iter(lambda: next_level([step for step, _ in done], span), None):
                    with Interrupts() as interrupts:  # a step that has ended is reported
                        done.append(stepper.take(level, interrupts))
                    if interrupts.came:
                        raise KeyboardInterrupt
                finished = True
            finally:
                if done and not finished:
                    stepper.say(f"To go on from here, run the same command with -o {shlex.quote(str(folder))}")
        figures = sweep_figures(str(folder), by, texts, done, finished=finished, started_from=predicted)
        view = sweep_view(figures)
        if finished:
            write_state(folder, settings, figures)
            if page:
                write_page(page, view, list(sweep_charts(figures)))
    return Sweep(figures, view, folder)


def plan_sweep(
    trace: TraceSource,
    *,
    slo: str | Iterable[str] | None = (),
    by: str = "scale",
    levels: str | Iterable[Factor] | None = None,
    **options: Any,
) -> Result:
    """How many steps `sweep` may take with these options, and for how long they send. Nothing is sent."""
    options, _ = _apart_from_twin(options, by, levels)
    chosen, opened = ReplayOptions(**options), Trace(trace)
    _check(by, chosen, searches_blind=not parse_slos(slo) and levels is None)
    if levels is None:
        searches = list(possible_searches(_span(by, chosen, len(np.unique(opened.families)))))
    else:
        searches = [_parse_levels(levels, by, options)]

    def sending_s(level: float) -> float:
        if chosen.twin:
            return 0
        is_scheduled = chosen.has_schedule and by != "concurrency" and not chosen.loop
        schedule_ns = (
            opened.duration_ns / (level if by == "speed" else chosen.speed_factor) if is_scheduled else math.inf
        )
        return min(schedule_ns, chosen.time_ns("duration") or math.inf) / SECOND

    first_s, most_s = sending_s(searches[0][0]), max(sum(map(sending_s, search)) for search in searches)
    plan: SweepPlan = {
        "by": by,
        "first_level": searches[0][0],
        "highest_level": max(map(max, searches)),
        "most_steps": max(map(len, searches)),
        "first_step_s": first_s if math.isfinite(first_s) else None,
        "most_s": most_s if math.isfinite(most_s) else None,
    }
    return Result(plan, plan_view(plan))


def _apart_from_twin(options: Options, by: str, levels: object) -> tuple[Options, Options | None]:
    """With both --twin and --url: the options of the real steps, and those of the predicted ones."""
    if not (options.get("twin") and options.get("url")):
        return options, None
    if by == "replicas" or levels is not None:
        raise InputError("--twin with --url starts a search of the real server. Leave out --levels and --by replicas.")
    real = {name: value for name, value in options.items() if name not in _TWIN_OPTIONS}
    replicas = options.get("replicas") or len(Target(ReplayOptions(**real)).urls)
    guide: Options = options | {"url": (), "ray": None, "replicas": replicas}
    ReplayOptions(**guide)
    return real, guide


def _twin_digest(options: Options) -> str | None:
    """So that a sweep goes on only with the twin that it began with."""
    if not options.get("twin"):
        return None
    return hashlib.sha256(msgspec.json.encode(read_twin(options["twin"]))).hexdigest()


def _predicted_limit(
    trace: TraceSource, slos: list[str], by: str, options: Options, say: Callable[[str], None]
) -> float | None:
    say("Predicting the limit with the twin.")
    with tempfile.TemporaryDirectory(prefix="tracekit-sweep-") as scratch:
        found = sweep(trace, slo=slos, by=by, output=Path(scratch, "sweep"), **options).figures
    if not found["finished"]:
        raise KeyboardInterrupt
    say(f"The twin passes up to {by} {found['best']:g}." if found["best"] else "The twin passes at no level.")
    return found["best"]


def _check(by: str, options: ReplayOptions, *, searches_blind: bool) -> None:
    unscheduled = by == "concurrency" or not options.has_schedule
    for wrong, message in (
        (by not in KINDS, f"--by must be one of {', '.join(KINDS)}."),
        (by == "replicas" and not options.twin, '--by replicas needs a --twin. "tracekit fit" makes one from a run.'),
        (options.salt != "auto", "Each step of a sweep needs its own salt. Leave out --salt."),
        (by == "speed" and options.speed_factor == math.inf, "--by speed cannot start from --speed max."),
        (by == "scale" and options.concurrency, "--concurrency fixes the load at any scale. Use --by concurrency."),
        (unscheduled and searches_blind, "A load with no schedule is never overloaded. Add an --slo, or --levels."),
    ):
        if wrong:
            raise InputError(message)


def _parse_levels(levels: str | Iterable[Factor], by: str, options: dict[str, Any]) -> list[float]:
    listed = levels.split(",") if isinstance(levels, str) else levels
    parsed = sorted({float(f"{parse_factor(level, '--levels'):g}") for level in listed})
    is_count = by in ("concurrency", "replicas")
    if not parsed or (is_count and any(level % 1 for level in parsed)):
        raise InputError("--levels is a list like 1,2,4,8. A concurrency, or a count of replicas, is a whole number.")
    parsed = [int(level) if is_count else level for level in parsed]
    for level in parsed:
        ReplayOptions(**dict(options, **{by: level}))
    return parsed


def _span(by: str, options: ReplayOptions, sessions: int) -> Levels:
    if by == "replicas":
        return replica_levels(options.replicas or 1, min(_MOST_REPLICAS, max(int(sessions * options.scale_factor), 1)))
    if by == "scale":
        return Levels(options.scale_factor, max(1 / sessions, 1 / _HIGHEST), _HIGHEST)
    if by == "speed":
        return Levels(options.speed_factor, _LOWEST_SPEED, _HIGHEST)
    most = 100 * _HIGHEST if options.loop else int(sessions * options.scale_factor)
    return Levels(options.concurrency or options.worker_count or 1, options.worker_count or 1, most, whole=True)
