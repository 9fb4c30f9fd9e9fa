from hypothesis import given
from hypothesis import strategies as st

from tracekit.replayer.http.held import by_read

EVENTS = st.sampled_from([b'data: {"a":"}"}\n\n', b'event: x\ndata: {"a":{}}\n\n', b": ping\n\ndata: {}\n\n"])


@given(st.lists(st.lists(EVENTS, min_size=1, max_size=3), min_size=1))
def test_a_body_is_cut_back_into_the_reads_that_carried_it(reads):
    datas = [b"".join(events) for events in reads]
    assert by_read(b"".join(datas), [len(events) for events in reads]) == datas
