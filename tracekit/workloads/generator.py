"""Makes a trace from a workload: how many sessions each group needs for its rate, and when they start."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from tracekit.common.errors import InputError
from tracekit.common.jsonio import storable
from tracekit.common.limits import MAX_REQUESTS
from tracekit.common.outputs import StrPath
from tracekit.common.units import SECOND, Time, parse_time
from tracekit.content.arrivals import CONSTANT, POISSON, Ramp, arrivals
from tracekit.content.reshape.merging import interleave
from tracekit.trace.ids import key_of
from tracekit.workloads.distributions import counts
from tracekit.workloads.load import load_workload
from tracekit.workloads.rows import rows_of
from tracekit.workloads.sessions import IS_FIRST, PROMPT, Sessions, check_size, draw_sessions, requests_in
from tracekit.workloads.spec import Group, Workload

_PILOT_REQUESTS = 100_000  # enough to know a session's mean size to about 1%
_MOST_DRAWS = 16


class _Plan(NamedTuple):
    group: Group
    key: int
    stages: list[Ramp]  # in sessions a second
    session_size: float  # its mean number of requests
    session_ns: int  # hardly any session lasts longer

    @property
    def sessions(self) -> float:
        return sum(stage.expected for stage in self.stages)

    def stretched(self, time: float, rate: float) -> "_Plan":
        stages = [Ramp(length * time, first * rate, last * rate) for length, first, last in self.stages]
        return self._replace(stages=stages)


def generate(
    workload: StrPath = "chat",
    *,
    sessions: int | None = None,
    seed: int = 0,
    rate: float | None = None,
    duration: Time | None = None,
    turns: str | int | None = None,
    input_tokens: str | int | None = None,
    output_tokens: str | int | None = None,
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The rows and the origin of a trace. `workload` is a preset or a TOML file, which the other options override."""
    if rate is not None and not 1e-9 <= rate <= 1e9:
        raise InputError(f"--rate: {rate} is out of range. Give the requests a second, above 0 and up to 1e9.")
    if sessions is not None and not 1 <= sessions <= MAX_REQUESTS:
        raise InputError(f"--sessions: {sessions} is out of range. Give a count from 1 to {MAX_REQUESTS:,}.")
    if duration is not None:
        parse_time(duration, "--duration")
    lengths = {"turns": turns, "input_tokens": input_tokens, "output_tokens": output_tokens}
    lengths = {name: given for name, given in lengths.items() if given is not None}
    for name, given in lengths.items():
        counts(str(given), f"--{name.replace('_', '-')}")
    spec = load_workload(workload)
    spec = replace(spec, groups=[replace(group, **lengths) for group in spec.groups])
    if sessions or duration is not None:
        spec = replace(spec, sessions=sessions, duration=duration)
    try:
        rows, settings = generate_from(spec, rate=rate, seed=seed)
    except InputError as error:
        raise InputError(f"{workload}: {error}") from None
    return rows, {"command": "record", "workload": storable(Path(workload).name), **settings}


def generate_from(spec: Workload, *, rate: float | None = None, seed: int = 0) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The rows, and all that decided them."""
    settings = {"seed": str(seed) if abs(seed) >> 63 else seed, "rate": rate, "spec": msgspec.to_builtins(spec)}
    return _generate(spec, rate, key_of(msgspec.json.encode(settings))), settings


def _generate(spec: Workload, rate: float | None, key: int) -> pl.DataFrame:
    length_ns, plans = _plans(spec, rate, key)
    total = sum(plan.sessions for plan in plans)
    if not spec.sessions:
        check_size(sum(plan.sessions * plan.session_size for plan in plans))
        drawn = [_under_way(spec, plan, length_ns) for plan in plans]
    else:
        wanted = spec.sessions
        if spec.duration is None:
            plans = [plan.stretched(wanted / total, 1) for plan in plans]
        elif rate:  # with all three given, whichever of sessions and duration comes first ends the trace
            wanted = min(wanted, max(round(total), 1))
            plans = [plan.stretched(min(wanted / total, 1), 1) for plan in plans]
        edges = np.cumsum([0, *(plan.sessions for plan in plans)])
        shares = np.diff(np.rint(edges / edges[-1] * wanted)).astype(int)
        check_size(sum(shares * [plan.session_size for plan in plans]))
        drawn = [_started(spec, plan, share) for plan, share in zip(plans, shares, strict=True)]
    rows = interleave([rows_of(plan.group, sessions, plan.key) for plan, sessions in zip(plans, drawn, strict=True)])
    if rows.is_empty():
        raise InputError("no request falls within the duration at that rate. Raise --rate or --duration.")
    if spec.stages or any(group.stages for group in spec.groups):
        return rows
    return rows.drop("interarrival_ns").with_columns(pl.col("arrival_ns") - pl.first("arrival_ns"))


def _plans(spec: Workload, rate: float | None, key: int) -> tuple[float, list[_Plan]]:
    length_ns, profiles = _profiles(spec, rate)
    return length_ns, [
        _plan(spec, group, stages, key_of(f"{key} {group.name}"))
        for group, stages in zip(spec.groups, profiles, strict=True)
    ]


def _profiles(spec: Workload, rate: float | None) -> tuple[float, list[list[Ramp]]]:
    """The trace's length, and each group's requests a second over it. `rate` sets the mean of their sum."""

    def written(table: Workload | Group) -> list[Ramp]:
        return [
            Ramp(parse_time(stage.duration, ""), stage.rate, stage.rate if stage.ramp_to is None else stage.ramp_to)
            for stage in table.stages
        ]

    staged_ns = max(
        sum(stage.duration_ns for stage in stages) for stages in [written(spec), *map(written, spec.groups)]
    )
    if not (staged_ns or spec.sessions or spec.duration is not None):
        raise InputError("the workload has no end. Give --duration or --sessions, or put one of them in the file.")
    length_ns = (staged_ns or SECOND) if spec.duration is None else parse_time(spec.duration, "duration")
    sharing = [group for group in spec.groups if group.rate is None and not group.stages]
    profiles = []
    for group in spec.groups:
        table = spec if group in sharing else group
        share = (group.share or 1) / sum(other.share or 1 for other in sharing) if group in sharing else 1
        stages = written(table) or [Ramp(staged_ns or length_ns, table.rate or 0, table.rate or 0)]
        profiles.append(np.array(stages) * [length_ns / (staged_ns or length_ns), share, share])
    requests = sum(Ramp(*stage).expected for stages in profiles for stage in stages)
    if requests < 1e-30:
        raise InputError("every rate is 0. Raise one.")
    factor = rate * length_ns / SECOND / requests if rate else 1
    return length_ns, [[Ramp(*stage * [1, factor, factor]) for stage in stages] for stages in profiles]


def _plan(spec: Workload, group: Group, stages: list[Ramp], key: int) -> _Plan:
    """Rates are in requests, but it is sessions that start. A trial tells how many requests a session has."""
    rng = np.random.default_rng([key % 2**63, 0])
    size = draw_sessions(group, spec.service, 8, rng, key).steps.height / 8
    count = int(np.clip(_PILOT_REQUESTS / size, 8, 10_000))
    steps = draw_sessions(group, spec.service, count, rng, key).steps
    session_ns = int(np.quantile(steps.group_by("session").agg(pl.max("offset_ns"))["offset_ns"], 0.995))
    requests = requests_in(group, steps)
    return _Plan(group, key, stages, requests / count, session_ns).stretched(1, count / requests)


def _under_way(spec: Workload, plan: _Plan, length_ns: float) -> Sessions:
    """A slice of traffic that began earlier, so that the rate holds from the first second to the last."""
    wanted, plan = plan.sessions * plan.session_size, _begun_earlier(plan)
    check_size(work := plan.sessions * plan.session_size)
    slices = []
    # A few sessions can hold far more or fewer requests than the rate asks for, so a small trace is drawn again.
    for attempt in range(int(np.clip(_PILOT_REQUESTS / (work + 1), 1, _MOST_DRAWS))):
        slices.append(_slice(spec, plan, length_ns, attempt))
        if abs(requests_in(plan.group, slices[-1].steps) - wanted) <= max(0.02 * wanted, 1):
            break
    return min(slices, key=lambda drawn: abs(requests_in(plan.group, drawn.steps) - wanted))


def _begun_earlier(plan: _Plan) -> _Plan:
    rate = plan.stages[0].rate
    return plan._replace(stages=[Ramp(plan.session_ns, rate, rate), *plan.stages]) if plan.session_ns else plan


def _slice(spec: Workload, plan: _Plan, length_ns: float, attempt: int) -> Sessions:
    steps, prefixes = _started(spec, plan, round(plan.sessions), attempt)
    steps = steps.with_columns(pl.col("arrival_ns") - plan.session_ns)
    if spec.keep_history:
        steps = steps.with_columns(opening=PROMPT, reply_before=pl.when(~IS_FIRST).then(pl.col("kept").shift()))
    # Otherwise a session that is under way at 0 has only its remaining turns, and no history that a cache would lack.
    steps = steps.filter(pl.col("arrival_ns").is_between(0, round(length_ns), closed="left"))
    steps = steps.filter(pl.col("caller").is_null() | pl.col("caller").is_in(steps["id"].implode()))
    if spec.keep_history:
        steps = steps.with_columns(pl.first("opening").over("thread"))
    return Sessions(steps, prefixes)


def trial_drawer(spec: Workload, rate: float | None) -> Callable[[Sequence[Group]], list[Sessions]]:
    """Draws the workload with other lengths in its groups. The luck is the same each time, so only they differ."""
    length_ns, plans = _plans(spec, rate, key=0)

    def draw(groups: Sequence[Group]) -> list[Sessions]:
        changed = (plan._replace(group=group) for plan, group in zip(plans, groups, strict=True))
        return [_slice(spec, _begun_earlier(plan), length_ns, attempt=0) for plan in changed]

    return draw


def _started(spec: Workload, plan: _Plan, count: int, attempt: int = 0) -> Sessions:
    group, rng = plan.group, np.random.default_rng([plan.key % 2**63, 1 + attempt])
    steps, prefixes = draw_sessions(group, spec.service, count, rng, plan.key)
    burstiness = group.burstiness or (CONSTANT if group.arrivals == "constant" else POISSON)
    starts = arrivals(rng, count, plan.stages, burstiness)[steps["session"].to_numpy()]
    return Sessions(steps.with_columns(arrival_ns=pl.col("offset_ns") + starts), prefixes)
