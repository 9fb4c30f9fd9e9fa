"""Real files import to the figures that their sources publish, or that were computed from them independently."""

import pytest

import tracekit
from tracekit.content.cache import IdealCache

_ = None
FIGURES = {  # requests, sessions, seconds, input tokens, output tokens, hit tokens
    "mooncake/conversation_trace.jsonl": (12_031, 12_031, 3536.999, 144_793_823, 4_122_048, 54_098_411),
    "mooncake/arxiv_trace_head1000.jsonl": (1000, 1000, 177.098, 9_792_030, 199_084, 3_826_202),
    "azure/AzureLLMInferenceTrace_code.csv": (8819, _, 3435.948056, 18_059_974, 245_896, 0),
    "azure/vidur_splitwise_code.csv": (8819, _, 3435.948056, 18_059_974, 245_896, 0),
    "azure/2024_code_first5_last5.csv": (10, _, _, 24_016, 180, 0),
    "azure/2024_conv_first5_last5.csv": (10, _, _, 12_767, 856, 0),
    "burstgpt/BurstGPT_1_head4.csv": (4, _, 180, 3336, 1171, 0),
    "burstgpt/BurstGPT_3_head4.csv": (4, 4, 144, 3656, 776, 0),
    "bailian/qwen_traceA_excerpt24.jsonl": (24, 4, 2208.743, 23_942, 3623, 15_456),
    "weka/trace_0002.json": (33, 1, 2074, 1_508_817, 18_463, 1_409_280),
    "weka/trace_0022.json": (7, 1, 400, 271_839, 2436, 227_968),
    "weka/trace_0026.json": (3, 1, 146, 52_760, 5294, 32_576),
    "weka/trace_0274.json": (105, 1, 2717, 5_990_912, 48_868, 5_704_256),
    "weka/trace_0277.json": (53, 1, 818, 2_576_410, 31_862, 2_248_896),
    "weka/trace_0282.json": (103, 1, 14_842, 6_741_276, 73_186, 6_373_504),
    "dynamo/pi_request_trace.jsonl.gz": (17, 5, 162.147, 66_520, 8094, 47_680),
    "conversations/sharegpt_axolotl_one.json": (6, 1, _, _, _, _),
    "conversations/sharegpt_axolotl_missingturns.json": (6, 1, _, _, _, _),
    "conversations/sharegpt_fastchat_dummy.json": (1000, 500, _, _, _, _),
    "conversations/messages_taubench_airline_head20.jsonl": (285, 20, _, _, _, _),
    "conversations/mt_bench_question.jsonl": (160, 80, _, _, _, _),
    "conversations/openai_batch_input.jsonl": (10, 10, _, _, _, _),
    "otel/tempo_otlp_batches.json": (2, 1, _, 4648, 129, _),
    "otel/jaeger_helm_2.json": (1, 1, _, 1822, 43, _),
    "otel/any_agent_openai.json": (3, 1, _, 1020, 76, _),
    "otel/inference_perf_simple_chain.json": (3, 1, 6, _, _, _),
    "otel/inference_perf_fan_in_dependencies.json": (4, 1, 6, _, _, _),
    "otel/inference_perf_multi_agent_research.json": (12, 1, 25, _, _, _),
    "har/openai_chat.har": (1, 1, _, 15, 20, _),
    "har/openai_responses.har": (1, 1, _, 14, 26, _),
    "har/parallel.har": (2, 2, 0.647, 29, 40, _),
    "har/agent_stream.har": (1, 1, _, 13, 104, _),
    "har/anthropic_stream.har": (1, 1, _, 17, 158, _),
    "har/openai_chat_stream.har": (1, 1, _, _, _, _),
    "har/openai_completions_stream.har": (1, 1, _, _, _, _),
    "har/openai_tools_stream.har": (1, 1, _, _, _, _),
}


@pytest.mark.parametrize(("name", "expected"), FIGURES.items(), ids=FIGURES)
def test_figures(shared, tmp_path, name, expected):
    summary = tracekit.import_trace(shared / "data" / name, tmp_path / "trace.parquet")
    trace = tracekit.read_trace(summary)
    hits = None if expected[-1] is None else IdealCache().hit_tokens(trace).sum()
    sums = trace["input_tokens"].sum(), trace["output_tokens"].sum()
    found = trace.height, trace["session"].n_unique(), trace["arrival_ns"].max() / 1e9, *sums, hits
    assert tuple(None if wanted is None else value for value, wanted in zip(found, expected, strict=True)) == expected
    assert (summary.requests, summary.sessions, summary.duration_s) == found[:3]


@pytest.mark.parametrize(
    ("name", "requests", "tokens"),
    [
        ("claude_code_session.jsonl", 10, (418_193, 9_423)),
        ("codex_rollout.jsonl", 9, (95_819, 1_912)),
        ("langfuse_langgraph.json", 2, (168, 66)),
        ("openinference_smolagents.json", 6, (17_952, 7_122)),
        ("aiperf_agentic_head16.jsonl", 16, (1_130_049, 15_748)),
        ("aiperf_small.dag.jsonl", 5, None),
        ("swe_agent_pydicom.traj", 12, None),
        ("tracelab_sessions.csv", 303, (1_150_397, 58_678)),
        ("openrouter_activity.csv", 320, (4_516_732, 337_492)),
        ("vllm_requests.jsonl", 300, (257_239, 195_753)),
    ],
)
def test_real_logs_import_with_no_options(shared, tmp_path, name, requests, tokens):
    summary = tracekit.import_trace(shared / "data/logs" / name, tmp_path / "trace.parquet")
    assert summary.requests == requests
    assert tokens is None or (summary.input_tokens, summary.output_tokens) == tokens
