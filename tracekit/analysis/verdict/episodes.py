"""The stretches of a run in which there was a backlog, and those in which it was overloaded."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.verdict.backlog import LEAST_BACKLOG, Arrivals, Times, held_most, open_at, ran_away
from tracekit.analysis.verdict.parts import Place, owns_a_queue, suspects

# Any queue has its brief pile-ups. One is worth telling if a user would have noticed it, or if it held this many.
NOTICED_S, _NOTICED_BACKLOG = 1.0, 20
# A stretch shorter than this is an instant, and has no rate.
_INSTANT_S = 0.01
_MOST = 0.9  # the last tenth of a backlog leaves a server that is no longer full
# A backlog held a request up if that lost this part of the longest delay. Other parts of the run were clear of it if
# under this share of their requests did.
_HELD_PART, _FEW_HELD = 0.1, 0.1


@dataclass(frozen=True)
class Episode:
    """A backlog grew from `from_s` to `peak_s`, which is the stretch of the two rates, and was gone at `to_s`."""

    from_s: float
    peak_s: float
    to_s: float
    peak_backlog: int
    longest_delay_s: float
    offered_per_s: float | None  # None if all came at once
    sustained_per_s: float | None
    drained: bool  # while requests were still arriving
    share_of_run: float
    growing_share: float
    overloaded: bool = False
    where: str | None = None  # such as "replica 2", if its figures are of a part of the run
    clear: bool = True  # always, as only those beyond a brief pile-up are listed


def rates_between(rows: pl.DataFrame, from_s: float, to_s: float) -> tuple[float | None, float | None]:
    """The requests a second that came due in the stretch, and that ended well in it."""
    return _rate(rows["start"].to_numpy(), from_s, to_s), _rate(_finish_times(rows), from_s, to_s)


def _finish_times(rows: pl.DataFrame) -> Times:
    return np.sort(rows.select(pl.col("end").filter(metrics.is_ok())).to_series().to_numpy())


class _Finder:
    """The episodes of a timeline, or of one part of it."""

    def __init__(self, rows: pl.DataFrame, arrivals: Arrivals) -> None:
        self._arrivals = arrivals
        self._starts, self._ends = rows["start"].to_numpy(), _finish_times(rows)
        late = rows.filter(pl.col("overdue") > 0).with_columns(since=pl.col("until") - pl.col("overdue")).sort("since")
        self._late = {name: late[name].to_numpy() for name in ("since", "until", "wanted", "overdue", "allowed")}
        self._counts = open_at(self._late["since"], self._late["until"], self._late["since"])

    def stretches(self) -> list[tuple[float, float]]:
        """Each lasts while LEAST_BACKLOG requests are overdue, and begins when the first of them came."""
        since, until = self._late["since"], np.sort(self._late["until"])
        too_few = until[open_at(since, until, until) < LEAST_BACKLOG]
        enough = np.flatnonzero(self._counts >= LEAST_BACKLOG)
        endings, firsts = np.unique(too_few[np.searchsorted(too_few, since[enough], "right")], return_index=True)
        found: list[tuple[float, float]] = []
        for place, to_s in zip(enough[firsts].tolist(), endings.tolist(), strict=True):
            from_s = float(self._late["wanted"][max(place + 1 - LEAST_BACKLOG, 0) : place + 1].min())
            while found and from_s <= found[-1][1]:
                from_s = min(from_s, found.pop()[0])
            found.append((from_s, to_s))
        return found

    def episode(self, from_s: float, to_s: float, ran_away_at: float | None = None) -> Episode:
        first, last = self._arrivals.first, self._arrivals.ends[-1]
        inside = slice(*np.searchsorted(self._late["since"], [from_s, to_s]))
        counts = self._counts[inside]
        peak_s = ran_away_at or min(float(self._late["since"][inside][counts.argmax()]), last)
        lag_s = float(np.median(self._late["allowed"][inside]))
        from_s = self._onset(min(from_s, peak_s), peak_s, lag_s)
        return Episode(
            from_s=from_s,
            peak_s=peak_s,
            to_s=to_s,
            peak_backlog=int(counts.max()),
            longest_delay_s=float(self._late["overdue"][inside].max()),
            offered_per_s=_rate(self._starts, from_s, peak_s),
            sustained_per_s=_rate(self._ends, from_s, peak_s),
            drained=to_s < last and ran_away_at is None,
            share_of_run=(min(to_s, last) - from_s) / (last - first or 1),
            growing_share=(peak_s - from_s) / (last - first or 1),
        )

    def _onset(self, from_s: float, peak_s: float, lag_s: float) -> float:
        """From when on the arrivals outran the rate that the server kept once it was surely full.

        That can be up to `lag_s` before `from_s`, since the batch fills before any request is overdue.
        """
        first = np.searchsorted(self._starts, from_s - lag_s)
        after = np.searchsorted(self._starts, peak_s, "right")
        starts = self._starts[first:after]
        if not len(starts) or not len(self._ends):
            return from_s
        # The server stays full until it has finished most of what had come by the peak.
        full_until = self._ends[min(int(first + _MOST * len(starts)), len(self._ends) - 1)]
        rate = _rate(self._ends, (from_s + peak_s) / 2, max(full_until, peak_s)) or 0
        return float(starts[np.argmin(np.arange(len(starts)) - rate * starts)])


def _rate(times: Times, from_s: float, to_s: float) -> float | None:
    count = np.searchsorted(times, to_s, "right") - np.searchsorted(times, from_s)
    return float(count / (to_s - from_s)) if to_s - from_s >= _INSTANT_S else None


def _episodes(rows: pl.DataFrame, arrivals: Arrivals, *, has_own_queue: bool = True) -> list[Episode]:
    finder = _Finder(rows, arrivals)
    runaways = [end for end in arrivals.ends if ran_away(rows, arrivals.first, end)]
    is_mostly_held = has_own_queue and held_most(rows, arrivals)
    episodes = []
    for from_s, to_s in finder.stretches():
        ran_away_at = next((end for end in runaways if end <= to_s), None)
        runaways = [end for end in runaways if end > to_s]
        episode = finder.episode(from_s, to_s, ran_away_at)
        if ran_away_at is not None or (is_mostly_held and episode.longest_delay_s > arrivals.long_delay_s):
            episodes.append(replace(episode, overloaded=True))
        elif episode.longest_delay_s >= NOTICED_S or episode.peak_backlog >= _NOTICED_BACKLOG:
            episodes.append(episode)
    return episodes


def _backlogged(overdue: str) -> pl.Expr:
    return pl.col(overdue).sum() * ((pl.col(overdue) > 0).sum() >= LEAST_BACKLOG)


def find_episodes(rows: pl.DataFrame, arrivals: Arrivals) -> list[Episode]:
    """The episodes of a timeline. Where only some replicas, models or groups were overloaded, theirs name them."""
    whole = _episodes(rows, arrivals)
    for column, parts in suspects(rows, _backlogged("overdue")):
        found = {name: _episodes(part, arrivals, has_own_queue=owns_a_queue(column)) for name, part in parts.items()}
        sick = {name: [one for one in episodes if one.overloaded] for name, episodes in found.items()}
        named = [replace(one, where=str(Place(column, (name,)))) for name in sick for one in sick[name]]
        if not named:
            continue
        others = rows.filter(~Place(column, tuple(name for name in sick if sick[name])).holds)
        if not any(one.overloaded for one in whole) or _were_on_time(others, named[0], arrivals):
            unexplained = [one for one in whole if not any(_overlap(one, other) for other in named)]
            return sorted([*unexplained, *named], key=lambda one: one.from_s)
    return whole


def _overlap(one: Episode, other: Episode) -> bool:
    return one.from_s <= other.to_s and other.from_s <= one.to_s


def _were_on_time(rows: pl.DataFrame, during: Episode, arrivals: Arrivals) -> bool:
    share = share_held(rows, during)
    return share is not None and share < _FEW_HELD and not any(one.overloaded for one in _episodes(rows, arrivals))


def share_held(rows: pl.DataFrame, episode: Episode) -> float | None:
    """Of the requests that came once the backlog was well under way, the share that it held up."""
    came = pl.col("start").is_between((episode.from_s + episode.peak_s) / 2, episode.peak_s)
    share: float | None = (
        rows.filter(came).select((pl.col("overdue") > episode.longest_delay_s * _HELD_PART).mean()).item()
    )
    return share


def may_hide_overload(rows: pl.DataFrame, arrivals: Arrivals) -> bool:
    """Whether the run, or a part, is overloaded if the requests that were not timed fared as their worst neighbours."""
    if (rows["at_worst"] == rows["overdue"]).all():
        return False
    judged = [(rows, True)]
    for column, parts in suspects(rows, _backlogged("at_worst")):
        judged += [(part, owns_a_queue(column)) for part in parts.values()]
    return any(
        any(ran_away(part, arrivals.first, end, "at_worst") for end in arrivals.ends)
        or (has_own_queue and held_most(part, arrivals, "at_worst"))
        for part, has_own_queue in judged
    )
