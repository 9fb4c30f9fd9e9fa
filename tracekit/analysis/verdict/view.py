"""The table of a run's backlogs."""

from collections.abc import Iterator, Sequence

from tracekit.analysis.render.view import Cell, Table, moment, stretch
from tracekit.analysis.verdict.figures import EpisodeFigures

_MOST_EPISODES = 5


def episode_tables(episodes: Sequence[EpisodeFigures]) -> Iterator[Table]:
    """From `load.episodes` of a report. The rates are those of the stretch in the first column."""
    worst = sorted(episodes, key=lambda episode: -episode["longest_delay_s"])[:_MOST_EPISODES]
    rows: list[list[Cell]] = [
        [
            stretch(episode["from_s"], episode["peak_s"]) + (f", {episode['where']}" if episode["where"] else ""),
            episode["offered_per_s"],
            episode["sustained_per_s"],
            episode["peak_backlog"],
            episode["longest_delay_s"],
            f"at {moment(episode['to_s'])}" if episode["drained"] else "no",
        ]
        for episode in sorted(worst, key=lambda episode: episode["from_s"])
    ]
    if rows:
        more = f"The worst of {len(episodes)}; --json has them all." if len(episodes) > len(rows) else ""
        yield Table(["Backlog grew", "offered/s", "sustained/s", "to requests", "late by (s)", "drained"], rows, more)
