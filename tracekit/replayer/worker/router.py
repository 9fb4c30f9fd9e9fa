"""Says which server gets a request. Real --urls and a twin's replicas are routed by the same code."""

from bisect import bisect_left
from collections.abc import Container, Sequence

from tracekit.replayer.worker.prefixes import prefix_of
from tracekit.replayer.worker.schedule import Task
from tracekit.run.options import RouterName

# A server that knows a whole prompt gets it until it has this many more requests in flight than another, or as many
# more as the servers have on average. Less would scatter conversations, and more would pile a popular prefix on one.
_WHOLE_MATCH_REQUESTS = 4
_REMEMBERED_BLOCKS = 100_000  # for each server, at least; more than a KV cache holds


class _SentBlocks:
    """The blocks that were lately sent to one server. The older half is forgotten each time the newer is full."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, keys: Sequence[int]) -> None:
        if len(self._newer) > _REMEMBERED_BLOCKS:
            self._older, self._newer = self._newer, set()
        self._newer.update(keys)

    def known(self, keys: Sequence[int]) -> int:
        """How many of a prompt's first blocks it was sent."""
        newer, older = self._newer, self._older
        return bisect_left(keys, True, key=lambda key: key not in newer and key not in older)


class Router:
    """It knows only what a real one would: what it sent where, and what has ended."""

    def __init__(self, policy: RouterName, servers: int, warm: Container[int] = ()) -> None:
        self._policy = policy if servers > 1 else "session"
        self._servers, self._warm = servers, warm
        self._in_flight = [0] * servers
        self._sent = [_SentBlocks() for _ in range(servers if policy == "prefix" else 0)]
        self._next = 0  # whose turn it is, among servers that are equally good

    @property
    def keeps_sessions_together(self) -> bool:
        return self._policy == "session"

    def prepare(self, task: Task) -> None:
        """Do ahead of time what `choose` would otherwise do when the request is due."""
        if self._policy == "prefix":
            prefix_of(task, self._warm)

    def choose(self, task: Task) -> int:
        """The request counts as in flight there until `ended`."""
        if self._policy == "session":
            server = task.row.family % self._servers
        elif self._policy == "round-robin":
            server = self._next
        elif self._policy == "least-loaded":
            server = self._cheapest(self._in_flight)
        else:
            server = self._by_prefix(task)
        self._next = (server + 1) % self._servers
        self._in_flight[server] += 1
        return server

    def ended(self, server: int) -> None:
        self._in_flight[server] -= 1

    def _by_prefix(self, task: Task) -> int:
        prefix = prefix_of(task, self._warm)
        whole_match = max(_WHOLE_MATCH_REQUESTS, sum(self._in_flight) / self._servers)
        costs = []
        for in_flight, sent in zip(self._in_flight, self._sent, strict=True):
            blocks = sent.known(prefix.keys)
            known_share = prefix.ends[blocks - 1] / prefix.tokens if blocks else 0
            costs.append(in_flight - whole_match * known_share)
        server = self._cheapest(costs)
        self._sent[server].add(prefix.keys)
        return server

    def _cheapest(self, costs: Sequence[float]) -> int:
        in_turn = [*costs[self._next :], *costs[: self._next]]
        return (self._next + in_turn.index(min(in_turn))) % self._servers
