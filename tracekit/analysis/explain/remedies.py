"""What is usually done about each cause, with the flags of the server that the run was made on."""

from dataclasses import dataclass

from tracekit.analysis.explain.figures import Cause, Limit


@dataclass(frozen=True)
class _Flags:
    """Each is a phrase, since not every server has one flag for it."""

    step_budget: str = "the token budget of a step"
    batch_limit: str = "the server's batch limit"
    more_kv: str = "give the KV cache more memory"
    cache_on: str = "the prefix cache is on"
    share_steps: str | None = None  # lets other requests go on beside a long prefill
    offload: str | None = None


_FLAGS = {
    "vllm": _Flags(
        step_budget="--max-num-batched-tokens",
        batch_limit="--max-num-seqs",
        more_kv="raise --gpu-memory-utilization, or use --kv-cache-dtype fp8",
        cache_on="--no-enable-prefix-caching is not set",
        share_steps="set --long-prefill-token-threshold so that short prompts get past a long one",
        offload="--kv-offloading-size",
    ),
    "sglang": _Flags(
        step_budget="--chunked-prefill-size",
        batch_limit="--max-running-requests",
        more_kv="raise --mem-fraction-static or --max-total-tokens, or use --kv-cache-dtype fp8_e4m3",
        cache_on="--disable-radix-cache is not set",
        share_steps="set --enable-mixed-chunk so that replies go on during a prefill",
        offload="--enable-hierarchical-cache",
    ),
    "llamacpp": _Flags(
        step_budget="--batch-size",
        batch_limit="--parallel",
        more_kv="raise --ctx-size",
        cache_on="--no-cache-prompt is not set",
        offload="--cache-ram",
    ),
    "tracekit": _Flags(step_budget="--prefill-chunk", batch_limit="--batch-size", more_kv="raise --cache-tokens"),
}


def remedy(cause: Cause, limit: Limit | None, server: str, replicas: int) -> str:
    flags = _FLAGS.get(server, _Flags())
    more_kv = flags.more_kv[0].upper() + flags.more_kv[1:]
    match cause:
        case "own_prefill":
            return f"Shorten those prompts, or put what they share first. Raising {flags.step_budget} helps a little."
        case "cache_miss":
            routing = " Send each session to one replica." if replicas > 1 else ""
            offload = f" {flags.offload} keeps more prefixes in main memory." if flags.offload else ""
            return f"Check that {flags.cache_on}.{routing} If prefixes are evicted, {flags.more_kv}.{offload}"
        case "other_prefill":
            sharing = f", and {flags.share_steps}" if flags.share_steps else ""
            return f"Lower {flags.step_budget} to shorten each stall{sharing}. Or give prefills a replica of their own."
        case "queue" if limit == "batch":
            return f"Raise {flags.batch_limit}, or add a replica."
        case "queue" if limit == "kv_cache":
            return f"{more_kv}. Or add a replica."
        case "queue":
            return f"Look at {flags.batch_limit}, and at any limit on concurrent requests in a gateway."
        case "batch":
            return f"Add a replica. Lowering {flags.batch_limit} makes steps faster, but then requests queue."
        case "preempted":
            return f"{more_kv}. Or lower {flags.batch_limit}, so that fewer requests share it."
        case "pause":
            return (
                "Read the server's log at that time. Usual reasons are compiling, loading an adapter, a starved CPU, "
                "and a long prompt from a client that is not in this run."
            )
        case "slow_replica":
            return "Compare its GPU's clocks, temperature and flags with the others', or take it out of the pool."
    return "Look outside the engine's steps: at the gateway, the tokenizer, and traffic that is not in this run."
