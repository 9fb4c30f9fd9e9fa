from collections import OrderedDict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracekit.content.describe.lru import LruCurve, PromptTree


def simulated_hits(prompts, counted, size):
    """A cache of single tokens, of which a prompt's first is its most recently used."""
    cache, hits = OrderedDict(), 0
    for prompt, counts in zip(prompts, counted, strict=True):
        hits += counts * sum(token in cache for token in prompt)
        for token in reversed(prompt):
            cache[token] = None
            cache.move_to_end(token)
        while len(cache) > size:
            cache.popitem(last=False)
    return hits


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 12), st.integers(0, 5), st.booleans()), min_size=1))
def test_the_curve_is_that_of_a_simulated_cache_of_each_size(draws):
    prompts, known, sources = [], [], []
    for number, (pick, most, new, _) in enumerate(draws):
        sources.append(pick % (number + 1) - 1)
        prefix = prompts[sources[-1]][:most] if sources[-1] >= 0 else []
        known.append(len(prefix))
        prompts.append(prefix + [(number, n) for n in range(new)])
    counted = np.array([draw[3] for draw in draws])
    curve = LruCurve(PromptTree(*map(np.array, (list(map(len, prompts)), known, sources))), counted)
    assert curve.hit_tokens(range(40)).tolist() == [simulated_hits(prompts, counted, size) for size in range(40)]


def test_two_alternating_prompts_need_room_for_both():
    curve = LruCurve(PromptTree(*np.array([[100] * 4, [0, 0, 100, 100], [-1, -1, 0, 1]])), np.ones(4, bool))
    assert curve.hit_tokens([100, 150, 200, 999]).tolist() == [0, 100, 200, 200]
    assert (curve.size_for(0.5), curve.size_for(1)) == (150, 200)
