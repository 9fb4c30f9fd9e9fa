"""Reads each server's own queue and cache figures from /metrics, once a second, beside the run."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp

from tracekit.replayer.driver.prometheus import MetricsPage
from tracekit.replayer.http.transport import tls_context
from tracekit.replayer.plan import MetricsSource
from tracekit.wire.urls import basic_credentials

_MAX_PAGE_BYTES = 16 << 20
_TRIES_BEFORE_GIVING_UP = 3
_READINGS_BEFORE_THE_RUN = 6  # enough for a router to have shown two of its replicas
_TIMEOUT_S = 5


class MetricsReader:
    """The readings of one source."""

    def __init__(self, source: MetricsSource) -> None:
        self.source = source
        self.latest: MetricsPage | None = None  # None unless the latest reading had figures
        self.has_answered = False
        self.is_mixed = False  # its readings come from several replicas, so they are no series

    async def read(self, session: aiohttp.ClientSession) -> None:
        earlier, self.latest = self.latest, None
        try:
            page = MetricsPage(await self._fetch(session))
        except (aiohttp.ClientError, OSError, ValueError):
            return
        if page.figures():
            # A server that restarts is down for a reading in between, so it has no earlier page.
            self.is_mixed |= earlier is not None and not page.can_follow(earlier)
            self.latest, self.has_answered = page, True

    async def _fetch(self, session: aiohttp.ClientSession) -> str:
        endpoint, page = self.source.endpoint, bytearray()
        url, proxy = endpoint.url, endpoint.proxy
        proxy_headers = {"Proxy-Authorization": basic_credentials(proxy.userinfo)} if proxy and proxy.userinfo else None
        async with session.get(
            url.origin + self.source.route,
            headers=endpoint.headers,
            allow_redirects=False,
            ssl=tls_context(endpoint.ca_data, endpoint.insecure) if url.scheme == "https" else True,
            proxy=proxy.origin if proxy else None,
            proxy_headers=proxy_headers,
        ) as reply:
            while len(page) < _MAX_PAGE_BYTES and (data := await reply.content.readany()):
                page += data
        return page.decode(errors="replace")


def read_before_the_run(sources: list[MetricsSource]) -> list[MetricsReader]:
    """Reads each source a few times in a row, to learn whether it has figures and whether they are one server's."""

    async def read_often(reader: MetricsReader, session: aiohttp.ClientSession) -> None:
        for _ in range(_READINGS_BEFORE_THE_RUN):
            await reader.read(session)
            if reader.latest is None:
                return

    async def read_all() -> None:
        async with _session() as session:
            await asyncio.gather(*(read_often(reader, session) for reader in readers))

    readers = [MetricsReader(source) for source in sources]
    with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread already runs an event loop
        thread.submit(asyncio.run, read_all()).result()
    return readers


class Scraper(threading.Thread):
    def __init__(self, sources: list[MetricsSource], now: Callable[[], int]) -> None:
        super().__init__(daemon=True)
        self.rows: deque[dict[str, Any]] = deque()
        self._readers, self._now = [MetricsReader(source) for source in sources], now
        self._ending = threading.Event()

    @property
    def mixed(self) -> list[str]:
        """The sources whose readings turned out to come from several replicas."""
        return [reader.source.name for reader in self._readers if reader.is_mixed]

    def run(self) -> None:
        asyncio.run(self._scrape_all())

    def finish(self) -> None:
        """Waits a moment for one last reading."""
        self._ending.set()
        self.join(0.5)

    async def _scrape_all(self) -> None:
        async with _session() as session:
            readers, tries, is_last = self._readers, 0, False
            while readers:
                await asyncio.gather(*(self._scrape(reader, session) for reader in readers))
                tries += 1
                if is_last:
                    return
                if tries >= _TRIES_BEFORE_GIVING_UP:
                    readers = [reader for reader in readers if reader.has_answered and not reader.is_mixed]
                is_last = self._ending.wait(1)

    async def _scrape(self, reader: MetricsReader, session: aiohttp.ClientSession) -> None:
        await reader.read(session)
        if reader.latest and not reader.is_mixed:
            self.rows.append({"at_ns": self._now(), "url": reader.source.name, **reader.latest.figures()})


def _session() -> aiohttp.ClientSession:
    # A balancer keeps a connection on one replica, whose figures would then pass for those of all.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True),
        timeout=aiohttp.ClientTimeout(_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
