from hypothesis import given
from hypothesis import strategies as st

from tracekit.common.jsonio import dumps
from tracekit.content.messages import MESSAGE_TOKENS
from tracekit.content.pieces import TOKEN_WEIGHT, common_length, message_pieces


def pieces(text, offset=0):
    return message_pieces("chat", "user", dumps({"role": "user", "content": text}).decode(), offset)


@given(st.integers(1, 12_000), st.integers(0, 12_000))
def test_each_byte_is_weighed_once_in_a_piece_of_at_most_256(size, offset):
    first, *later = pieces("!" * size, offset).weights
    weights = [first - MESSAGE_TOKENS * TOKEN_WEIGHT, *later]
    assert sum(weights) == 10 * size
    assert 0 < min(weights) <= max(weights) <= 2560


@given(st.integers(1, 12_000))
def test_two_texts_share_all_but_the_last_piece_of_their_common_start(size):
    start, one, other = (pieces("ab" * size + end).hashes for end in ("", "x" * 300, "y" * 300))
    assert len(start) - 1 <= common_length(one, other) <= len(start)
