import numpy as np
import polars as pl
import pytest

from tracekit.replayer.driver.order import earliest_ns, in_order
from tracekit.replayer.plan import Load
from tracekit.trace.read import Trace


def lengths(**columns):
    return Trace(pl.DataFrame(columns | {"input_tokens": 10, "output_tokens": 1}))


def test_a_turn_is_needed_when_its_think_times_have_passed_and_never_after_a_later_turn():
    trace = lengths(
        arrival_ns=[0, 5, 100, 200, 300, 400, 500],
        parents=[[], [], [0], [2], [1], [3], [2]],
        think_ns=[None, None, 10, 20, None, 7, 11],
    )
    assert earliest_ns(trace, Load()).tolist() == [0, 5, 10, 21, 300, 21, 21]
    assert earliest_ns(trace, Load(concurrency=1)).tolist() == [0, 5, 0, 0, 5, 0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_rows_come_in_any_order_that_is_asked_for(seed):
    trace, random = lengths(arrival_ns=range(40)), np.random.default_rng(seed)
    trace.batch_rows = 6
    order = np.argsort(np.arange(40) - random.choice([0, 3, 40], 40))
    given = list(in_order(trace, order, 7))
    assert np.concatenate([positions for positions, _ in given]).tolist() == order.tolist()
    assert all(rows["id"].to_list() == sorted(positions) for positions, rows in given)


def test_the_last_turn_of_a_long_session_is_read_without_the_rows_before_it():
    trace, read = lengths(arrival_ns=range(100)), []
    trace.batch_rows, rows = 10, trace.rows
    trace.rows = lambda start, stop: read.append((start, stop)) or rows(start, stop)
    next(in_order(trace, np.r_[0, 99, 1:99], 5))
    assert read == [(0, 10), (99, 100)]
