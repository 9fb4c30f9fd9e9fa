"""Reads each server's own queue and cache figures from /metrics, once a second, beside the run."""

import asyncio
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tracekit.replayer.http.transport import tls_context
from tracekit.replayer.plan import Endpoint
from tracekit.wire.urls import basic_credentials

_SERIES = {
    "waiting": (
        *("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
        *("trtllm_num_requests_waiting", "tgi_queue_size", "lightllm_queue_size"),
    ),
    "running": (
        *("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
        *("trtllm_num_requests_running", "tgi_batch_current_size", "lightllm_num_running_reqs"),
    ),
    "kv_usage": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
        "trtllm_kv_cache_utilization",
    ),
    "cache_hit_tokens": ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"),
    "cache_query_tokens": ("vllm:prefix_cache_queries_total", "sglang:prompt_tokens_total"),
}
_COLUMN_OF = {name: column for column, names in _SERIES.items() for name in names}
_MAX_PAGE_BYTES = 16 << 20
_TRIES_BEFORE_GIVING_UP = 3


def read_metrics(page: str) -> dict[str, float]:
    """The figures on a Prometheus page, summed over engines. Raises ValueError on one that is malformed."""
    # Parsing is slow, and most of a page is histograms.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(tuple(_COLUMN_OF)))
    values = defaultdict(list)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            # SGLang repeats its figures for each priority, and can for each rank of one engine.
            is_repeat = sample.labels.get("priority") or sample.labels.get("tp_rank", "0") != "0"
            if sample.name in _COLUMN_OF and not is_repeat and 0 <= sample.value <= sys.maxsize:
                values[_COLUMN_OF[sample.name]].append(float(sample.value))
    return {column: sum(found) / (len(found) if column == "kv_usage" else 1) for column, found in values.items()}


class Scraper(threading.Thread):
    def __init__(self, endpoints: list[Endpoint], path: str, now: Callable[[], int]) -> None:
        super().__init__(daemon=True)
        self.rows: deque[dict[str, Any]] = deque()
        self._endpoints, self._path, self._now = endpoints, path, now
        self._ending = threading.Event()

    def run(self) -> None:
        asyncio.run(self._scrape_all())

    def finish(self) -> None:
        """Waits a moment for one last reading."""
        self._ending.set()
        self.join(0.5)

    async def _scrape_all(self) -> None:
        async with aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(5), cookie_jar=aiohttp.DummyCookieJar()
        ) as session:
            endpoints, tries, is_last = self._endpoints, 0, False
            answered: set[int] = set()
            while endpoints:
                found = await asyncio.gather(*(self._scrape(session, endpoint) for endpoint in endpoints))
                answered |= {
                    id(endpoint) for endpoint, has_figures in zip(endpoints, found, strict=True) if has_figures
                }
                if (tries := tries + 1) >= _TRIES_BEFORE_GIVING_UP:
                    endpoints = [endpoint for endpoint in endpoints if id(endpoint) in answered]
                if is_last:
                    return
                is_last = self._ending.wait(1)

    async def _scrape(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> bool:
        url, proxy, page = endpoint.url, endpoint.proxy, bytearray()
        with suppress(aiohttp.ClientError, OSError, ValueError):
            async with session.get(
                url.origin + url.route(self._path),
                headers=endpoint.headers,
                allow_redirects=False,
                ssl=tls_context(endpoint.ca_data, endpoint.insecure) if url.scheme == "https" else True,
                proxy=proxy.origin if proxy else None,
                proxy_headers={"Proxy-Authorization": basic_credentials(proxy.userinfo)}
                if proxy and proxy.userinfo
                else None,
            ) as reply:
                at_ns = self._now()
                while len(page) < _MAX_PAGE_BYTES and (data := await reply.content.readany()):
                    page += data
            if figures := read_metrics(page.decode(errors="replace")):
                self.rows.append({"at_ns": at_ns, "url": str(url), **figures})
                return True
        return False
