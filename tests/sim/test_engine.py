import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracekit.common.errors import InputError
from tracekit.sim.engine import Engine, Hardware, Job

MS = 10**6


def engine(**knobs):
    """A step costs 10 ms, and 0.1 ms for each prompt token."""
    return Engine(Hardware(**{"decode_speed": 100, "prefill_speed": 10_000, **knobs}))


def job(name, prompt, output):
    return Job(prompt, output, [hash((name, block)) for block in range((prompt + output) // 16)])


def token_times(engine, *jobs):
    times, now = {job: [] for job in jobs}, 0
    for added in jobs:
        engine.add(added)
    while engine.busy:
        step_ns, decoded = engine.step()
        now += step_ns
        for done in decoded:
            times[done].append(now / MS)
    return list(times.values())


def test_a_lone_request_pays_for_its_prompt_and_then_a_step_a_token():
    assert token_times(engine(), job("a", 200, 3)) == [[30, 40, 50]]


def test_a_batch_of_129_takes_twice_as_long_a_step():
    first, *_ = token_times(engine(), *(job(name, 1, 2) for name in range(129)))
    assert first[1] - first[0] == pytest.approx(20)


def test_a_long_prompt_is_prefilled_in_chunks_between_the_tokens_of_others():
    short, long = token_times(engine(prefill_chunk=100), job("a", 10, 4), job("b", 290, 1))
    step = 10 * 129 / 128 + 10
    assert short == pytest.approx([step, 2 * step, 3 * step, 3 * step + 10])
    assert long == pytest.approx([3 * step])


def test_requests_past_the_batch_size_queue_in_order():
    assert token_times(engine(batch_size=1), job("a", 10, 2), job("b", 10, 1)) == [[11, 21], [32]]


def test_a_request_waits_for_room_in_the_cache():
    assert token_times(engine(cache_tokens=160), job("a", 100, 1), job("b", 100, 1)) == [[20], [40]]


def test_the_next_turn_finds_the_prompt_and_the_reply_and_pays_for_the_rest():
    server, second = engine(), job("a", 200, 1)
    token_times(server, job("a", 100, 60))
    assert token_times(server, second) == [[14]]
    assert second.cached_tokens == 160


def test_a_repeated_prompt_still_computes_its_last_block():
    server, again = engine(), job("a", 64, 1)
    token_times(server, job("a", 64, 1), again)
    assert again.cached_tokens == 48


def test_eviction_takes_the_tail_of_the_least_recently_used():
    server = engine(cache_tokens=160, batch_size=1)
    jobs = [job(name, 63, 1) for name in "abacb"]
    token_times(server, *jobs)
    assert [each.cached_tokens for each in jobs] == [0, 0, 48, 0, 32]


def test_an_aborted_request_leaves_only_what_it_computed():
    server, first, again = engine(prefill_chunk=32), job("a", 100, 1), job("a", 100, 1)
    server.add(first)
    server.step()
    server.abort(first)
    token_times(server, again)
    assert again.cached_tokens == 32


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 200), st.integers(1, 40), st.booleans()), max_size=30))
def test_every_request_ends_and_the_cache_is_never_overfull(asked):
    server, jobs = engine(cache_tokens=256, prefill_chunk=50, batch_size=4), []
    for name, prompt, output, aborted in asked:
        jobs.append(job(name, prompt, output))
        server.add(jobs[-1])
        server.step()
        assert 0 <= server.cache.in_use <= 16
        if aborted:
            server.abort(jobs.pop(len(jobs) // 2))
    while server.busy:
        server.step()
    assert all(each.generated == each.output_tokens and each.cached_tokens < each.prompt_tokens for each in jobs)
    assert server.cache.in_use == 0


@pytest.mark.parametrize("knob", [{"batch_size": 0}, {"batch_size": 1.5}, {"decode_speed": float("nan")}])
def test_an_odd_knob_is_named(knob):
    with pytest.raises(InputError, match=next(iter(knob)).replace("_", "-")):
        Hardware(**knob)
