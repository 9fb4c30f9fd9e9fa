from pathlib import Path

import pytest

from tests.link.linking import link_calls
from tests.link.population import Population
from tests.link.test_link import any_traffic, bot, prompts, user
from tests.link.test_scratch import recorded
from tracekit.common.errors import InputError
from tracekit.common.scratch import Scratch
from tracekit.link.journal import Journal, JournalWriter, is_journal, read_journal, start_journal
from tracekit.link.linker import Linker
from tracekit.link.seal import seal
from tracekit.trace.read import read_trace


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


@pytest.mark.parametrize("has_text", [True, False])
def test_a_journal_is_sealed_the_same_in_parts_whatever_order_its_calls_ended_in(tmp_path, monkeypatch, has_text):
    start_journal(path := tmp_path / "journal", {})
    writer = JournalWriter(path)
    for row in recorded([pair for pair in any_traffic(3) if pair[0] < 40], Scratch(), keep_text=has_text):
        writer.append(row)
    writer.close()
    whole = read_journal(path)
    monkeypatch.setattr("tracekit.link.journal._READ_BYTES", path.stat().st_size // 7)
    with path.open("rb") as file:
        assert seal(Journal(file, "test"), tmp_path / "t.parquet", {}, has_text=has_text).height == 40
    renamed = [] if has_text else ["session"]
    assert read_trace(tmp_path / "t.parquet").drop(renamed).equals(whole.drop(renamed))


def test_a_journal_of_the_first_release_opens():
    trace = read_trace(read_journal(Path(__file__).parents[1] / "format_1/trace.parquet.journal"))
    assert trace.select("parents", "base", "keep").rows() == [([], None, None), ([0], 0, 1)]
    assert prompts(trace)[1] == [user("hi"), bot("Hello"), user("why")]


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
