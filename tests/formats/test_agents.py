"""Agents' session files, observability tools' exports, and aiperf's conversations."""

import json

import polars as pl
import pytest

import tracekit
from tracekit import InputError
from tracekit.common.units import MS, SECOND


def moment(second):
    return f"2026-06-01T05:40:{second:02}Z"


def claude_line(uuid, parent, second, reply=None, counts=(0, 0, 0, 0), **more):
    names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
    message = {"id": reply, "model": "m", "usage": dict(zip(names, counts, strict=True))} if reply else "a secret"
    kind = "assistant" if reply else "user"
    line = {"type": kind, "uuid": uuid, "parentUuid": parent, "timestamp": moment(second), "message": message}
    return line | {"sessionId": "s"} | more


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_folder_of_claude_code_sessions_has_each_call_once_and_its_sub_agents_between_turns(tmp_path):
    first = [
        {"type": "mode", "sessionId": "s"},
        claude_line("u1", None, 0),
        claude_line("a1", "u1", 2, "r1", (10, 90, 900, 1)),
        claude_line("a2", "a1", 3, "r1", (10, 90, 900, 50)),
    ]
    resumed = [claude_line("u2", "a2", 10), claude_line("a3", "u2", 12, "r2", (2, 298, 1000, 20))]
    agent = {"isSidechain": True, "agentId": "x"}
    folder = tmp_path / ".claude/project"
    write_lines(folder / "s.jsonl", first)
    write_lines(folder / "t.jsonl", first + resumed)
    write_lines(
        folder / "s/subagents/agent-x.jsonl",
        [claude_line("u3", None, 4, **agent), claude_line("a4", "u3", 9, "r3", (400, 0, 0, 7), **agent)],
    )
    (folder / "index.json").write_text('{"version": 1}')
    summary = tracekit.import_trace(folder, tmp_path / "t.parquet")
    trace = tracekit.read_trace(summary)
    assert trace.select("session", "input_tokens", "output_tokens", "parents", pl.col("think_ns") // SECOND).rows() == [
        ("s", 1000, 50, [], None),
        ("s/x", 400, 7, [0], 1),
        ("s", 1300, 20, [0, 1], 1),
    ]
    assert tracekit.inspect(summary)["ideal_hit_ratio"] == pytest.approx(1050 / 2700)
    assert "files of no known format, left out: 1 (index.json)" in summary.notes
    assert b"a secret" not in trace.write_json().encode()


def test_a_fault_in_one_of_several_files_names_that_file_and_its_line(tmp_path):
    write_lines(tmp_path / "in/a.jsonl", [claude_line("u1", None, 0), claude_line("a1", "u1", 2, "r1", (9, 0, 0, 1))])
    write_lines(tmp_path / "in/b.jsonl", [claude_line("u2", None, 0), claude_line("u3", "u2", 2, timestamp="soon")])
    with pytest.raises(InputError, match=r"b\.jsonl: line 2 does not fit"):
        tracekit.import_trace(tmp_path / "in", tmp_path / "t.parquet")


def test_codex_counts_a_call_once_and_a_shorter_prompt_keeps_what_was_cached(imported):
    def line(second, kind, **payload):
        return {"timestamp": moment(second), "type": kind, "payload": payload}

    def counts(second, total, prompt, cached):
        last = {"input_tokens": prompt, "cached_input_tokens": cached, "output_tokens": 100}
        info = {"last_token_usage": last, "total_token_usage": {"total_tokens": total}}
        return line(second, "event_msg", type="token_count", info=info)

    trace, summary = imported(
        [
            line(0, "session_meta", id="s"),
            line(1, "response_item", type="message", role="user"),
            line(3, "response_item", type="function_call"),
            line(4, "response_item", type="function_call_output"),
            counts(4, 1100, 1000, 0),
            counts(5, 1100, 1000, 0),
            line(6, "response_item", type="function_call"),
            counts(6, 2500, 1300, 1000),
            line(9, "response_item", type="message", role="user"),
            line(10, "response_item", type="message", role="assistant"),
            counts(10, 3800, 1200, 990),
        ]
    )
    times = pl.col("arrival_ns", "duration_ns", "think_ns") // SECOND
    assert trace.select("input_tokens", times).rows() == [(1000, 0, 2, None), (1300, 3, 2, 1), (1200, 8, 1, 3)]
    assert tracekit.inspect(summary)["ideal_hit_ratio"] == pytest.approx(2100 / 3500)


def test_langfuse_adds_up_the_parts_of_a_prompt_and_finds_langchains_tools(imported):
    tool = {"type": "function", "function": {"name": "f"}}
    asked = [{"role": "user", "content": "Hi there"}, {"role": "tool", "content": tool}]
    shared = {"trace_id": "t", "start_time": moment(0), "end_time": moment(2)}
    usage = {"input": "10", "input_cached_tokens": 30.0, "output": 5, "output_reasoning_tokens": 2, "total": 47}
    call = {"id": "b", "type": "GENERATION", "input": json.dumps(asked), "usage_details": usage}
    trace, _ = imported([shared | {"id": "a", "type": "SPAN"}, shared | call])
    assert trace.select("input_tokens", "cached_tokens", "output_tokens").rows() == [(40, 30, 7)]
    assert (json.loads(trace["tools"][0]), len(trace["added"][0])) == ([tool], 1)


def span(number, start_s, **attributes):
    times = {"start_time": moment(start_s), "end_time": moment(start_s + 1)}
    return {"context": {"trace_id": "t", "span_id": str(number)}, **times, "attributes": attributes}


def test_openinference_spans_give_their_messages_and_a_chain_is_no_call(imported):
    counted = {"llm.token_count.prompt": 12, "llm.token_count.completion": 3}
    message = "llm.input_messages.0.message"
    said = {f"{message}.role": "user", f"{message}.contents.0.message_content.type": "text"}
    said[f"{message}.contents.0.message_content.text"] = "Hello"
    kind = "openinference.span.kind"
    trace, _ = imported([span(0, 0, **counted, **{kind: "CHAIN"}), span(1, 0, **counted, **said, **{kind: "LLM"})])
    assert trace.select("input_tokens", "output_tokens").rows() == [(12, 3)]
    assert json.loads(trace["added"][0][0]["json"]) == {"role": "user", "content": "Hello"}


def test_an_embeddings_span_is_a_call_that_the_answer_waits_for_and_does_not_continue(imported):
    calls = [{"gen_ai.operation.name": name, "gen_ai.usage.input_tokens": 9} for name in ("embeddings", "chat")]
    trace, _ = imported([span(0, 0, **calls[0]), span(1, 5, **calls[1])])
    assert trace.select("api", "parents", "base").rows() == [("embeddings", [], None), ("chat", [0], None)]


def test_spans_with_one_response_id_are_one_call_only_if_they_overlap(imported):
    call = {"gen_ai.usage.input_tokens": 9, "gen_ai.response.id": "chatcmpl-7"}
    trace, _ = imported([span(0, 0, **call), span(1, 0, **call), span(2, 5, **call, **{"error.type": "429"})])
    assert trace["status"].to_list() == ["ok", "rejected"]


def test_aiperfs_later_turns_add_to_their_session(imported):
    first = {"timestamp": 0, "input_length": 600, "output_length": 10, "hash_ids": [1, 2]}
    later = {"session_id": "a", "delay": 2000, "input_length": 40, "output_length": 10}
    trace, summary = imported([first | {"session_id": "a"}, later, first | {"session_id": "b", "hash_ids": [1, 3]}])
    assert trace.select("session", "input_tokens", "think_ns").rows() == [
        ("a", 600, None),
        ("b", 600, None),
        ("a", 650, 2 * SECOND),
    ]
    assert tracekit.inspect(summary)["ideal_hit_ratio"] == pytest.approx((512 + 610) / 1850)


def dag(name, *turns):
    return {"session_id": name, "turns": [{"messages": [{"role": "user", "content": name}], **turn} for turn in turns]}


def test_a_fork_continues_its_parents_history_and_a_spawn_starts_anew_and_is_joined(imported):
    root = dag("root", {"spawns": ["helper"]}, {"forks": ["branch"], "delay": 5})
    trace, _ = imported([root, dag("helper", {}), dag("branch", {"max_tokens": 3})], output_tokens=8)
    assert trace.select("parents", "base", "think_ns", "output_tokens").rows() == [
        ([], None, None, 8),
        ([0], None, 0, 8),
        ([0, 1], 0, 5 * MS, 8),
        ([2], 2, 0, 3),
    ]


@pytest.mark.parametrize("child", ["missing", "b"])
def test_a_dag_that_starts_an_unknown_session_or_itself_is_refused(imported, child):
    with pytest.raises(InputError, match=f"line 2 starts the session '{child}'"):
        imported([dag("a", {"forks": ["b"]}), dag("b", {"forks": [child]})])


def test_a_trajectory_has_no_think_time_and_its_demonstration_is_no_request(imported):
    roles = ["system", "user", "assistant", "user", "assistant", "user", "assistant"]
    history = [{"role": role, "content": "x", "thought": "y", "is_demo": at < 3} for at, role in enumerate(roles)]
    trace, _ = imported(json.dumps({"trajectory": [{"action": "ls"}], "history": history}))
    assert trace.select(pl.col("added").list.len(), "think_ns").rows() == [(4, None), (2, 0)]
    assert "thought" not in trace.write_json()


def test_no_text_leaves_neither_text_nor_the_files_name(imported):
    lines = [{"ts": 1, "session": "ann", "messages": [{"role": "user", "content": "my secret"}]}]
    trace, summary = imported(lines, name="acme.jsonl", no_text=True)
    stored = trace.write_json() + json.dumps(tracekit.inspect(summary)["origin"])
    assert not any(word in stored for word in ("secret", "ann", "acme"))
