from tracekit.content.render import Block, TraceMessage
from tracekit.replayer.plan import Row
from tracekit.replayer.worker.prefixes import prefix_of
from tracekit.replayer.worker.router import Router
from tracekit.replayer.worker.schedule import Family, Task


def task(*blocks, family=0, lap=0):
    message = TraceMessage("user", blocks=[Block(block, 100) for block in blocks])
    return Task(Row(0, added=(message,), family=family, lap=lap), Family(1, 0))


def test_a_session_keeps_its_server_and_round_robin_takes_turns():
    tasks = [task(1, family=family) for family in (0, 0, 1, 4)]
    for policy, servers in {"session": [0, 0, 1, 1], "round-robin": [0, 1, 2, 0]}.items():
        assert list(map(Router(policy, 3).choose, tasks)) == servers


def test_least_loaded_takes_the_server_whose_request_has_ended():
    router = Router("least-loaded", 3)
    assert [router.choose(task(1)) for _ in range(3)] == [0, 1, 2]
    router.ended(1)
    assert router.choose(task(1)) == 1


def test_prefix_follows_the_longest_match_and_a_short_one_does_not_outweigh_a_request():
    router = Router("prefix", 2)
    first, second = range(10, 19), range(20, 29)
    assert [router.choose(task(1, *own)) for own in (first, second, second, second, first)] == [0, 1, 1, 1, 0]


def test_a_popular_prefix_spills_over_to_other_servers():
    router = Router("prefix", 2)
    assert [router.choose(task(1, 2)) for _ in range(6)] == [0, 0, 0, 0, 1, 1]


def test_text_is_matched_within_a_long_message():
    def asking(document, question):
        return Task(Row(0, added=(TraceMessage("user", f'"{document * 9000}{question}"'),)), Family(1, 0))

    router = Router("prefix", 2)
    assert [router.choose(asking(*each)) for each in ("ax", "bx", "by", "ay")] == [0, 1, 1, 0]


def test_a_turn_builds_on_the_messages_that_it_keeps():
    family = Family(2, 0)
    messages = [TraceMessage("user", blocks=[Block(block, 10 * block)]) for block in (1, 2, 3)]
    family.tasks[0] = Task(Row(0, added=tuple(messages[:2])), family)
    assert prefix_of(Task(Row(1, base=0, keep=1, added=(messages[2],)), family), ()) == ([1, 3], [10, 40])


def test_a_later_lap_shares_only_what_was_warm_before_the_trace():
    first, later = (prefix_of(task(1, 2, lap=lap), warm={1}).keys for lap in (0, 1))
    assert first[0] == later[0]
    assert first[1] != later[1]
