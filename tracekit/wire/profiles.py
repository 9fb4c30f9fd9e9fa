"""What each kind of server accepts beyond the plain API."""

from dataclasses import dataclass, field, replace

_NATIVE = ("chat", "completions", "generate")
_ALL = (*_NATIVE, "responses", "messages")


@dataclass(frozen=True)
class Profile:
    name: str
    length_field: str = "max_tokens"  # of the chat API
    usage: bool = True  # takes stream_options.include_usage
    running_usage: bool = False
    ignore_eos: tuple[str, ...] = ()  # the APIs that honour it
    min_tokens: tuple[str, ...] = ()  # the APIs on which it is the only way to an exact length
    cache_salt: tuple[str, ...] = ()
    least_length: dict[str, int] = field(default_factory=dict, hash=False)  # by API: a lower limit is refused
    checks_signatures: bool = False  # signed reasoning is refused after any other prompt than the one that led to it
    refuses_encrypted: bool = False  # reasoning that another provider encrypted
    lacks_agent_messages: bool = False  # refuses the items in which Codex's agents speak to each other
    stores_by_default: bool = False  # keeps each Responses request in the account, unless told not to
    false_cached_zero: tuple[str, ...] = ()  # the APIs on which it says 0 cached tokens, whatever its cache did
    strips_special_tokens: bool = False  # so text forced past its natural end could be invisible
    key_header: str = "Authorization"
    cached_tokens_flag: str | None = None
    metrics_path: str = "/metrics"


_OPENAI = Profile(
    "openai",
    length_field="max_completion_tokens",
    least_length={"responses": 16},
    checks_signatures=True,
    stores_by_default=True,
)

PROFILES = {
    profile.name: profile
    for profile in (
        # An unknown server is offered everything, and the probe drops what it refuses.
        Profile("generic", running_usage=True, ignore_eos=(*_NATIVE, "responses"), checks_signatures=True),
        Profile(
            "vllm",
            running_usage=True,
            ignore_eos=(*_NATIVE, "responses"),
            min_tokens=("messages",),
            cache_salt=(*_ALL, "embeddings", "rerank"),
            refuses_encrypted=True,
            strips_special_tokens=True,
            cached_tokens_flag="--enable-prompt-tokens-details",
        ),
        Profile(
            "sglang",
            running_usage=True,
            ignore_eos=_NATIVE,
            cache_salt=_ALL,
            strips_special_tokens=True,
            lacks_agent_messages=True,
            cached_tokens_flag="--enable-cache-report",
        ),
        Profile("llamacpp", ignore_eos=(*_NATIVE, "responses")),
        Profile("trtllm", running_usage=True, ignore_eos=_NATIVE, metrics_path="/prometheus/metrics"),
        Profile("tgi"),
        Profile("ollama", false_cached_zero=("responses",)),
        Profile("lightllm", ignore_eos=_NATIVE),
        _OPENAI,
        replace(_OPENAI, name="azure", key_header="api-key"),
        Profile("anthropic", key_header="x-api-key", checks_signatures=True),
        Profile("openrouter", checks_signatures=True),
        Profile("tracekit", running_usage=True, ignore_eos=_ALL, cache_salt=_ALL),
    )
}

_BY_DOMAIN = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure",
    "api.anthropic.com": "anthropic",
    "openrouter.ai": "openrouter",
}
_BY_OWNER = {
    "vllm": "vllm",
    "vllm-frontend-rs": "vllm",
    "sglang": "sglang",
    "llamacpp": "llamacpp",
    "tensorrt_llm": "trtllm",
    "library": "ollama",
    "lightllm": "lightllm",
    "tracekit": "tracekit",
}


def recognise(host: str, owned_by: object = None) -> Profile:
    """The profile for a host name, or for the `owned_by` that the server gives in /v1/models."""
    by_domain = next((name for domain, name in _BY_DOMAIN.items() if f".{host}".endswith(f".{domain}")), None)
    return PROFILES[by_domain or _BY_OWNER.get(str(owned_by), "generic")]
