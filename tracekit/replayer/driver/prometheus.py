"""Reads a server's /metrics page: its queue and cache figures, and how its engine is set up."""

import sys
from collections import defaultdict
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from tracekit.run.schema import EngineInfo

# Routers and collectors rewrite `sglang:x` as `sglang_x`, so every name here has the underscore.
_SERIES = {
    "waiting": (
        *("vllm_num_requests_waiting", "sglang_num_queue_reqs", "llamacpp_requests_deferred"),
        *("trtllm_num_requests_waiting", "tgi_queue_size", "lightllm_queue_size"),
    ),
    "running": (
        *("vllm_num_requests_running", "sglang_num_running_reqs", "llamacpp_requests_processing"),
        *("trtllm_num_requests_running", "tgi_batch_current_size", "lightllm_num_running_reqs"),
    ),
    "kv_usage": (
        *("vllm_kv_cache_usage_perc", "vllm_gpu_cache_usage_perc"),
        *("sglang_token_usage", "trtllm_kv_cache_utilization"),
    ),
    "cache_hit_tokens": ("vllm_prefix_cache_hits_total", "sglang_cached_tokens_total"),
    "cache_query_tokens": ("vllm_prefix_cache_queries_total", "sglang_prompt_tokens_total"),
    "preemptions": ("vllm_num_preemptions_total", "sglang_num_retracted_requests_total"),
}
# SGLang lists a counter only once it has counted something. The series on the right shows that it would.
_ZERO_BESIDE = {"cache_hit_tokens": "sglang_prompt_tokens_total", "preemptions": "sglang_page_size"}
_COUNTERS = (
    *(name for names in _SERIES.values() for name in names if name.endswith("_total")),
    *("vllm_prompt_tokens_total", "vllm_generation_tokens_total", "sglang_generation_tokens_total"),
    *("llamacpp_prompt_tokens_total", "llamacpp_tokens_predicted_total"),
)
_STARTED = "process_start_time_seconds"
_VLLM_CACHE = "vllm_cache_config_info"
_SGLANG_KV_TOKENS, _SGLANG_BLOCK_TOKENS = "sglang_max_total_num_tokens", "sglang_page_size"
_WANTED = {
    *(name for names in _SERIES.values() for name in names),
    *(*_COUNTERS, _STARTED, _VLLM_CACHE, _SGLANG_KV_TOKENS, _SGLANG_BLOCK_TOKENS),
}
_WANTED_AS_WRITTEN = (*_WANTED, *(name.replace("_", ":", 1) for name in _WANTED))
# Ranks that differ only in these labels work on one batch, and each of them can report it.
_RANK_LABELS = ("pp_rank", "tp_rank", "moe_ep_rank")
# vLLM lists these series only when the feature is on.
_VLLM_SPECULATES = ("spec_decode_",)
_VLLM_TRANSFERS_KV = ("nixl_", "mooncake_xfer_")
_VLLM_OFFLOADS = ("kv_offload_", "simple_kv_offload_", "mooncake_store_", "hf3fs_")


class MetricsPage:
    def __init__(self, text: str) -> None:
        """Raises ValueError if a line that it needs is malformed."""
        self._text = text
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        # Parsing is slow, and most of a page is histograms.
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED_AS_WRITTEN))
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                if 0 <= sample.value <= sys.maxsize:
                    self._samples[sample.name.replace(":", "_")].append(sample)

    def figures(self) -> dict[str, float]:
        """Columns of a run's `server` table, over all the engines on the page."""
        figures = {column: 0.0 for column, sign in _ZERO_BESIDE.items() if self._values(sign)}
        for column, names in _SERIES.items():
            if values := next(filter(None, map(self._values, names)), None):
                figures[column] = fmean(values) if column == "kv_usage" else sum(values)
        return figures

    def can_follow(self, earlier: "MetricsPage") -> bool:
        """Whether one process can have written both pages: it keeps its start time, and its counters never fall."""
        if self._values(_STARTED) != earlier._values(_STARTED):
            return False
        return all(sum(self._values(name)) >= sum(earlier._values(name)) for name in _COUNTERS)

    def engine(self) -> EngineInfo:
        if configs := self._samples[_VLLM_CACHE]:
            return self._vllm_engine(configs)
        kv_tokens, block_tokens = self._values(_SGLANG_KV_TOKENS), self._values(_SGLANG_BLOCK_TOKENS)
        return EngineInfo(
            ranks=len(kv_tokens) or None,
            kv_tokens=int(min(kv_tokens, default=0)) or None,
            block_tokens=int(min(block_tokens, default=0)) or None,
        )

    def _vllm_engine(self, configs: list[Sample]) -> EngineInfo:
        numbers = {name: int(value) for name, value in configs[0].labels.items() if value.isdecimal()}
        in_blocks = numbers.get("num_gpu_blocks", 0) * numbers.get("block_size", 0)
        offloading_size = configs[0].labels.get("kv_offloading_size", "None")
        return EngineInfo(
            ranks=len(configs),
            kv_tokens=numbers.get("kv_cache_size_tokens") or in_blocks or None,
            block_tokens=numbers.get("block_size"),
            speculative=self._vllm_lists(_VLLM_SPECULATES),
            separate_prefill=self._vllm_lists(_VLLM_TRANSFERS_KV),
            cache_offload=self._vllm_lists(_VLLM_OFFLOADS) or offloading_size not in ("None", ""),
        )

    def _vllm_lists(self, beginnings: tuple[str, ...]) -> bool:
        return any(f"\nvllm{mark}{beginning}" in self._text for beginning in beginnings for mark in ":_")

    def _values(self, name: str) -> list[float]:
        """The series' values, with nothing counted twice."""
        samples = self._samples[name]
        # With priorities, SGLang gives a gauge for each, and their total under the empty one.
        samples = [sample for sample in samples if not sample.labels.get("priority")] or samples
        by_batch: dict[frozenset[tuple[str, str]], float] = {}
        for sample in sorted(samples, key=_rank):
            labels = frozenset(label for label in sample.labels.items() if label[0] not in _RANK_LABELS)
            by_batch.setdefault(labels, float(sample.value))
        return list(by_batch.values())


def _rank(sample: Sample) -> list[str]:
    return [sample.labels.get(label, "").zfill(6) for label in _RANK_LABELS]
