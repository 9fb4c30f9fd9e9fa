"""`replay --twin`: the ordinary schedule against a twin's engines in virtual time, into an ordinary run."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import polars as pl

from tracekit.content.blocks import BlockEncoder
from tracekit.jobs.interrupts import Interrupts
from tracekit.replayer.channel import WorkerCounts
from tracekit.replayer.driver.feed import Feed, Selection
from tracekit.replayer.driver.progress import Progress, Tracker
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import Deadlines, Load, Row
from tracekit.replayer.setup.preflight import Say, check_context
from tracekit.replayer.setup.priming import Priming, plan_priming
from tracekit.replayer.setup.survey import Survey
from tracekit.replayer.worker.mailbox import row_on_lap
from tracekit.run.labels import parse_labels
from tracekit.run.schema import REQUESTS, Ending, EngineInfo, PredictionInfo, RunInfo, TargetInfo, TraceInfo
from tracekit.run.write import NewParent, RunWriter
from tracekit.sim.spec import EngineSpec
from tracekit.sim.twin import Twin, read_twin
from tracekit.sim.virtual.cluster import Scenario, replica_name
from tracekit.sim.virtual.prediction import FIGURE_COLUMNS, judge
from tracekit.sim.virtual.simulate import Simulation, simulate
from tracekit.sim.virtual.tables import write_tables
from tracekit.sim.virtual.typical import most_typical
from tracekit.trace.read import Trace

_KEY = b"twin"  # the blocks never leave this process, and a fixed key makes each prediction the same
_CUT_SHORT = "The simulation did not finish."


class TwinReplay:
    """Made once the options are known to be good. Nothing is written until `run`."""

    def __init__(self, options: ReplayOptions, survey: Survey, load: Load, say: Say) -> None:
        assert options.twin
        self._options, self._name, self._twin = options, Path(options.twin).name, read_twin(options.twin)
        spec = self._twin.engine
        spec = msgspec.structs.replace(spec, cache_tokens=options.cache_tokens or spec.cache_tokens)
        for kind in survey.kinds:
            check_context(options, survey, kind, spec.longest_sequence, say)
        survey = _without_text(survey, options)
        replicas = options.replicas or 1
        priming = plan_priming(survey, replicas) if options.prime else Priming()
        selection = Selection(
            measure_from_ns=options.time_ns("measure_from") or 0,
            live_history=options.live_history,
            loop=options.loop,
            primed_tokens=priming.tokens,
            servers=replicas,
        )
        self._feed = Feed(survey.trace, load, selection, workers=1)
        self._scenario = Scenario(
            spec=spec,
            load=load,
            replicas=replicas,
            router=options.router,
            deadlines=Deadlines(options.time_ns("timeout") or 0, options.time_ns("max_time") or 0),
            lap=self._feed.lap,
            model=self._twin.model,
            live_history=options.live_history,
            primed=tuple(reversed(priming.rows)),  # as a replay sends them: what is needed soonest goes in last
            warm=priming.warm.blocks,
        )

    def run(
        self,
        trace: TraceInfo,
        folder: Path,
        new_parent: NewParent,
        interrupts: Interrupts,
        watch: Callable[[Progress], Ending | None],
    ) -> Ending:
        stored = self._options.described()
        stored["primed_sessions"] = len(self._scenario.primed)
        info = RunInfo(
            options=stored,
            target=_target(self._twin, self._scenario),
            trace=trace,
            labels=parse_labels(self._options.label),
            start_unix_ns=time.time_ns(),
            prediction=PredictionInfo(twin=self._name, trusted=False, reasons=[_CUT_SHORT], ranges={}),
        )
        tracker = Tracker(folder, None if self._options.loop else trace.requests)
        endings: list[Ending] = []

        def stops(tally: WorkerCounts, now_ns: int) -> bool:
            tracker.add(0, tally)
            endings.extend(filter(None, [watch(tracker.at(now_ns))]))
            return bool(endings)

        interrupts.defer_first()
        writer = RunWriter(folder, info, new_parent)
        rows, rows_again = itertools.tee(self._rows())
        first = simulate(self._scenario, rows, stops)

        def rerun(spec: EngineSpec, columns: Sequence[str] = FIGURE_COLUMNS) -> Simulation:
            def stops_too(_: WorkerCounts, now_ns: int) -> bool:
                return first.stopped_ns is not None and now_ns >= first.stopped_ns

            return simulate(replace(self._scenario, spec=spec), copy(rows_again), stops_too, columns)

        simulation = most_typical(self._twin, self._scenario.spec, first, partial(rerun, columns=REQUESTS.names))
        write_tables(simulation, writer)
        if endings != ["interrupted"]:
            info.prediction = judge(self._name, self._twin, self._scenario.spec, simulation, rerun)
        info.ended = endings[0] if endings else "duration" if simulation.left_rows_out else "complete"
        writer.write_last_info(info)
        return info.ended

    def _rows(self) -> Iterator[Row]:
        while True:
            message, lines, _ = self._feed.next_rows(0)
            if message.last:
                return
            for line in lines.splitlines():
                yield row_on_lap(message.lap, line, self._feed.lap)


def _without_text(survey: Survey, options: ReplayOptions) -> Survey:
    if not survey.trace.columns("options").count().collect().item():
        return survey
    encoder = BlockEncoder(_KEY)
    rows = pl.concat(encoder.convert(batch) for batch in survey.trace.batches(generate=False))
    return Survey(Trace(rows, survey.trace.name), options)


def _target(twin: Twin, scenario: Scenario) -> TargetInfo:
    spec = scenario.spec
    return TargetInfo(
        urls=[replica_name(number) for number in range(scenario.replicas)],
        simulated=True,
        server=twin.server,
        context_tokens=spec.context_tokens,
        engine=EngineInfo(
            kv_tokens=spec.cache_tokens,
            block_tokens=spec.block_tokens,
            max_running=spec.batch_size,
            step_tokens=spec.step_tokens,
        ),
    )
