import pytest

from tests.recorder.test_proxy import post, proxied
from tests.recorder.upstream import whole
from tracekit.recorder import providers
from tracekit.recorder.providers import ANTHROPIC, OPENAI, choose_redirection
from tracekit.wire.urls import parse_url

NO_ROUTE, BAD_BODY = [whole(b"{}", b"404 Not Found")], [whole(b"{}", b"400 Bad Request")]
BOTH_KEYS = {"OPENAI_API_KEY": "a", "ANTHROPIC_API_KEY": "b"}
ELSEWHERE = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("url", "environment", "recorded"),
    [
        ("https://api.openai.com", BOTH_KEYS, [OPENAI]),
        ("https://api.anthropic.com", BOTH_KEYS, [ANTHROPIC]),
        ("https://host.example/anthropic", {}, [ANTHROPIC]),
        ("https://host.example/api/v1", {}, [OPENAI]),
        ("https://host.example", {"ANTHROPIC_BASE_URL": "https://host.example/api"}, [ANTHROPIC]),
        ("https://host.example", {"OPENAI_API_BASE": "https://other.example/v1"}, []),
    ],
)
def test_a_hosted_upstream_gets_only_the_key_that_is_its_own(monkeypatch, url, environment, recorded):
    monkeypatch.setattr(providers, "_is_self_hosted", lambda _: False)
    assert choose_redirection(parse_url(url), environment).recorded == recorded


@pytest.mark.parametrize(
    ("environment", "answers", "recorded"),
    [
        ({"OPENAI_API_KEY": "a"}, [], [OPENAI, ANTHROPIC]),
        (BOTH_KEYS, [NO_ROUTE], [OPENAI]),
        (BOTH_KEYS, [BAD_BODY], [OPENAI, ANTHROPIC]),
        ({"ANTHROPIC_BASE_URL": ELSEWHERE}, [NO_ROUTE], [OPENAI]),
        ({"OPENAI_BASE_URL": ELSEWHERE}, [NO_ROUTE, NO_ROUTE], [ANTHROPIC]),
        ({"OPENAI_BASE_URL": ELSEWHERE}, [BAD_BODY], [OPENAI, ANTHROPIC]),
    ],
)
def test_a_self_hosted_upstream_gets_the_apis_that_it_serves(upstream, environment, answers, recorded):
    upstream.scripts += answers
    assert choose_redirection(parse_url(upstream.url), environment).recorded == recorded
    assert upstream.requests.qsize() == len(answers)


def test_the_older_names_of_a_base_url_are_set_too(upstream):
    chosen = choose_redirection(parse_url(upstream.url), {"OPENAI_API_BASE": f"localhost:{upstream.server_port}"})
    variables = chosen.variables("http://here")
    assert variables["OPENAI_API_BASE"] == variables["OPENAI_BASE_URL"] == "http://here/v1"


@pytest.mark.parametrize(("answer", "status", "keys_sent"), [(NO_ROUTE, 404, 0), (BAD_BODY, 200, 1)])
def test_a_key_from_the_apps_own_files_waits_until_the_upstream_shows_that_api(upstream, answer, status, keys_sent):
    upstream.scripts.append(answer)
    chosen = choose_redirection(parse_url(upstream.url), {})
    with proxied(upstream.url, unverified=chosen.unverified) as (client, captured):
        assert post(client, path="/v1/messages", headers={"x-api-key": "k"}).status == status
        assert not keys_sent or captured().api == "messages"
    assert sum(("x-api-key", "k") in headers for _, headers, _ in upstream.requests.queue) == keys_sent
