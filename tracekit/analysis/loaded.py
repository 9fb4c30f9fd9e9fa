"""What `load_run` returns: runs as lazy polars frames."""

from functools import cached_property
from typing import Any, ClassVar

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.steps.find import steps_frame
from tracekit.run.read import Run


class LoadedRun(Run):
    """`requests`, `chunks` and `server` are lazy frames, and `metrics` has the expressions that reports use."""

    metrics: ClassVar = metrics

    @cached_property
    def steps(self) -> pl.LazyFrame:
        """The engine's steps, which are worked out from the chunks at first use."""
        return steps_frame(self)


class LoadedRuns:
    """Many runs' frames, one after another, with a `run` column. `runs` has each one's start and labels to join."""

    metrics: ClassVar = metrics

    def __init__(self, each: list[LoadedRun]) -> None:
        self.each = each

    @cached_property
    def runs(self) -> pl.DataFrame:
        infos = [run.info for run in self.each]
        started = pl.Series([info.start_unix_ns or None for info in infos], dtype=pl.Int64)
        columns: dict[str, Any] = {
            "run": [str(run.path) for run in self.each],
            "started": started.cast(pl.Datetime("ns", "UTC")),
        }
        for key in dict.fromkeys(key for info in infos for key in info.labels):
            columns[f"label_{key}" if key in columns else key] = [info.labels.get(key) for info in infos]
        return pl.DataFrame(columns)

    @property
    def requests(self) -> pl.LazyFrame:
        return self._together("requests")

    @property
    def chunks(self) -> pl.LazyFrame:
        return self._together("chunks")

    @property
    def server(self) -> pl.LazyFrame:
        return self._together("server")

    @property
    def steps(self) -> pl.LazyFrame:
        return self._together("steps")

    def _together(self, table: str) -> pl.LazyFrame:
        frames: list[pl.LazyFrame] = [
            getattr(run, table).select(pl.lit(str(run.path)).alias("run"), pl.all()) for run in self.each
        ]
        return pl.concat(frames)
