"""Counts the POSTs that pass without being recorded, so that none is missed in silence."""

import re
from collections import Counter
from collections.abc import Mapping

_MOST_ROUTES = 20
_LONGEST_ROUTE = 100
_ID = re.compile(r"(?<=/)(?=[\w-]*\d)[\w-]{16,}(?=/|$)")  # it would make each request a route, and may be a secret


class UnrecordedRoutes:
    def __init__(self) -> None:
        self.counts = Counter[str]()

    def count(self, path: str, note: str = "") -> None:
        route = _ID.sub("*", path.partition("?")[0][:_LONGEST_ROUTE])
        route = ascii(route)[1:-1] + (f" ({note})" if note else "")  # a path must not control the terminal
        self.counts[route if route in self.counts or len(self.counts) < _MOST_ROUTES else "other routes"] += 1


def unrecorded_summary(counts: Mapping[str, int]) -> str:
    lines = (f"\n{count:>9,}  {route}" for route, count in Counter(counts).most_common())
    return "These requests passed unrecorded, as they are no calls of an API that tracekit knows:" + "".join(lines)
