"""The loop, with stand-ins for all that it is handed."""

from unittest.mock import Mock

from tracekit.common.units import MS
from tracekit.replayer.worker.loop import Loop


def test_requests_are_made_ready_while_the_clock_is_still_below_zero():
    times_ns, tended_ns = [-300 * MS], []
    schedule = Mock(next_due_ns=0, skipped=[], finished=lambda now_ns: now_ns >= -50 * MS, due=lambda _: [])
    client = Mock(poll=lambda _: False, tend=lambda now_ns: bool(tended_ns.append(now_ns)))
    client.wait = lambda _: times_ns.append(times_ns[-1] + 50 * MS)
    client.take_started = client.take_over = client.take_ended = list
    source = Mock(stopped=False, has_news=False, step=lambda *_: False, tally=Mock(done=0))
    Loop(schedule, client, lambda: times_ns[-1], source, Mock(step=lambda _: False)).run()
    assert set(range(-300 * MS, 0, 50 * MS)) <= set(tended_ns)
