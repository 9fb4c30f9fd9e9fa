import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracekit.content.filler import Filler
from tracekit.content.render import Block, BlockRenderer, LiveReply, Salts, Template, TextRenderer, TraceMessage
from tracekit.wire.apis import APIS
from tracekit.wire.profiles import PROFILES

TEMPLATE = Template(per_word=1, opening=20, system_opening=6, per_message=3)
HI = {"role": "user", "content": "hi"}


def thinking(whose):
    return {"type": "thinking", "thinking": f"{whose} thought", "signature": whose}


def blocks(role, *pairs):
    return TraceMessage(role, blocks=[Block(*pair) for pair in pairs])


def text_renderer(api="chat", salt=None, server="generic"):
    return TextRenderer(APIS[api], APIS[api], PROFILES[server], Salts(salt, salt), set(), hosted_tools=False)


def render(*messages, salt=None, template=TEMPLATE, live=None, api="chat", server="generic"):
    """Takes messages of blocks, or recorded ones as they were sent."""
    has_text, link = isinstance(messages[0], dict), None
    if has_text:
        renderer = text_renderer(api, salt, server)
        messages = [TraceMessage(APIS[api].role(message), json.dumps(message)) for message in messages]
    else:
        renderer = BlockRenderer(APIS[api], template, Filler.of(None), Salts(salt, salt))
    for message in messages:
        link = renderer.extend(link, message, live if message.role == "assistant" else None)
    return [
        json.loads(data) for _, data in (renderer.parts(link, None, {})[0] if has_text else renderer.messages(link))
    ]


def words(messages):
    return [word for message in messages for word in message["content"].split()]


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=30), st.floats(0.8, 2), st.none() | st.text())
def test_template_and_salt_count_inside_the_traced_length(lengths, per_word, salt):
    message = blocks("user", *enumerate([60, *lengths]))
    rendered = render(message, salt=salt, template=Template(per_word, opening=20))
    assert abs(len(words(rendered)) * per_word + 20 - 60 - sum(lengths)) <= 1


def test_a_reply_keeps_its_length_and_the_next_message_pays_for_the_template():
    rendered = render(
        blocks("system", (1, 30)), blocks("user", (2, 10)), blocks("assistant", (3, 8)), blocks("user", (4, 10))
    )
    assert [len(message["content"].split()) for message in rendered] == [24, 7, 8, 4]


def test_prompts_share_their_common_blocks_and_no_more():
    first, second = (words(render(blocks("user", (1, 100), (2, 50), (last, 70)), salt="s")) for last in (3, 4))
    assert len(os.path.commonprefix([first, second])) == 150 - 20


def test_blocks_have_more_texts_than_the_pool_has_places():
    assert len({Filler.of(None).text(block, 6) for block in range(300_000)}) == 300_000


def test_a_block_longer_than_the_pool_has_its_length_and_a_shorter_one_is_its_start():
    filler = Filler([f" w{number}" for number in range(100)])
    assert len(filler.text(7, 1234).split()) == 1234
    assert all(filler.text(7, 1234).startswith(filler.text(7, count)) for count in (1, 3, 4, 5, 104, 700))


def test_salts_differ_from_the_first_words_on():
    first, second = (words(render(blocks("user", (1, 100)), salt=salt)) for salt in "ab")
    assert (first[0] != second[0], first[10:14] != second[10:14], len(first)) == (True, True, len(second))


def test_a_tools_result_joins_the_users_turn():
    rendered = render(blocks("user", (1, 30)), blocks("tool", (2, 10)), blocks("system", (3, 10)))
    assert [(message["role"], len(message["content"].split())) for message in rendered] == [("user", 30)]


def test_a_live_reply_is_cut_or_padded_to_the_recorded_length():
    def reply(text, tokens):
        return render(blocks("user", (1, 30)), blocks("assistant", (2, 4)), live=LiveReply(text, tokens, False))[1][
            "content"
        ]

    assert reply(' a "b" c d', 4) == ' a "b" c d'
    assert reply(" a b c d e f g h", 8) == " a b c d"
    assert (reply(" a", 1)[:3], len(reply(" a", 1).split()), len(reply("", 0).split())) == (" a ", 4, 4)


def test_with_text_a_live_reply_keeps_the_recorded_tool_calls():
    recorded = {"role": "assistant", "content": "0123456789", "tool_calls": [{"id": "c"}]}
    assert render(HI, recorded, live=LiveReply("live", 1, False))[1] == recorded | {"content": "live456789"}


def test_live_history_carries_the_live_reasoning():
    recorded = {"role": "assistant", "reasoning_content": "old thought", "content": "old answer"}
    sent = render(HI, recorded, live=LiveReply("new answers", 2, True, "new thoughts"))[1]
    assert (sent["reasoning_content"], sent["content"]) == ("new thoughts", "new answers")


@pytest.mark.parametrize(
    ("server", "salt", "signed", "expected"),
    [
        ("anthropic", "s", [thinking("live")], [thinking("live")]),
        ("anthropic", None, [thinking("live")], [thinking("live")]),
        ("anthropic", "s", [], []),  # it was signed for another prefix
        ("anthropic", None, [], [thinking("recorded")]),
        ("vllm", "s", [], [thinking("recorded")]),  # which checks no signature
    ],
)
def test_a_signed_block_is_sent_only_where_it_holds(server, salt, signed, expected):
    recorded = {"role": "assistant", "content": [thinking("recorded"), {"type": "text", "text": "a"}]}
    sent = render(HI, recorded, api="messages", server=server, salt=salt, live=LiveReply("b", 1, False, "", signed))
    assert sent[1]["content"] == [*expected, {"type": "text", "text": "b"}]


def test_with_text_the_salt_goes_into_the_first_message_and_the_first_tool():
    salted = render(HI, salt="s")[0]["content"]
    tools = json.dumps([{"function": {"description": "hi"}}] * 2)
    sent = json.loads(text_renderer(salt="s").parts(None, tools, {})[1])
    assert (len(salted.split()), [tool["function"]["description"] for tool in sent]) == (5, [salted, "hi"])


def test_the_salt_goes_after_a_block_that_the_server_strips_and_past_a_message_with_no_place_for_it():
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    system, user = render({"role": "system", "content": [billing]}, HI, api="messages", salt="s")
    assert (system["content"], len(user["content"].split())) == ([billing], 5)


def test_generated_messages_prompts_ask_to_be_cached():
    rendered = render(
        blocks("system", (1, 30)),
        blocks("user", (2, 9)),
        blocks("assistant", (3, 9)),
        blocks("user", (4, 9)),
        api="messages",
    )
    assert ["cache_control" in message["content"][0] for message in rendered] == [True, False, False, True]
