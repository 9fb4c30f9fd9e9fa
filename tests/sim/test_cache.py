from hypothesis import given
from hypothesis import strategies as st

from tracekit.content.prefix import CachedPrefix
from tracekit.sim.cache import PrefixCache


def prefix_of(letters):
    """A token for each letter."""
    return CachedPrefix([hash(letters[: at + 1]) for at in range(len(letters))], range(1, len(letters) + 1))


@given(st.lists(st.text("ab", min_size=1, max_size=8), max_size=40), st.integers(0, 30))
def test_runs_of_tokens_hit_as_a_cache_of_single_tokens_does(prompts, room):
    cache, by_token = PrefixCache(1), []  # the least recently used first
    for letters in prompts:
        prefix, beginnings = prefix_of(letters), [letters[:end] for end in range(len(letters), 0, -1)]
        assert cache.find(prefix, len(letters)) == (sum(each in by_token for each in beginnings), 0)
        cache.release(cache.hold(cache.root, prefix, len(letters)), len(letters))
        cache.evict(room)
        by_token = [each for each in by_token if each not in beginnings] + beginnings
        by_token = by_token[max(len(by_token) - room, 0) :]
        assert (cache.idle_tokens, cache.held_tokens) == (len(by_token), 0)


def test_what_two_requests_share_is_held_once_and_outlives_the_first():
    cache = PrefixCache(1)
    first, _ = (cache.hold(cache.root, prefix_of(letters), 5) for letters in ("aaaab", "aaabb"))
    assert cache.held_tokens == 7
    cache.release(first, 5)
    cache.evict(0)
    assert cache.find(prefix_of("aaaab"), 5) == (3, 3)


def test_a_block_in_which_two_prompts_part_is_stored_for_each():
    cache = PrefixCache(4)
    for letters in ("aaaaaaab", "aaaaaaac"):
        cache.hold(cache.root, prefix_of(letters), 8)
    assert cache.held_tokens == 12
    assert cache.find(prefix_of("aaaaaaad"), 8) == (4, 4)


def test_a_long_conversation_stays_one_run():
    cache = PrefixCache(1)
    for turns in range(1, 50):
        cache.release(cache.hold(cache.root, prefix_of("a" * turns), turns), turns)
    [run] = cache.root.children.values()
    assert (run.start, run.end, run.children) == (0, 49, {})
