"""Chooses which of an app's SDKs to point at the recorder.

An SDK sends its provider's key wherever its base URL points. So an SDK is pointed here only if that key belongs with
the upstream, or the upstream is self-hosted and serves that SDK's API.
"""

import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from tracekit.common.errors import InputError
from tracekit.wire.urls import Url, parse_url, proxy_for

_PROBE_S = 5
_NO_SUCH_ROUTE = (404, 405, 501)
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True)
class Provider:
    name: str  # as it stands in its own addresses
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    base_path: str  # what its SDKs expect at the end of a base URL
    routes: tuple[str, ...]  # under /v1


OPENAI = Provider(
    "openai",
    ("OPENAI_BASE_URL", "OPENAI_API_BASE"),  # LangChain, LlamaIndex and LiteLLM read the second
    ("OPENAI_API_KEY",),
    "/v1",
    ("/chat/completions", "/responses"),
)
ANTHROPIC = Provider(
    "anthropic",
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),  # LiteLLM and LangChain read the later ones
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "",
    ("/messages",),
)
PROVIDERS = (OPENAI, ANTHROPIC)


@dataclass
class Redirection:
    recorded: list[Provider] = field(default_factory=list)
    unverified: list[Provider] = field(default_factory=list)  # of those; the proxy checks before it sends on a key

    def variables(self, recorder_url: str) -> dict[str, str]:
        return {name: recorder_url + each.base_path for each in self.recorded for name in each.url_variables}


def choose_redirection(upstream: Url, environment: Mapping[str, str]) -> Redirection:
    named = {provider: _named_urls(provider, environment) for provider in PROVIDERS}
    at_upstream = [each for each in PROVIDERS if any(_is_same_server(url, upstream) for url in named[each])]
    owners = at_upstream or [_likely_owner(upstream)]
    self_hosted = _is_self_hosted(upstream)
    chosen = Redirection()
    for provider in PROVIDERS:
        has_key = any(environment.get(name) for name in provider.key_variables)
        if provider in at_upstream or (provider in owners and not named[provider]):
            chosen.recorded.append(provider)
        elif self_hosted and not (named[provider] or has_key):  # most apps never use it, so the server is not asked
            chosen.recorded.append(provider)
            chosen.unverified.append(provider)
        elif self_hosted and serves(upstream, provider):
            chosen.recorded.append(provider)
    return chosen


def serves(upstream: Url, provider: Provider) -> bool:
    """Asks with an empty body and no key. A server that has the route refuses that with another status than 404."""
    opener = build_opener(ProxyHandler(None if proxy_for(upstream) else {}))
    for route in provider.routes:
        request = Request(upstream.origin + upstream.route(f"/v1{route}"), b"{}", {"Content-Type": "application/json"})
        try:
            opener.open(request, timeout=_PROBE_S).close()
            return True
        except HTTPError as refusal:
            with refusal:
                if refusal.code not in _NO_SUCH_ROUTE:
                    return True
        except Exception:  # whatever kept it from answering, it has not shown that it serves the route
            return False
    return False


def _named_urls(provider: Provider, environment: Mapping[str, str]) -> list[Url]:
    urls = []
    for name in provider.url_variables:
        with suppress(InputError):
            urls.append(parse_url(environment.get(name, ""), name))
    return urls


def _is_same_server(one: Url, other: Url) -> bool:
    return one.port == other.port and (one.host == other.host or {one.host, other.host} <= set(_THIS_MACHINE))


def _likely_owner(upstream: Url) -> Provider:
    """Whose SDK an upstream is meant for. Most that do not say so imitate OpenAI."""
    return ANTHROPIC if ANTHROPIC.name in upstream.host + upstream.base else OPENAI


def _is_self_hosted(upstream: Url) -> bool:
    """Whether it has only addresses that the internet cannot reach."""
    try:
        found = socket.getaddrinfo(upstream.host, upstream.port)
    except OSError:
        return False
    return not any(ipaddress.ip_address(address[0]).is_global for *_, address in found)
