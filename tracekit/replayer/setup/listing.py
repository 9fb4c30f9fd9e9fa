"""What a server says of itself without being sent a prompt: its models, their contexts, and its engine's set-up."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tracekit.common.jsonio import Json, storable
from tracekit.replayer.driver.prometheus import MetricsPage
from tracekit.replayer.setup.caller import Caller
from tracekit.replayer.setup.probe import UNREACHABLE, refuse_if_hopeless
from tracekit.run.schema import EngineInfo
from tracekit.wire.reply import count

# vLLM and SGLang; Dynamo and Groq; OpenRouter and Together; Anthropic and LiteLLM.
_CONTEXT_FIELDS = ("max_model_len", "context_window", "context_length", "max_input_tokens")


@dataclass(frozen=True)
class Listing:
    """Empty where the server says nothing."""

    context_tokens: dict[str, int | None]  # by model
    owned_by: object
    sglang_arguments: Json

    def listed_name(self, model: str) -> str | None:
        """Ollama lists NAME as NAME:latest, and Gemini as models/NAME."""
        spellings = (model, f"{model}:latest", f"models/{model}")
        return next((name for name in spellings if name in self.context_tokens), None)

    def context_of(self, model: str) -> int | None:
        return self.context_tokens.get(self.listed_name(model) or "")


def list_models(caller: Caller, endpoint: int) -> Listing:
    exchange, body = caller.get(endpoint, "/v1/models")
    if exchange.fault and exchange.fault[0] in UNREACHABLE:
        refuse_if_hopeless(caller, exchange)
    listed = _fields(body).get("data")
    models = [model for model in listed if "id" in _fields(model)] if isinstance(listed, list) else []
    owned_by = models[0].get("owned_by") if models else None
    contexts = {storable(str(model["id"])): _context(model) for model in models}
    for model in models:  # a LoRA adapter has the context of its base
        name = storable(str(model["id"]))
        contexts[name] = contexts[name] or contexts.get(str(model.get("parent")))
    if owned_by == "llamacpp":
        settings = _fields(caller.get(endpoint, "/props")[1]).get("default_generation_settings")
        contexts = {name: context or count(_fields(settings).get("n_ctx")) for name, context in contexts.items()}
    arguments = _fields(caller.get(endpoint, "/server_info")[1]) if owned_by == "sglang" else {}
    return Listing(contexts, owned_by, arguments)


def describe_engine(listing: Listing, page: MetricsPage | None) -> EngineInfo:
    engine, arguments = page.engine() if page else EngineInfo(), listing.sglang_arguments
    if "speculative_algorithm" not in arguments:
        return engine
    return replace(
        engine,
        ranks=engine.ranks or count(arguments.get("dp_size")),
        kv_tokens=engine.kv_tokens or count(arguments.get("max_total_num_tokens")),
        block_tokens=engine.block_tokens or count(arguments.get("page_size")),
        max_running=count(arguments.get("max_running_requests")),
        step_tokens=count(arguments.get("chunked_prefill_size")),
        speculative=bool(arguments["speculative_algorithm"]),
        separate_prefill=arguments.get("disaggregation_mode") in ("prefill", "decode"),
        cache_offload=bool(arguments.get("enable_hierarchical_cache") or arguments.get("enable_lmcache")),
    )


def _context(model: Json) -> int | None:
    return next(filter(None, (count(model.get(name)) for name in _CONTEXT_FIELDS)), None)


def _fields(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
