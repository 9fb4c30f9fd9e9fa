"""One step of a sweep: wait for an idle server, replay, and stop early what is past saving."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracekit.analysis.metric_table import Gpus
from tracekit.analysis.report.figures import ReportFigures
from tracekit.analysis.runs import read_run
from tracekit.analysis.slo import Slo
from tracekit.analysis.sweep.steps import Step, has_clearly_failed, judge_step
from tracekit.analysis.sweep.view import outcome_in_words
from tracekit.common.errors import TracekitError
from tracekit.common.terminal import notice
from tracekit.common.units import SECOND
from tracekit.jobs.interrupts import Interrupts
from tracekit.jobs.replay import replay_step
from tracekit.jobs.report import report
from tracekit.replayer.driver.progress import Progress
from tracekit.replayer.driver.scrape import Scraper
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.setup.target import Target
from tracekit.run.read import open_run
from tracekit.run.write import NewParent
from tracekit.trace.read import TraceSource

_JUDGED_ENDINGS = ("complete", "duration", "stopped", "error_rate")
_DRAIN_S = 60


@dataclass
class Stepper:
    trace: TraceSource
    folder: Path
    by: str
    slos: Sequence[Slo]
    options: dict[str, Any]
    hardware: Gpus
    shows_progress: bool
    stops_early: bool
    new_folder: NewParent  # until the first step of a new sweep has begun
    _next_look_ns: int = 0

    def say(self, message: str) -> None:
        if self.shows_progress:
            notice(message)

    def take(self, level: float, interrupts: Interrupts) -> tuple[Step, ReportFigures]:
        """Replay one level, unless an earlier attempt at this sweep did."""
        run, texts = self.folder / f"{self.by}-{level:g}", [slo.text for slo in self.slos]
        figures: ReportFigures | None = None
        if self.new_folder or not (run / "run.json").exists() or open_run(run).info.ended not in _JUDGED_ENDINGS:
            is_real = not self.options.get("twin")
            if is_real:
                self._wait_until_drained()
            self._next_look_ns = 2 * SECOND
            options: dict[str, Any] = self.options | {
                self.by: level,
                "stop_when": self._is_past_saving if self.stops_early and is_real else None,
            }
            result = replay_step(
                self.trace, run, self.new_folder, interrupts, slo=texts, progress=self.shows_progress, **options
            )
            figures, self.new_folder = result.figures, None
        if figures is None or self.hardware != Gpus():
            gpus = self.hardware.gpus
            if gpus and self.by == "replicas":
                gpus *= int(level)
            figures = report(run, slo=texts, gpus=gpus, gpu_cost=self.hardware.gpu_cost).figures
        if figures["ended"] == "interrupted":
            raise KeyboardInterrupt
        if figures["ended"] not in _JUDGED_ENDINGS:
            raise TracekitError(f"{run} ended early: {open_run(run).info.error}")
        step = judge_step(level, figures, open_run(run).requests.filter("measured").collect())
        self.say(f"{self.by} {level:g}: {outcome_in_words(step.outcome, step.missed)}")
        return step, figures

    def _wait_until_drained(self) -> None:
        """Until /metrics shows no request. Where there is none, the scraper's few tries make a pause."""
        target = Target(ReplayOptions(**self.options))
        sources = target.metrics_sources(target.profile(target.urls[0]))
        scraper = Scraper(sources, time.monotonic_ns)
        scraper.start()
        deadline = time.monotonic() + _DRAIN_S
        busy: dict[str, float | None] = {}
        try:
            while scraper.is_alive() and (len(busy) < len(sources) or any(busy.values())):
                if time.monotonic() > deadline:
                    self.say(f"The server still has other requests after {_DRAIN_S} s, and they will count against it.")
                    break
                time.sleep(0.02)
                busy = {row["url"]: row.get("waiting") or row.get("running") for row in scraper.rows.copy()}
        finally:
            scraper.finish()

    def _is_past_saving(self, progress: Progress) -> bool:
        if progress.elapsed_ns < self._next_look_ns:
            return False
        self._next_look_ns = progress.elapsed_ns + max(SECOND, progress.elapsed_ns // 5)  # each look reads it all
        run = read_run(progress.folder)
        options, total, schedule_ns = run.info.options, run.info.trace.requests, None
        if options["loop"]:
            total = (
                2 * (progress.done + progress.in_flight) * max((options["duration_ns"] or 0) // progress.elapsed_ns, 1)
            )
        elif run.info.has_schedule and not options["duration_ns"]:
            schedule_ns = run.info.trace.duration_ns / float(options["speed"])
        return has_clearly_failed(run.requests.collect(), self.slos, total, schedule_ns)
