import re

from hypothesis import given
from hypothesis import strategies as st

from tracekit.link.words import NewWords, as_words, marks_of, passage_of

WORDS = st.lists(st.sampled_from(["a", "river", "naïve", "x_1", "42", "河"]), max_size=12)


@given(WORDS, WORDS.filter(lambda words: len(words) >= 5), WORDS)
def test_a_passage_is_found_wherever_it_stands_and_however_it_is_wrapped(before, quoted, after):
    words = as_words(" ".join(quoted))
    new = NewWords([" ".join(before), '{"task": "' + ",\\n".join(quoted) + '"}', " ".join(after)])
    assert len(before) + 1 in new.places(marks_of(words))
    assert new.hold_at(len(before) + 1, passage_of(words))
    assert new.hold(passage_of(words))


def test_a_table_of_zeros_has_few_places_to_try():
    assert 0 < len(NewWords(["0, " * 60_000]).places(marks_of(("0",) * 5))) < 1000


def test_an_answer_is_not_found_inside_a_longer_word():
    new = NewWords(["It came to 1420 in all."])
    assert [new.hold(passage_of(as_words(answer))) for answer in ("42", "1420", "to 1420!")] == [False, True, True]


@given(st.text(st.sampled_from("a_7 ,\\é→河\u00a0\x1c\ud800")))
def test_words_are_runs_of_letters_and_digits_in_any_script(text):
    assert as_words(text) == tuple(re.findall("[a_7é]+|河", text))
