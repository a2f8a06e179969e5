import pytest
from starlette.requests import Request

from kvfold.config import Settings
from kvfold.router.auth.guard import Guard
from kvfold.router.net.errors import ApiError
from tests.servers import Client


@pytest.mark.parametrize("key", ["key", "key\n"])
def test_the_key_guards_every_kv_route_and_no_other(start_gateway, a, key):
    gateway = start_gateway(a.config, admin_key=key)
    routes = [("GET", "pods"), ("POST", "pods"), ("POST", "score"), ("DELETE", "pods/a")]
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": b"Bearer \xff"}):
        for method, route in routes:
            assert gateway.request(method, f"/kv/v1/{route}", headers=headers).status_code == 401
    assert gateway.get("/kv/v1/pods", headers={"authorization": "Bearer key"}).status_code == 200
    assert gateway.post("/v1/completions", json={}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"origin": "http://pages.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "pages.example", "origin": "http://pages.example"}, 401),
        ({"x-forwarded-for": "10.0.0.1"}, 401),
    ],
)
def test_with_no_key_only_a_local_caller_may_read(start_gateway, headers, status):
    with Client(start_gateway().url) as keyless:
        assert keyless.get("/kv/v1/pods", headers=headers).status_code == status


def test_beyond_loopback_it_is_closed_without_a_key():
    request = Request({"type": "http", "headers": [(b"host", b"127.0.0.1")]})
    Guard(Settings(), "key", has_keys=lambda: False).check(request)
    with pytest.raises(ApiError, match="admin_key"):
        Guard(Settings(host="0.0.0.0"), "key", has_keys=lambda: False).check(request)
