"""Ways to make a run worse, none of which may improve a verdict."""

import polars as pl

_TOKEN_TIMES = ("first_token_ns", "first_answer_ns", "last_token_ns")
_OUTPUT = (*_TOKEN_TIMES, "output_tokens", "output_chunks", "input_tokens")


def _where(chosen, **values):
    return [pl.when(chosen).then(value).otherwise(name).alias(name) for name, value in values.items()]


def fail(rows, chosen, kind="http_500", *, status="failed", at_once=True):
    """They end with no output: as soon as they were sent, or when they would have ended."""
    code = int(kind.removeprefix("http_")) if kind.startswith("http_") else None
    end = pl.col("sent_ns") + 1_000_000 if at_once else pl.col("end_ns")
    outcome = {"status": pl.lit(status), "error_kind": pl.lit(kind), "http_status": pl.lit(code), "end_ns": end}
    return rows.with_columns(_where(pl.Series(chosen), **dict.fromkeys(_OUTPUT), **outcome))


def lose_token_times(rows, chosen):
    return rows.with_columns(_where(pl.Series(chosen), **dict.fromkeys(_TOKEN_TIMES)))


def delay(rows, chosen, seconds):
    """Their whole replies come later."""
    later = {name: pl.col(name) + int(seconds * 1e9) for name in (*_TOKEN_TIMES, "end_ns")}
    return rows.with_columns(_where(pl.Series(chosen), **later))


LOSSES = {
    "fail at once": fail,
    "fail in the end": lambda rows, chosen: fail(rows, chosen, at_once=False),
    "turn away": lambda rows, chosen: fail(rows, chosen, "http_429"),
    "bad gateway": lambda rows, chosen: fail(rows, chosen, "http_502"),
    "fail on the client": lambda rows, chosen: fail(rows, chosen, "client_ports"),
    "hang up": lambda rows, chosen: fail(rows, chosen, "hung_up", status="cancelled"),
    "lose token times": lose_token_times,
}


def victims(rng, rows):
    """From one request to most of them: the slowest, the quickest, the last, a stretch, or any."""
    count = max(int(rows.height * rng.choice([0, 0.003, 0.009, 0.03, 0.09, 0.3, 0.8])), 1)
    took, due = (rows["end_ns"] - rows["due_ns"]).to_numpy(), rows["due_ns"].to_numpy()
    orders = [-took, took, -due, abs(due - rng.choice(due)), rng.random(rows.height)]
    return orders[rng.integers(len(orders))].argsort().argsort() < count
