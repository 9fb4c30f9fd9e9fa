import random
import tracemalloc
from contextlib import closing

import pytest

from tests.link.population import Population
from tests.link.test_link import any_traffic, at, bot, prompts, user
from tracekit.common.scratch import Scratch, ScratchTable
from tracekit.content.blocks import BlockEncoder
from tracekit.link.assemble import assemble, frame_of
from tracekit.link.linker import Linker
from tracekit.trace.history import conversation
from tracekit.trace.read import read_trace


def recorded(numbered, scratch):
    """Each row with text and without."""
    encoder = BlockEncoder(b"key", scratch)
    linker = Linker(scratch, can_be_base=encoder.knows)
    with closing(scratch):
        for number, exchange in numbered:
            scratch.settle()
            yield (row := linker.add(exchange, number)), encoder.convert_row(row)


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
    with closing(Scratch(20)) as scratch:
        table = ScratchTable(scratch, lambda _: 1)
        for step in range(3000):
            key = pick.randrange(-40, 40) << 57
            if pick.random() < 0.3:
                table.put(key, expected.setdefault(key, 0) + step)
                expected[key] += step
            else:
                assert table.get(key) == expected.get(key)
            scratch.settle()
        assert scratch.files


@pytest.mark.parametrize("traffic", [people, held_by_the_server, lambda: any_traffic(0), lambda: any_traffic(1)])
def test_rows_are_the_same_from_the_disk_as_from_memory(traffic):
    numbered = traffic()
    assert list(recorded(numbered, Scratch(0))) == list(recorded(numbered, Scratch()))


@pytest.mark.parametrize("seed", range(4))
def test_what_is_forgotten_costs_links_and_no_content(seed):
    sent = [(n, each) for n, each in any_traffic(seed) if each.body["messages"]]
    with_text, without = (
        read_trace(assemble(frame_of(rows))) for rows in zip(*recorded(sent, Scratch(0, 100_000)), strict=True)
    )
    remembered = sum(row["base"] is not None for row, _ in recorded(sent, Scratch()))
    assert 0 < with_text["base"].count() < remembered
    assert prompts(with_text) == [each.body["messages"] for _, each in sorted(sent)]
    rows = {row["id"]: row for row in without.iter_rows(named=True)}
    assert [len(conversation(row, rows)) for row in rows.values()] == list(map(len, prompts(with_text)))


def test_no_text_is_in_the_files():
    scratch = Scratch(0)
    stored = [file.serialize() for _ in recorded(held_by_the_server(), scratch) for file in scratch.files][-1]
    assert len(stored) > 50_000
    assert b"MARKER" not in stored


def test_memory_and_files_stop_growing():
    scratch, sizes = Scratch(100_000, 400_000), []
    tracemalloc.start()
    try:
        # Messages repeat, as their digests have a bounded cache of their own.
        sent = ((n, at(n, [user(str(n % 40)), bot(str(n // 40)), user("a")], bot("b"))) for n in range(1500))
        for _ in recorded(sent, scratch):
            pages = sum(file.execute("PRAGMA page_count").fetchone()[0] for file in scratch.files)
            sizes.append((tracemalloc.get_traced_memory()[0], 4096 * pages))
    finally:
        tracemalloc.stop()
    memory, disk = zip(*sizes, strict=True)
    assert max(memory[1000:]) - max(memory[:500]) < 1_000_000  # those thousand would take 3 MB
    assert 200_000 < max(disk) < 500_000
