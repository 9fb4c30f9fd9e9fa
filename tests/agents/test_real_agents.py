"""Real agents with sub-agents are recorded with the right graph, and replay on real engines as they were sent."""

import json
import os
from urllib.request import Request, urlopen

import polars as pl
import pytest

import tracekit
from testbed.engines import engine
from tests.agents.apps import NAMES, record_offline
from tests.agents.upstream import true_parents
from tracekit.run.read import open_run

pytestmark = pytest.mark.agents

# The rig's model follows no grammar, and SGLang would enforce one for strict tools.
FLAGS = {"vllm": [], "sglang": ["--grammar-backend", "none"]}
FLUSH_ROUTES = {"vllm": "/reset_prefix_cache", "sglang": "/flush_cache"}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Gives an agent's trace, and for each row the request that the scripted model saw."""
    recordings = {}

    def recording(name):
        if name not in recordings:
            path, requests = record_offline(name, tmp_path_factory.mktemp(name))
            trace = tracekit.read_trace(path)
            assert trace.height == len(requests)
            recordings[name] = trace, [next(r for r in requests if r["says"] in reply) for reply in trace["reply"]]
        return recordings[name]

    return recording


@pytest.fixture(scope="module", params=list(FLAGS))
def server(request, shared):
    """An engine's name and URL. To use one that is up, put its URL in TRACEKIT_RIG_VLLM or TRACEKIT_RIG_SGLANG."""
    name = request.param
    if url := os.environ.get(f"TRACEKIT_RIG_{name.upper()}"):
        yield name, url
    else:
        with engine(name, *FLAGS[name], env={"VLLM_SERVER_DEV_MODE": "1"}) as url:  # which allows a flush
            yield name, url


@pytest.mark.parametrize("name", NAMES)
def test_the_graph_is_the_true_one(recorded, name):
    trace, requests = recorded(name)
    labels = dict(zip(trace["id"], ((request["who"], request["step"]) for request in requests), strict=True))
    found = {labels[id]: {labels[parent] for parent in parents} for id, parents in trace.select("id", "parents").rows()}
    assert found == true_parents(requests)
    assert {"north", "south"} < {who for who, _ in found}
    assert (trace["session"].n_unique(), set(trace["status"])) == (1, {"ok"})


def post(url, body):
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}), timeout=120) as reply:
        return reply.read()


def as_sglang_takes_it(body, *, with_namespaces):
    """SGLang refuses Codex's messages between agents, and silently drops its namespaces of tools."""

    def item(sent):
        if sent.get("type") != "agent_message":
            return sent
        texts = (part.get("text") or part["encrypted_content"] for part in sent["content"])
        return {"role": "user", "content": "\n".join(texts)}

    def tools(tool):
        if tool["type"] != "namespace" or not with_namespaces:
            return [tool]
        return [member | {"name": f"{tool['name']}__{member['name']}"} for member in tool["tools"]]

    if "input" not in body:
        return body
    return body | {"input": list(map(item, body["input"])), "tools": [t for each in body["tools"] for t in tools(each)]}


def sent_unchanged(server, requests, *, on_chat):
    """The engine's own counts for the agent's own bodies, from a cold cache."""
    name, url = server
    post(url + FLUSH_ROUTES[name], {})
    counts = []
    for request in requests:
        body = as_sglang_takes_it(request["body"], with_namespaces=on_chat) if name == "sglang" else request["body"]
        limit = "max_output_tokens" if "input" in body else "max_tokens"
        body = {field: value for field, value in body.items() if field not in ("stream", "stream_options")}
        usage = json.loads(post(url + request["path"], body | {limit: 16}))["usage"]
        details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
        counts.append((usage.get("input_tokens") or usage["prompt_tokens"], details.get("cached_tokens", 0)))
    return pl.DataFrame(counts, ["input_tokens", "cached_tokens"], orient="row")


@pytest.mark.parametrize("how", ["own API", "chat", "anonymized"])
@pytest.mark.parametrize("name", NAMES)
def test_a_replay_is_the_work_of_the_unchanged_bodies(server, recorded, name, how, tmp_path):
    trace, requests = recorded(name)
    unchanged = sent_unchanged(server, requests, on_chat=how == "chat")
    if how == "anonymized":
        # Without text, only the counts are left. The scripted model has no tokenizer, so they are the engine's.
        trace = tracekit.anonymize(trace.with_columns(unchanged["input_tokens"]), tmp_path / "anonymous.parquet")
    tracekit.replay(trace, url=server[1], output=tmp_path / "run", api="chat" if how == "chat" else None)
    replayed = open_run(tmp_path / "run").requests.collect()

    tokens, true_tokens = replayed["input_tokens"].sum(), unchanged["input_tokens"].sum()
    hits, true_hits = replayed["cached_tokens"].sum() / tokens, unchanged["cached_tokens"].sum() / true_tokens
    print(f"\n{server[0]}, {name}, {how}: tokens {tokens / true_tokens - 1:+.1%}, hits {hits:.1%} for {true_hits:.1%}")
    assert replayed["status"].to_list() == ["ok"] * len(requests)
    assert tokens == pytest.approx(true_tokens, rel=0.05)
    assert hits == pytest.approx(true_hits, abs=0.03)
