"""Requests outside the run, such as probes. They use the loop's own connections, and are not logged."""

from collections.abc import Iterable
from typing import Any, Self

from msgspec.structs import replace

from tracekit.common.jsonio import loads
from tracekit.common.units import MS
from tracekit.replayer.http.client import Client
from tracekit.replayer.http.clock import Clock
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.plan import Deadlines, Endpoint, RequestSettings, Row
from tracekit.replayer.worker.requests import Request, RequestBuilder, http_head
from tracekit.replayer.worker.schedule import Family, Task
from tracekit.run.schema import CHUNKS
from tracekit.run.timing import Columns
from tracekit.wire.apis import APIS, DEFAULT_API

_AT_ONCE = 4


def request_for(row: Row, builder: RequestBuilder) -> Request:
    """The request for a row that has no base."""
    return builder.request(Task(row, Family(1, 0)))


class Caller:
    def __init__(self, endpoints: list[Endpoint], deadlines: Deadlines) -> None:
        self.endpoints = endpoints
        self._chunk_columns: Columns = [[] for _ in CHUNKS]
        self._client = Client(endpoints, deadlines, Clock(), self._chunk_columns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()
        self._client.poller.close()

    def call(self, rows: Iterable[Row], settings: RequestSettings) -> list[Exchange]:
        builder = RequestBuilder(settings, self.endpoints)
        return self.send(request_for(row, builder) for row in rows)

    def chunks(self, column: str) -> list[Any]:
        """One column of the latest request's chunks."""
        return self._chunk_columns[CHUNKS.names.index(column)]

    def get(self, endpoint: int, path: str) -> tuple[Exchange, Any]:
        """The exchange, and the reply's JSON if it is a success and has any."""
        # A server may want its own API's headers here too, such as a version.
        headers = {name: value for api in APIS.values() for name, value in api.headers({}).items()}
        asked = replace(self.endpoints[endpoint], headers=headers | self.endpoints[endpoint].headers)
        (exchange,) = self.send([Request(DEFAULT_API, endpoint, http_head(asked, path), b"")])
        body = b"".join(self.chunks("data")) if exchange.http_status == 200 else b""
        try:
            return exchange, loads(body)
        except ValueError:
            return exchange, None

    def send(self, requests: Iterable[Request]) -> list[Exchange]:
        client, exchanges = self._client, []
        for request in requests:
            self._wait_until_fewer_than(_AT_ONCE)
            for column in self._chunk_columns:
                column.clear()
            exchanges.append(client.send(request))
        self._wait_until_fewer_than(1)
        return exchanges

    def _wait_until_fewer_than(self, in_flight: int) -> None:
        client = self._client
        while sum(len(pool.busy) for pool in client.pools) >= in_flight:
            client.poller.wait(client.clock.now() + 50 * MS)
            client.poller.serve()
            client.give_up_on_overdue(client.clock.now())
            for pool in client.pools:
                pool.catch_up()
        client.ended.clear()
        client.started.clear()
