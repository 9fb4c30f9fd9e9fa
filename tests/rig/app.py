"""An app for the rig tests to record: `python app.py agent|few-shot SEED`. Each seed has prompts of its own."""

import random
import sys

import anthropic
import openai

WORDS = "red green blue stone river cloud paper glass north south apple tiger window garden silver bridge"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
MARKER = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return " ".join(random.choices(WORDS.split(), k=words))


def agent():
    """Shaped like Claude Code: a billing block that changes with each request, tools, and a moving cache marker."""
    client = anthropic.Anthropic(api_key="none", max_retries=0)
    system = {"type": "text", "text": text(1500), **MARKER}
    tools = [{"name": name, "description": text(100), "input_schema": SCHEMA} for name in ("Read", "Edit")]
    for session in range(2):
        history, said = [], [{"type": "text", "text": text(100)}]
        for _ in range(4):
            billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={random.getrandbits(20):x};"}
            with client.messages.stream(
                model="smollm",
                max_tokens=4096,
                system=[billing, system],
                tools=tools,
                messages=[*history, {"role": "user", "content": [*said[:-1], said[-1] | MARKER]}],
                extra_headers={"x-claude-code-session-id": f"session-{session}"},
            ) as stream:
                reply = [block.to_dict(exclude_none=True) for block in stream.get_final_message().content]
            history += [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
            calls = [block["id"] for block in reply if block["type"] == "tool_use"]
            said = [{"type": "tool_result", "tool_use_id": call, "content": text(300)} for call in calls]
            said = said or [{"type": "text", "text": text(50)}]


def few_shot():
    """Each request has examples of its own, so only the system prompt is shared."""
    client, system = openai.OpenAI(api_key="none", max_retries=0), text(130)
    for _ in range(8):
        examples = [(role, text(words)) for role, words in [("user", 600), ("assistant", 20)] * 2]
        messages = [
            {"role": role, "content": said} for role, said in [("system", system), *examples, ("user", text(40))]
        ]
        client.chat.completions.create(model="smollm", messages=messages, max_tokens=12)


if __name__ == "__main__":
    random.seed(sys.argv[2])
    {"agent": agent, "few-shot": few_shot}[sys.argv[1]]()
