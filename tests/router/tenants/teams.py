"""Two tenants, and what a scripted pod got from them."""

import json

from tests.proxying import COMPLETION, bearer

A, B = bearer("key-a"), bearer("key-b")
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def teams(a=None, b=None):
    return {"a": {"keys": ["key-a"], **(a or {})}, "b": {"keys": ["key-b"], **(b or {})}}


def ask(gateway, headers, route="/v1/completions", body=COMPLETION, **fields):
    return gateway.post(route, json=body | fields, headers=headers)


def sent(pod):
    return json.loads(pod.requests[-1][1])


def headers_at(pod):
    return pod.requests[-1][0].headers
