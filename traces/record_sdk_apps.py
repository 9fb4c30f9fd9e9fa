"""Small apps on the official SDKs, streaming and not, with tool loops. README.md says how they are recorded."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

THINK_S = 0.5
SYSTEM = "You are a brief travel guide."
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city."}
OPTIONS = {"model": "smollm", "max_tokens": 48}


def openai_app(stream: bool, city: str) -> None:
    completions = openai.OpenAI(api_key="not-needed", max_retries=0).chat.completions
    messages = [{"role": "system", "content": SYSTEM}]

    def ask(message: dict, tool_choice: str):
        messages.append(message)
        tools = [{"type": "function", "function": {**WEATHER, "parameters": CITY}}]
        request = {**OPTIONS, "messages": messages, "tools": tools, "tool_choice": tool_choice, "temperature": 0}
        if stream:
            with completions.stream(**request, stream_options={"include_usage": True}) as events:
                list(events)
                reply = events.current_completion_snapshot.choices[0].message
        else:
            reply = completions.create(**request).choices[0].message
        messages.append(reply.model_dump())
        time.sleep(THINK_S)
        return reply

    call = ask({"role": "user", "content": f"Call weather: {city}"}, "required").tool_calls[0]
    ask({"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees."}, "none")
    ask({"role": "user", "content": "What should I wear?"}, "none")


def anthropic_app(stream: bool, city: str) -> None:
    client, messages = anthropic.Anthropic(api_key="not-needed", max_retries=0), []

    def ask(content, tool_choice: str):
        messages.append({"role": "user", "content": content})
        request = {**OPTIONS, "system": SYSTEM, "messages": messages, "extra_body": {"temperature": 0}}
        request |= {"tools": [{**WEATHER, "input_schema": CITY}], "tool_choice": {"type": tool_choice}}
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
        messages.append({"role": "assistant", "content": reply.content})
        time.sleep(THINK_S)
        return reply

    call = ask(f"Call weather: {city}", "any").content[-1]
    ask([{"type": "tool_result", "tool_use_id": call.id, "content": "Rain, 12 degrees."}], "auto")
    ask("What should I wear?", "auto")


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        apps = [(app, *how) for app in (openai_app, anthropic_app) for how in ((True, "Oslo"), (False, "Lima"))]
        for running in [pool.submit(*app) for app in apps]:
            running.result()
