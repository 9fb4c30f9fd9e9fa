"""The groupings of --by."""

import polars as pl

from tracekit.analysis import GROUPINGS, metrics
from tracekit.common.errors import InputError

_NAMES = {"group": pl.col("group"), "model": pl.col("model"), "url": pl.col("url"), "replica": pl.col("replica")}
_SIZES = {
    "turn": pl.col("turn"),
    # The trace's length comes first: it is known for a failed request too, and is the same in every run.
    "input-length": pl.coalesce("asked_input_tokens", "input_tokens"),
    "uncached-length": metrics.uncached_tokens(),
}
_SINGLE_TURNS, _MOST_GROUPS = 8, 200


def check_grouping(by: str | None) -> None:
    if by is not None and by not in GROUPINGS:
        raise InputError(f"--by: {by!r} is not a grouping. Choose from {', '.join(GROUPINGS)}.")


def group_label(by: str) -> pl.Expr:
    """A request's group, as text. Lengths and late turns fall into ranges that double."""
    if by in _NAMES:
        return _NAMES[by].fill_null("unknown").alias("label")
    size = _SIZES[by]
    low = pl.lit(2, pl.Int64).pow(63 - size.clip(1).bitwise_leading_zeros())
    alone = size < (_SINGLE_TURNS if by == "turn" else 2)
    label = pl.when(alone).then(size.cast(pl.String)).otherwise(pl.format("{}-{}", low, 2 * low - 1))
    return label.fill_null("unknown").alias("label")


def split(requests: pl.DataFrame, by: str) -> dict[str, pl.DataFrame]:
    """The requests of each group, by label, in the groups' natural order. Past 200, the smallest become one."""
    sizes = requests.group_by(group_label(by)).len().sort("len", "label", descending=[True, False])
    rare = group_label(by).is_in(sizes["label"].slice(_MOST_GROUPS).implode())
    label = pl.when(rare).then(pl.lit("all others")).otherwise(group_label(by))
    ordered = requests.sort(rare, (_NAMES | _SIZES)[by], nulls_last=True, maintain_order=True)
    return {str(name): rows for (name,), rows in ordered.group_by(label, maintain_order=True)}
