"""Reads many runs into rows. A run that cannot be read is named, and costs the others nothing."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl

from tracekit.analysis.history.figures import HistoryFigures, RunRow, UnreadRun
from tracekit.analysis.history.row import run_row
from tracekit.analysis.history.view import notes_on_history
from tracekit.analysis.metric_table import Gpus
from tracekit.analysis.report.figures import TimeSlice
from tracekit.analysis.runs import read_run
from tracekit.analysis.slo import Slo
from tracekit.common.errors import InputError
from tracekit.run.read import Run

_JUDGED_RUNS = 30  # of many, the latest. Their verdicts take twice as long as all the rest of a row
_MOST_THREADS = 4  # each holds one run's requests, and beyond this they only wait for the interpreter


def read_history(
    folders: Sequence[Path],
    requests_of: Callable[[Run], pl.DataFrame],
    slos: list[Slo],
    hardware: Gpus,
    time_slice: TimeSlice | None,
    by: str | None,
) -> HistoryFigures:
    unread: list[UnreadRun] = []
    runs = []
    for folder in folders:
        try:
            runs.append(read_run(folder))
        except InputError as error:
            unread.append({"run": str(folder), "error": str(error)})
    runs.sort(key=lambda run: run.info.start_unix_ns)
    if runs and by is not None and not any(by in run.info.labels for run in runs):
        raise InputError(
            f"--by: for many runs it names a label, and none has {by!r}. replay --label {by}=VALUE sets one."
        )

    def row_of(run: Run, age: int) -> RunRow | None:
        try:
            return run_row(run, requests_of(run), slos, hardware, time_slice, judged=age <= _JUDGED_RUNS)
        except (InputError, pl.exceptions.PolarsError) as error:
            reason = str(error).partition("\n")[0]
            unread.append({"run": str(run.path), "error": f"{run.path}: {reason}"})
            return None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        rows = [row for row in threads.map(row_of, runs, range(len(runs), 0, -1)) if row]
    unread.sort(key=lambda run: run["run"])
    if not rows:
        raise InputError(unread[0]["error"])
    return {"runs": rows, "unread": unread, "by": by, "notes": notes_on_history(rows)}
