"""Where a replay goes: addresses, headers and keys, from the options and the environment. Never from the trace."""

import os
import re
import socket
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson
from msgspec.structs import replace

from tracekit.common.errors import InputError, TracekitError
from tracekit.common.secrets import SECRET_NAME, query_pairs
from tracekit.replayer.http.transport import tls_context
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import Endpoint, MetricsSource
from tracekit.wire.profiles import PROFILES, Profile, recognise
from tracekit.wire.urls import Url, basic_credentials, by_name, parse_url, proxy_for

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_CONNECT_S = 10


class Target:
    """Checks the options without touching the network."""

    def __init__(self, options: ReplayOptions) -> None:
        given = by_name(_listed(options.url) or os.environ.get("TRACEKIT_URL", "").split())
        self.named_urls = {name: list(map(parse_url, urls)) for name, urls in given.items()}
        plain = self.named_urls.pop("", [])
        self.has_only_named_urls = bool(self.named_urls) and not plain
        self.urls = plain or next(iter(self.named_urls.values()), [])
        self._metrics_urls = [parse_url(url, "--metrics-url") for url in _listed(options.metrics_url)]
        if options.server is not None and options.server not in PROFILES:
            raise InputError(f"--server must be one of {', '.join(PROFILES)}.")
        named = [options.api, *(url.api for url in plain)]
        self.api: str | None = next(filter(None, named), None)
        if any(url.api not in (None, self.api) for url in plain):
            raise InputError(f"--url names the endpoint of another API than {self.api}. Give the base URL instead.")
        named_headers = {"--session-header": options.session_header, "--replica-header": options.replica_header}
        for option, header in named_headers.items():
            if header is not None and not _HEADER_NAME.fullmatch(header):
                raise InputError(f"{option}: {header!r} is not a header's name.")
        self.extra_body = _extra_body(options.extra_body)
        self._options, self._key, self._headers = options, _key(options.api_key_env), _headers(options)
        self._ca_data = _certificates(options)

    def profile(self, url: Url, owned_by: object = None) -> Profile:
        return PROFILES[self._options.server] if self._options.server else recognise(url.host, owned_by)

    def endpoint(self, url: Url, *, connect: bool = True) -> Endpoint:
        """With `connect`, finds which of the host's addresses answers."""
        headers: dict[str, str] = {}
        if self._key:
            name = self.profile(url).key_header.lower()
            headers[name] = f"Bearer {self._key}" if name == "authorization" else self._key
        if url.userinfo:
            headers["authorization"] = basic_credentials(url.userinfo)
        proxy = proxy_for(url)
        address = _reach(proxy or url, "the proxy " if proxy else "") if connect else (url.host, url.port)
        return Endpoint(
            url,
            address,
            headers | self._headers,
            proxy,
            self._ca_data,
            self._options.insecure,
            self._options.replica_header,
        )

    def metrics_sources(self, profile: Profile) -> list[MetricsSource]:
        if not self._metrics_urls:
            routes = [(url, url.route(profile.metrics_path)) for url in self.urls]
            return [MetricsSource(str(url), self.endpoint(url, connect=False), route) for url, route in routes]
        sources: dict[str, MetricsSource] = {}
        for url in self._metrics_urls:
            endpoint = self.endpoint(url, connect=False)
            if url.origin not in [server.origin for server in self.urls]:  # the key and the headers are not for it
                own = {"authorization": basic_credentials(url.userinfo)} if url.userinfo else {}
                endpoint = replace(endpoint, headers=own)
            route = url.route("" if url.root else profile.metrics_path)
            name = url.origin + route.partition("?")[0]
            if name in sources:  # only the query differs, and that can hold a key
                name += f" ({len(sources) + 1})"
            sources[name] = MetricsSource(name, endpoint, route)
        return list(sources.values())

    @property
    def secrets(self) -> list[str]:
        """Longest first. Any long value may be a secret; a short one is hidden only if its name says so."""
        named = [("key", self._key or ""), *self._headers.items()]
        named += [pair for pair in _strings(self.extra_body) if SECRET_NAME.search(pair[0])]
        servers = [*self.urls, *(url for urls in self.named_urls.values() for url in urls)]
        for url in [*servers, *self._metrics_urls, *filter(None, map(proxy_for, servers))]:
            named += query_pairs(url.query)
            if url.userinfo:
                user, _, password = url.userinfo.partition(":")
                named += [("password", password or user), ("password", basic_credentials(url.userinfo))]
        values = {value for name, value in named if len(value) >= (4 if SECRET_NAME.search(name) else 12)}
        values |= {token for value in values if len(token := value.partition(" ")[2]) >= 4 and " " not in token}
        return sorted(values | {orjson.dumps(value).decode()[1:-1] for value in values}, key=len, reverse=True)


def _listed(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _key(variable: str | None) -> str | None:
    key = os.environ.get(variable or "TRACEKIT_API_KEY", "").strip()
    if variable and not key:
        raise InputError("--api-key-env names a variable that is not set. Give its name, not the key itself.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable or 'TRACEKIT_API_KEY'} holds a character that no header can carry.")
    return key or None


def _headers(options: ReplayOptions) -> dict[str, str]:
    given = options.header
    lines = [f"{name}: {value}" for name, value in given.items()] if isinstance(given, Mapping) else given
    headers = {}
    for number, line in enumerate([lines] if isinstance(lines, str) else lines, 1):
        name, colon, value = (part.strip() for part in line.partition(":"))
        if not (colon and _HEADER_NAME.fullmatch(name) and value.isprintable()) or name.lower() in _FRAMING_HEADERS:
            raise InputError(f"--header number {number} cannot be sent. Write it on one line, like 'X-Team: search'.")
        headers[name.lower()] = value
    return headers


def _extra_body(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        body = orjson.loads(given if isinstance(given, str) else orjson.dumps(dict(given or {})))
        orjson.dumps(body)  # which takes less depth than it reads
    except (ValueError, TypeError):
        body = None
    if not isinstance(body, dict):
        raise InputError(
            """--extra-body is not a JSON object, or nests too deep. Write it like '{"temperature": 0}'."""
        )
    return body


def _strings(body: dict[str, Any]) -> list[tuple[str, str]]:
    nested = [pair for value in body.values() if isinstance(value, dict) for pair in _strings(value)]
    return [*((name, value) for name, value in body.items() if isinstance(value, str)), *nested]


def _certificates(options: ReplayOptions) -> str | None:
    if options.ca_file is None:
        return None
    try:
        data = Path(options.ca_file).read_text("ascii", "ignore")
        tls_context(data or "empty", options.insecure)
    except (OSError, ssl.SSLError):
        raise InputError(f"--ca-file: {options.ca_file} is not a readable file of PEM certificates.") from None
    return data


def _reach(url: Url, role: str) -> tuple[str, int]:
    try:
        with socket.create_connection((url.host, url.port), _CONNECT_S) as connection:
            return connection.getpeername()[0], url.port
    except OSError as error:
        reason = error.strerror or f"no answer in {_CONNECT_S} s"
        raise TracekitError(
            f"Cannot connect to {role}{url.origin}: {reason}. Check that it is up, and --url."
        ) from None
