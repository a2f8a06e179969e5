import asyncio
import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from kvfold.router.net.bodies import MAX_ITEMS, read_body
from kvfold.router.net.errors import ApiError

KEYS = st.sampled_from(["tokens", 'a"tokens', "model"])
VALUES = st.recursive(
    st.none()
    | st.floats()
    | st.integers()
    | st.integers(-(10**40), 10**40)
    | st.text(st.characters())
    | st.just('"tokens":[1]')
    | st.lists(st.integers(0, 2**32)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


def read(raw):
    async def receive():
        return {"type": "http.request", "body": raw}

    request = Request({"type": "http", "headers": []}, receive)
    return asyncio.run(read_body(request, 1 << 30, "tokens"))


@given(st.lists(st.tuples(KEYS, VALUES), max_size=4))
def test_a_body_reads_as_the_engines_parser_reads_it(members):
    raw = ("{" + ",".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in members) + "}").encode()
    body = read(raw)
    assert (body.raw, json.dumps(body.fields, default=list)) == (raw, json.dumps(json.loads(raw)))


def test_the_ids_of_a_long_prompt_become_an_array():
    ids = list(range(131_072))
    assert read(json.dumps({"model": "m", "tokens": ids}).encode()).fields == {
        "model": "m",
        "tokens": array("I", ids),
    }


def test_a_blocked_field_is_cut_from_beside_ids():
    body = read(b'{"tokens":[1],"kv_transfer_params":{}}')
    assert (body.raw, body.fields) == (b'{"tokens":[1]}', {"tokens": [1]})


@pytest.mark.parametrize("raw", [b'{"tokens":[1,]}', b'{"tokens":[1]', b'{"a":""tokens":[1]"}'])
def test_broken_json_around_ids_is_refused(raw):
    with pytest.raises(ApiError, match="not JSON"):
        read(raw)


def test_numbers_have_a_limit_that_commas_in_text_do_not_count_towards():
    def fields_of(body):
        message = {"type": "http.request", "body": body}
        request = Request({"type": "http", "headers": []}, lambda: asyncio.sleep(0, message))
        return asyncio.run(read_body(request, len(body), "prompt")).fields

    many = b"1," * MAX_ITEMS + b"1"
    assert fields_of(b'{"prompt":"%b"}' % many) == {"prompt": many.decode()}
    with pytest.raises(ApiError, match=f"over {MAX_ITEMS} values"):
        fields_of(b'{"prompt":[%b]}' % many)
