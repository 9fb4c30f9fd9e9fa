import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tracekit.common.errors import InputError
from tracekit.content.prefix import CachedPrefix
from tracekit.sim.engine import Engine, Job
from tracekit.sim.spec import Hardware

MS = 10**6


def engine(**knobs):
    """A step costs 10 ms, and 0.1 ms for each prompt token."""
    return Engine(Hardware(**{"decode_speed": 100, "prefill_speed": 10_000, **knobs}).spec())


def job(name, prompt, output):
    ends = range(16, prompt + output + 1, 16)
    return Job(prompt, output, CachedPrefix([hash((name, end)) for end in ends], ends))


def step(engine):
    return engine.begin(most=1).duration_ns(1), engine.finish_step()


def token_times(engine, *jobs):
    times, now = {job: [] for job in jobs}, 0
    for added in jobs:
        engine.add(added)
    while engine.busy:
        step_ns, decoded = step(engine)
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
    both = 10 * 129 / 128 + 10
    assert short == pytest.approx([both, 2 * both, 3 * both, 3 * both + 10])
    assert long == pytest.approx([3 * both])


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
    server = engine(cache_tokens=168, batch_size=1)
    jobs = [job(name, 63, 1) for name in "abacb"]
    token_times(server, *jobs)
    assert [each.cached_tokens for each in jobs] == [0, 0, 48, 0, 32]


def test_an_aborted_request_leaves_only_what_it_computed():
    server, first, again = engine(prefill_chunk=32), job("a", 100, 1), job("a", 100, 1)
    server.add(first)
    step(server)
    server.abort(first)
    token_times(server, again)
    assert again.cached_tokens == 32


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 200), st.integers(1, 40), st.booleans()), max_size=30))
def test_every_request_ends_and_the_cache_is_never_overfull(asked):
    server, jobs = engine(cache_tokens=256, prefill_chunk=50, batch_size=4), []
    for name, prompt, output, aborted in asked:
        jobs.append(job(name, prompt, output))
        server.add(jobs[-1])
        step(server)
        assert 0 <= server.tokens_in_use <= 256 + len(server.running)
        if aborted:
            server.abort(jobs.pop(len(jobs) // 2))
    while server.busy:
        step(server)
    assert all(each.generated == each.output_tokens and each.cached_tokens < each.prompt_tokens for each in jobs)
    assert server.tokens_in_use == 0


def test_a_step_costs_more_as_the_context_grows():
    assert token_times(engine(context_speed=1e5), job("a", 1000, 3)) == [pytest.approx([110, 130.01, 150.03])]


def test_prefill_first_pauses_the_streams_that_run():
    server, first = engine(prefill_first=True, prefill_chunk=100), job("a", 10, 3)
    server.add(first)
    step(server)
    second = job("b", 200, 1)
    server.add(second)
    assert [step(server) for _ in range(3)] == [(20 * MS, []), (20 * MS, [second]), (10 * MS, [first])]


def test_prefill_first_admits_only_what_has_room_for_its_whole_reply():
    server = engine(cache_tokens=160, prefill_first=True)
    first, second = token_times(server, job("a", 32, 60), job("b", 32, 60))
    assert (server.preemptions, second[0] > first[-1]) == (0, True)


def test_prefill_first_keeps_room_for_only_the_next_4096_tokens_of_a_long_reply():
    server = engine(cache_tokens=8400, prefill_first=True)
    for name in "abc":
        server.add(job(name, 32, 8000))
    step(server)
    assert (len(server.running), len(server.waiting)) == (2, 1)


def test_the_latest_request_is_preempted_when_replies_fill_the_cache_and_goes_on_afterwards():
    server = engine(cache_tokens=160)
    first, second = token_times(server, job("a", 32, 100), job("b", 32, 100))
    assert server.preemptions == 1
    assert len(first) == len(second) == 100
    # Each has 32 + 40 tokens and half a block to spare when the 160 are full.
    assert second[39] == first[39]
    assert second[40] > first[-1]


def test_a_request_joins_as_many_steps_late_as_the_engine_plans_ahead():
    for lag in (0, 1, 2):
        server = Engine(replace(Hardware(decode_speed=100).spec(), admit_lag_steps=lag))
        server.add(job("a", 10, 100))
        step(server)
        steps = server.begin()
        server.add(job("b", 10, 1), elapsed_ns=25 * MS)
        assert steps.count == 3 + lag


ASKED = st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 150), st.integers(1, 100)), min_size=1, max_size=12)


@given(ASKED, st.booleans())
def test_many_steps_at_once_end_each_request_when_single_steps_do(asked, prefill_first):
    def ends(most):
        server = engine(cache_tokens=400, prefill_chunk=64, context_speed=1e5, prefill_first=prefill_first)
        jobs, now, ended = [job(*each) for each in asked], 0, {}
        for added in jobs:
            server.add(added)
        while server.busy:
            steps = server.begin(most)
            now += steps.duration_ns(steps.count)
            ended |= dict.fromkeys(server.finish()[1], now)
        return [ended[each] for each in jobs] + [each.cached_tokens * MS for each in jobs]

    assert ends(1000) == pytest.approx(ends(1), abs=2000)


@pytest.mark.parametrize("knob", [{"batch_size": 0}, {"batch_size": 1.5}, {"decode_speed": float("nan")}])
def test_an_odd_knob_is_named(knob):
    with pytest.raises(InputError, match=next(iter(knob)).replace("_", "-")):
        Hardware(**knob)
