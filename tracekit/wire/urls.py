"""A server's address as people give it, and the routes under it."""

import re
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from tracekit.common.errors import InputError, require_utf8
from tracekit.wire.apis import BATCH_APIS, route_at

_URL_SAFE = "/%:@!$&'()*+,;=?~"


@dataclass(frozen=True, repr=False)
class Url:
    scheme: str
    host: str
    port: int
    base: str  # the path that the routes stand under, such as /gateway/team/v1
    query: str = ""
    userinfo: str = ""  # user:password, decoded
    api: str | None = None  # set where a full endpoint was given

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.scheme == "https" else 80) else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def root(self) -> str:
        """The path that routes without /v1 stand under, such as /metrics."""
        return self.base.removesuffix("/v1")

    def route(self, path: str) -> str:
        """The request target for a route such as /v1/models."""
        joined = self.base + path.removeprefix("/v1") if path.startswith("/v1/") else self.root + path
        return f"{joined}?{self.query}" if self.query else joined

    def __repr__(self) -> str:
        """Without the password and the query, either of which can hold a key."""
        return self.origin + self.base


def basic_credentials(userinfo: str) -> str:
    return f"Basic {b64encode((userinfo if ':' in userinfo else f'{userinfo}:').encode()).decode()}"


def parse_url(text: str, option: str = "--url") -> Url:
    """Takes `host:8000`, a base URL with or without /v1, or a full endpoint. A path prefix is always kept."""
    require_utf8(text, option)
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w.:%-]+", host) or parts.scheme not in ("http", "https"):
        raise InputError(f"{option} is not an http or https URL. Write it like localhost:8000 or https://host/v1.")
    path = quote(parts.path.rstrip("/"), _URL_SAFE, errors="replace")
    api, route = route_at(path) or (None, "")
    query, userinfo = quote(parts.query, _URL_SAFE, errors="replace"), unquote(parts.netloc.rpartition("@")[0])
    return Url(parts.scheme, host, port, _base(path, route), query, userinfo, api.name if api else None)


def proxy_for(url: Url) -> Url | None:
    """The proxy that HTTPS_PROXY and NO_PROXY name for this address."""
    # Imported here, since it is slow to import and the timed process loads this module.
    from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

    proxy = getproxies_environment().get("https")
    if url.scheme != "https" or not proxy or proxy_bypass_environment(f"{url.host}:{url.port}"):
        return None
    parsed = parse_url(proxy, "HTTPS_PROXY")
    if parsed.scheme != "http":
        raise InputError("HTTPS_PROXY must be an http:// URL: TLS to the proxy itself is not supported.")
    return parsed


def by_name(given: Iterable[str], option: str = "--url") -> dict[str, list[str]]:
    """The URLs that were given as NAME=URL, by name, and the others under "".

    A full endpoint for embeddings or reranking has that API's name.
    """
    urls: dict[str, list[str]] = {}
    for text in given:
        name, _, rest = text.strip().partition("=")
        is_password = "@" in rest and "://" not in rest
        if not (name and rest) or "://" in name or "?" in name or is_password:
            api, rest = parse_url(text, option).api, text
            name = api if api in BATCH_APIS else ""
        urls.setdefault(name, []).append(rest)
    return urls


def _base(path: str, route: str) -> str:
    if route.startswith("/v1/"):
        return path.removesuffix(route.removeprefix("/v1"))
    path = path.removesuffix(route)
    versioned = re.search(r"/v\d+[a-z\d]*(/openai)?$|/deployments/[^/]+$", path)
    return path if versioned else f"{path}/v1"
