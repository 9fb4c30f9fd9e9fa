"""A twin in an operator's terms."""

from collections.abc import Iterator

from tracekit.analysis.render.view import Line, View, counted, number, percent
from tracekit.common.units import MS
from tracekit.sim.spec import EngineSpec, attention_pairs
from tracekit.sim.twin import Twin
from tracekit.sim.virtual.prediction import doubts_about

_SOURCES = {
    "server": "as the server says",
    "behaviour": "as its steps show",
    "assumed": "assumed: the run does not tell",
}
_EXAMPLE_CONTEXT = 1000


def twin_view(name: str, twin: Twin) -> View:
    return View(f"{name}: a twin of {twin.model or 'the model'} on {twin.server}", [*_trust(twin), *_learnt(twin)])


def _trust(twin: Twin) -> Iterator[Line]:
    doubts = list(doubts_about(twin))
    if backtest := twin.backtest:
        errors = ", ".join(f"{name} {error:+.1%}" for name, error in backtest.errors.items())
        text = (
            f"On {counted(backtest.requests, 'request')} it was off by: {errors}."
            f" A typical step was {percent(backtest.step_error)} off."
        )
        yield Line("backtest", text, "plain" if doubts else "good")
    for doubt in doubts:
        yield Line("not trusted", doubt, "bad")


def _learnt(twin: Twin) -> Iterator[Line]:
    engine, seen, sources = twin.engine, twin.seen, twin.sources
    assert seen
    cost = engine.step_ms
    steps = f"{number(cost.step_ns(1, _EXAMPLE_CONTEXT) / MS)} ms alone"
    if seen.batch > 1:
        steps += f", {number(cost.step_ns(seen.batch, seen.context_tokens) / MS)} ms at the largest batch seen"
    yield Line("step", f"{steps}. Each 10,000 tokens of context add {number(10 * cost.per_1k_context)} ms.")
    yield Line("prompt token", _prompt_token(engine, seen.step_tokens))
    yield Line("token budget", f"{engine.step_tokens:,} a step, {_SOURCES[sources['step_tokens']]}.")
    for label, unit, name, least in (
        ("batch limit", "requests", "batch_size", seen.batch),
        ("KV size", "tokens", "cache_tokens", seen.cache_tokens),
    ):
        limit = getattr(engine, name)
        unknown = f"Not reached, so taken as endless. It is at least {least:,}."
        yield Line(label, unknown if limit is None else f"{limit:,} {unit}, {_SOURCES[sources[name]]}.")
    yield Line("scheduling", _scheduling(twin))
    per_1k = f", and {number(engine.delay_ms_per_1k_tokens)} ms for each 1,000 prompt tokens"
    yield Line(
        "delay", f"{number(engine.delay_ms)} ms outside the engine{per_1k * (engine.delay_ms_per_1k_tokens > 0.05)}."
    )
    yield Line(
        "seen",
        f"Batches of up to {seen.batch:,} with {seen.context_tokens:,} tokens of context, and prompts of up to"
        f" {seen.prompt_tokens:,} tokens.",
    )


def _prompt_token(engine: EngineSpec, tokens: int) -> str:
    token_ms = engine.step_ms.step_ns(0, 0, 1, tokens, attention_pairs(0, tokens)) / tokens / MS
    return f"{number(token_ms * 1e3)} µs in a step of {tokens:,}, which is {1e3 / token_ms:,.0f} tokens/s."


def _scheduling(twin: Twin) -> str:
    engine = twin.engine
    sentences = [
        "Prefills run first, while decodes wait" if engine.prefill_first else "Prefills are mixed with decodes"
    ]
    sentences[0] += " (assumed)." if twin.sources["prefill_first"] == "assumed" else "."
    if engine.admit_lag_steps:
        sentences.append(f"A request joins {counted(engine.admit_lag_steps, 'step')} late.")
    if not engine.prefix_cache:
        sentences.append("There is no prefix cache.")
    return " ".join(sentences)
