"""The workload file of a trace, headed by how a trace made from it compares."""

import math
import textwrap
import tomllib
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TIME_NS
from tracekit.common.units import MS, SECOND
from tracekit.content.describe.stats import scan
from tracekit.trace.read import Trace
from tracekit.wire.apis import BATCH_APIS
from tracekit.workloads.describe.calibrate import calibrated
from tracekit.workloads.describe.figures import LABELS, KeyFigures, key_figures, misses
from tracekit.workloads.describe.groups import measured_workload
from tracekit.workloads.describe.tables import as_time
from tracekit.workloads.describe.text import toml_of
from tracekit.workloads.describe.threads import read_threads
from tracekit.workloads.generator import generate_from
from tracekit.workloads.spec import Workload

# With this many, one seed's figures are within a few percent of another's.
_SETTLED_SESSIONS, _SETTLED_REQUESTS = 1000, 10_000
_MOST_TRIAL_REQUESTS = 60_000  # a larger trace is tried at a lower rate, which changes no other figure
_CLOSE = 0.6  # of the tolerance, which leaves room for other seeds
_FEWEST_TO_SPLIT = 10  # requests
_FEW_SESSIONS = 20
_COMMENT_WIDTH = 100


class _Attempt(NamedTuple):
    worst_miss: float
    text: str
    made: KeyFigures


@dataclass(frozen=True)
class WorkloadDescription:
    """`str` gives the file. `made` are the figures of the trace that it makes, and `wanted` those that it describes."""

    text: str
    wanted: KeyFigures
    made: KeyFigures
    warnings: list[str]

    def __str__(self) -> str:
        return self.text


def describe_workload(trace: Trace) -> WorkloadDescription:
    requests = read_threads(trace)
    is_batch = requests["api"].is_in(BATCH_APIS)
    requests = requests.filter(~is_batch)
    if requests.height < 2:
        raise InputError(
            f"{trace.name} has too few generating requests of a known length to describe. It needs at least two."
        )
    duration_ns = trace.duration_ns if trace.duration_ns >= MS else SECOND  # a batch, whose requests come at once
    wanted, sessions = key_figures(requests, duration_ns), requests["lead"].n_unique()
    laps = max(_SETTLED_SESSIONS / sessions, _SETTLED_REQUESTS / requests.height)
    laps = min(laps, _MOST_TRIAL_REQUESTS / requests.height, MAX_TIME_NS / 2 / duration_ns)

    # The plainer description comes first, and the finer one is tried only if that is not close.
    attempts: list[_Attempt] = []
    for by_opening in [False, True] if requests.height >= _FEWEST_TO_SPLIT else [False]:
        spec = measured_workload(requests, duration_ns, by_opening=by_opening)
        laps = 1 if spec.stages else max(math.floor(laps), 1)
        attempts.append(_attempt(replace(spec, duration=as_time(laps * duration_ns)), wanted, requests.height))
        if attempts[-1].worst_miss <= _CLOSE:
            break
    _, text, made = min(attempts)
    warnings = _warnings(made, wanted, sessions)
    if is_batch.any():
        warnings.append(f"It leaves out the trace's {is_batch.sum():,} embedding and rerank requests.")
    return WorkloadDescription(_heading(made, wanted, laps, warnings) + text, wanted, made, warnings)


def _attempt(spec: Workload, wanted: KeyFigures, requests: int) -> _Attempt:
    thinned = min(_MOST_TRIAL_REQUESTS / requests, 1)
    rate = wanted.requests_per_s * thinned if thinned < 1 else None
    text = toml_of(calibrated(spec, wanted, rate))
    # It is the printed text that is checked, with the seed that `record` uses unless told otherwise.
    trial = Trace(generate_from(msgspec.convert(tomllib.loads(text), Workload), rate=rate)[0])
    made = key_figures(scan(trial)[0], max(trial.duration_ns, 1) * thinned)
    return _Attempt(max(map(abs, misses(made, wanted))), text, made)


def _warnings(made: KeyFigures, wanted: KeyFigures, sessions: int) -> list[str]:
    warnings = []
    if off := [label for label, miss in zip(LABELS, misses(made, wanted), strict=True) if abs(miss) > 1]:
        warnings.append(
            f"This workload does not describe the trace well. It misses by over 10%, or 3 points of hit ratio, in: "
            f"{', '.join(off)}. Replay the trace itself, or a copy without text."
        )
    if math.isnan(wanted.output_p50):
        warnings.append("The trace has no output lengths, so replies have the default length. Set output_tokens.")
    if sessions < _FEW_SESSIONS:
        warnings.append(f"The trace has under {_FEW_SESSIONS} conversations, which may not be typical of more.")
    return warnings


def _heading(made: KeyFigures, wanted: KeyFigures, laps: float, warnings: list[str]) -> str:
    def shown(label: str, value: float) -> str:
        if math.isnan(value):
            return "unknown"
        return f"{value:.1%}" if "ratio" in label else f"{float(f'{value:.3g}'):,g}"

    lines = [
        "The statistics of a trace. To make such traffic:",
        "  tracekit record --workload THIS_FILE --duration 10m --rate 5",
        "",
        f"{'':16}{'the trace':>12}{'this file':>12}",
        *(
            f"{label:16}{shown(label, traced):>12}{shown(label, drawn):>12}"
            for label, traced, drawn in zip(LABELS, wanted, made, strict=True)
        ),
    ]
    if laps > 1:
        lines += [
            "",
            f"The duration is {laps:,} times the trace's, since the figures of a few sessions vary by chance.",
        ]
    lines += [line for warning in warnings for line in ("", *textwrap.wrap(warning, _COMMENT_WIDTH))]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines) + "\n"
