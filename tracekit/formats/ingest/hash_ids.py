"""Turns the hash ids of public traces into blocks, each stored once in its session."""

import numpy as np
import polars as pl

from tracekit.formats.ingest.source import Source
from tracekit.trace.graph import first_alike
from tracekit.trace.history import IS_REPLAYED, added_column
from tracekit.trace.ids import Ints, key_of, mix


def with_blocks(source: Source, rows: pl.DataFrame, block_size: int, shared_scope: str | None = None) -> pl.DataFrame:
    """Rows in arrival order, with `added`, `base` and `keep` in place of `hash_ids`.

    The ids mean nothing outside this file, unless it names a scope that it shares with others.
    """
    prompts = rows["input_tokens"].to_numpy().astype(np.int64)
    listed = rows["hash_ids"].list.len().fill_null(0).to_numpy().astype(np.int64)
    given = rows["hash_ids"].filter(listed > 0).explode().to_numpy()
    size = _block_size(source, rows["at"], prompts, listed, block_size)
    file_key = key_of(b"".join(values.tobytes() for values in (given, prompts, rows["arrival_ns"].to_numpy())))

    # What the listed ids leave over of a prompt is one more block, which no other request shares.
    lengths = listed + ((listed * size < prompts) | (listed == 0))
    starts, row = np.cumsum(lengths) - lengths, np.repeat(np.arange(rows.height), lengths)
    position = np.arange(len(row)) - starts[row]
    is_listed = position < listed[row]
    ids = mix(row, file_key)
    ids[is_listed] = given
    tokens = np.where(is_listed, np.minimum(prompts[row] - position * size, size), prompts[row] - position * size)

    # Some sources give a block the same id after any prefix. A running sum makes each id stand for all before it.
    terms = mix(ids, mix(position, key_of(shared_scope) if shared_scope else file_key))
    sums = np.cumsum(terms)
    chained = sums - (sums - terms)[starts][row]
    return rows.drop("hash_ids").with_columns(_turns(rows, row, starts, chained, tokens))


def _block_size(source: Source, at: pl.Series, prompts: Ints, listed: Ints, usual: int) -> int:
    """The format's usual size, or the one that explains every row's number of ids."""
    size, has_ids = source.options.block_size or usual, listed > 0
    for known in [size] if source.options.block_size else [usual, *(2**power for power in range(14))]:
        if ((listed == prompts // known) | (listed == -(-prompts // known)))[has_ids].all():
            if known != size:
                source.notes.append(f"the hash ids fit blocks of {known} tokens, not the usual {usual}")
            return known
    if len(excess := np.flatnonzero(listed > -(-prompts // size))):
        row = int(excess[0])
        why = f"has {listed[row]} hash ids, too many for {prompts[row]} tokens in blocks of {size}. Give --block-size."
        raise source.error(why, at[row])
    source.count(
        f"prompts longer than their {size}-token blocks, with the rest unshared", (listed < prompts // size).sum()
    )
    return size


def _turns(rows: pl.DataFrame, row: Ints, starts: Ints, ids: Ints, tokens: Ints) -> list[pl.Series]:
    """A session's prompts form a tree. Each row adds its new blocks, cut into messages where later rows branch off."""
    alone = pl.col("session").is_null() | ~IS_REPLAYED
    tree = rows.select(pl.when(alone).then(-1 - pl.int_range(pl.len())).otherwise(pl.col("session").rank("dense")))
    first = first_alike(mix(mix(ids, tokens), tree.to_series().to_numpy()[row]).view(np.uint64))
    is_new = first == np.arange(len(row))
    shared = np.bincount(row[~is_new], minlength=rows.height)
    branch = first[(starts + shared - 1).clip(0)]  # each row's last shared block, where it was first stored
    ends_message = np.zeros(len(row), np.bool_)
    ends_message[branch[shared > 0]] = True
    keep = np.bincount(row[~is_new & ends_message[first]], minlength=rows.height)
    ends_message[np.r_[starts[1:], len(row)] - 1] = True
    ends = np.flatnonzero(ends_message[is_new])
    added = added_column(
        messages_per_row=np.bincount(row[is_new][ends], minlength=rows.height),
        roles=["user"],
        role_of_message=np.zeros(len(ends), np.int8),
        blocks_per_message=np.diff(ends, prepend=-1),
        block_ids=ids[is_new],
        block_tokens=tokens[is_new],
    )
    opens = pl.Series(shared == 0)
    return [
        added,
        rows["id"].gather(row[branch]).alias("base").set(opens, None),
        pl.Series("keep", keep).set(opens, None),
    ]
