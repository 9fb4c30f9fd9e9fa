"""The scheduler in virtual time."""

import heapq
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tracekit.common.units import SECOND
from tracekit.replayer.plan import Load, Row
from tracekit.replayer.worker.schedule import NEVER, Schedule


def play(rows, load, service=lambda row: 10, fails=()):
    """Returns the tasks that were sent, and those that were skipped. The first token comes halfway."""
    schedule, unread, events, sent, now = Schedule(load), list(reversed(rows)), [], {}, 0
    while True:
        while unread and schedule.wants_rows(now):
            schedule.add(unread.pop())
        schedule.all_added = not unread
        for task in schedule.due(now):
            assert task.row.id not in sent
            assert task.due_ns <= task.released_ns == now
            sent[task.row.id] = task
            heapq.heappush(events, (now + service(task.row) // 2, 0, task.row.id))
            heapq.heappush(events, (now + service(task.row), 1, task.row.id))
        if schedule.finished(now):
            return sent, {task.row.id: task for task, _ in schedule.skipped}
        tick = now + SECOND if unread or load.duration_ns else NEVER
        now = max(now, min(schedule.next_due_ns, events[0][0] if events else NEVER, tick))
        assert now < NEVER, "the run hangs"
        while events and events[0][0] <= now:
            _, is_end, id_ = heapq.heappop(events)
            schedule.ended(sent[id_], now, failed=id_ in fails) if is_end else schedule.prefilled(sent[id_], now)


def family(*rows):
    return [
        Row(id_, arrival, parents=parents, think_ns=think, family_size=len(rows))
        for id_, (arrival, parents, think) in enumerate(rows)
    ]


def dues(rows, **load):
    return [task.due_ns for _, task in sorted(play(rows, Load(**load))[0].items())]


def test_closed_mode_waits_for_the_last_parent_and_then_thinks():
    rows = family((0, (), None), (1, (0,), 40), (1, (0,), 0), (2, (1, 2), 100), (1000, (3,), None), (3, (4,), None))
    assert dues(rows, speed=2) == [0, 30, 10, 90, 500, 510]
    assert dues(rows, speed=2, closed=False) == [0, 0, 0, 1, 500, 2]
    assert dues(rows, speed=math.inf) == [0, 10, 10, 20, 30, 40]


def test_a_row_that_is_not_replayed_holds_up_nothing():
    rows = family((0, (), None), (1, (0,), 5), (2, (1,), 7))
    rows[1].status = "retried"
    assert dues(rows) == [0, 22]


def test_a_request_still_at_the_gate_when_the_duration_ends_is_skipped():
    rows = [Row(id_, family=id_) for id_ in range(4)] + [Row(4, 11, family=4, earliest_ns=11)]
    sent, skipped = play(rows, Load(prefill_concurrency=1, duration_ns=8))
    assert ({id_: task.released_ns for id_, task in sent.items()}, set(skipped)) == ({0: 0, 1: 5}, {2, 3})


@st.composite
def traces(draw):
    rows, times = [], st.integers(0, 3).map(lambda steps: steps * 1_700_000_000)
    for number, start in enumerate(sorted(draw(st.lists(times, min_size=1, max_size=5)))):
        ids = range(len(rows), len(rows) + draw(st.integers(1, 5)))
        rank = draw(st.permutations(ids))  # a parent may stand later in the file than its child
        for id_, arrival in zip(ids, sorted([0, *(draw(times) for _ in ids[1:])]), strict=True):
            earlier = rank[: rank.index(id_)]
            parents = tuple(draw(st.lists(st.sampled_from(earlier), max_size=3))) if earlier else ()
            think = draw(st.none() | times)
            rows.append(
                Row(
                    id_,
                    start + arrival,
                    parents=parents,
                    think_ns=think,
                    family=number,
                    family_size=len(ids),
                    earliest_ns=start,
                )
            )
    return rows


LIMITS = st.none() | st.integers(1, 3)
LOADS = st.builds(
    Load,
    closed=st.booleans(),
    speed=st.sampled_from([0.5, 1, 4, math.inf]),
    concurrency=LIMITS,
    prefill_concurrency=LIMITS,
    duration_ns=st.none() | st.integers(1, 9 * SECOND),
    skip_after_failure=st.booleans(),
)


def most_at_once(spans):
    return max((sum(start <= at < end for start, end in spans) for at, _ in spans), default=0)


@settings(max_examples=400)
@given(traces(), LOADS, st.sets(st.integers(0, 25)))
def test_never_early_never_before_a_parent_and_each_ends_once(rows, load, fails):
    def service(row):
        return (row.id * 7 % 5 + 1) * 400_000_000

    if not load.closed and not load.concurrency:
        rows.sort(key=lambda row: row.arrival_ns)
    sent, skipped = play(rows, load, service, fails)
    assert not sent.keys() & skipped.keys()
    if load.duration_ns is None:
        assert sent.keys() | skipped.keys() == {row.id for row in rows}
        doomed = fails | skipped.keys() if load.closed and load.skip_after_failure else set()
        assert skipped.keys() == {row.id for row in rows if doomed & set(row.parents)}
    for task in sent.values():
        row = task.row
        assert task.released_ns < (load.duration_ns or NEVER)
        assert load.prefill_concurrency or task.released_ns == task.due_ns
        after = max(sent[parent].end_ns for parent in row.parents) if load.closed and row.parents else None
        if after is not None and row.think_ns is not None:
            assert task.due_ns == after + round(row.think_ns / load.speed)
        elif not load.concurrency:
            assert task.due_ns == max(after or 0, round(row.arrival_ns / load.speed))
        assert task.due_ns >= (after or 0)
    prefills = [(task.released_ns, task.released_ns + service(task.row) // 2) for task in sent.values()]
    assert most_at_once(prefills) <= (load.prefill_concurrency or NEVER)
    families = [[task for task in sent.values() if task.row.family == number] for number in range(5)]
    spans = [(min(task.due_ns for task in tasks), max(task.end_ns for task in tasks)) for tasks in families if tasks]
    assert most_at_once(spans) <= (load.concurrency or NEVER)
