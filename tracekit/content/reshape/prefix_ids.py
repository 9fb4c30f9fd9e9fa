"""Lets messages with text stand beside blocks: each gets an id for the whole prompt up to its end."""

from array import array

import numpy as np
import polars as pl

from tracekit.common.jsonio import loads
from tracekit.content.warm import message_key
from tracekit.trace.graph import positions_of
from tracekit.trace.history import messages_of
from tracekit.trace.ids import Ints
from tracekit.wire.apis import APIS


class PrefixIds:
    """Takes a trace's batches in order, and keeps three numbers for each message with text."""

    def __init__(self, row_ids: Ints) -> None:
        self.ids = array("q")
        self.previous = array("i")  # the number of the message before it in its prompt, or -1
        self._depths = array("i")
        self._row_ids, self._rows_taken = row_ids, 0
        self._last_of_row = array("i", [-1]) * len(row_ids)

    def blocks(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The next rows' `row`, `role`, `block` and `ends_message`. A message with text is one block."""
        rows = rows.with_row_index("row", self._rows_taken)
        self._rows_taken += rows.height
        with_text, first = rows.filter(pl.col("options").is_not_null()), len(self.ids)
        self._add(with_text)
        of_text = messages_of(with_text).select(
            "row", "role", block=np.array(self.ids[first:], np.int64), ends_message=True
        )
        return pl.concat([_stored_blocks(rows), of_text])

    def _add(self, rows: pl.DataFrame) -> None:
        base = rows["base"]
        base_rows = np.where(base.is_null(), -1, positions_of(base.fill_null(0).to_numpy(), self._row_ids))
        for row, api, keep, added, base_row in rows.select(
            "row", "api", "keep", "added", base_row=base_rows
        ).iter_rows():
            last = self._last_of_row[base_row] if base_row >= 0 else -1
            while last >= 0 and keep is not None and self._depths[last] > keep:
                last = self.previous[last]
            for message in added:
                if last >= 0:
                    self.ids.append(hash((self.ids[last], message["json"])))
                else:  # as the model sees it, so that a billing block does not hide a common system prompt
                    self.ids.append(message_key(0, APIS[api].read(loads(message["json"]), message["role"])))
                self._depths.append(self._depths[last] + 1 if last >= 0 else 1)
                self.previous.append(last)
                last = len(self.ids) - 1
            self._last_of_row[row] = last


def _stored_blocks(rows: pl.DataFrame) -> pl.DataFrame:
    blocks = (
        messages_of(rows)
        .select("row", "role", "blocks")
        .with_row_index("message")
        .explode("blocks")
        .drop_nulls("blocks")
    )
    ends_message = pl.col("message").ne_missing(pl.col("message").shift(-1))
    return blocks.select("row", "role", block=pl.col("blocks").struct["id"], ends_message=ends_message)
