"""API keys, origins, request validation, queue limits and client timeouts."""

import itertools
import json
import socket

import pytest
from fake_service import start_fake_service
from servers import wait_until

from cpullm_ipex.options import ServiceOptions
from cpullm_ipex.serving.api.routes import ENDPOINTS
from cpullm_ipex.serving.web import app

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
ORIGIN = {"Origin": "https://example.test", "Sec-Fetch-Site": "cross-site"}


@pytest.fixture(scope="module")
def service():
    with start_fake_service(max_queued=4) as clients:
        yield clients


def test_api_key_is_required_except_for_health_and_page():
    with start_fake_service(api_keys=("one", "twö")) as clients:
        paths = json.loads(clients.request("/openapi.json", Authorization="Bearer one")[1])["paths"]
        assert paths.keys() >= {*ENDPOINTS, "/metrics", "/v1/models"}
        for path, methods in paths.items():
            body = {} if "post" in methods else None
            for headers in (
                {},
                {"Authorization": "Bearer on"},
                {"Authorization": "Basic one"},
                {"X-Api-Key": "é"},
            ):
                assert clients.request(path, body, **headers)[0] == (
                    200 if path in ("/", "/health") else 401
                )
        assert clients.request("/v1/models", **{"X-Api-Key": "twö".encode()})[0] == 200


def test_cross_site_request_requires_allowed_origin(service):
    response = service.open_url("/v1/chat/completions", CHAT, **ORIGIN)
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)
    with start_fake_service(allowed_origins=(ORIGIN["Origin"],), api_keys=("k",)) as clients:
        preflight = clients.open_url("/v1/chat/completions", method="OPTIONS", **ORIGIN)
        post_response = clients.open_url(
            "/v1/chat/completions", CHAT | {"stream": True}, Authorization="Bearer k", **ORIGIN
        )
        for response, status in ((preflight, 204), (post_response, 200)):
            assert response.status == status
            assert response.headers["Access-Control-Allow-Origin"] == ORIGIN["Origin"]
        assert (
            "Access-Control-Allow-Origin"
            not in clients.open_url("/health", Origin="https://other.test").headers
        )


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "other.example"}, 403),
        ({"Host": "other.example:80", "Origin": "http://other.example:80"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
    ],
    ids=str,
)
def test_keyless_server_rejects_unknown_host_and_origin(service, headers, expected):
    assert service.request("/tokenize", CHAT, **headers)[0] == expected


def test_allowed_hosts_admit_proxy():
    with start_fake_service(allowed_hosts=("LLM.example",)) as clients:
        for headers in ({"Host": "llm.example:443"}, {"Origin": "https://llm.example"}):
            assert clients.request("/tokenize", CHAT, **headers)[0] == 200
        assert clients.request("/health", Host="other.example")[0] == 403
        clients.api.middleware.is_loopback_only = False  # as in a container
        assert clients.request("/tokenize", CHAT, Host="service")[0] == 200
        assert clients.request("/tokenize", CHAT, Host="a.test", Origin="http://a.test")[0] == 403


def test_api_keys_have_separate_prefix_caches_and_slot_shares():
    with start_fake_service(api_keys=("one", "two")) as clients:
        for key in ("one", "two", "one"):
            headers = {"X-Api-Key": key, "Host": "any.example"}
            assert clients.request("/v1/chat/completions", CHAT | {"n": 2}, **headers)[0] == 200
        requests = clients.engine.submitted_requests
        assert [request.cache_salt == requests[0].cache_salt for request in requests[::2]] == [
            True,
            False,
            True,
        ]
        assert [request.owner.client_id for request in requests[::2]] == [0, 1, 0]
        assert [request.owner == requests[0].owner for request in requests] == [True] * 2 + [
            False
        ] * 4
        clients.api.service.options = ServiceOptions(("m",), share_prefix_cache=True)
        clients.request("/v1/chat/completions", CHAT, **{"X-Api-Key": "two"})
        assert requests[-1].cache_salt == requests[0].cache_salt


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chat_template": "{{ 1 }}"}, "chat_template: this field is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "must not contain chat_template"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "content.0",
        ),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"store": True}, "store"),
        ({"n": 129}, "n:"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"structured_outputs": {"regex": "("}}, "cannot be compiled"),
        ({"structured_outputs": {"regex": "a" * 200_000}}, "limit of 131072 characters"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "requires exactly one of"),
        (
            {"structured_outputs": {"json": {"$ref": "http://127.0.0.1:1/schema"}}},
            "cannot be compiled",
        ),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"request_id": "a\r\nb"}, "request_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_field_is_named_in_error(service, fields, message):
    status, text = service.request("/v1/chat/completions", CHAT | fields)
    assert status == 400
    assert message in json.loads(text)["error"]["message"]


def test_full_queue_returns_429_until_client_disconnects(service):
    service.engine.scripted_output, service.engine.token_delay = "a " * 1000, 1
    with service.open_url("/v1/chat/completions", CHAT | {"n": 3, "stream": True}):
        wait_until(lambda: len(service.engine.active_generators) == 3)
        rejected = service.open_url("/v1/chat/completions", CHAT | {"n": 2, "stream": True})
        assert (rejected.status, rejected.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: len(service.engine.active_generators) == 0)
    assert service.get_metric("vllm:request_success_total", finished_reason="abort") == 3


def test_stalled_client_times_out(service, monkeypatch):
    monkeypatch.setattr(app, "CLIENT_TIMEOUT", 0.5)
    service.engine.scripted_output, service.engine.token_delay = itertools.repeat(500), 0
    body = json.dumps(CHAT | {"stream": True}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: [::1]\r\n"
    head += b"Content-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", service.port)) as idle_reader:
        idle_reader.sendall(head + body)
        wait_until(lambda: len(service.engine.active_generators) == 1)
        wait_until(lambda: len(service.engine.active_generators) == 0)
    with socket.create_connection(("127.0.0.1", service.port)) as idle_sender:
        idle_sender.sendall(head)
        assert idle_sender.recv(100).startswith(b"HTTP/1.1 408")
