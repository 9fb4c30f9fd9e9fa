"""Takes the luck out of a short prediction.

A request that just misses a step waits for all of it, and that moves every later step. With a few hundred requests,
such chances move a TTFT percentile by 3%. So the simulation is repeated with steps that are a hair longer or shorter,
and the one nearest to their mean stands.
"""

import numpy as np

from tracekit.sim.spec import EngineSpec
from tracekit.sim.twin import Twin
from tracekit.sim.virtual.prediction import Rerun, figures_of
from tracekit.sim.virtual.simulate import Simulation

_MOST_REQUESTS = 600  # with more, the luck evens out
_FACTORS = (0.999, 1.001, 0.998, 1.002, 0.997, 1.003, 0.996, 1.004)


def most_typical(twin: Twin, spec: EngineSpec, first: Simulation, rerun: Rerun) -> Simulation:
    """`first` ran on `spec`. A twin that was written by hand keeps its exact times."""
    if twin.backtest is None or first.stopped_ns is not None or first.requests.height > _MOST_REQUESTS:
        return first
    simulations = [first, *(rerun(spec.scaled(factor)) for factor in _FACTORS)]
    figures = [figures_of(each.requests) for each in simulations]
    names = [name for name in figures[0] if all(each.get(name) for each in figures)]
    logs = np.log([[each[name] for name in names] for each in figures])
    return simulations[int(np.square(logs - logs.mean(axis=0)).sum(axis=1).argmin())]
