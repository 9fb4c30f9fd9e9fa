"""A scripted model that makes an agent look around, spawn two sub-agents, and wait for their answers.

It knows who is asking, so it also knows the true graph.
"""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

QUESTION = "Compare the north and south notes in this folder, with one sub-agent for each."
TASKS = {
    "north": "Read north.txt and report in one sentence which harbours it lists.",
    "south": "Read south.txt and report how many lines it has, as a bare number.",
}
ANSWERS = {
    "north": "The northern notes list the harbours of Bergen, Tromso and Narvik, each with its tides and its depth.",
    "south": "Exactly 40",  # too short for the text alone to show whose answer it is
    "lead": "The northern notes are about three harbours, and the southern ones have forty lines.",
    "aside": "Comparing two notes",
}
_READS = {"north": 2, "south": 4}  # so that one sub-agent ends well before the other
_REPLY_S = 0.4


def _read(tools, name):
    if "exec_command" in tools:
        return "exec_command", {"cmd": f"cat {name}.txt"}
    return "read", {"filePath": f"{name}.txt"}


def _spawn(tools, name):
    if "multi_agent_v1" in tools:
        return "multi_agent_v1.spawn_agent", {"message": TASKS[name]}
    if "collaboration" in tools:
        return "collaboration.spawn_agent", {"task_name": name, "message": TASKS[name]}
    if "task" in tools:
        return "task", {"description": f"Read {name}", "prompt": TASKS[name], "subagent_type": "general"}
    return "ask_reader", {"input": TASKS[name]}


def _wait(tools, name, prompt):
    if "collaboration" in tools:
        return "collaboration.wait_agent", {}
    agents = dict(zip(TASKS, re.findall(r"agent_id\W+([\w-]+)", prompt), strict=False))
    return "multi_agent_v1.wait_agent", {"targets": [agents[name]]}


def next_move(body):
    """Who asks, at which of its steps, the sub-agents that it has heard from, and the tool calls to answer with."""
    items = body.get("messages") or body["input"]
    tools = [tool.get("function", tool).get("name") for tool in body.get("tools", ())]
    prompt = json.dumps(items)
    told = json.dumps([item for item in items if "arguments" not in json.dumps(item)])
    who = next((name for name, task in TASKS.items() if task in told), "lead") if tools else "aside"
    step = len(set(re.findall(rf"call_{who}_(\d+)_", prompt)))
    heard = [name for name in TASKS if who == "lead" and ANSWERS[name] in prompt]
    calls = []
    if who in TASKS and step < _READS[who]:
        calls = [_read(tools, who)]
    elif who == "lead" and step == 0:
        calls = [_read(tools, "index")]
    elif who == "lead" and step == 1:
        calls = [_spawn(tools, name) for name in TASKS]
    elif who == "lead" and len(heard) < len(TASKS):
        calls = [_wait(tools, next(name for name in TASKS if name not in heard), prompt)]
    return who, step, heard, [(f"call_{who}_{step}_{n}_scripted", *call) for n, call in enumerate(calls)]


def _chat_events(text, calls, input_tokens, output_tokens):
    def event(delta, finish=None):
        return {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield event({"role": "assistant", "content": text})
    for index, (call_id, name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        yield event({"tool_calls": [{"index": index, "id": call_id, "type": "function", "function": function}]})
    yield event({}, "tool_calls" if calls else "stop")
    yield {"choices": [], "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}}


def _response(text, calls, input_tokens, output_tokens):
    stamp = time.monotonic_ns()
    content = [{"type": "output_text", "text": text, "annotations": []}]
    items = [{"type": "message", "id": f"msg_{stamp}", "role": "assistant", "content": content}] if text else []
    for call_id, full_name, arguments in calls:
        namespace, _, name = full_name.rpartition(".")
        item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name}
        items.append(item | {"arguments": json.dumps(arguments)} | ({"namespace": namespace} if namespace else {}))
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, "total_tokens": input_tokens + output_tokens}
    output = [item | {"status": "completed"} for item in items]
    return {"id": f"resp_{stamp}", "object": "response", "status": "completed", "output": output, "usage": usage}


def _response_events(response):
    yield {"type": "response.created", "response": {"id": response["id"]}}
    for index, item in enumerate(response["output"]):
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if "arguments" in item:
            yield {"type": "response.function_call_arguments.delta", "output_index": index, "delta": item["arguments"]}
        else:
            yield {"type": "response.output_text.delta", "output_index": index, "delta": item["content"][0]["text"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": response}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(sent)
        who, step, heard, calls = next_move(body)
        text = "" if calls else ANSWERS[who]
        request = {"who": who, "step": step, "heard": heard, "says": calls[0][0] if calls else text}
        self.server.requests.append(request | {"path": self.path, "headers": dict(self.headers), "body": body})
        reply = text, calls, len(sent) // 4, len(text + json.dumps(calls)) // 4
        time.sleep(_REPLY_S)
        if not body.get("stream"):
            self._send("application/json", json.dumps(_response(*reply)))
        elif "messages" in body:
            events = [*map(json.dumps, _chat_events(*reply)), "[DONE]"]
            self._send("text/event-stream", "".join(f"data: {event}\n\n" for event in events))
        else:
            events = _response_events(_response(*reply))
            self._send("text/event-stream", "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events))

    def _send(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_model():
    """Gives its address, and a list that fills with the requests that it is sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", server.requests
        finally:
            server.shutdown()


def true_parents(requests):
    """For each (who, step), the ones that it had to wait for."""
    heard = {request["step"]: set(request["heard"]) for request in requests if request["who"] == "lead"}
    parents = {}
    for request in requests:
        who, step = request["who"], request["step"]
        own = {(who, step - 1)} if step else {("lead", 1)} if who in TASKS else set()
        news = heard[step] - heard[step - 1] if who == "lead" and step else ()
        parents[who, step] = own | {(name, _READS[name]) for name in news}
    return parents
