import pytest

from tests.link.population import Population
from tracekit.common.errors import InputError
from tracekit.common.scratch import Scratch
from tracekit.link.journal import JournalWriter, is_journal, read_journal, start_journal
from tracekit.link.linker import Linker, link_calls


@pytest.fixture
def written(tmp_path):
    people, path, linker = Population(0), tmp_path / "t.journal", Linker(Scratch())
    for person in range(5):
        people.chat(person, [None, 3])
        people.agent(-person)
    exchanges = sorted((call.exchange for call in people.calls), key=lambda each: each.start_ns)
    start_journal(path, {})
    journal = JournalWriter(path)
    for number, exchange in enumerate(exchanges):
        journal.append(linker.add(exchange, number))
    journal.close()
    return path, exchanges


def test_a_journal_gives_the_linkers_trace_and_holds_each_text_once(written):
    path, exchanges = written
    assert is_journal(path)
    assert read_journal(path).equals(link_calls(exchanges))
    assert path.read_text().count("support agent") == 1


def test_a_journal_cut_anywhere_gives_its_whole_lines(written):
    path, _ = written
    data = path.read_bytes()
    for size in [*range(data.index(b"\n") + 1, len(data), len(data) // 15), len(data) - 1]:
        path.write_bytes(data[:size])
        assert read_journal(path).height == data[: size + 1].count(b"\n") - 1


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [(b'"tracekit_journal":1', b'"tracekit_journal":2', "Upgrade"), (b'"id":3,', b'"id":3,,', "line 5")],
)
def test_a_journal_that_cannot_be_read_is_refused(written, old, new, said):
    path, _ = written
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=said):
        read_journal(path)


def test_only_a_journal_without_requests_is_replaced(written, tmp_path):
    start_journal(tmp_path / "empty", {"try": 1})
    start_journal(tmp_path / "empty", {"try": 2})
    assert '"try":2' in (tmp_path / "empty").read_text()
    with pytest.raises(FileExistsError):
        start_journal(written[0], {})
