import random
import tracemalloc
from contextlib import closing

import pytest

from tests.link.population import Population
from tests.link.test_link import any_traffic, at, bot, prompts, trace_of, user
from tracekit.common.scratch import Scratch
from tracekit.content.blocks import BlockEncoder
from tracekit.link.linker import Linker
from tracekit.trace.history import conversation
from tracekit.trace.read import read_trace


def recorded(numbered, scratch, *, keep_text=True):
    """The rows that a recorder would write."""
    encoder = BlockEncoder(b"key", scratch)
    linker = Linker(scratch, can_be_base=lambda request: keep_text or encoder.knows(request), keep_text=keep_text)
    with closing(scratch):
        for number, exchange in numbered:
            row = linker.add(exchange, number)
            yield row if keep_text else encoder.convert_row(row)


def people():
    population = Population(2)
    for person in range(60):
        population.chat(person, [None, 5]) if person % 3 else population.agent(person)
    return list(enumerate(sorted((call.exchange for call in population.calls), key=lambda each: each.start_ns)))


def held_by_the_server():
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "MARKER"}]}
    bodies = ({"input": f"MARKER {n}", "previous_response_id": f"r{n - 3}"} for n in range(60))
    more = {"api": "responses", "session": "MARKER", "caller": "MARKER"}
    return [(n, at(2 * n, [], item, body=body, response_id=f"r{n}", **more)) for n, body in enumerate(bodies)]


@pytest.mark.parametrize("seed", range(4))
def test_a_table_gives_what_was_last_put(seed):
    pick, expected = random.Random(seed), {}
    with closing(Scratch(3000)) as scratch:
        table = scratch.table(int)
        for step in range(3000):
            key = pick.randrange(-40, 40) << 57
            if pick.random() < 0.3:
                table.put(key, expected.setdefault(key, 0) + step)
                expected[key] += step
            else:
                assert table.get(key) == expected.get(key)
        assert scratch.files


@pytest.mark.parametrize("keep_text", [True, False])
@pytest.mark.parametrize("traffic", [people, held_by_the_server, lambda: any_traffic(0)])
def test_rows_are_the_same_from_the_disk_as_from_memory(traffic, keep_text):
    numbered = traffic()
    from_disk, from_memory = (list(recorded(numbered, Scratch(size), keep_text=keep_text)) for size in (5000, 1 << 30))
    assert from_disk == from_memory


@pytest.mark.parametrize("seed", range(8))
def test_what_is_forgotten_costs_links_and_no_content(seed):
    sent = [(n, each) for n, each in any_traffic(seed) if each.body["messages"]]
    with_text, without = (
        read_trace(trace_of(recorded(sent, Scratch(5000, 130_000), keep_text=keep_text))) for keep_text in (True, False)
    )
    remembered = sum(row["base"] is not None for row in recorded(sent, Scratch()))
    assert 0 < without["base"].count() < remembered
    assert prompts(with_text) == [each.body["messages"] for _, each in sorted(sent)]
    rows = {row["id"]: row for row in without.iter_rows(named=True)}
    assert [len(conversation(row, rows)) for row in rows.values()] == list(map(len, prompts(with_text)))


@pytest.mark.parametrize("keep_text", [True, False])
def test_text_is_in_the_files_only_if_it_is_kept(keep_text):
    scratch = Scratch(0)
    marked = {
        "role": "MARKER",
        "content": "MARKER",
        "tool_calls": [{"id": "MARKER" * 3, "function": {"name": "MARKER"}}],
    }
    names = dict.fromkeys(("session", "agent", "parent_agent", "trace", "caller", "group"), "MARKER")
    sent = [*held_by_the_server(), (60, at(120, [marked], marked, **names))]
    stored = [file.serialize() for _ in recorded(sent, scratch, keep_text=keep_text) for file in scratch.files][-1]
    assert (b"MARKER" in stored) == keep_text


def test_without_text_a_history_that_the_server_holds_keeps_its_length():
    rows = list(recorded(held_by_the_server(), Scratch(), keep_text=False))
    assert len(conversation(rows[-1], {row["id"]: row for row in rows})) == 39  # 20 questions and 19 answers


def test_a_scratch_that_may_not_forget_says_that_the_disk_is_full():
    scratch = Scratch(0)
    table = scratch.table(bytes)
    table.put(0, b"a")
    scratch.files[0].execute("PRAGMA max_page_count = 1")  # which is how SQLite meets a full disk
    with pytest.raises(OSError, match="could not be written"):
        table.put(1, bytes(100_000))


def test_memory_and_files_stop_growing():
    scratch, sizes = Scratch(100_000, 400_000), []
    tracemalloc.start()
    try:
        sent = ((n, at(n, [user(str(n % 40)), bot(str(n // 40)), user("a")], bot("b"))) for n in range(1500))
        for _ in recorded(sent, scratch, keep_text=False):
            pages = sum(file.execute("PRAGMA page_count").fetchone()[0] for file in scratch.files)
            sizes.append((tracemalloc.get_traced_memory()[0], 4096 * pages))
    finally:
        tracemalloc.stop()
    memory, disk = zip(*sizes, strict=True)
    assert max(memory[1000:]) - max(memory[:500]) < 1_000_000  # those thousand would take 3 MB
    assert 200_000 < max(disk) < 500_000
